"""Pads that may have been SAME padding, which is another at sizes with another remainder.

Conv(x, pads=[0,1], strides=2)  ->  Conv(x, auto_pad=SAME_UPPER), or a limit on the size
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from onnxfix._passes.base import Context, Pass
from onnxfix._results import listed
from onnxfix._rewrite.edits import Guard, Rewrite
from onnxfix._rewrite.pattern import Builder, PatternRule
from onnxfix._shapes.analysis import ShapeAnalysis
from onnxfix._shapes.ops.windows import CONVOLUTIONS, POOLS, Sliding, Window, is_same, windows_of
from onnxfix._shapes.site import Site
from onnxfix._sizes.algebra import Kind, Size
from onnxfix._sizes.dims import Dim

CODE = "same-padding"


@dataclass(frozen=True)
class MaybeSame:
    """The strided windows of a node, and whether their pads are taken as SAME or as a limit."""

    windows: list[Window]
    same: bool


class PadAsSame(PatternRule[None]):
    def pattern(self, op: Any, x: Any) -> Any:
        return getattr(op, self.op_type)(x, **self.root)

    def build(self, op: Builder, node: ir.Node, decision: None, /, **_: Any) -> Any:
        return op.like(node, {}, pads=None, auto_pad="SAME_UPPER")


def recognise(op: Site) -> bool:
    if op.node.op_type in (*CONVOLUTIONS, *POOLS) and not is_same(op):
        _question(op, windows_of(op))
    return False


def _question(op: Site, windows: list[Window]) -> None:
    source = op.node.inputs[0].producer() if op.node.inputs[0] is not None else None
    padding = op.analysis.operands.get((source, 1)) if source and source.op_type == "Pad" else None
    if source is not None and padding is not None and len(padding.stored) == 2 * len(windows) + 4:
        pads = [size.traced for size in padding.stored]
        dims = op.analysis.used_shape(source, 0) or ()
        windows = [
            replace(w, dim=dim, before=w.before + before, after=w.after + after)
            for w, dim, before, after in zip(
                windows, dims[2:], pads[2:], pads[len(windows) + 4 :], strict=False
            )
        ]
    if (same := _read(op, windows, source if padding is not None else None)) is not None:
        if same:
            op.note(MaybeSame(windows, same=True))
            op.assumed_attributes["auto_pad"] = "SAME_UPPER"
        return
    # tf2onnx writes `pads` for SAME, and leaves the attribute out for VALID.
    converted = op.analysis.model.producer_name in ("tf2onnx", "keras2onnx") and op.attr("pads")
    strided = [w for w in windows if w.stride > 1 and w.span != 1 and not w.dim.static]
    if not strided or not (converted or any(w.before != w.after for w in strided)):
        return
    if any((w.before, w.after) != w.same_padding for w in windows):
        return
    if not all(symbol.recorded for w in strided for symbol in w.dim.size.symbols):
        return
    options = ["limit", "explicit", *(["same"] if padding is None else [])]
    # Images are often padded explicitly in just this way. Sequences are not.
    default = "same" if converted and padding is None and len(strided) == 1 else "limit"
    message = "the pads may have been SAME padding, which differs at sizes with another remainder"
    choice = op.choices.ask(CODE, op.node, message, options, default=default)
    if choice != "explicit":
        op.note(MaybeSame(strided, same=choice == "same"))
    if choice == "same":
        op.assumed_attributes["auto_pad"] = "SAME_UPPER"


def _read(op: Site, windows: list[Window], pad: ir.Node | None) -> bool | None:
    """Whether the node's own pads are SAME, if the other exports show that."""
    others, sizes = op.analysis.others, [op.solver.size(window.dim.size) for window in windows]
    if pad is not None and others.moved(pad, 1):
        return False  # the Pad gets a formula
    pads, own = others.attributes(op.node, "pads"), list(op.attr("pads") or ())
    if not pads or any(size.has(Kind.MAYBE_BAKED, Kind.OPAQUE, Kind.DATA) for size in sizes):
        return None
    if not any(window.stride > 1 for window in windows):
        return None
    stated = [(at, list(found or ())) for at, found in [({}, own), *pads]]
    if pad is not None:
        stated = [
            (at, [*(w.before for w in windows), *(w.after for w in windows)]) for at, _ in stated
        ]
    for at, found in stated:
        there = (
            replace(w, dim=Dim.of(s.evaluate(at))) for w, s in zip(windows, sizes, strict=True)
        )
        same = [
            n for side in zip(*(window.same_padding for window in there), strict=True) for n in side
        ]
        if same != (found or [0] * len(same)):
            return False
    return True if any(found != stated[0][1] for _, found in stated) else None


def plan(context: Context) -> Rewrite:
    rewrite, analysis = Rewrite(), context.analysis
    for node, fact in analysis.facts(MaybeSame).items():
        if fact.same:
            rewrite.use(PadAsSame, node, None)
            pads = listed(node.attributes.get_ints("pads", ()))
            rewrite.found(CODE, node, "SAME padding became numbers", pads, "SAME_UPPER")
            continue
        for window in fact.windows:
            size, stride = analysis.solver.size(window.dim.size), window.stride
            if size.has(Kind.FREE):
                rule = f"({size}) % {stride} == {size.traced % stride}"
                rewrite.guards.append(
                    Guard(size % stride, Size.of(size.traced % stride), True, rule)
                )
    return rewrite


def doubtful_sizes(analysis: ShapeAnalysis) -> Iterator[tuple[Size, int]]:
    """The sizes that are strided after padding which may depend on their remainder, and the stride.

    Such padding is a Pad in front of the node, or pads that are those of SAME at the traced size.
    """
    for node, fact in analysis.facts(Sliding).items():
        source = node.inputs[0].producer() if node.inputs[0] is not None else None
        before = analysis.sizes(source.inputs[0]) if source and source.op_type == "Pad" else None
        for axis, window in enumerate(fact.windows, 2):
            size, pads = window.dim.size, (window.before, window.after)
            known = all(symbol.recorded for symbol in size.symbols)
            as_same = any(pads) and pads == window.same_padding if known else len(set(pads)) > 1
            if window.stride > 1 and (before or as_same):
                yield before[axis] if before else size, window.stride


PASS = Pass(CODE, plan, recognise=recognise)
