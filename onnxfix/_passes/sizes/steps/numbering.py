"""One value for all that are computed alike, since exporters repeat constants in each step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping

import onnx_ir as ir

from onnxfix._families import RANDOM
from onnxfix._graphs import bodies
from onnxfix._passes.sizes.steps.picks import Pick

LARGEST_COMPARED = 1 << 16  # bytes


class Numbering:
    """A graph as it would be with its common subexpressions merged. Nothing is changed."""

    def __init__(self, graph: ir.Graph, picks: Mapping[str, Pick]) -> None:
        self.nodes: list[ir.Node] = []
        self.users: dict[ir.Value, list[ir.Node]] = defaultdict(list)
        self._first: dict[ir.Value, ir.Value] = {}
        self._forms = {node: _form(node) for node in graph}
        seen: dict[Hashable, ir.Value] = {}
        for value in graph.initializers.values():
            if value.const_value is not None and not value.is_graph_input():
                self._first[value] = seen.setdefault(_contents(value.const_value), value)
        for node in graph:
            operands = self.operands(node)
            for index, value in enumerate(node.outputs):
                what = picks.get(value.name or "") or (self._forms[node], operands, index)
                self._first[value] = seen.setdefault(what, value)
            if all(self._first[value] is value for value in node.outputs):
                self.nodes.append(node)
                for operand in filter(None, dict.fromkeys(operands)):
                    self.users[operand].append(node)

    def first(self, value: ir.Value) -> ir.Value:
        return self._first.get(value, value)

    def operands(self, node: ir.Node) -> tuple[ir.Value | None, ...]:
        return tuple(value and self.first(value) for value in node.inputs)

    def form(self, value: ir.Value) -> Hashable:
        """Equal for values that come from the same operator in the same way."""
        node = value.producer()
        return value if node is None else (self._forms[node], value.index())


def _form(node: ir.Node) -> Hashable:
    if bodies(node) or node.op_type in RANDOM:
        return node
    attributes = frozenset(
        (name, _contents(a.value) if a.type == ir.AttributeType.TENSOR else repr(a.value))
        for name, a in node.attributes.items()
    )
    given = tuple(value is not None for value in node.inputs)
    return node.domain, node.op_type, attributes, given, len(node.outputs)


def _contents(tensor: ir.TensorProtocol) -> Hashable:
    if tensor.dtype == ir.DataType.STRING or tensor.nbytes > LARGEST_COMPARED:
        return id(tensor)
    return tensor.dtype, tensor.shape.numpy(), tensor.tobytes()
