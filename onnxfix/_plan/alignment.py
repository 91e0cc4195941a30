"""Operands whose rank is wrong.

Add(x[N,3,H,W], bias[3])  ->  Add(x, Unsqueeze(bias, [0, 2, 3]))
STFT(signal[N,T])         ->  STFT(Unsqueeze(signal, [2]))
Squeeze(x[N,1,5])         ->  Squeeze(x, [1])
"""

from __future__ import annotations

import onnx_ir as ir

from onnxfix._analysis.trace import Trace
from onnxfix._findings import Choices, listed
from onnxfix._plan.expr import Repair, call, ref


def realign(trace: Trace, choices: Choices) -> Repair:
    repair = Repair("realign")
    for (node, index), placements in trace.misaligned.items():
        shape, result = trace.sizes(node.inputs[index]) or (), trace.sizes(node.outputs[0]) or ()
        axes = placements[0]
        if len(placements) > 1:
            names = [
                "axis" + "+".join(str(a) for a, size in zip(p, shape, strict=True) if size != 1)
                for p in placements
            ]
            message = f"an operand of shape {listed(shape)} fits several axes of {listed(result)}"
            axes = placements[names.index(choices.ask("ambiguous-axis", node, message, names))]
        added = [axis for axis in range(len(result)) if axis not in axes]
        repair.edit(node).operands[index] = call("Unsqueeze", ref(node.inputs[index]), axes=added)
        placed = [shape[axes.index(a)] if a in axes else 1 for a in range(len(result))]
        message = f"an operand is aligned with the wrong axis of {listed(result)}"
        repair.found("misaligned-operand", node, message, listed(shape), listed(placed))
    return repair


def legacy_broadcasts(trace: Trace) -> Repair:
    """Before opset 7, `axis` said where the second operand goes."""
    repair = Repair("legacy-broadcast")
    for node in trace.nodes:
        if "broadcast" not in node.attributes or node.domain:
            continue
        edit = repair.edit(node)
        edit.attributes = {"broadcast": None, "axis": None}
        if "axis" not in node.attributes:
            continue
        first, second = (trace.sizes(value) for value in node.inputs)
        if first is None or second is None:
            continue
        end = node.attributes["axis"].value % len(first) + len(second)
        if added := list(range(len(second), len(second) + len(first) - end)):
            edit.operands[1] = call("Unsqueeze", ref(node.inputs[1]), axes=added)
            placed = listed([*second, *[1] * len(added)])
            message = "the operand is placed by `axis`, which the runtime no longer takes"
            repair.found("misaligned-operand", node, message, listed(second), placed)
    return repair


def signals(trace: Trace) -> Repair:
    repair = Repair("signal-rank")
    for node in trace.noted("flat-signal"):
        shape = trace.sizes(node.inputs[0]) or ()
        repair.edit(node).operands[0] = call("Unsqueeze", ref(node.inputs[0]), axes=[2])
        message = "STFT is given a signal of rank 2, which the checker rejects"
        repair.found("signal-rank", node, message, listed(shape), listed([*shape, 1]))
    return repair


def squeezes(trace: Trace) -> Repair:
    repair = Repair("squeeze")
    for node, axes in trace.noted("bare-squeeze").items():
        if any(not dim.static for dim in trace.shape(node.inputs[0]) or ()):
            name_axes(repair, node, axes)
    return repair


def name_axes(repair: Repair, node: ir.Node, axes: list[int]) -> None:
    edit = repair.edit(node)
    edit.operands[1] = None
    edit.attributes["axes"] = axes or None
    edit.op_type = "Squeeze" if axes else "Identity"
    message = "Squeeze names no axes, so it drops a free axis whenever that is 1"
    repair.found("bare-squeeze", node, message, after=f"axes {listed(axes)}")
