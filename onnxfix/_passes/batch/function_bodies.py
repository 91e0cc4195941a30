"""An operator with no batched form, which the standard defines by other operators that have one.

NegativeLogLikelihoodLoss(x, target)  ->  ReduceMean(Neg(GatherElements(x, target)))
"""

from __future__ import annotations

import functools

import onnx_ir as ir

from onnxfix._graphs import key, label
from onnxfix._passes.base import Context, Pass
from onnxfix._passes.batch.obstacles import doubtful
from onnxfix._passes.batch.reach import reach
from onnxfix._passes.definitions import body_of, inlined
from onnxfix._results import Finding
from onnxfix._rewrite.edits import Rewrite
from onnxfix._shapes.analysis import ShapeAnalysis
from onnxfix._shapes.element_types import element_types
from onnxfix._shapes.facts import Unruled
from onnxfix._shapes.request import Request


def candidates(analysis: ShapeAnalysis, request: Request) -> dict[ir.Node, ir.Function]:
    """The nodes whose bodies may serve."""
    model, axes = analysis.model, request.batch_axes
    batched = reach(analysis, (value for value in model.graph.inputs if value.name in axes))
    buggy = {node for node, fact in analysis.facts(Unruled).items() if fact.error}  # stays loud
    nodes = [n for n in doubtful(analysis, batched) if not (n.domain or n in buggy)]
    types = element_types(model) if nodes else {}
    found = {node: body_of(node, model.opset_imports[""], types) for node in nodes}
    return {node: body for node, body in found.items() if body is not None}


def plan(context: Context) -> Rewrite:
    found = candidates(context.analysis, context.goal.request)
    bodies = {key(node): body for node, body in found.items()}
    rewrite = Rewrite(transform=functools.partial(inlined, bodies) if bodies else None)
    for node in found:
        message = f"{node.op_type} has no batched form, and is written out by its definition"
        rewrite.findings.append(Finding("function-body", label(node), "note", message))
    return rewrite


PASS = Pass("function-bodies", plan)
