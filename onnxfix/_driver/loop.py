"""The one loop through which a model is changed: plan, apply, check, and keep or roll back."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx_ir as ir

from onnxfix import _idioms
from onnxfix._findings import RefusalError, unwritten
from onnxfix._graphs import last_node
from onnxfix._passes import PASSES, Stage
from onnxfix._passes.base import Context, Goal, Pass
from onnxfix._passes.validity import opset
from onnxfix._results import Finding, PassRun
from onnxfix._rewrite import apply
from onnxfix._rewrite.edits import Guard, Rewrite
from onnxfix._rewrite.emit import UnreadableSizeError
from onnxfix._rewrite.saved_shapes import stripped
from onnxfix._rewrite.tidy import name_everything
from onnxfix._shapes.analysis import ShapeAnalysis
from onnxfix._shapes.guesses import Choices, Guess
from onnxfix._shapes.request import Request
from onnxfix._shapes.walk import Recogniser
from onnxfix._verify import expressions, non_finite
from onnxfix._verify.baseline import ORIGINAL, BaselineRun, Verdict, check_early_pass
from onnxfix._verify.failures import check_failed, refusal_for
from onnxfix._verify.job import Job

Check = Callable[[ir.Model], Verdict]
SIZE_PASSES = (*PASSES[Stage.SIZES], *_idioms.PASSES)
RECOGNISERS = (*_idioms.RECOGNISERS, *(one.recognise for one in SIZE_PASSES if one.recognise))
MOST_ROUNDS = 256  # of a pass that repeats; a fault that is left then keeps the model from running
MADE_TO_RUN = "the model as repaired to load"  # in place of an original that gives no outputs


@dataclass(frozen=True)
class Plan:
    """What some passes would change, and what they found and assumed."""

    rewrites: list[tuple[Pass, Rewrite]]
    findings: list[Finding]
    guesses: list[Guess]
    analysis: ShapeAnalysis | None  # if the passes shared one

    def refusal(self, runs: Sequence[PassRun]) -> RefusalError:
        """Return the error for a plan with refusals, of the type that its passes give them."""
        refusing = (
            one for one, own in self.rewrites if any(f.status == "refused" for f in own.findings)
        )
        kind = next(
            (one.refusal for one in refusing if one.refusal is not RefusalError), RefusalError
        )
        error = kind([*self.refusals, *unwritten(self.fixes)], runs)
        if (analysis := self.analysis) is not None:
            asked = {g.id: g.axes for g in self.guesses}
            names = {f.node: f.id for f in self.refusals}
            nodes = (node for node in analysis.nodes if node.name in names)
            error.axes = [asked.get(names[node.name]) or analysis.axes_at(node) for node in nodes]
        return error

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
    guesses: list[Guess] = field(default_factory=list)
    guards: list[Guard] = field(default_factory=list)
    runs: list[PassRun] = field(default_factory=list)
    labels: set[str] = field(default_factory=set)  # given to nodes that had no name
    edited: bool = False  # whether a node has changed
    trusted: bool = True  # False once a pass changed values: the original is no answer then
    uncompared: list[str] = field(default_factory=list)  # passes whose changes had no oracle
    _waiting: list[_Step] = field(default_factory=list)

    def fork(self, **goal: Any) -> PassLoop:
        """A loop that goes on from here by itself, toward a goal with these fields changed."""
        return replace(
            self,
            goal=replace(self.goal, **goal),
            findings=[],
            guesses=list(self.guesses),
            guards=[],
            uncompared=list(self.uncompared),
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

    def run(
        self,
        stage: Stage,
        request: Request | None = None,
        check: Callable[[ir.Model, ir.Model], Verdict] | None = None,
    ) -> None:
        """Run the passes of a stage. They see the axes of `request`, or else those of the goal.

        A `check` is given the model before and after each pass.
        """
        if stage is Stage.SIZES:
            self.apply(SIZE_PASSES, request, repairing=True)
            return
        for one in PASSES[stage]:
            self.repeat(one, request, check)

    def repeat(
        self,
        one: Pass,
        request: Request | None = None,
        check: Callable[[ir.Model, ir.Model], Verdict] | None = None,
    ) -> None:
        """Apply a pass once, or until it changes nothing if it is one that repeats."""
        for _ in range(MOST_ROUNDS if one.repeats else 1):
            before = self.model
            self.apply([one], request, check=check and functools.partial(check, before))
            if self.model is before:
                break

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
            self.guesses += plan.guesses
            raise plan.refusal(self.runs)
        steps = self._steps(plan)
        needed = max((step.opset for step in steps), default=0)
        if needed > self.model.opset_imports[""]:
            self.apply([opset.raising_to(needed)])
            return self.apply(passes, request, repairing, check)
        for step in steps:
            self._check(step, check)
            self.model = step.after
            self.edited |= step.pass_.changes_nodes
            self.trusted &= step.pass_.oracle != "upstream"
        self.guesses += plan.guesses
        self.guards += [guard for _, rewrite in plan.rewrites for guard in rewrite.guards]
        self.findings += [f for f in plan.findings if f.status != "note" or f not in self.findings]
        return None

    def plan(
        self, passes: Sequence[Pass], request: Request | None = None, repairing: bool = False
    ) -> Plan:
        """With `repairing`, the analysis takes each number that could be a size as an unknown."""
        model, seen = self.model, request or self.goal.request
        choices = Choices(self.goal.options.assume)
        shared = self.analyse_for_repair(seen, choices) if repairing else None

        def analyse(recognisers: Sequence[Recogniser]) -> ShapeAnalysis:
            return shared or self.job.analyse(model, seen, None, recognisers)

        for_repair = functools.partial(self.analyse_for_repair, seen)
        evaluate = functools.partial(expressions.evaluate, self.job.runner.runtime, model)
        compute = functools.partial(self.job.compute, model, seen)
        context = Context(
            model,
            self.goal,
            choices,
            self.guards,
            analyse,
            for_repair,
            evaluate,
            compute,
            self.job.support,
            functools.partial(self.job.run_error, model, seen),
            functools.partial(non_finite.overflowing, self.job, model, seen),
        )
        rewrites: list[Rewrite] = []
        for one in passes:
            rewrites.append(one.plan(replace(context, earlier=tuple(rewrites))))
        findings = [
            *(f for rewrite in rewrites for f in rewrite.findings),
            *choices.findings.values(),
        ]
        guesses = list(choices.guesses.values())
        if shared is not None:
            guesses = [g.resolved(shared.solver.size, shared.axes_at(g.node)) for g in guesses]
        return Plan(list(zip(passes, rewrites, strict=True)), findings, guesses, shared)

    def analyse_for_repair(self, request: Request, choices: Choices | None = None) -> ShapeAnalysis:
        """The analysis that the stage SIZES is planned from."""
        self.job.progress("following the axes")
        choices = choices or Choices(self.goal.options.assume)
        return self.job.analyse(self.model, request, choices, RECOGNISERS)

    def start_checks(self, request: Request, subject: str | None = None) -> None:
        """Check the passes so far at the sizes of `request`, and hold later ones to this model."""
        model, runs, baseline = stripped(self.model), list(self.runs), None
        uncompared, notes = list(self.uncompared), []
        for step in self._waiting:
            oracle, changed = step.pass_.oracle, step.rewrite.nodes
            check = functools.partial(check_early_pass, self.job, request, step.before, step.after)
            verdict = check(oracle, changed)
            if (
                verdict.why
                and verdict.oracle == "reference-evaluator"
                and not step.pass_.is_defined
            ):
                verdict = check("upstream", changed)
            _record(runs, step, verdict)
            if step.rewrite.narrows and verdict.gap is not None:
                message = f"the narrower types move the outputs by up to {verdict.gap:.3g}"
                notes.append(Finding("measured-error", None, "note", message))
            if step.pass_.changes_nodes and verdict.oracle in ("upstream", "none"):
                uncompared.append(step.pass_.name)
        if self.job.options.verify:
            subject = subject or (MADE_TO_RUN if uncompared else ORIGINAL)
            baseline = BaselineRun.of(self.job, model, request, subject)
        self.model, self.runs, self.baseline = model, runs, baseline
        self.uncompared, self._waiting = uncompared, []
        self.findings += notes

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
            self.runs.append(PassRun(step.pass_.name, None, oracle="none"))
            self.uncompared += [step.pass_.name] if step.pass_.changes_nodes else []
        elif check is not None:
            _record(self.runs, step, verdict := check(step.after))
            self.uncompared += [step.pass_.name] if verdict.oracle == "none" else []
        elif self.baseline is None:
            self._waiting.append(step)
        else:
            same_nodes = None if step.pass_.changes_nodes else step.before
            _record(self.runs, step, self.baseline.check(self.job, step.after, same_nodes))


def _record(runs: list[PassRun], step: _Step, verdict: Verdict) -> None:
    """Add the pass to `runs`, and refuse it if it failed."""
    runs.append(PassRun(step.pass_.name, verdict.against, verdict.why is None, verdict.oracle))
    if verdict.why is not None:
        message = f"the pass '{step.pass_.name}' was rolled back: at the traced size, {verdict.why}"
        finding = check_failed(verdict.node, message, step.pass_.advice)
        raise refusal_for(verdict.error)([finding], runs)
