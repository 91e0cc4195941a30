"""What a model answers at the traced sizes, and the checks that hold a pass to it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxfix._findings import RefusalError
from onnxfix._graphs import dims_of, key, last_node, with_bodies
from onnxfix._results import Oracle
from onnxfix._rewrite.saved_shapes import set_dims, strip, stripped
from onnxfix._shapes.request import Request
from onnxfix._verify import precision, ties
from onnxfix._verify.compare import largest_gap
from onnxfix._verify.diverge import first_divergence
from onnxfix._verify.failures import blamed, cannot_run
from onnxfix._verify.job import Job
from onnxfix._verify.rows import as_row
from onnxfix._verify.runner import Feed, Outputs, StagedModel, same_feed
from onnxfix._verify.runtime import RunError

ORIGINAL = "the original"


@dataclass(frozen=True)
class Verdict:
    """What the result of a pass was checked against, and how it failed, if it did."""

    against: str | None  # None if the original gives no answer
    why: str | None = None
    node: ir.Node | None = None
    error: RunError | None = None
    oracle: Oracle = "runtime"
    gap: float | None = None  # the largest error in an output, where that was measured


UNCOMPARED = Verdict(None, oracle="none")
EVALUATED = Verdict("the original, in ONNX's reference evaluator", oracle="reference-evaluator")


@dataclass(frozen=True)
class BaselineRun:
    """The outputs that every pass must keep, and what the checker says of their model."""

    subject: str  # what the report calls its model
    staged: StagedModel
    request: Request
    runs: tuple[tuple[Feed, Outputs], ...]  # the first has the kind of inputs used from then on
    complaint: str | None

    @classmethod
    def of(
        cls, job: Job, model: ir.Model, request: Request, subject: str = ORIGINAL
    ) -> BaselineRun:
        job.progress("running the original")
        staged = job.runner.load(model)
        try:
            feed, outputs = job.first_run(staged, request.bind())
        except RunError as error:
            raise RefusalError([cannot_run(model, error)]) from error
        job.runner.tolerance = precision.by_output(job.runner, staged, feed, outputs, job.options)
        runs = [(feed, outputs)]
        assert job.sampler is not None
        if job.given and job.sampler.samples is not job.given[0].inputs:
            real = replace(job.sampler, samples=job.given[0].inputs)
            with contextlib.suppress(RunError):
                feed = job.feed(request.bind(), {}, sampler=real)
                runs.append((feed, job.runner.run(staged, feed)))
        return cls(subject, staged, request, tuple(runs), job.runner.runtime.check(staged.data))

    @property
    def name(self) -> str:
        return f"{self.subject}, at the traced size"

    @property
    def feed(self) -> Feed:
        return self.runs[0][0]

    @property
    def outputs(self) -> Outputs:
        return self.runs[0][1]

    def answer(self, job: Job, staged: StagedModel, feed: Feed) -> Outputs:
        """Run `staged`, unless that is the run on record: a batch starts with that very row."""
        known = staged is self.staged and same_feed(feed, self.feed)
        return self.outputs if known else job.runner.run(staged, feed)

    def also_at(self, job: Job, sizes: Mapping[str, int]) -> BaselineRun:
        """The baseline with one more run, if the model takes these sizes."""
        with contextlib.suppress(RunError):
            feed = job.feed(self.request.bind(), sizes)
            return replace(self, runs=(*self.runs, (feed, job.runner.run(self.staged, feed))))
        return self

    def check(self, job: Job, model: ir.Model, same_nodes: ir.Model | None = None) -> Verdict:
        """`model` must give the same outputs, and the checker must have no new complaint.

        If it differs from `same_nodes` only in its saved shapes, those meet the checker after the
        runs at new sizes, which may withdraw some.
        """
        runner = job.runner
        staged = runner.load(model)
        for feed, outputs in self.runs:
            try:
                if same_nodes is not None:
                    runner.redeclare(same_nodes, staged)
                got = runner.run(staged, feed)
            except RunError as error:
                return Verdict(self.name, str(error), blamed(model, error), error)
            why = runner.tolerance.first(staged.names, got, list(map(as_row, outputs, got)))
            if why and (
                tied := ties.with_same_choices(
                    runner, model, feed, self.staged.model, [ties.Share(feed)]
                )
            ):
                why = runner.tolerance.first(staged.names, got, list(map(as_row, tied[0], got)))
            if why:
                analysis = job.analyse(self.staged.model, self.request)
                node = first_divergence(runner, analysis, model, feed, [feed])
                return Verdict(self.name, why, node or last_node(model))
        why = self.new_complaint(job, model, staged) if same_nodes is None else None
        return Verdict(self.name, why, last_node(model))

    def new_complaint(
        self, job: Job, model: ir.Model, staged: StagedModel | None = None
    ) -> str | None:
        if self.complaint is not None:
            return None
        data = job.runner.document.stage(model) if staged is None else staged.data
        complaint = job.runner.runtime.check(data)
        return complaint and f"the checker objects: {complaint}"

    def last_complaint(self, job: Job, model: ir.Model) -> str | None:
        """What the checker has against `model` once the sizes that it disputes are withdrawn.

        Its inference and the runtime do not always agree: they resize 10 by 0.7 to 6 and to 7.
        """
        if self.new_complaint(job, model) is None:
            return None
        saved = {value: dims_of(value) or () for value in model.graph.outputs}
        strip(model)
        if complaint := self.new_complaint(job, model):
            return complaint
        for value, dims in saved.items():
            for axis, dim in enumerate(dims):
                before = dims_of(value) or ()
                set_dims(value, (*before[:axis], dim, *before[axis + 1 :]))
                if isinstance(dim, int) and self.new_complaint(job, model):
                    set_dims(value, before)
        return None


def check_early_pass(
    job: Job,
    request: Request,
    before: ir.Model,
    after: ir.Model,
    oracle: Oracle,
    changed: Collection[str],
) -> Verdict:
    """Check a pass on a model that may not run as a whole, against the best oracle that answers.

    `oracle` is the strongest that the pass can be held to, and `changed` has its nodes.
    """
    before, after = stripped(before), stripped(after)
    if oracle == "runtime":
        with contextlib.suppress(RefusalError):
            return BaselineRun.of(job, before, request).check(job, after)
        with contextlib.suppress(RunError):
            return _in_the_evaluator(job, request, before, after)
    with contextlib.suppress(RunError):
        return _upstream_only(job, request, before, after, changed)
    return UNCOMPARED


def _upstream_only(
    job: Job, request: Request, before: ir.Model, after: ir.Model, changed: Collection[str]
) -> Verdict:
    runner, kept = job.runner, {value.name for node in after.graph for value in node.outputs}
    upstream = {n: node for n, node in _upstream(before, changed).items() if n in kept}
    if not changed or not upstream:
        return UNCOMPARED
    feed, want = job.first_run(runner.exposing(before, list(upstream)), request.bind())
    got = runner.run(runner.exposing(after, list(upstream)), feed)
    differences = zip(map(runner.tolerance.difference, got, want), upstream.values(), strict=True)
    why, node = next(((why, n) for why, n in differences if why), (None, None))
    return Verdict("the original, upstream of the change", why, node, oracle="upstream")


def _in_the_evaluator(job: Job, request: Request, before: ir.Model, after: ir.Model) -> Verdict:
    """Compare the two models in ONNX's reference evaluator, on made-up inputs and on the user's."""
    runner, gaps = job.runner, [0.0]
    models = [runner.load(model) for model in (before, after)]
    names = models[0].names
    for feed in (job.feed(request.bind(), {}), *(example.inputs for example in job.given[:1])):
        want, got = (runner.evaluate(staged, feed) for staged in models)
        if why := runner.tolerance.first(names, got, want):
            node = _diverging_in_the_evaluator(job, before, after, feed)
            return replace(EVALUATED, why=why, node=node) if node else UNCOMPARED
        gaps += [gap for gap in map(largest_gap, got, want) if gap < math.inf]
    return replace(EVALUATED, gap=max(gaps))


def _diverging_in_the_evaluator(
    job: Job, before: ir.Model, after: ir.Model, feed: Feed
) -> ir.Node | None:
    """Return the first node at which the models differ, or None if the evaluator may be at fault.

    It sums 16-bit floats in their own type, keeps the weights of a GridSample in the image's type,
    and before opset 7 counts the pads of an AveragePool. So a difference says nothing in 16 bits,
    in a GridSample of integers, or at a node that only changed its opset.
    """
    runner = job.runner
    old, new = ({key(node): node for node in model.graph} for model in (before, after))
    names = [name for name in old if name in new]
    want, got = (runner.evaluate(runner.exposing(model, names), feed) for model in (before, after))
    for name, a, b in zip(names, got, want, strict=True):
        if runner.tolerance.difference(a, b):
            is_converted = before.opset_imports != after.opset_imports
            is_coarse = getattr(b, "dtype", None) in [dtype.numpy() for dtype in precision.STEPS]
            is_coarse |= old[name].op_type == "GridSample" and b.dtype.kind in "iu"
            is_doubtful = is_coarse or (is_converted and _form(old[name]) == _form(new[name]))
            return None if is_doubtful else new[name]
    return last_node(after)


def _form(node: ir.Node) -> tuple[object, ...]:
    attributes = {name: str(attribute.value) for name, attribute in node.attributes.items()}
    return node.op_type, [value and value.name for value in node.inputs], attributes


def _upstream(model: ir.Model, altered: Collection[str]) -> dict[str, ir.Node]:
    """The last values that no altered node reaches, each with the node that computes it."""
    reached: set[ir.Node] = set()
    border = []
    for node in model.graph:
        inside = with_bodies(node)
        inputs = [value for n in inside for value in n.inputs if value is not None]
        if any(key(n) in altered for n in inside) or any(v.producer() in reached for v in inputs):
            reached.add(node)
            border += inputs
    return {
        value.name or "": source
        for value in (*border, *model.graph.outputs)
        if (source := value.producer()) and source.graph is model.graph and source not in reached
    }
