"""Pools and pads whose attributes were worked out from the traced size.

AveragePool(x[N,C,7,7], kernel=7)  ->  GlobalAveragePool(x)
Conv(x, pads=[0,1], strides=2)     ->  Conv(x, auto_pad=SAME_UPPER), or a limit on the size
"""

from __future__ import annotations

import onnx_ir as ir

from onnxfix._analysis.rules.windows import Window
from onnxfix._analysis.sizes import Kind, Size
from onnxfix._analysis.trace import Trace
from onnxfix._findings import Choices, listed
from onnxfix._plan.expr import Repair, call, ref, reshape
from onnxfix._plan.guards import Guard

RESIZED_WITHIN = 8  # nodes between a pool and a Resize that undoes it


def plan(trace: Trace, choices: Choices) -> tuple[Repair, list[Guard]]:
    repair, guards = Repair("pools"), []
    for node, axes in trace.noted("global-pool").items():
        edit = repair.edit(node)
        edit.attributes = dict.fromkeys(node.attributes)
        edit.op_type = f"Global{node.op_type}"
        if len(axes) < len(node.attributes["kernel_shape"].value):
            edit.op_type = _reduction(node)
            edit.attributes["axes"] = [axis + 2 for axis in axes]
        kernel = listed(node.attributes["kernel_shape"].value)
        repair.found("whole-map-pool", node, "the kernel is the traced size", kernel, edit.op_type)
    for node in trace.noted("same"):
        repair.edit(node).attributes = {"pads": None, "auto_pad": "SAME_UPPER"}
        pads = listed(node.attributes["pads"].value)
        repair.found("same-padding", node, "SAME padding became numbers", pads, "SAME_UPPER")
    for windows in trace.noted("same-limit").values():
        for window in windows:
            size, stride = trace.solver.size(window.dim.size), window.stride
            rule = f"({size}) % {stride} == {size.traced % stride}"
            guards += [Guard((size - size.traced) % stride, rule)] if size.has(Kind.FREE) else []
    for node, windows in trace.noted("pool").items():
        if _may_be_adaptive(trace, node, windows):
            message = "a pool whose result is resized back may have been adaptive"
            if choices.ask("adaptive-pool", node, message, ["window", "adaptive"]) == "adaptive":
                _make_adaptive(trace, repair, node, windows)
    return repair, guards


def _reduction(node: ir.Node) -> str:
    return "ReduceMax" if node.op_type == "MaxPool" else "ReduceMean"


def _may_be_adaptive(trace: Trace, node: ir.Node, windows: list[Window]) -> bool:
    free = [w for w in windows if trace.solver.size(w.dim.size).has(Kind.FREE)]
    if not any(w.stride > 2 and all(s.recorded for s in w.dim.size.symbols) for w in free):
        return False
    if any(w.span != w.stride or w.before or w.after or w.dim.traced % w.stride for w in windows):
        return False
    frontier = {node}
    for _ in range(RESIZED_WITHIN):
        frontier = {user for n in frontier for user in n.successors()}
        if any((user, 3) in trace.operands and user.op_type == "Resize" for user in frontier):
            return True
    return False


def _make_adaptive(trace: Trace, repair: Repair, node: ir.Node, windows: list[Window]) -> None:
    """Pool to a fixed number of cells. The input must then be a multiple of that number."""
    shape = trace.sizes(node.inputs[0]) or ()
    cells = [window.dim.traced // window.stride for window in windows]
    blocks: list[Size | int] = list(shape[:2])
    for size, count in zip(shape[2:], cells, strict=True):
        blocks += [count, size // count]
    axes = list(range(3, len(blocks), 2))
    split = reshape(ref(node.inputs[0]), blocks)
    repair.edit(node).results[0] = call(_reduction(node), split, axes=axes, keepdims=0)
    kernel = listed(window.stride for window in windows)
    repair.found("adaptive-pool", node, "an adaptive pool became a kernel", kernel, listed(cells))
