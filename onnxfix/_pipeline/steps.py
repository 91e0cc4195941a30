"""Apply passes one at a time, keeping each only if the model still gives the same answers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix._findings import Finding, RefusalError, refused
from onnxfix._passes import annotate, emit, rewriting, versions
from onnxfix._pipeline.job import Job
from onnxfix._pipeline.request import Binding, real_inputs
from onnxfix._plan.expr import Repair
from onnxfix._plan.guards import Guard
from onnxfix._verify.diverge import first_divergence
from onnxfix._verify.lab import Feed, Outputs, Subject
from onnxfix._verify.runtime import RunError

REPORT_IT = "this is a gap in onnxfix: please report it, with the model if you can"
NO_CHECKS = "--no-verify goes on without running the model"


@dataclass(frozen=True)
class Witness:
    """What the baseline answers at the traced sizes, and what the checker says of it."""

    subject: Subject
    binding: Binding
    feed: Feed
    outputs: Outputs
    complaint: str | None

    @classmethod
    def of(cls, job: Job, model: ir.Model, binding: Binding) -> Witness | None:
        if not job.options.verify:
            return None
        job.progress("running the original")
        subject = job.lab.load(model)
        try:
            feed, outputs = job.first_run(subject, binding)
        except RunError as error:
            raise RefusalError([cannot_run(model, error)]) from error
        return cls(subject, binding, feed, outputs, job.lab.runtime.check(subject.staged))


def blamed(model: ir.Model, error: RunError) -> ir.Node | None:
    nodes = list(model.graph.all_nodes())
    named = (node for node in nodes if node.name == error.node)
    mentioned = (node for node in nodes if f"{node.op_type}(" in str(error))
    return next(named, None) or next(mentioned, None) or last_node(model)


def last_node(model: ir.Model) -> ir.Node | None:
    return next((node for value in model.graph.outputs if (node := value.producer())), None)


def cannot_run(model: ir.Model, error: RunError) -> Finding:
    node = blamed(model, error)
    if node is not None and node.domain and "not a registered function/op" in str(error):
        message = f"the runtime does not know the operator {node.domain}.{node.op_type}"
        advice = "load its library with --custom-ops LIB, or skip the checks with --no-verify"
        return refused("unknown-operator", node, message, advice)
    advice = NO_CHECKS
    inputs = real_inputs(model)
    if error.kind == "run" and all(isinstance(value.type, ir.TensorType) for value in inputs):
        advice = f"if it needs real data, give some with --inputs FILE.npz; {advice}"
        if unranked := [value.name for value in inputs if value.shape is None]:
            advice = f"the file gives no shape for {unranked[0]!r}, so use --shape; or, {advice}"
    unsure = "" if error.node or error.kind in ("run", "load") else " (at this node or before it)"
    return refused("cannot-run", node, f"the original does not run: {error}{unsure}", advice)


@dataclass
class Steps:
    """A model under repair. A pass that fails its check leaves it as it was, and is refused."""

    job: Job
    model: ir.Model
    witness: Witness | None
    findings: list[Finding] = field(default_factory=list)
    guards: list[Guard] = field(default_factory=list)  # still to be added
    edited: bool = False

    def reach_opset(self, opset: int) -> bool:
        """Raise the opset if it is lower. Plans made before that are void."""
        old = self.model.opset_imports[""]
        if old >= opset:
            return False
        self.replace("opset", lambda: versions.raise_opset(self.model, opset))
        message = "the repair cannot be written in the model's opset, which was raised"
        self.findings.append(Finding("opset-raised", None, "note", message, str(old), str(opset)))
        return True

    def apply(self, repair: Repair) -> None:
        if repair:
            self.replace(repair.name, lambda: rewriting.apply(self.model, repair))
            self.findings += repair.findings

    def replace(self, name: str, make: Callable[[], ir.Model]) -> None:
        self.job.progress(f"pass: {name}")
        try:
            model = make()
        except (emit.UnreadableSizeError, ValueError) as error:
            message = f"the pass '{name}' needs a size before the model has computed it"
            raise RefusalError(
                [refused("check-failed", last_node(self.model), message, REPORT_IT)]
            ) from error
        if self.witness is not None and (failure := self._check(model, self.witness)):
            message = f"the pass '{name}' was rolled back: at the traced size, {failure[1]}"
            raise RefusalError([refused("check-failed", failure[0], message, REPORT_IT)])
        self.model, self.edited = model, True

    def _check(self, model: ir.Model, witness: Witness) -> tuple[ir.Node | None, str] | None:
        lab = self.job.lab
        subject = lab.load(model)
        try:
            got = lab.run(subject, witness.feed)
        except RunError as error:
            return blamed(model, error), str(error)
        want = [_as_row(a, b) for a, b in zip(witness.outputs, got, strict=False)]
        if why := lab.tolerance.first(subject.names, got, want):
            trace = self.job.trace(witness.subject.model, witness.binding)
            node = first_divergence(lab, trace, model, witness.feed, [witness.feed])
            return node or last_node(model), why
        scalars = [
            v for v, a in zip(model.graph.outputs, got, strict=True) if v.shape == [] and np.ndim(a)
        ]
        for value in scalars:
            annotate.set_dims(value, (None,))
        staged = lab.load(model).staged if scalars else subject.staged
        if witness.complaint is None and (complaint := lab.runtime.check(staged)):
            return last_node(model), f"the checker objects: {complaint}"
        return None


def _as_row(want: Any, got: Any) -> Any:
    """A scalar output becomes a vector when it gains a batch."""
    return (
        want.reshape(1)
        if isinstance(want, np.ndarray) and want.ndim == 0 and np.ndim(got)
        else want
    )
