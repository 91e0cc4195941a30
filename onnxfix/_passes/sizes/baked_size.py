"""Other operands and attributes that list sizes.

Expand(x, [2, 12, 8])        ->  Expand(x, Concat(batch, seq, [8]))
RandomNormal<shape=[2, 8]>() ->  RandomNormalLike(Expand(0, Concat(batch, [8])))
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix._graphs import key
from onnxfix._passes.base import Context, Pass
from onnxfix._results import listed
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.expr import (
    Expr,
    call,
    cast,
    const,
    scalar,
    sizes,
)
from onnxfix._rewrite.pattern import Builder, PatternRule
from onnxfix._shapes.analysis import ShapeAnalysis, SizeOperand
from onnxfix._shapes.facts import EvenSplit, FullLengths, TripCount
from onnxfix._sizes.algebra import Size

SCALAR_OPERANDS = ("Range", "DFT", "OneHot")


@dataclass
class NewOperands:
    """Operands by position, and the attributes that they take the place of."""

    operands: dict[int, Expr] = field(default_factory=dict)
    attributes: list[str] = field(default_factory=list)


class BakedOperands(PatternRule[NewOperands]):
    def pattern(self, op: Any, first: Any) -> Any:
        return getattr(op, self.op_type)(first, **self.root)

    def build(self, op: Builder, node: ir.Node, new: NewOperands, /, **_: Any) -> Any:
        return op.like(node, new.operands, **dict.fromkeys(new.attributes))


class BakedRandom(PatternRule[Sequence[Size]]):
    """RandomNormal holds its shape in an attribute. RandomNormalLike takes it from a tensor."""

    def pattern(self, op: Any) -> Any:
        return getattr(op, self.op_type)(**self.root)

    def build(self, op: Builder, node: ir.Node, shape: Sequence[Size], /, **_: Any) -> Any:
        template = call("Expand", const(0, np.float32), sizes(shape))
        attributes: dict[str, Any] = {**node.attributes, "shape": None}
        return op.node(f"{node.op_type}Like", template, **attributes)


def plan(context: Context) -> Rewrite:
    rewrite, analysis = Rewrite(), context.analysis
    size = analysis.solver.size
    for operand in analysis.operands.values():
        if operand.node.op_type == "Reshape":
            continue
        required = [size(entry) for entry in operand.required]
        if required != [size(entry) for entry in operand.stored]:
            resize(rewrite, analysis, operand, required)
    for node, loop in analysis.facts(TripCount).items():
        if (count := size(loop.trips.size)).number is None:
            rewrite.found(
                "baked-size", node, "the trip count is a traced size", count.traced, count
            )
            for owner, index in loop.bounds:
                stored = analysis.operand(owner, index).value
                start = 0 if stored is None else int(stored.item()) - count.traced
                rewrite.edit(owner).operands[index] = shaped_like(count + start, stored)
    for node, fact in analysis.facts(FullLengths).items():
        _recount(rewrite, analysis, node, fact)
    for node in context.nodes("RandomNormal", "RandomUniform"):
        if any(entry.symbols for entry in analysis.sizes(node.outputs[0]) or ()):
            resize_random(rewrite, node, analysis.sizes(node.outputs[0]) or ())
    for node, split in analysis.facts(EvenSplit).items():
        if len(set(required := [size(part.size) for part in split.parts])) > 1:
            message = "the parts were equal only at export"
            rewrite.found("baked-size", node, message, after=listed(required))
            rewrite.use(BakedOperands, node, NewOperands({1: sizes(required)}, ["num_outputs"]))
            rewrite.opset = max(rewrite.opset, 13)
    return rewrite


def resize(
    rewrite: Rewrite,
    analysis: ShapeAnalysis,
    operand: SizeOperand,
    required: Sequence[Size],
    report: bool = True,
) -> None:
    """Make `operand` list the sizes `required`."""
    node, index = operand.node, operand.index
    if report:
        message = f"{node.op_type} holds the traced size"
        stored = listed(map(analysis.solver.size, operand.stored))
        rewrite.found("baked-size", node, message, stored, listed(required))
    new = rewrite.decisions.get(BakedOperands, {}).get(key(node)) or NewOperands()
    rewrite.use(BakedOperands, node, new)
    if operand.attribute is not None:
        name, since = operand.attribute
        rewrite.opset = max(rewrite.opset, since)
        new.attributes.append(name)
        new.operands[index] = sizes(required)
        return
    value = analysis.operand(node, index).value
    if node.op_type in SCALAR_OPERANDS:
        new.operands[index] = shaped_like(required[0], value)
    else:
        dtype = value.dtype if value is not None and node.op_type == "Slice" else np.int64
        new.operands[index] = cast(sizes(required), np.int64, dtype)


def _recount(rewrite: Rewrite, analysis: ShapeAnalysis, node: ir.Node, fact: FullLengths) -> None:
    total, rows = (analysis.solver.size(dim.size) for dim in (fact.total, fact.rows))
    for index, offset in fact.offsets.items():
        value = analysis.operand(node, index).value
        assert value is not None
        new = shaped_like(total + offset, value)
        if by_row := rows.number is None and index in fact.by_row:
            new = call("Expand", new, sizes([rows]))
        elif value.size > 1:
            new = call("Expand", new, sizes(value.shape))
        if total.symbols or by_row:
            rewrite.edit(node).operands[index] = new
            message = "the lengths of the samples are the traced one"
            rewrite.found("baked-size", node, message, (total + offset).traced, total + offset)


def resize_random(rewrite: Rewrite, node: ir.Node, shape: Sequence[Size]) -> None:
    rewrite.use(BakedRandom, node, shape)
    rewrite.found("baked-size", node, "the shape holds a traced size", after=listed(shape))


def shaped_like(size: Size, value: np.ndarray | None) -> Expr:
    """`size` with the type and rank of the one-element constant that it replaces."""
    if value is None:
        return scalar(size)
    expr = scalar(size, value.dtype)
    return call("Unsqueeze", expr, axes=list(range(value.ndim))) if value.ndim else expr


PASS = Pass("baked-size", plan)
