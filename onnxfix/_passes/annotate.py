"""Write shapes into a model, and take them out again."""

from __future__ import annotations

import re
from collections.abc import Mapping

import onnx_ir as ir

from onnxfix._analysis.sizes import Kind, Size
from onnxfix._analysis.trace import Trace
from onnxfix._passes.emit import all_values
from onnxfix._report import Dims

MADE_UP = re.compile(r"None|unk__\d+|.*_dim_\d+")  # names that exporters generate


def dims_of(value: ir.Value) -> Dims | None:
    shape = value.shape
    return None if shape is None else tuple(d if isinstance(d, int) else d.value for d in shape)


def set_dims(value: ir.Value, dims: Dims | None) -> None:
    old = value.shape
    same_rank = old is not None and dims is not None and len(old) == len(dims)
    notes = [old.get_denotation(a) for a in range(len(old))] if old and same_rank else None
    value.shape = None if dims is None else ir.Shape(dims, denotations=notes)


def set_inputs(model: ir.Model, shapes: Mapping[str, Dims | None]) -> None:
    for value in model.graph.inputs:
        if value.name and value.name in shapes:
            set_dims(value, shapes[value.name])


def _derived(model: ir.Model) -> list[ir.Value]:
    given = set(model.graph.inputs)
    inner = (v for f in model.functions.values() for n in f.all_nodes() for v in n.outputs)
    arguments = (value for function in model.functions.values() for value in function.inputs)
    values = (*all_values(model), *inner, *arguments)
    return [v for v in values if v not in given and not v.is_initializer() and _is_tensor(v)]


def _is_tensor(value: ir.Value) -> bool:
    return value.type is None or isinstance(value.type, ir.TensorType)


def strip(model: ir.Model) -> None:
    """Forget every size but the inputs'. The runtime trusts them, and folds Shape by them."""
    for value in _derived(model):
        dims = dims_of(value) if value.is_graph_input() or value.is_graph_output() else None
        set_dims(value, None if dims is None else (None,) * len(dims))


def annotate(model: ir.Model, trace: Trace, declared: Mapping[str, Dims | None]) -> None:
    """Give the values of `model` their shapes from `trace`, matched by name.

    `declared` has the outputs' old dims. Their names are kept for sizes that have no plainer one.
    """
    sizes = {value.name: trace.sizes(value) for value in trace.tensors}
    inputs = {str(d.size): d.size for shape in trace.reading.inputs.values() for d in shape or ()}
    names = {size: name for name, size in inputs.items()}
    for output, dims in declared.items():
        for dim, size in zip(dims or (), sizes.get(output) or (), strict=False):
            plain = isinstance(dim, str) and dim.isidentifier() and not MADE_UP.fullmatch(dim)
            if plain and size.number is None and size not in names and dim not in names.values():
                names[size] = str(dim)

    def spell(size: Size) -> int | str | None:
        if size.number is not None:
            return size.number
        return names.get(size, None if size.has(Kind.OPAQUE, Kind.DATA) else str(size))

    strip(model)
    # Inner shapes are written only where a rule derived them all, and never in a body.
    inner = not trace.unruled
    for value in _derived(model):
        shape = sizes.get(value.name) if value.graph is model.graph else None
        if shape is not None and value.type is not None and (inner or value.is_graph_output()):
            set_dims(value, tuple(map(spell, shape)))


def transferred(source: ir.Model, target: ir.Model) -> ir.Model:
    """`target`, which has the nodes that it came with, under the shapes of `source`."""
    shapes = {value.name: dims_of(value) for value in all_values(source)}
    strip(target)
    for value in (*target.graph.inputs, *(v for node in target.graph for v in node.outputs)):
        if value.name in shapes and not value.is_initializer():
            set_dims(value, shapes[value.name])
    return target
