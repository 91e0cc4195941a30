"""What a model answers at the traced sizes, and the checks that hold a pass to it."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix._findings import RefusalError
from onnxfix._graphs import bodies, key, last_node
from onnxfix._rewrite.saved_shapes import stripped
from onnxfix._shapes.request import Request
from onnxfix._verify.diverge import first_divergence
from onnxfix._verify.failures import blamed, cannot_run
from onnxfix._verify.job import Job
from onnxfix._verify.runner import Feed, Outputs, StagedModel
from onnxfix._verify.runtime import RunError

ORIGINAL = "the original, at the traced size"


@dataclass(frozen=True)
class Verdict:
    """What the result of a pass was checked against, and how it failed, if it did."""

    against: str
    why: str | None = None
    node: ir.Node | None = None


@dataclass(frozen=True)
class BaselineRun:
    """The outputs that every pass must keep, and what the checker says of their model."""

    name: str
    staged: StagedModel
    request: Request
    feed: Feed
    outputs: Outputs
    complaint: str | None

    @classmethod
    def of(cls, job: Job, model: ir.Model, request: Request, name: str = ORIGINAL) -> BaselineRun:
        job.progress("running the original")
        staged = job.runner.load(model)
        try:
            feed, outputs = job.first_run(staged, request.bind())
        except RunError as error:
            raise RefusalError([cannot_run(model, error)]) from error
        return cls(name, staged, request, feed, outputs, job.runner.runtime.check(staged.data))

    def check(self, job: Job, model: ir.Model, with_checker: bool = True) -> Verdict:
        """`model` must give the same outputs, and the checker must have no new complaint."""
        runner = job.runner
        staged = runner.load(model)
        try:
            got = runner.run(staged, self.feed)
        except RunError as error:
            return Verdict(self.name, str(error), blamed(model, error))
        want = [_as_row(a, b) for a, b in zip(self.outputs, got, strict=False)]
        if why := runner.tolerance.first(staged.names, got, want):
            analysis = job.analyse(self.staged.model, self.request)
            node = first_divergence(runner, analysis, model, self.feed, [self.feed])
            return Verdict(self.name, why, node or last_node(model))
        why = self.new_complaint(job, model, staged) if with_checker else None
        return Verdict(self.name, why, last_node(model))

    def new_complaint(
        self, job: Job, model: ir.Model, staged: StagedModel | None = None
    ) -> str | None:
        if self.complaint is not None:
            return None
        data = job.runner.document.stage(model) if staged is None else staged.data
        complaint = job.runner.runtime.check(data)
        return complaint and f"the checker objects: {complaint}"


def check_early_pass(
    job: Job, request: Request, before: ir.Model, after: ir.Model, altered: Collection[str]
) -> Verdict:
    """Check a pass that came before the baseline, on a model that may not run as a whole.

    `altered` has the nodes whose values the pass is meant to change.
    """
    before, after, runner = stripped(before), stripped(after), job.runner
    if not altered:
        with contextlib.suppress(RefusalError):
            return BaselineRun.of(job, before, request).check(job, after)
        if before.opset_imports[""] != after.opset_imports[""]:  # too old for the runtime
            with contextlib.suppress(RunError):
                feed = job.feed(request.bind(), {})
                want, got = (runner.evaluate(runner.load(m), feed) for m in (before, after))
                why = runner.tolerance.first([v.name or "" for v in after.graph.outputs], got, want)
                return Verdict("the original, in ONNX's reference evaluator", why, last_node(after))
    elif upstream := _upstream(before, altered):
        with contextlib.suppress(RunError):
            feed, want = job.first_run(runner.exposing(before, list(upstream)), request.bind())
            got = runner.run(runner.exposing(after, list(upstream)), feed)
            differences = zip(
                map(runner.tolerance.difference, got, want), upstream.values(), strict=True
            )
            why, node = next(((why, n) for why, n in differences if why), (None, None))
            return Verdict("the original, upstream of the change", why, node)
    return Verdict("a run of the result alone, since the original gives no answer")


def _upstream(model: ir.Model, altered: Collection[str]) -> dict[str, ir.Node]:
    """The last values that no altered node reaches, each with the node that computes it."""
    reached: set[ir.Node] = set()
    border = []
    for node in model.graph:
        inside = [node, *(n for body in bodies(node).values() for n in body.all_nodes())]
        inputs = [value for n in inside for value in n.inputs if value is not None]
        if any(key(n) in altered for n in inside) or any(v.producer() in reached for v in inputs):
            reached.add(node)
            border += inputs
    return {
        value.name or "": source
        for value in (*border, *model.graph.outputs)
        if (source := value.producer()) and source.graph is model.graph and source not in reached
    }


def _as_row(want: Any, got: Any) -> Any:
    """A scalar output becomes a vector when it gains a batch."""
    return (
        want.reshape(1)
        if isinstance(want, np.ndarray) and want.ndim == 0 and np.ndim(got)
        else want
    )
