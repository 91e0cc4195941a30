"""Pads that may have been SAME padding, which is another at sizes with another remainder.

Conv(x, pads=[0,1], strides=2)  ->  Conv(x, auto_pad=SAME_UPPER), or a limit on the size
Conv(Pad(x, [0,1]), strides=2)  ->  the Pad gets SAME's formula, or the same limit
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from onnxfix._passes.base import Context, Pass
from onnxfix._results import listed
from onnxfix._rewrite.edits import Guard, Rewrite
from onnxfix._rewrite.expr import call, ref, sizes
from onnxfix._rewrite.pattern import Builder, PatternRule
from onnxfix._shapes.analysis import ShapeAnalysis, SizeOperand
from onnxfix._shapes.guesses import Choices
from onnxfix._shapes.ops.windows import (
    CONVOLUTIONS,
    POOLS,
    Window,
    is_dilated,
    is_same,
    windows_of,
)
from onnxfix._shapes.roles import behind
from onnxfix._shapes.site import Site
from onnxfix._sizes.algebra import Kind, Size
from onnxfix._sizes.dims import Dim

CODE = "same-padding"
CHOICES = ("limit", "explicit", "same")


@dataclass(frozen=True)
class FitsSame:
    """The pads of a node, with those of a Pad in front, are what SAME gives at the traced size."""

    windows: list[Window]
    choice: str | None  # None if nothing about this node raised the question
    has_pad: bool = False


class PadAsSame(PatternRule[None]):
    def pattern(self, op: Any, x: Any) -> Any:
        return getattr(op, self.op_type)(x, **self.root)

    def build(self, op: Builder, node: ir.Node, decision: None, /, **_: Any) -> Any:
        return op.like(node, {}, pads=None, auto_pad="SAME_UPPER")


def recognise(op: Site) -> bool:
    if op.node.op_type in (*CONVOLUTIONS, *POOLS) and not is_same(op):
        _question(op, windows_of(op))
    return False


def _question(op: Site, own: list[Window]) -> None:
    """Note whether the node's pads may be SAME, and if they are taken so, give it those shapes."""
    padding = _pad_in_front(op, len(own))
    windows = own if padding is None else _before_padding(op, own, padding)
    shown = _read(op, windows, padding.node if padding else None)
    if shown and _can_follow(op.node, windows, None):
        op.note(FitsSame(windows, "same"))
        op.assumed_attributes["auto_pad"] = "SAME_UPPER"
    if shown is not None or not _fits_same(op, windows, padding):
        return
    rounds_up = padding is not None and _rounds_up(op, padding.node, _strided(windows))
    tiles = op.node.op_type in POOLS and not any(w.after for w in _strided(windows))
    if tiles and not (rounds_up or _is_from_tensorflow(op)):
        return  # pools tile their map in any model
    choice = _choose(op, windows, padding, rounds_up)
    op.note(FitsSame(windows, choice, padding is not None))
    if choice == "same" and padding is None:
        op.assumed_attributes["auto_pad"] = "SAME_UPPER"
    elif choice == "same" and padding is not None:
        _pad_as_same(op, own, windows, padding)


def _pad_in_front(op: Site, spatial_axes: int) -> SizeOperand | None:
    source = op.node.inputs[0].producer() if op.node.inputs[0] is not None else None
    if source is None or source.op_type != "Pad":
        return None
    padding = op.analysis.operands.get((source, 1))
    return padding if padding and len(padding.stored) == 2 * (spatial_axes + 2) else None


def _is_from_tensorflow(op: Site) -> bool:
    return op.analysis.model.producer_name in ("tf2onnx", "keras2onnx")


def _is_same_upper(windows: list[Window]) -> bool:
    return all((w.before, w.after) == w.same_padding for w in windows)


def _fits_same(op: Site, windows: list[Window], padding: SizeOperand | None) -> bool:
    """Return whether the pads are numbers that SAME gives at the traced size of a strided axis."""
    strided = _strided(windows)
    if not strided or not all(s.recorded for w in strided for s in w.dim.size.symbols):
        return False
    if padding is not None and any(size.number is None for size in padding.stored):
        return False  # the graph works them out
    if padding is None and _is_from_tensorflow(op) and not op.attr("pads"):
        return False  # tf2onnx writes `pads` for SAME, and leaves the attribute out for VALID
    return _is_same_upper(windows) or all((w.after, w.before) == w.same_padding for w in windows)


def _choose(
    op: Site, windows: list[Window], padding: SizeOperand | None, rounds_up: bool
) -> str | None:
    """Return the reading, or None if nothing about this node raises the question."""
    strided, converted = _strided(windows), _is_from_tensorflow(op)
    is_uneven = any(w.before != w.after for w in strided)
    if not (converted or rounds_up or is_uneven or op.choices.answer(CODE, op.node)):
        return None
    # Images are often padded explicitly in just this way. Sequences are not.
    likely = rounds_up or (converted and padding is None and len(strided) == 1)
    possible = _is_same_upper(windows) and _can_follow(op.node, windows, padding)
    return _ask(op.choices, op.node, "same" if likely and possible else "limit", possible)


def _strided(windows: list[Window]) -> list[Window]:
    return [w for w in windows if w.stride > 1 and w.span != 1 and not w.dim.static]


def _can_follow(node: ir.Node, windows: list[Window], padding: SizeOperand | None) -> bool:
    """Whether SAME can be written for the node. A Pad that others share cannot change for it."""
    if padding is not None:
        return len(padding.node.outputs[0].uses()) == 1
    return node.op_type == "Conv" or _takes_auto_pad(node, windows)


def _takes_auto_pad(node: ir.Node, windows: list[Window]) -> bool:
    """The runtime rejects SAME with a dilation, and shifts a window that is short of its stride."""
    return not is_dilated(node) and all(w.stride <= w.span.traced + 1 for w in windows)


def _ask(choices: Choices, node: ir.Node, default: str, can_follow: bool = True) -> str:
    message = "the pads may have been SAME padding, which differs at sizes with another remainder"
    return choices.ask(CODE, node, message, CHOICES[: 2 + can_follow], default=default)


def _before_padding(op: Site, own: list[Window], padding: SizeOperand) -> list[Window]:
    """The windows as if the node itself did what the Pad in front of it does."""
    pads = [size.traced for size in padding.stored]
    befores, afters = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    dims = op.analysis.used_shape(padding.node, 0) or ()
    return [
        replace(w, dim=dim, before=w.before + before, after=w.after + after)
        for w, dim, before, after in zip(own, dims[2:], befores[2:], afters[2:], strict=True)
    ]


def _rounds_up(op: Site, pad: ir.Node, strided: list[Window]) -> bool:
    """Whether the pads come from `Ceil(size / stride)`, with the quotient folded to a number."""
    quotients = {window.dim.traced / window.stride for window in strided}
    values = (op.analysis.operand(*use).value for use in behind(pad, 1) if use[0].op_type == "Ceil")
    return any(value is not None and {*value.ravel().tolist()} <= quotients for value in values)


def _pad_as_same(op: Site, own: list[Window], windows: list[Window], padding: SizeOperand) -> None:
    """Give the Pad in front of the node SAME's amounts, and its output the shape that follows."""
    result = op.analysis.tensors[padding.node.outputs[0]]
    dims = list(result.shape or ())
    for axis, (kept, window) in enumerate(zip(own, windows, strict=True), 2):
        before, after = window.same_padding_at(window.dim.size)
        padding.required[axis] = before - kept.before
        padding.required[axis + len(dims)] = after - kept.after
        dims[axis] = Dim(window.dim.size + before + after - kept.before - kept.after)
    result.shape = tuple(dims)


def _read(op: Site, windows: list[Window], pad: ir.Node | None) -> bool | None:
    """Whether the node's own pads are SAME, if the other exports show that."""
    others, lengths = op.analysis.others, [op.solver.size(window.dim.size) for window in windows]
    if pad is not None and others.moved(pad, 1):
        return False  # the Pad gets a formula
    pads, own = others.attributes(op.node, "pads"), list(op.attr("pads") or ())
    if not pads or any(size.has(Kind.MAYBE_BAKED, Kind.OPAQUE, Kind.DATA) for size in lengths):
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
            replace(w, dim=Dim.of(s.evaluate(at))) for w, s in zip(windows, lengths, strict=True)
        )
        same = [
            n for side in zip(*(window.same_padding for window in there), strict=True) for n in side
        ]
        if same != (found or [0] * len(same)):
            return False
    return True if any(found != stated[0][1] for _, found in stated) else None


def plan(context: Context) -> Rewrite:
    rewrite, analysis = Rewrite(), context.analysis
    facts = analysis.facts(FitsSame)
    # Where some pads may be SAME, so may those that came out even.
    in_doubt = any(fact.choice in ("same", "limit") for fact in facts.values())
    for node, fact in facts.items():
        choice = fact.choice or (in_doubt and _ask(context.choices, node, "limit"))
        if choice == "same" and not fact.has_pad:
            _restore(analysis, rewrite, node, fact.windows)
        if choice != "limit":
            continue
        for window in _strided(fact.windows):
            size, stride = analysis.solver.size(window.dim.size), window.stride
            if size.has(Kind.FREE):
                rule = f"({size}) % {stride} == {size.traced % stride}"
                rewrite.guards.append(
                    Guard(size % stride, Size.of(size.traced % stride), True, rule)
                )
    return rewrite


def _restore(
    analysis: ShapeAnalysis, rewrite: Rewrite, node: ir.Node, windows: list[Window]
) -> None:
    pads, after = listed(node.attributes.get_ints("pads", ())), "SAME_UPPER"
    if _takes_auto_pad(node, windows):
        rewrite.use(PadAsSame, node, None)
    else:
        amounts = [
            window.same_padding_at(analysis.solver.size(window.dim.size)) for window in windows
        ]
        entries = [entry for side in zip(*amounts, strict=True) for entry in (0, 0, *side)]
        edit, after = rewrite.edit(node), "a Pad"
        edit.operands[0] = call("Pad", ref(node.inputs[0]), sizes(entries))
        edit.attributes["pads"] = None
    rewrite.found(CODE, node, "SAME padding was exported as fixed pads", pads, after)


PASS = Pass(CODE, plan, recognise=recognise)
