"""The one loop through which a model is changed: plan, apply, check, and keep or roll back."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx_ir as ir

from onnxfix._findings import Choices, RefusalError, unwritten
from onnxfix._graphs import last_node
from onnxfix._passes import PASSES, Stage, opset
from onnxfix._passes.base import Context, Goal, Pass
from onnxfix._results import Finding, PassRun
from onnxfix._rewrite import apply
from onnxfix._rewrite.edits import Guard, Rewrite
from onnxfix._rewrite.emit import UnreadableSizeError
from onnxfix._rewrite.saved_shapes import stripped
from onnxfix._rewrite.tidy import name_everything
from onnxfix._shapes.analysis import ShapeAnalysis
from onnxfix._shapes.request import Request
from onnxfix._shapes.walk import Recogniser
from onnxfix._verify import expressions
from onnxfix._verify.baseline import ORIGINAL, BaselineRun, Verdict, check_early_pass
from onnxfix._verify.failures import check_failed, refusal_for
from onnxfix._verify.job import Job

Check = Callable[[ir.Model], Verdict]


@dataclass(frozen=True)
class Plan:
    """What some passes would change, and what they found and assumed."""

    rewrites: list[tuple[Pass, Rewrite]]
    findings: list[Finding]

    @property
    def refusals(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.status == "refused"]

    @property
    def fixes(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.status == "fixed"]


@dataclass(frozen=True)
class _Step:
    """A pass that was applied to a copy, and is yet to be checked."""

    pass_: Pass
    rewrite: Rewrite
    before: ir.Model
    after: ir.Model
    opset: int  # that `after` needs


@dataclass
class PassLoop:
    """A model under repair. A pass that fails its check leaves it as it was, and is refused.

    The first passes make the model readable, and only then is it known at which sizes it runs.
    Their checks wait for `start_checks`.
    """

    job: Job
    goal: Goal
    model: ir.Model
    baseline: BaselineRun | None = None
    findings: list[Finding] = field(default_factory=list)
    guards: list[Guard] = field(default_factory=list)
    runs: list[PassRun] = field(default_factory=list)
    labels: set[str] = field(default_factory=set)  # given to nodes that had no name
    edited: bool = False  # whether a node has changed
    trusted: bool = True  # False once a pass changed values: the original is no answer then
    _waiting: list[_Step] = field(default_factory=list)

    def fork(self, **goal: Any) -> PassLoop:
        """A loop that goes on from here by itself, toward a goal with these fields changed."""
        return replace(
            self,
            goal=replace(self.goal, **goal),
            findings=[],
            guards=[],
            runs=list(self.runs),
            edited=False,
            _waiting=list(self._waiting),
        )

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        """Undo the whole block, and go on, if it ends in a refusal."""
        saved = {name: list(x) if isinstance(x, list) else x for name, x in vars(self).items()}
        try:
            yield
        except RefusalError:
            vars(self).update(saved)

    def run(self, stage: Stage, request: Request | None = None) -> None:
        """Run the passes of a stage. They see the axes of `request`, or else those of the goal."""
        passes = PASSES[stage]
        for group in [passes] if stage is Stage.SIZES else ([one] for one in passes):
            self.apply(group, request, repairing=stage is Stage.SIZES)

    def apply(
        self,
        passes: Sequence[Pass],
        request: Request | None = None,
        repairing: bool = False,
        check: Check | None = None,
    ) -> None:
        """Plan `passes` from one analysis, and then apply and check each in turn.

        A pass that rearranges the inputs or outputs brings a `check` of its own.
        """
        plan = self.plan(passes, request, repairing)
        if plan.refusals:
            raise RefusalError([*plan.refusals, *unwritten(plan.fixes)], self.runs)
        steps = self._steps(plan)
        if (needed := max((step.opset for step in steps), default=0)) > self.model.opset_imports[
            ""
        ]:
            self.apply([opset.raising_to(needed)])
            return self.apply(passes, request, repairing, check)
        for step in steps:
            self._check(step, check)
            self.model = step.after
            self.edited |= step.pass_.changes_nodes
            self.trusted &= step.pass_.preserves_values
        self.guards += [guard for _, rewrite in plan.rewrites for guard in rewrite.guards]
        self.findings += [f for f in plan.findings if f.status != "note" or f not in self.findings]
        return None

    def plan(
        self, passes: Sequence[Pass], request: Request | None = None, repairing: bool = False
    ) -> Plan:
        """With `repairing`, the analysis takes each number that could be a size as an unknown."""
        model, seen, choices = (
            self.model,
            request or self.goal.request,
            Choices(self.goal.options.assume),
        )
        shared = self.analyse_for_repair(seen, choices) if repairing else None

        def analyse(recognisers: Sequence[Recogniser]) -> ShapeAnalysis:
            return shared or self.job.analyse(model, seen, None, recognisers)

        for_repair = functools.partial(self.analyse_for_repair, seen)
        evaluate = functools.partial(expressions.evaluate, self.job.runner.runtime, model)
        compute = functools.partial(self.job.compute, model, seen)
        context = Context(
            model, self.goal, choices, self.guards, analyse, for_repair, evaluate, compute
        )
        rewrites = [(one, one.plan(context)) for one in passes]
        findings = [finding for _, rewrite in rewrites for finding in rewrite.findings]
        return Plan(rewrites, [*findings, *choices.findings.values()])

    def analyse_for_repair(self, request: Request, choices: Choices | None = None) -> ShapeAnalysis:
        """The analysis that the stage SIZES is planned from."""
        self.job.progress("following the axes")
        recognisers = [one.recognise for one in PASSES[Stage.SIZES] if one.recognise]
        choices = choices or Choices(self.goal.options.assume)
        return self.job.analyse(self.model, request, choices, recognisers)

    def start_checks(self, request: Request, name: str = ORIGINAL) -> None:
        """Check the passes so far at the sizes of `request`, and hold later ones to this model."""
        model, runs, baseline = stripped(self.model), list(self.runs), None
        if self.job.options.verify:
            for step in self._waiting:
                verdict = check_early_pass(
                    self.job, request, step.before, step.after, _altered(step)
                )
                _record(runs, step, verdict)
            baseline = BaselineRun.of(self.job, model, request, name)
        self.model, self.runs, self.baseline, self._waiting = model, runs, baseline, []

    def _steps(self, plan: Plan) -> list[_Step]:
        steps, model = [], self.model
        for pass_, rewrite in plan.rewrites:
            if not rewrite:
                continue
            self.job.progress(f"pass: {pass_.name}")
            try:
                after, needed = apply.apply(model, rewrite)
            except UnreadableSizeError as error:
                message = f"the pass '{pass_.name}' needs a size before the model has computed it"
                raise RefusalError([check_failed(last_node(model), message)], self.runs) from error
            if rewrite.transform is not None and pass_.changes_nodes:
                self.labels |= name_everything(after)
            steps.append(_Step(pass_, rewrite, model, after, needed))
            model = after
        return steps

    def _check(self, step: _Step, check: Check | None) -> None:
        if not self.job.options.verify:
            self.runs.append(PassRun(step.pass_.name, None))
        elif check is not None:
            _record(self.runs, step, check(step.after))
        elif self.baseline is None:
            self._waiting.append(step)
        else:
            # Saved shapes meet the checker after the runs at new sizes, which may withdraw some.
            verdict = self.baseline.check(self.job, step.after, step.pass_.changes_nodes)
            _record(self.runs, step, verdict)


def _altered(step: _Step) -> set[str]:
    """The nodes whose values the pass is meant to change."""
    return set() if step.pass_.preserves_values else step.rewrite.nodes


def _record(runs: list[PassRun], step: _Step, verdict: Verdict) -> None:
    """Add the pass to `runs`, and refuse it if it failed."""
    runs.append(PassRun(step.pass_.name, verdict.against, kept=verdict.why is None))
    if verdict.why is not None:
        message = f"the pass '{step.pass_.name}' was rolled back: at the traced size, {verdict.why}"
        finding = check_failed(verdict.node, message, step.pass_.advice)
        raise refusal_for(verdict.error)([finding], runs)
