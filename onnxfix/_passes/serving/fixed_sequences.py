"""Sequences whose length is the same at every size, which compilers and servers do not take.

ConcatFromSequence(SequenceInsert(SequenceConstruct(a), b))  ->  Concat(a, b)
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxfix._graphs import downstream, label, overridable
from onnxfix._passes.base import Context, Pass
from onnxfix._passes.sizes.sequence_pieces import piece_of
from onnxfix._results import Finding
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.expr import Expr, call, const, ref
from onnxfix._shapes.analysis import Origin, ShapeAnalysis

CODE = "fixed-sequence"


def plan(context: Context) -> Rewrite:
    rewrite, switches = Rewrite(), overridable(context.model)
    # A position or a count that a caller can set is not fixed.
    nodes = context.nodes("SequenceAt", "SequenceInsert", "SequenceErase", "SplitToSequence")
    last = (n for n in nodes if len(n.inputs) > 1 + (n.op_type == "SequenceInsert"))
    open_ = downstream(context.model, (n.outputs[0] for n in last if n.inputs[-1] in switches))
    for node in context.nodes("SequenceAt", "ConcatFromSequence", "SequenceLength"):
        if node.outputs[0] not in open_ and (result := _result(context.analysis, node)):
            rewrite.edit(node).results[0] = result
            message = "a sequence of fixed length became tensors"
            rewrite.findings.append(Finding(CODE, label(node), "note", message))
    return rewrite


def _result(analysis: ShapeAnalysis, node: ir.Node) -> Expr | None:
    if (items := _items(analysis, node.inputs[0])) is None:
        return None
    if node.op_type == "SequenceLength":
        return const(len(items), np.int64)
    if node.op_type == "SequenceAt":
        position = _position(analysis, node, 1, len(items))
        return None if position is None else items[position]
    axis = node.attributes["axis"].value
    if node.attributes.get_int("new_axis", 0):
        items = [call("Unsqueeze", item, axes=[axis]) for item in items]
    return call("Concat", *items, axis=axis) if items else None


def _items(analysis: ShapeAnalysis, value: ir.Value | None) -> list[Expr] | None:
    """The tensors of a sequence. It is followed in a loop, since it may grow by many steps."""
    steps = []
    node = value.producer() if value else None
    while node is not None and node.op_type in ("SequenceInsert", "SequenceErase", "Identity"):
        steps.append(node)
        node = node.inputs[0].producer() if node.inputs[0] else None
    items = None if node is None else _made_by(analysis, node)
    for step in (step for step in reversed(steps) if step.op_type != "Identity"):
        inserts = step.op_type == "SequenceInsert"
        if items is None:
            break
        if (at := _position(analysis, step, 1 + inserts, len(items), inserts)) is None:
            return None
        items[at : at + (not inserts)] = [ref(step.inputs[1])] if inserts else []
    return items


def _made_by(analysis: ShapeAnalysis, node: ir.Node) -> list[Expr] | None:
    if node.op_type in ("SequenceConstruct", "SequenceEmpty"):
        return list(map(ref, node.inputs))
    shape = analysis.sizes(node.inputs[0]) if node.op_type == "SplitToSequence" else None
    if shape is None:
        return None
    count = shape[node.attributes.get_int("axis", 0)].number
    if len(node.inputs) > 1 and node.inputs[1] is not None:
        given = analysis.operand(node, 1)
        if given.value is None or (not given.value.ndim and given.sizes is not None):
            return None
        count = given.value.size if given.value.ndim else count and -(-count // int(given.value))
    pieces = [piece_of(analysis, node, position) for position in range(count or 0)]
    return None if not pieces or None in pieces else list(filter(None, pieces))


def _position(
    analysis: ShapeAnalysis, node: ir.Node, index: int, count: int, inserts: bool = False
) -> int | None:
    """From the start. An absent operand means the end."""
    if index >= len(node.inputs) or node.inputs[index] is None:
        return count if inserts else count - 1 if count else None
    tensor = analysis.operand(node, index)
    if tensor.origin is not Origin.CONSTANT or tensor.value is None:
        return None
    position = int(tensor.value.item())
    return position + count * (position < 0) if -count <= position < count + inserts else None


PASS = Pass("fixed-sequences", plan)
