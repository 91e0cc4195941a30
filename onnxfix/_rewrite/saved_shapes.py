"""Write shapes into a model, and take them out again."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from onnxfix._graphs import all_values, dims_of
from onnxfix._results import Dims


def set_dims(value: ir.Value, dims: Dims | None) -> None:
    old = value.shape
    same_rank = old is not None and dims is not None and len(old) == len(dims)
    notes = [old.get_denotation(a) for a in range(len(old))] if old and same_rank else None
    value.shape = None if dims is None else ir.Shape(dims, denotations=notes)


def with_ranks(ranks: Mapping[str | None, int], model: ir.Model) -> ir.Model:
    """`model`, with the outputs that `ranks` names declared by their rank alone."""
    for value in (value for value in model.graph.outputs if value.name in ranks):
        set_dims(value, (None,) * ranks[value.name])
    return model


def derived_values(model: ir.Model) -> list[ir.Value]:
    given = set(model.graph.inputs)
    inner = (v for f in model.functions.values() for n in f.all_nodes() for v in n.outputs)
    arguments = (value for function in model.functions.values() for value in function.inputs)
    values = (*all_values(model), *inner, *arguments)
    return [v for v in values if v not in given and not v.is_initializer() and _is_tensor(v)]


def _is_tensor(value: ir.Value) -> bool:
    return value.type is None or isinstance(value.type, ir.TensorType)


def strip(model: ir.Model) -> None:
    """Forget every size but the inputs'. The runtime trusts them, and folds Shape by them."""
    for value in derived_values(model):
        dims = dims_of(value) if value.is_graph_input() or value.is_graph_output() else None
        set_dims(value, None if dims is None else (None,) * len(dims))


def stripped(model: ir.Model) -> ir.Model:
    model = model.clone()
    strip(model)
    return model


def transferred(source: ir.Model, target: ir.Model) -> ir.Model:
    """`target`, which has the nodes that it came with, under the shapes of `source`."""
    shapes = {value.name: dims_of(value) for value in all_values(source)}
    strip(target)
    for value in (*target.graph.inputs, *(v for node in target.graph for v in node.outputs)):
        if value.name in shapes and not value.is_initializer():
            set_dims(value, shapes[value.name])
    return target
