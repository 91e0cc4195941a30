"""A pool whose kernel is the traced size of its map.

AveragePool(x[N,C,7,7], kernel=7)  ->  GlobalAveragePool(x)
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from onnxfix._passes.base import Context, Pass
from onnxfix._results import listed
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.pattern import Builder, PatternRule
from onnxfix._shapes.analysis import How
from onnxfix._shapes.ops.windows import (
    Sliding,
    Window,
    is_dilated,
    is_same,
    pooled,
    slide,
    windows_of,
)
from onnxfix._shapes.site import Site
from onnxfix._sizes.algebra import Kind
from onnxfix._sizes.dims import Dim


@dataclass(frozen=True)
class WholeMap:
    """The axes of the map that a pool is to cover at any size."""

    axes: list[int]


class PoolEverything(PatternRule[tuple[str, list[int] | None]]):
    def pattern(self, op: Any, x: Any) -> Any:
        return getattr(op, self.op_type)(x, **self.root)

    def build(
        self, op: Builder, node: ir.Node, pool: tuple[str, list[int] | None], /, **matched: Any
    ) -> Any:
        op_type, axes = pool
        return op.node(op_type, matched["x"], axes=axes)


def reduction_of(pool: ir.Node) -> str:
    return "ReduceMax" if pool.op_type == "MaxPool" else "ReduceMean"


def recognise(op: Site) -> bool:
    if op.node.op_type not in ("MaxPool", "AveragePool") or op.node.domain or len(op.results) > 1:
        return False
    windows = windows_of(op)
    if is_same(op) or is_dilated(op.node) or not (covered := _covered(op, windows)):
        return False
    op.note(WholeMap(covered))
    op.across((windows[axis].dim for axis in covered), How.MEAN)
    pooled(op, [Dim.of(1) if a in covered else slide(op, w) for a, w in enumerate(windows)])
    return True


def _covered(op: Site, windows: list[Window]) -> list[int]:
    """Return the axes that the kernel covers entirely, if it was meant to at any size."""
    covered = [axis for axis, window in enumerate(windows) if _spans_its_axis(window)]
    free = [windows[axis] for axis in covered if windows[axis].dim.size.has(Kind.FREE)]
    if not free or not all(symbol.recorded for w in free for symbol in w.dim.size.symbols):
        return []
    if any(a not in covered and (w.span != 1 or w.stride != 1) for a, w in enumerate(windows)):
        return []
    is_global = _is_global_in_the_exports(op, windows, covered)
    if is_global is None:
        is_global = _ask_if_global(op, windows, free)
    return covered if is_global else []


def _spans_its_axis(window: Window) -> bool:
    is_unpadded = window.before == window.after == 0
    return window.span.traced >= window.dim.traced and window.span != 1 and is_unpadded


def _is_global_in_the_exports(op: Site, windows: list[Window], covered: list[int]) -> bool | None:
    """Return whether the kernel follows the map there, or None if no export has another size."""
    kernels = op.analysis.others.attributes(op.node, "kernel_shape")
    sizes = {axis: windows[axis].dim.size for axis in covered}
    if not kernels or not any(
        s.has(Kind.FREE) and op.analysis.others.tell(s) for s in sizes.values()
    ):
        return None
    return all(
        kernel[a] == size.evaluate(at) for at, kernel in kernels for a, size in sizes.items()
    )


def _ask_if_global(op: Site, windows: list[Window], free: list[Window]) -> bool:
    # A small kernel may be one more step of downsampling that happened to end at 1.
    is_small = all(w.span.traced <= 3 and w.stride > 1 for w in free)
    spans = [w.span for w in windows]
    recurs = any(
        other.op_type == op.node.op_type and [w.span for w in fact.windows] == spans
        for other, fact in op.analysis.facts(Sliding).items()
    )
    choice = op.choices.ask(
        "whole-map-pool",
        op.node,
        f"the kernel covers all of {' and '.join(str(w.dim.size) for w in free)}",
        ["global", "window"],
        default="global" if not is_small else "window" if recurs else None,
    )
    return choice == "global"


def plan(context: Context) -> Rewrite:
    rewrite = Rewrite()
    for node, fact in context.analysis.facts(WholeMap).items():
        kernel = node.attributes["kernel_shape"].value
        everything = len(fact.axes) == len(kernel)
        op_type = f"Global{node.op_type}" if everything else reduction_of(node)
        rewrite.use(
            PoolEverything, node, (op_type, None if everything else [a + 2 for a in fact.axes])
        )
        message = "the kernel is as large as the traced input, so this is a global pool"
        rewrite.found("whole-map-pool", node, message, listed(kernel), op_type)
    return rewrite


PASS = Pass("whole-map-pool", plan, recognise=recognise)
