"""Turn a run that failed, or a check that did, into a refusal at the right node."""

from __future__ import annotations

import onnx_ir as ir

from onnxfix._findings import REPORT_IT, NoVerdictError, RefusalError, refused
from onnxfix._graphs import last_node, real_inputs
from onnxfix._results import Finding
from onnxfix._verify.runtime import RunError

NO_CHECKS = "--no-verify goes on without running the model"

CODE = "check-failed"


def refusal_for(error: RunError | None) -> type[RefusalError]:
    return RefusalError if error is None or error.is_verdict else NoVerdictError


def check_failed(node: ir.Node | None, message: str, advice: str = REPORT_IT) -> Finding:
    return refused(CODE, node, message, advice)


def not_verified(node: ir.Node | None, message: str, advice: str) -> RefusalError:
    return RefusalError([refused("not-verified", node, message, advice)])


def outside_limits(node: ir.Node | None, message: str) -> RefusalError:
    return RefusalError(
        [refused("outside-limits", node, message, "ask for sizes within these limits")]
    )


def limit_note(node: ir.Node | None, message: str) -> Finding:
    return Finding("limit", node.name if node else None, "note", message)


def blamed(model: ir.Model, error: RunError) -> ir.Node | None:
    nodes = list(model.graph.all_nodes())
    named = (node for node in nodes if node.name == error.node)
    mentioned = (node for node in nodes if f"{node.op_type}(" in str(error))
    return next(named, None) or next(mentioned, None) or last_node(model)


def cannot_run(model: ir.Model, error: RunError) -> Finding:
    node = blamed(model, error)
    if node is not None and node.domain and error.cause == "operator":
        message = f"the runtime does not know the operator {node.domain}.{node.op_type}"
        advice = "load its library with --custom-ops LIB, or skip the checks with --no-verify"
        return refused("unknown-operator", node, message, advice)
    advice = NO_CHECKS
    if error.kind == "load":
        advice = "onnxfix knows no repair for this; correct the node, or export the model again"
    inputs = real_inputs(model)
    if error.kind == "run" and all(isinstance(value.type, ir.TensorType) for value in inputs):
        advice = f"if it needs real data, give some with --inputs FILE.npz; {advice}"
        if unranked := [value.name for value in inputs if value.shape is None]:
            advice = f"the file gives no shape for {unranked[0]!r}, so use --shape; or, {advice}"
    unsure = "" if error.node or error.kind in ("run", "load") else " (at this node or before it)"
    return refused("cannot-run", node, f"the original does not run: {error}{unsure}", advice)


def out_of_time(seconds: float, step: str, option: str) -> RefusalError:
    message = f"{seconds:g} s were used up before {step}"
    return RefusalError([refused("out-of-time", None, message, f"raise {option}")])
