"""Framing that was unrolled into one Slice per frame, and upsampling into one Split per step.

Concat(Unsqueeze(x[0:512]), Unsqueeze(x[256:768]), ...)  ->  Gather(x, starts + Range(512))
Concat(x[0], x[0], x[1], x[1], ...)                      ->  Gather(x, Range(2*n) / 2)
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfix._analysis.trace import Trace
from onnxfix._plan.expr import Repair, call, const, ref, scalar

FEWEST = 3


@dataclass(frozen=True)
class Cut:
    """What all the frames have in common."""

    signal: ir.Value
    axis: int
    length: int
    order: tuple[int, ...]


def plan(trace: Trace) -> Repair:
    repair = Repair("framing")
    for node in trace.nodes:
        if node.op_type != "Concat" or len(node.inputs) < FEWEST:
            continue
        shape = trace.sizes(node.outputs[0])
        if shape is None:
            continue
        stacked = node.attributes["axis"].value % len(shape)
        if _roll_up_repeats(trace, repair, node, stacked):
            continue
        frames = [_frame(trace, value, stacked) for value in node.inputs]
        if None in frames or len({frame[0] for frame in frames if frame}) > 1:
            continue
        cut, starts = next(f[0] for f in frames if f), [frame[1] for frame in frames if frame]
        total, hop = (trace.sizes(cut.signal) or ())[cut.axis].traced, starts[1]
        if hop < 1 or starts != list(range(0, total - cut.length + 1, hop)):
            continue
        _roll_up(repair, node, cut, hop, stacked)
        before, after = f"{len(starts)} Slices", f"frames of {cut.length}, every {hop}"
        repair.found("unrolled-frames", node, "framing was unrolled", before, after)
    return repair


def _roll_up_repeats(trace: Trace, repair: Repair, node: ir.Node, axis: int) -> bool:
    split = node.inputs[0].producer() if node.inputs[0] is not None else None
    if split is None or split.op_type != "Split" or len(split.outputs) < FEWEST:
        return False
    steps, times = len(split.outputs), len(node.inputs) // len(split.outputs)
    shape = trace.sizes(split.inputs[0])
    if list(node.inputs) != [piece for piece in split.outputs for _ in range(times)] or not shape:
        return False
    if split.attributes.get_int("axis", 0) % len(shape) != axis or shape[axis].traced != steps:
        return False
    total = call("Gather", call("Shape", ref(split.inputs[0])), scalar(axis))
    counted = call("Range", scalar(0), call("Mul", total, scalar(times)), scalar(1))
    sources = call("Div", counted, scalar(times))
    repair.edit(node).results[0] = call("Gather", ref(split.inputs[0]), sources, axis=axis)
    before, after = f"{steps} steps", f"each step {times} times"
    repair.found("unrolled-frames", node, "upsampling was unrolled", before, after)
    return True


def _frame(trace: Trace, value: ir.Value | None, stacked: int) -> tuple[Cut, int] | None:
    node = value.producer() if value is not None else None
    if node is None or node.op_type != "Unsqueeze":
        return None
    kept = [lane.outputs[0] for lane in trace.lanes[node]]
    if stacked in kept or len(kept) + 1 != len(trace.sizes(value) or ()):
        return None
    order, node = tuple(range(len(kept))), node.inputs[0].producer() if node.inputs[0] else None
    if node is not None and node.op_type == "Transpose":
        lanes = sorted(trace.lanes[node], key=lambda lane: lane.outputs[0])
        order = tuple(lane.inputs[0] for lane in lanes)
        node = node.inputs[0].producer() if node.inputs[0] else None
    if node is None or node.op_type != "Slice" or (node, 1) not in trace.operands:
        return None
    starts, ends = (trace.operands[node, index].held for index in (1, 2))
    axes = set(range(len(kept))) - {lane.inputs[0] for lane in trace.lanes[node]}
    signal, shape = node.inputs[0], trace.sizes(node.outputs[0])
    if len(starts) != 1 or len(axes) != 1 or signal is None or shape is None:
        return None
    axis, start, end = axes.pop(), starts[0].number, ends[0].number
    if start is None or end is None or shape[axis].traced != end - start:
        return None
    return Cut(signal, axis, end - start, order), start


def _roll_up(repair: Repair, node: ir.Node, cut: Cut, hop: int, stacked: int) -> None:
    total = call("Gather", call("Shape", ref(cut.signal)), scalar(cut.axis))
    starts = call("Range", scalar(0), call("Sub", total, scalar(cut.length - 1)), scalar(hop))
    offsets = const(np.arange(cut.length), np.int64)
    indices = call("Add", call("Unsqueeze", starts, axes=[1]), offsets)
    frames = call("Gather", ref(cut.signal), indices, axis=cut.axis)
    order = [axis + (axis >= cut.axis) for axis in cut.order]
    order.insert(stacked, cut.axis)
    repair.edit(node).results[0] = (
        frames if order == sorted(order) else call("Transpose", frames, perm=order)
    )
