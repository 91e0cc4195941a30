"""Refuse a repair that would replace a number from `--const`, as if it were a traced size.

A stated tensor may still be extended along a freed axis, as a mask of ones must be.
"""

from __future__ import annotations

from onnxfix._findings import refused
from onnxfix._graphs import label
from onnxfix._passes.base import Context, Pass
from onnxfix._rewrite.edits import Rewrite
from onnxfix._shapes import stated

CODE = "stated-constant"


def plan(context: Context) -> Rewrite:
    rewrite = Rewrite()
    if not context.goal.options.constants:
        return rewrite
    findings = (finding for earlier in context.earlier for finding in earlier.findings)
    changed = {f.node for f in findings if f.status == "fixed" and f.code != "folded-constant"}
    for node in context.analysis.nodes:
        if label(node) in changed and (value := stated.read_by(node)) is not None:
            message = f"freeing the axes would change the value that --const gives {value.name!r}"
            advice = "repair the model without --const, and give --const in a second call"
            rewrite.findings.append(refused(CODE, node, message, advice))
    return rewrite


PASS = Pass(CODE, plan)
