"""A node that takes one size only, or none. There is no repair for it."""

from __future__ import annotations

from dataclasses import replace

from onnxfix._findings import FixedAxisError, refused
from onnxfix._passes.base import Context, Pass
from onnxfix._results import Finding
from onnxfix._rewrite.edits import Rewrite
from onnxfix._shapes.analysis import ShapeAnalysis
from onnxfix._sizes.limits import holds, pinned, tie
from onnxfix._sizes.solver import Condition

CODE = "fixed-size"


def plan(context: Context) -> Rewrite:
    return Rewrite(findings=_conflicts(context.analysis))


def mismatches(analysis: ShapeAnalysis, tried: bool = False) -> list[Finding]:
    """The refusals for nodes whose operands fit at no size. `tried` says that a run failed too."""
    found = (finding for finding in _conflicts(analysis) if finding.code == "shape-mismatch")
    return [replace(f, message=f.message + ", and the model does not run" * tried) for f in found]


def _conflicts(analysis: ShapeAnalysis) -> list[Finding]:
    """A refusal for each size that the graph still holds to one value, at the first node to."""
    findings, batch = {}, analysis.reading.batch
    for condition in analysis.solver.conditions():
        gap = condition.gap
        if gap in findings or -gap in findings:
            continue
        narrows_batch = batch is not None and not _takes_any(condition, analysis)
        if gap.number is not None or pinned(condition) or narrows_batch:
            findings[gap] = _conflict(condition)
    return list(findings.values())


def _takes_any(condition: Condition, analysis: ShapeAnalysis) -> bool:
    batch = analysis.reading.batch.symbol if analysis.reading.batch is not None else None
    if batch is None or not batch.recorded or not holds([condition], {}):
        return True
    return all(holds([condition], {batch: rows}) for rows in (1, 2, 3, 5, 64))


def _conflict(condition: Condition) -> Finding:
    node = condition.node
    if condition.gap.number is not None:
        message = f"{node.op_type} needs {condition}, which no size gives"
        return refused("shape-mismatch", node, message, "check the export: its operands do not fit")
    if (tied := tie(condition)) is not None:
        message = f"{node.op_type} needs {tied[0].name} == {tied[1]}"
        return refused(CODE, node, message, "give those axes one name")
    message = f"{node.op_type} needs {condition}, which holds only near the traced size"
    return refused(CODE, node, message, "keep that axis at its traced size")


PASS = Pass(CODE, plan, refusal=FixedAxisError)
