"""A Split by the number of things that the example happened to have, such as detections.

SplitToSequence(Gather(x, NonZero(on)), [4])  ->  SequenceConstruct(Gather(x, NonZero(on)))
"""

from __future__ import annotations

import onnx_ir as ir

from onnxfix._passes.base import Context, Pass
from onnxfix._results import listed
from onnxfix._rewrite.edits import Rewrite
from onnxfix._shapes.analysis import Origin, ShapeAnalysis
from onnxfix._sizes.algebra import Kind

CODE = "split-by-count"
SELECTIONS = ("NonZero", "NonMaxSuppression", "Compress", "Unique")


def plan(context: Context) -> Rewrite:
    rewrite, graph = Rewrite(), context.model.graph
    found = {v.name for n in graph.all_nodes() if n.op_type in SELECTIONS for v in n.outputs}
    if not found:
        return rewrite
    for node in context.nodes("Split", "SplitToSequence"):
        shape, counts = context.analysis.sizes(node.inputs[0]), _counts(context.analysis, node)
        symbol = shape[node.attributes.get_int("axis", 0)].symbol if shape and counts else None
        if not symbol or symbol.kind is not Kind.DATA or not symbol.source:
            continue
        if symbol.source.value not in found:
            continue
        message = (
            f"a count that depends on the data is split into {listed(counts)}, as in the example"
        )
        if len(counts) > 1:
            context.choices.ask(CODE, node, message, ["as-written"], is_suspect=True)
            continue
        edit = rewrite.edit(node)
        edit.op_type = "Identity" if node.op_type == "Split" else "SequenceConstruct"
        edit.operands[1], edit.attributes = None, dict.fromkeys(node.attributes)
        rewrite.found(CODE, node, message, listed(counts), "all of them")
    return rewrite


def _counts(analysis: ShapeAnalysis, node: ir.Node) -> list[int]:
    """The lengths of the pieces, if they are a stored list."""
    if len(node.inputs) < 2 or node.inputs[1] is None:
        return list(node.attributes.get_ints("split", ()))
    tensor = analysis.operand(node, 1)
    known = tensor.value is not None and tensor.origin is Origin.CONSTANT and tensor.value.ndim
    return tensor.value.tolist() if known and tensor.value is not None else []


PASS = Pass(CODE, plan, oracle="upstream")
