"""Sequences that only pass on the pieces of a tensor. No axis can be followed through one.

SequenceAt(SplitToSequence(x, [2, 3]), 1)  ->  Slice(x, [2], [5])
"""

from __future__ import annotations

import itertools

import onnx_ir as ir

from onnxfix._analysis.sizes import Kind, Size
from onnxfix._analysis.trace import Origin, Trace
from onnxfix._plan.expr import Expr, Repair, call, ref, sizes


def plan(trace: Trace) -> Repair:
    repair = Repair("sequences")
    for node in trace.nodes:
        source = node.inputs[0].producer() if node.inputs and node.inputs[0] else None
        if node.op_type != "SequenceAt" or source is None or source.op_type != "SplitToSequence":
            continue
        position = trace.operand(node, 1)
        if position.origin is not Origin.CONSTANT or position.value is None:
            continue
        if (piece := _piece(trace, source, int(position.value.item()))) is not None:
            repair.edit(node).results[0] = piece
    return repair


def _piece(trace: Trace, split: ir.Node, position: int) -> Expr | None:
    data, axis = ref(split.inputs[0]), split.attributes.get_int("axis", 0)
    if len(split.inputs) < 2 or split.inputs[1] is None:
        end = position + 1 or 2**62
        piece = call("Slice", data, sizes([position]), sizes([end]), sizes([axis]))
        keep = split.attributes.get_int("keepdims", 1)
        return piece if keep else call("Squeeze", piece, axes=[axis])
    given = trace.operand(split, 1)
    if given.value is None or (position < 0 and not given.value.ndim):
        return None
    lengths = list(map(Size.of, (given.value if given.sizes is None else given.sizes).flat))
    if any(length.has(Kind.OPAQUE, Kind.DATA) for length in lengths):
        return None
    if not given.value.ndim:
        lengths *= position + 1
    edges = list(itertools.pairwise(itertools.accumulate(lengths, initial=Size.of(0))))
    if not -len(edges) <= position < len(edges):
        return None
    return call("Slice", data, *(sizes([entry]) for entry in (*edges[position], axis)))
