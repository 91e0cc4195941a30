"""A Reshape whose target holds a traced size.

Reshape(x, [1, 64, 8])  ->  Reshape(x, Concat(batch, height*width, [8]))
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from onnxfix._passes.base import Context, Pass
from onnxfix._results import listed
from onnxfix._rewrite.edits import Guard, Rewrite
from onnxfix._rewrite.expr import sizes, taking_zeros
from onnxfix._rewrite.pattern import Builder, PatternRule
from onnxfix._shapes.analysis import ShapeAnalysis
from onnxfix._shapes.indices import caches
from onnxfix._sizes.algebra import Kind, Size, product


class BakedReshape(PatternRule[Sequence[Size]]):
    def pattern(self, op: Any, x: Any, target: Any) -> Any:
        return op.Reshape(x, target, **self.root)

    def build(self, op: Builder, node: ir.Node, required: Sequence[Size], /, **matched: Any) -> Any:
        # -1 serves for one size that cannot be read anywhere.
        target = (-1 if _is_unreadable(size) else size for size in required)
        return op.Reshape(
            matched["x"], sizes(target), **{**node.attributes, **taking_zeros(required)}
        )


class OneRowView(PatternRule[Sequence[Size]]):
    """A Flatten, Squeeze or Unsqueeze that cannot take the batch where it has to go."""

    def pattern(self, op: Any, x: Any) -> Any:
        return getattr(op, self.op_type)(x, **self.root)

    def build(self, op: Builder, node: ir.Node, required: Sequence[Size], /, **matched: Any) -> Any:
        return op.Reshape(matched["x"], sizes(required), **taking_zeros(required))


def plan(context: Context) -> Rewrite:
    rewrite, analysis = Rewrite(), context.analysis
    for operand in analysis.operands.values():
        if operand.node.op_type == "Reshape":
            source = [dim.size for dim in analysis.used_shape(operand.node, 0) or ()]
            required = [analysis.solver.size(entry) for entry in operand.required]
            retarget(rewrite, analysis, operand.node, source, required)
    return rewrite


def retarget(
    rewrite: Rewrite,
    analysis: ShapeAnalysis,
    node: ir.Node,
    source: Sequence[Size],
    required: Sequence[Size],
    report: bool = True,
) -> None:
    """Make a view of `source` give the shape `required`, unless it does already."""
    if (operand := analysis.operands.get((node, 1))) is not None:
        stored = [analysis.solver.size(entry) for entry in operand.stored]
        if not _spells(stored, required, source):
            rewrite.use(BakedReshape, node, _safe_when_empty(analysis, source, required))
            rewrite.guards += _guards_beside_data(source, required)
            if report:
                message = "Reshape holds the traced size"
                rewrite.found("baked-reshape", node, message, listed(stored), listed(required))
        return
    axis = node.attributes.get_int("axis", 1)
    if node.op_type != "Flatten" or [product(source[:axis]), product(source[axis:])] != [*required]:
        rewrite.use(OneRowView, node, required)
        message = f"{node.op_type} was written for a batch of 1"
        rewrite.found("baked-reshape", node, message, after=listed(required))


def _safe_when_empty(
    analysis: ShapeAnalysis, source: Sequence[Size], required: Sequence[Size]
) -> Sequence[Size]:
    """A cache starts empty, and to Reshape a 0 means "as in the input". So that entry is a -1.

    Not beside a cut such as `[n//2, 2]`: the -1 would take up its remainder, and the model run on.
    """
    pasts = [past for past, _ in caches(analysis)]
    empty = [size for size in required if any(size.divide(past) is not None for past in pasts)]
    if (
        len(empty) != 1
        or any(map(_is_unreadable, required))
        or product(source) != product(required)
    ):
        return required
    return [Size.of(-1) if size in empty else size for size in required]


def _guards_beside_data(source: Sequence[Size], required: Sequence[Size]) -> list[Guard]:
    """A kept axis whose size the data decides may be empty or a -1, and so hide a remainder."""
    kept = [[size for size in shape if size.has(Kind.DATA)] for shape in (source, required)]
    whole, cut = (product(s for s in shape if s not in kept[0]) for shape in (source, required))
    is_known = not (whole - cut).has(Kind.DATA, Kind.OPAQUE, Kind.MAYBE_BAKED)
    if kept[0] and kept[0] == kept[1] and is_known and whole != cut:
        return [Guard(whole, cut, True, f"{whole} == {cut}")]
    return []


def _spells(stored: Sequence[Size], required: Sequence[Size], source: Sequence[Size]) -> bool:
    """Whether a Reshape target, with its 0 and -1, gives the shape `required`."""
    return len(stored) == len(required) and all(
        entry in (size, -1) or (entry == 0 and axis < len(source) and source[axis] == size)
        for axis, (entry, size) in enumerate(zip(stored, required, strict=True))
    )


def _is_unreadable(size: Size) -> bool:
    return any(not symbol.source and symbol.kind is not Kind.FREE for symbol in size.symbols)


PASS = Pass("baked-reshape", plan)
