"""A shape rule that raised on a node. That is a bug, and no repair may be built on it."""

from __future__ import annotations

from onnxfix._findings import REPORT_IT
from onnxfix._graphs import label
from onnxfix._passes.base import Context, Pass
from onnxfix._results import Finding, Status
from onnxfix._rewrite.edits import Rewrite
from onnxfix._shapes.facts import Unruled


def plan(context: Context) -> Rewrite:
    # A healthy model needs nothing from the analysis. A node in a body may never run, and so may
    # really contradict its operands.
    needed = any(axis.needs_work for axis in context.goal.request.axes.values())
    findings = []
    for node, fact in context.analysis.facts(Unruled).items():
        if fact.error is not None:
            status: Status = "refused" if needed and node.graph is context.model.graph else "note"
            message = f"the shape rule for {node.op_type} raised {fact.error!r}"
            findings.append(Finding("rule-failed", label(node), status, message, advice=REPORT_IT))
    return Rewrite(findings=findings)


PASS = Pass("rule-failed", plan)
