"""The ways to free a model's axes. Each gives a candidate, which the final check then judges."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from onnxfix._analysis import roles
from onnxfix._analysis.sizes import Size
from onnxfix._analysis.trace import Trace
from onnxfix._findings import Choices, Finding, RefusalError, key, label, refused
from onnxfix._passes import annotate, looping, tidy
from onnxfix._passes.emit import least_opset
from onnxfix._pipeline.job import Baseline, Job
from onnxfix._pipeline.request import Request
from onnxfix._pipeline.steps import Steps, Witness, last_node
from onnxfix._plan import alignment, framing, guards, sequences, strides
from onnxfix._plan.batch import edits as batching
from onnxfix._plan.expr import Repair
from onnxfix._verify.rows import Rows
from onnxfix._verify.runtime import RunError


@dataclass(frozen=True)
class Candidate:
    """A repaired model that has not had its final check."""

    model: ir.Model
    findings: tuple[Finding, ...]
    edited: bool
    unbatched: ir.Model | None = None  # with the other axes free, and the batch as traced
    ragged: Mapping[str, int] = field(default_factory=dict)  # see `looping`


def _finished(steps: Steps, unbatched: ir.Model | None = None) -> Candidate:
    """Guards go in last, since a later pass would see through them and drop them."""
    steps.reach_opset(least_opset(guards.plan(steps.model, steps.guards)))
    steps.apply(guards.plan(steps.model, steps.guards))
    return Candidate(steps.model, tuple(steps.findings), steps.edited, unbatched)


@dataclass(frozen=True)
class Attempt:
    """One request, and one set of answers to the questions that it raises."""

    job: Job
    baseline: Baseline
    witness: Witness | None
    assume: Mapping[str, str]

    @property
    def request(self) -> Request:
        return self.baseline.request

    def needs_work(self, name: str | None) -> bool:
        return name is not None and (
            name in self.baseline.baked or not self.request.axes[name].declared
        )

    def strategies(self) -> Iterator[Callable[[], Candidate]]:
        batch = self.request.batch
        if batch is None or not self.needs_work(batch):
            yield self.by_strides
            return
        if self.request.axes[batch].size > 1:
            yield self.by_strides
            # Within a group, a constant could hold the product of a row and a length unseen.
            if not any(self.needs_work(name) for name in self.request.axes if name != batch):
                yield self.by_rows
        elif self._reads_batch():
            yield self.by_strides
            return
        else:
            yield self.by_rows
            if self.job.options.reference is not None:  # it can show that the rows are coupled
                yield self.by_strides
        if self.job.options.loop_batch:
            yield self.by_loop

    def _reads_batch(self) -> bool:
        binding = self.request.bind()
        if binding.batch is None or not self.request.axes[binding.batch.name].declared:
            return False
        return roles.reader(self.job.trace(self.baseline.model, binding), binding.batch) is not None

    def by_strides(self) -> Candidate:
        """Follow every axis, the batch too, by its stride. Rows that are coupled stay coupled."""
        return _finished(self._free(self.request))

    def by_rows(self) -> Candidate:
        """Apply the model to each row, or to each group of as many rows as were traced."""
        steps, batch, outputs = self._free_others()
        unbatched = steps.model

        def plan(trace: Trace) -> Repair:
            return batching.plan(trace, batch, self.request.batch_axes, outputs)

        trace = self._literal(steps)
        taken = {
            key(node): next(n for n, a in node.attributes.items() if a.value is branch)
            for node, branch in trace.noted("branch").items()
        }
        if taken:
            steps.replace("branches", lambda: tidy.inline_branches(steps.model, taken))
            trace = self._literal(steps)
        repair = plan(trace)
        if steps.reach_opset(least_opset(repair)):
            repair = plan(self._literal(steps))
        steps.apply(repair)
        if batch.traced > 1:
            message = (
                f"rows are worked in groups of {batch.traced}, the last one filled with repeats"
            )
            steps.findings.append(Finding("grouped-rows", None, "note", message))
        return _finished(steps, unbatched)

    def by_loop(self) -> Candidate:
        steps, batch, outputs = self._free_others()
        steps.reach_opset(looping.OPSET)
        unbatched = steps.model
        model, ragged = looping.loop_over_rows(
            self._literal(steps), batch, self.request.batch_axes, outputs
        )
        steps.replace("loop", lambda: model)
        message = "the model runs once for each row" + "".join(
            f"; {name + looping.ROW_SUFFIX!r} gives the row of each entry of {name!r}"
            for name in ragged
        )
        loop = next(node for node in model.graph if node.op_type == "Loop")
        steps.findings.append(Finding("looped-batch", label(loop), "fixed", message))
        return replace(_finished(steps, unbatched), ragged=ragged)

    @property
    def _one_group(self) -> Request:
        assert self.request.batch is not None
        return self.request.fixing({self.request.batch: self.request.axes[self.request.batch].size})

    def _literal(self, steps: Steps) -> Trace:
        return self.job.trace(steps.model, self._one_group.bind())

    def _free_others(self) -> tuple[Steps, Size, Mapping[str, int]]:
        symbol, witness = self.request.bind().batch, self.witness
        assert symbol is not None
        outputs: Mapping[str, int] | None = {}
        if symbol.traced > 1:
            outputs = None
            if witness is not None:
                rows = Rows(self.job.lab, witness.subject, symbol.traced, self.request.batch_axes)
                try:
                    outputs = rows.output_axes(witness.feed, self.job.lab.tolerance)
                except RunError:
                    outputs = None
        if outputs is None:
            message = "the rows could not be shown to be independent"
            raise RefusalError(
                [refused("rows-differ", last_node(self.baseline.model), message, "")]
            )
        return self._free(self._one_group), Size.of(symbol), outputs

    def _free(self, request: Request) -> Steps:
        job, model = self.job, self.baseline.model.clone()
        annotate.set_inputs(model, self.request.dims())
        steps = Steps(job, model, self.witness)
        working = [name for name in request.independent if self.needs_work(name)]
        trace = job.trace(steps.model, request.bind())
        self._apply(steps, request, trace, alignment.signals)
        if any(map(self.needs_work, self.request.axes)):
            self._apply(steps, request, trace, sequences.plan)
        if set(working) - {request.batch}:
            self._apply(steps, request, trace, framing.plan)
        if not working:
            self._apply(steps, request, trace, alignment.squeezes)
            return steps
        job.progress("following the axes")
        plan = self._plan(steps.model, request)
        if steps.reach_opset(max(map(least_opset, plan.repairs), default=0)):
            plan = self._plan(steps.model, request)
        for repair in plan.repairs:
            steps.apply(repair)
        steps.guards += plan.guards
        steps.findings += plan.findings
        return steps

    def _apply(
        self, steps: Steps, request: Request, trace: Trace, plan: Callable[[Trace], Repair]
    ) -> None:
        """Plan a pass from a literal reading, which is made afresh if the model has changed."""
        if trace.model is not steps.model:
            trace = self.job.trace(steps.model, request.bind())
        repair = plan(trace)
        if steps.reach_opset(least_opset(repair)):
            repair = plan(self.job.trace(steps.model, request.bind()))
        steps.apply(repair)

    def _plan(self, model: ir.Model, request: Request) -> strides.Plan:
        def plan_for(sizes: Mapping[str, int]) -> strides.Plan:
            choices = Choices(self.assume)
            known = {name: size for name, size in sizes.items() if name in request.axes}
            binding = request.with_axes(traced=known).bind()
            return strides.plan(self.job.trace(model, binding, choices), choices)

        plan = plan_for({})
        fixes = [finding for repair in plan.repairs for finding in repair.findings]
        if plan.refusals:
            raise RefusalError([*plan.refusals, *(replace(f, status="found") for f in fixes)])
        for rival in self.baseline.rivals:
            other = plan_for(rival)
            theirs = [finding for repair in other.repairs for finding in repair.findings]
            if not other.refusals and theirs != fixes:
                first = next(f for f in (*fixes, *theirs) if (f in fixes) != (f in theirs))
                flags = [
                    " ".join(f"--traced {name}={sizes[name]}" for name in rival)
                    for sizes in (self.request.sizes, rival)
                ]
                message = "several traced sizes fit the file, and they lead to different repairs"
                advice = f"say which it was, such as {flags[0]}, or {flags[1]}"
                raise RefusalError(
                    [Finding("unknown-trace", first.node, "refused", message, advice=advice)]
                )
        return plan
