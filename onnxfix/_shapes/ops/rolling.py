"""A roll: two Slices of one tensor, joined in the other order."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from onnxfix._sizes.algebra import Size


@dataclass(frozen=True)
class RollPoint:
    """The fact that a Slice cuts `size` at `position`, written as `number`."""

    number: int
    size: Size
    position: Size


def rolled_by(concat: ir.Node) -> list[ir.Node]:
    """The two Slices, if the node joins two pieces of one tensor."""
    sources = [value.producer() for value in concat.inputs if value is not None]
    slices = [node for node in sources if node is not None and node.op_type == "Slice"]
    is_pair = concat.op_type == "Concat" and len(sources) == len(slices) == 2
    return slices if is_pair and slices[0].inputs[0] is slices[1].inputs[0] else []


def other_half(node: ir.Node) -> ir.Node | None:
    """The other Slice of the roll that this one is part of."""
    pairs = (rolled_by(user) for user in node.successors())
    return next((half for pair in pairs for half in pair if half is not node), None)
