"""A roll: two Slices of one tensor, joined in the other order."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from onnxfix._shapes.analysis import ShapeAnalysis
from onnxfix._shapes.ops.pieces import window_lengths
from onnxfix._sizes.algebra import Size


@dataclass(frozen=True)
class RollPoint:
    """The fact that a Slice cuts `size` at `position`, written as `number`."""

    number: int
    size: Size
    position: Size


def _rolled_by(concat: ir.Node) -> list[ir.Node]:
    """The two Slices, if the node joins two pieces of one tensor."""
    sources = [value.producer() for value in concat.inputs if value is not None]
    slices = [node for node in sources if node is not None and node.op_type == "Slice"]
    is_pair = concat.op_type == "Concat" and len(sources) == len(slices) == 2
    return slices if is_pair and slices[0].inputs[0] is slices[1].inputs[0] else []


def other_half(node: ir.Node) -> ir.Node | None:
    """The other Slice of the roll that this one is part of."""
    pairs = (_rolled_by(user) for user in node.successors())
    return next((half for pair in pairs for half in pair if half is not node), None)


def shifts_windows(analysis: ShapeAnalysis, node: ir.Node, size: Size, count: int) -> bool:
    """Whether the Slice is half of a roll by `count`, which is less than a window of that axis."""
    return other_half(node) is not None and count < max(window_lengths(analysis, size), default=0)


@dataclass(frozen=True)
class Shift:
    """An axis of `size` is rolled by `count`, and cut into windows."""

    size: Size
    count: int
    window: int


def shifts(analysis: ShapeAnalysis) -> Iterator[Shift]:
    """The rolls that move less than a window from the start of a free axis to its end."""
    for node in analysis.nodes:
        shapes = [analysis.sizes(value) for value in node.inputs] if _rolled_by(node) else []
        if shapes and shapes[0] and shapes[1]:
            rest, moved = (shape[node.attributes["axis"].value] for shape in shapes if shape)
            for window in window_lengths(analysis, rest + moved) if rest.number is None else ():
                if 0 < (moved.number or 0) < window:
                    yield Shift(rest + moved, moved.traced, window)
