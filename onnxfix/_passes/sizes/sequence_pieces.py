"""Sequences that only pass on the pieces of a tensor. No axis can be followed through one.

SequenceAt(SplitToSequence(x, [2, 3]), 1)  ->  Slice(x, [2], [5])
"""

from __future__ import annotations

import itertools
from typing import Any

import onnx_ir as ir

from onnxfix._passes.base import Context, Pass
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.expr import (
    Call,
    call,
    ref,
    sizes,
)
from onnxfix._rewrite.pattern import Builder, PatternRule
from onnxfix._shapes.analysis import Origin, ShapeAnalysis
from onnxfix._sizes.algebra import Kind, Size


class PieceOfSplit(PatternRule[Call]):
    def pattern(self, op: Any, sequence: Any, position: Any) -> Any:
        return op.SequenceAt(sequence, position, **self.root)

    def build(self, op: Builder, node: ir.Node, piece: Call, /, **_: Any) -> Any:
        return op.node(piece.op_type, *piece.args, **dict(piece.attributes))


def plan(context: Context) -> Rewrite:
    rewrite = Rewrite()
    if not any(axis.needs_work for axis in context.goal.request.axes.values()):
        return rewrite
    for node in context.nodes("SequenceAt"):
        source = node.inputs[0].producer() if node.inputs[0] else None
        if source is None or source.op_type != "SplitToSequence":
            continue
        position = context.analysis.operand(node, 1)
        if position.origin is not Origin.CONSTANT or position.value is None:
            continue
        if (piece := piece_of(context.analysis, source, int(position.value.item()))) is not None:
            rewrite.use(PieceOfSplit, node, piece)
    return rewrite


def piece_of(analysis: ShapeAnalysis, split: ir.Node, position: int) -> Call | None:
    data, axis = ref(split.inputs[0]), split.attributes.get_int("axis", 0)
    if len(split.inputs) < 2 or split.inputs[1] is None:
        end = position + 1 or 2**62
        piece = call("Slice", data, sizes([position]), sizes([end]), sizes([axis]))
        keep = split.attributes.get_int("keepdims", 1)
        return piece if keep else call("Squeeze", piece, axes=[axis])
    given = analysis.operand(split, 1)
    if given.value is None or (position < 0 and not given.value.ndim):
        return None
    lengths = list(map(Size.of, (given.value if given.sizes is None else given.sizes).flat))
    if any(length.has(Kind.OPAQUE, Kind.DATA) for length in lengths):
        return None
    if not given.value.ndim:
        lengths *= position + 1
    elif (shape := analysis.sizes(split.inputs[0])) and shape[axis].has(Kind.DATA):
        return None  # the Split stops at another count, where a Slice would go on
    edges = list(itertools.pairwise(itertools.accumulate(lengths, initial=Size.of(0))))
    if not -len(edges) <= position < len(edges):
        return None
    return call("Slice", data, *(sizes([entry]) for entry in (*edges[position], axis)))


PASS = Pass("sequence-pieces", plan)
