"""Framing that was unrolled into one Slice per frame, and upsampling into one Split per step.

Concat(Unsqueeze(x[0:512]), Unsqueeze(x[256:768]), ...)  ->  Gather(x, starts + Range(512))
Concat(x[0], x[0], x[1], x[1], ...)                      ->  Gather(x, Range(2*n) / 2)
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix._passes.base import Context, Pass
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.expr import (
    Ref,
    call,
    const,
    ref,
    scalar,
)
from onnxfix._rewrite.pattern import Builder, PatternRule
from onnxfix._shapes.analysis import ShapeAnalysis
from onnxfix._sizes.limits import LARGEST

FEWEST = 3


@dataclass(frozen=True)
class FrameLayout:
    """What all the frames have in common."""

    signal: ir.Value
    axis: int
    length: int
    order: tuple[int, ...]


@dataclass(frozen=True)
class Framing:
    """Frames that start at 0 and then every `hop`, stacked along a new axis."""

    cut: FrameLayout
    hop: int
    stacked: int
    end: int  # of the last frame


class RollUpFrames(PatternRule[Framing]):
    def pattern(self, op: Any, first_frame: Any) -> Any:
        return op.Concat(first_frame, **self.root)

    def build(self, op: Builder, node: ir.Node, frames: Framing, /, **_: Any) -> Any:
        cut, hop, stacked = frames.cut, frames.hop, frames.stacked
        total = call("Gather", call("Shape", ref(cut.signal)), scalar(cut.axis))
        starts = call("Range", scalar(0), call("Sub", total, scalar(cut.length - 1)), scalar(hop))
        indices = op.Add(op.Unsqueeze(starts, axes=[1]), const(np.arange(cut.length), np.int64))
        gathered = op.Gather(ref(cut.signal), indices, axis=cut.axis)
        order = [axis + (axis >= cut.axis) for axis in cut.order]
        order.insert(stacked, cut.axis)
        return gathered if order == sorted(order) else op.Transpose(gathered, perm=order)


class RollUpRepeats(PatternRule[tuple[Ref, int, int]]):
    """The decision is the tensor that was split, the axis, and how often each step is repeated."""

    def pattern(self, op: Any, first_step: Any) -> Any:
        return op.Concat(first_step, **self.root)

    def build(self, op: Builder, node: ir.Node, steps: tuple[Ref, int, int], /, **_: Any) -> Any:
        x, axis, times = steps
        total = call("Gather", call("Shape", x), scalar(axis))
        counted = call("Range", scalar(0), call("Mul", total, scalar(times)), scalar(1))
        return op.Gather(x, op.Div(counted, scalar(times)), axis=axis)


def plan(context: Context) -> Rewrite:
    rewrite, request = Rewrite(), context.goal.request
    if not (set(request.to_free) - {request.batch}):
        return rewrite
    for node in context.nodes("Concat"):
        analysis = context.analysis
        shape = analysis.sizes(node.outputs[0])
        if shape is None or len(node.inputs) < FEWEST:
            continue
        if _roll_up_repeats(analysis, rewrite, node, node.attributes["axis"].value % len(shape)):
            continue
        if (found := framing(analysis, node)) is None:
            continue
        total = (analysis.sizes(found.cut.signal) or ())[found.cut.axis].traced
        if found.end <= total < found.end + found.hop:
            rewrite.use(RollUpFrames, node, found)
            after = f"frames of {found.cut.length}, every {found.hop}"
            before = f"{len(node.inputs)} Slices"
            rewrite.found("unrolled-frames", node, "framing was unrolled", before, after)
    return rewrite


def framing(analysis: ShapeAnalysis, concat: ir.Node) -> Framing | None:
    shape = analysis.sizes(concat.outputs[0])
    if not shape or len(concat.inputs) < FEWEST:
        return None
    stacked = concat.attributes.get_int("axis", 1) % len(shape)
    frames = [frame for value in concat.inputs if (frame := _frame(analysis, value, stacked))]
    if len(frames) < len(concat.inputs) or len({cut for cut, _ in frames}) > 1:
        return None
    cut, starts = frames[0][0], [start for _, start in frames]
    if (hop := starts[1]) < 1 or starts != [k * hop for k in range(len(starts))]:
        return None
    return Framing(cut, hop, stacked, starts[-1] + cut.length)


def _roll_up_repeats(analysis: ShapeAnalysis, rewrite: Rewrite, node: ir.Node, axis: int) -> bool:
    split = node.inputs[0].producer() if node.inputs[0] is not None else None
    if split is None or split.op_type != "Split" or len(split.outputs) < FEWEST:
        return False
    steps, times = len(split.outputs), len(node.inputs) // len(split.outputs)
    shape = analysis.sizes(split.inputs[0])
    if list(node.inputs) != [piece for piece in split.outputs for _ in range(times)] or not shape:
        return False
    if split.attributes.get_int("axis", 0) % len(shape) != axis or shape[axis].traced != steps:
        return False
    rewrite.use(RollUpRepeats, node, (ref(split.inputs[0]), axis, times))
    before, after = f"{steps} steps", f"each step {times} times"
    rewrite.found("unrolled-frames", node, "upsampling was unrolled", before, after)
    return True


def _frame(
    analysis: ShapeAnalysis, value: ir.Value | None, stacked: int
) -> tuple[FrameLayout, int] | None:
    node = value.producer() if value is not None else None
    if node is None or node.op_type != "Unsqueeze":
        return None
    kept = [lane.outputs[0] for lane in analysis.lanes[node]]
    if stacked in kept or len(kept) + 1 != len(analysis.sizes(value) or ()):
        return None
    order, node = tuple(range(len(kept))), node.inputs[0].producer() if node.inputs[0] else None
    if node is not None and node.op_type == "Transpose":
        lanes = sorted(analysis.lanes[node], key=lambda lane: lane.outputs[0])
        order = tuple(lane.inputs[0] for lane in lanes)
        node = node.inputs[0].producer() if node.inputs[0] else None
    if node is None or node.op_type != "Slice" or (node, 1) not in analysis.operands:
        return None
    starts, ends = (analysis.operands[node, index].stored for index in (1, 2))
    axes = set(range(len(kept))) - {lane.inputs[0] for lane in analysis.lanes[node]}
    signal, shape = node.inputs[0], analysis.sizes(node.outputs[0])
    if len(starts) != 1 or len(axes) != 1 or signal is None or shape is None:
        return None
    axis, start, end = axes.pop(), starts[0].number, ends[0].number
    if start is None or end is None:
        return None
    if shape[axis].evaluate(dict.fromkeys(shape[axis].symbols, LARGEST)) != end - start:
        return None
    return FrameLayout(signal, axis, end - start, order), start


PASS = Pass("unrolled-frames", plan)
