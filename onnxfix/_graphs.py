"""Find the parts of an `ir.Model`."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Container, Iterable, Iterator

import onnx_ir as ir

from onnxfix._results import Dims

IMAGE_CHANNELS = (1, 3, 4)


def key(node: ir.Node) -> str:
    """The name of the node's first output, which identifies it in any copy of the model."""
    return next((value.name for value in node.outputs if value.name), "")


def label(node: ir.Node) -> str:
    return node.name or f"{node.op_type}->{key(node)}"


def unused_name(stem: str, taken: Container[str | None]) -> str:
    """Return the first of `stem_1`, `stem_2` and so on that is not taken."""
    return next(name for k in itertools.count(1) if (name := f"{stem}_{k}") not in taken)


def bodies(node: ir.Node) -> dict[str, ir.Graph]:
    return {a.name: a.value for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH}


def with_bodies(node: ir.Node) -> list[ir.Node]:
    """The node, and all that lie inside it."""
    return [node, *(inner for body in bodies(node).values() for inner in body.all_nodes())]


def real_inputs(model: ir.Model) -> list[ir.Value]:
    return [value for value in model.graph.inputs if not value.is_initializer()]


def last_node(model: ir.Model) -> ir.Node | None:
    """The node to name where none in particular is at fault."""
    return next((node for value in model.graph.outputs if (node := value.producer())), None)


def all_values(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graphs():
        yield from graph.inputs
        yield from graph.initializers.values()
        yield from (value for node in graph for value in node.outputs if value.name)


def dims_of(value: ir.Value) -> Dims | None:
    shape = value.shape
    return None if shape is None else tuple(d if isinstance(d, int) else d.value for d in shape)


def downstream(
    model: ir.Model, sources: Iterable[ir.Value], but: Collection[ir.Node] = ()
) -> set[ir.Value]:
    """The values that the elements of `sources` reach, other than through the nodes in `but`."""
    reached = set(sources)
    if not reached:
        return reached
    for node in model.graph.all_nodes():
        inside = with_bodies(node)
        readers = (n for n in inside if n.op_type not in ("Shape", "Size") and n not in but)
        if any(reached.intersection(reader.inputs) for reader in readers):
            reached.update(node.outputs)
    return reached


def overridable(model: ir.Model) -> set[ir.Value]:
    """The values that look constant, and rest on an input whose default a caller may replace."""
    defaults = [v for v in model.graph.inputs if v.is_initializer() and model.ir_version > 3]
    return {*defaults, *downstream(model, defaults)}
