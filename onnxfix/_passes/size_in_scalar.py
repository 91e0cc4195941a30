"""Scalars that hold a traced size.

Div(ReduceSum(x[N,12], 1), 12.0)  ->  Div(ReduceSum(x, 1), Cast(seq))

A match counts only near a sum over that axis, or on positions along it. Elsewhere it is chance.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnxfix._families import CARRIERS, MIXERS, REDUCTIONS
from onnxfix._findings import Choices
from onnxfix._graphs import key
from onnxfix._passes.base import Context, Pass
from onnxfix._passes.folded_constant import Ramps
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.expr import (
    Expr,
    call,
    cast,
    const,
    scalar,
)
from onnxfix._shapes.analysis import How, Origin, ShapeAnalysis
from onnxfix._shapes.indices import strides
from onnxfix._sizes.algebra import Kind, Size, product

# How many nodes a mark travels. CUT marks a stride, by which a flat position is cut into two.
REACH = {How.SUM: 6, How.MEAN: 4, How.DOT: 4, How.POSITION: 12, How.CUT: 6}
PASSES_THROUGH = CARRIERS | MIXERS | set(REDUCTIONS)


@dataclass(frozen=True)
class Mark:
    """A value scales with `size`, or holds positions up to it."""

    size: Size
    how: How
    rivalled: bool = False  # a fixed axis of the same length was summed over as well


@dataclass(frozen=True)
class Form:
    """`factor * (top / bottom) ** power`, and whether a match is taken without asking."""

    top: Size
    bottom: Size
    sure: bool
    power: float = 1
    factor: float = 1

    @property
    def traced(self) -> float:
        ratio = self.top.traced / self.bottom.traced if self.bottom.traced else 0
        return float(self.factor * ratio**self.power)

    def inverse(self) -> Form:
        return Form(self.bottom, self.top, self.sure, self.power, 1 / self.factor)

    def __str__(self) -> str:
        text = str(self.top) if self.bottom == 1 else f"({self.top})/({self.bottom})"
        text = text if self.power == 1 else f"sqrt({text})"
        return text if self.factor == 1 else f"{self.factor:g}*({text})"

    def expr(self, dtype: np.dtype) -> Expr:
        if self.bottom == 1 and self.power == self.factor == 1:
            return scalar(self.top, dtype)
        work = np.promote_types(dtype, np.float32)
        value = call("Div", scalar(self.top, work), scalar(self.bottom, work))
        value = value if self.power == 1 else call("Sqrt", value)
        value = value if self.factor == 1 else call("Mul", value, const(self.factor, work))
        return cast(value, work, dtype)


def plan(context: Context) -> Rewrite:
    rewrite, analysis, choices = Rewrite(), context.analysis, context.choices
    sources, ramps = _sources(analysis), analysis.facts(Ramps)
    marks: dict[ir.Value, dict[Mark, int]] = {}
    for node in analysis.nodes:
        counted = ramps[node].lengths if node in ramps else ()
        own = dict.fromkeys((Mark(size, How.POSITION) for size in counted), REACH[How.POSITION])
        if node.op_type in PASSES_THROUGH:
            for value in node.inputs if node.op_type in MIXERS else node.inputs[:1]:
                for mark, reach in marks.get(value, {}).items() if value is not None else ():
                    own[mark] = max(own.get(mark, 0), reach - 1)
        count = _count(analysis, node)
        own = {
            replace(mark, rivalled=True) if count == mark.size.traced else mark: reach
            for mark, reach in own.items()
            if reach > 0
        }
        fresh = sources.get(node, [])
        ahead = [
            m for u in node.outputs[0].uses() for m in sources.get(u.node, ()) if m.how == How.SUM
        ]
        if own or ahead:
            _examine(analysis, choices, rewrite, node, list(own), ahead)
        if key(node) in rewrite.edits and node.op_type == "Div":  # a sum is divided only once
            own = {mark: reach for mark, reach in own.items() if mark.how != How.SUM}
        sums = [m.size for m in own if m.how == How.SUM and m not in fresh]
        fresh = fresh + [Mark(m.size * s, How.SUM) for m in fresh if m.how == How.SUM for s in sums]
        if own or fresh:
            # Only the indices of a TopK are positions.
            for value in node.outputs[1:] if node.op_type == "TopK" else node.outputs:
                marks[value] = own | {mark: REACH[mark.how] for mark in fresh}
    return rewrite


def _count(analysis: ShapeAnalysis, node: ir.Node) -> Size | None:
    """How many elements a reduction combines."""
    if node.op_type not in REDUCTIONS:
        return None
    before, after = analysis.sizes(node.inputs[0]), analysis.sizes(node.outputs[0])
    return None if before is None or after is None else product(before).divide(product(after))


def _sources(analysis: ShapeAnalysis) -> dict[ir.Node, list[Mark]]:
    found: dict[ir.Node, list[Mark]] = {}
    for across in analysis.across:
        dim, node = analysis.solver.structured(across.dim), across.node
        if across.how not in REACH or across.how is How.CUT or not dim.size.has(Kind.FREE):
            continue
        marks = found.setdefault(node, [])
        marks += [Mark(size, How.CUT) for size in strides(dim) if across.how == How.POSITION]
        marks.append(Mark(dim.size, across.how))
        after = analysis.sizes(node.outputs[0])
        if (count := _count(analysis, node)) is not None:
            marks.insert(0, Mark(count, across.how))
        elif across.how == How.DOT and after is not None and len(after) > 1:
            marks.append(Mark(dim.size * after[-1], How.DOT))  # a Gram matrix, over C*H*W
    for node in analysis.nodes:
        length = analysis.sizes(node.outputs[0]) if node.op_type == "Range" else None
        if length and length[0].has(Kind.FREE):
            found[node] = [Mark(length[0], How.POSITION)]
    return {
        node: [m for m in dict.fromkeys(marks) if all(s.recorded for s in m.size.symbols)]
        for node, marks in found.items()
    }


def _factors(analysis: ShapeAnalysis, mark: Mark) -> Iterator[Form]:
    """What a marked value may be multiplied by, the likeliest first."""
    one, size, count = Size.of(1), mark.size, mark.size.traced
    if mark.how in (How.SUM, How.CUT) or (mark.how == How.DOT and count > 2):
        yield Form(one, size, sure=not mark.rivalled and (mark.how != How.DOT or count > 4))
    if mark.how == How.MEAN and count > 2:
        yield Form(size, size - 1, sure=count > 3)
        yield Form(size, one, sure=False)
    if mark.how in (How.SUM, How.MEAN, How.DOT) and count > 3:
        yield Form(one, size - 1, sure=mark.how == How.SUM)
    if mark.how in (How.SUM, How.DOT) and count > 2:
        yield Form(one, size, sure=False, power=0.5)
    if mark.how == How.POSITION:
        for extent in _extents(analysis, mark):
            forms = (Form(one, extent, False, factor=factor) for factor in (1, 2))
            yield from (form for form in forms if 0 < form.traced < 0.5)


def _extents(analysis: ShapeAnalysis, mark: Mark) -> list[Size]:
    """The sizes that positions are measured against: their own axis, and the input's."""
    inputs = [Size.of(symbol) for symbol in mark.size.symbols]
    return [size - less for size in dict.fromkeys([mark.size, *inputs]) for less in (0, 1)]


def _examine(
    analysis: ShapeAnalysis,
    choices: Choices,
    rewrite: Rewrite,
    node: ir.Node,
    marks: list[Mark],
    ahead: list[Mark],
) -> None:
    kind = node.op_type
    for index, value in enumerate(node.inputs):
        tensor = analysis.tensors[value] if value is not None else None
        array = tensor.value if tensor and tensor.origin is Origin.CONSTANT else None
        if array is None or not array.size or (array != array.flat[0]).any():
            continue
        forms = [replace(f, sure=False) for m in ahead for f in _factors(analysis, m) if f.sure]
        forms += [form for mark in marks for form in _factors(analysis, mark)]
        if kind in ("Div", "Mod") and index == 1:
            forms = [form.inverse() for form in forms]
        elif kind in ("Add", "Sub", "Min", "Clip"):
            extents = (e for m in marks if m.how == How.POSITION for e in _extents(analysis, m))
            forms = [Form(extent, Size.of(1), False) for extent in extents if extent.traced > 3]
        elif kind != "Mul":
            return
        slack = 2e-3 if array.dtype == np.float16 else 1e-6
        number = float(array.flat[0])
        matches = {str(f): f for f in forms if math.isclose(f.traced, number, rel_tol=slack)}
        if not matches or number == 1:
            continue
        sure = [
            name
            for name, form in matches.items()
            if form.sure or _is_unbiasing(analysis, node, form)
        ]
        message = f"the scalar {number:g} equals {' and '.join(matches)} at the traced size"
        default = sure[0] if len(sure) == 1 else None
        choice = choices.ask("size-in-scalar", node, message, [*matches, "fixed"], default=default)
        if choice != "fixed":
            expr = matches[choice].expr(array.dtype)
            widened = call("Unsqueeze", expr, axes=list(range(array.ndim))) if array.ndim else expr
            rewrite.edit(node).operands[index] = widened
            rewrite.found("size-in-scalar", node, "a scalar holds the traced size", number, choice)


def _is_unbiasing(analysis: ShapeAnalysis, node: ir.Node, form: Form) -> bool:
    """Whether the node is one half of `mean * n / (n - 1)`."""
    if form.bottom != 1 or node.op_type not in ("Mul", "Div"):
        return False
    scales = node.op_type == "Mul"
    kind, number = ("Div", form.traced - 1) if scales else ("Mul", form.traced + 1)
    return any(
        (value := analysis.operand(other, index).value) is not None
        and bool(np.all(value == number))
        for other in (node.successors() if scales else node.predecessors())
        if other.op_type == kind
        for index in (0, 1)
    )


PASS = Pass("size-in-scalar", plan)
