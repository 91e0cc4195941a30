"""The final check: run a candidate at new sizes, and say how far each axis can be trusted."""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from onnxfix._analysis import roles
from onnxfix._analysis.limits import holds, limits_of
from onnxfix._analysis.sizes import Kind
from onnxfix._analysis.trace import Trace
from onnxfix._errors import InputError
from onnxfix._findings import Finding, RefusalError, listed, refused
from onnxfix._passes import annotate
from onnxfix._pipeline.oracles import Oracles, Run, where
from onnxfix._pipeline.probes import Prober, Sizes
from onnxfix._pipeline.steps import NO_CHECKS, REPORT_IT, blamed, last_node
from onnxfix._pipeline.strategies import Attempt, Candidate
from onnxfix._plan import strides
from onnxfix._report import Axis, Dims, Evidence, Limits
from onnxfix._verify.lab import Feed, Outputs
from onnxfix._verify.runtime import RunError

# Findings after which a value depends on a length, so that padding changes the answer.
LENGTH_IN_VALUES = {
    "size-in-scalar",
    "ambiguous-step",
    "baked-index",
    "ambiguous-cut",
    "same-padding",
    "resize-target",
}


@dataclass(frozen=True)
class Checked:
    """A model that may be handed over."""

    model: ir.Model
    findings: tuple[Finding, ...]
    axes: tuple[Axis, ...]
    edited: bool


def check(attempt: Attempt, candidate: Candidate, declared: Mapping[str, Dims | None]) -> Checked:
    """Annotate and check `candidate`. `declared` has the dims of the original's outputs."""
    job, request = attempt.job, attempt.request
    job.progress("deriving the shapes")
    binding = request.bind()
    trace = job.trace(candidate.model, binding)
    if conflicts := strides.conflicts(trace):
        raise RefusalError(conflicts)
    conditions = trace.solver.conditions()
    limits = {name: limits_of(symbol, conditions) for name, symbol in binding.symbols.items()}
    _check_wishes(attempt, trace, limits)
    model = candidate.model.clone()
    annotate.annotate(model, trace, declared)
    evidence = _Evidence()
    if attempt.witness is not None:
        prober = Prober(request, binding, conditions, limits, job.options.ranges)
        subject = job.lab.load(model)
        oracles = Oracles(job, request, binding, attempt.witness, candidate, subject, trace)
        _Examiner(attempt, oracles, prober, limits, evidence).examine()
    axes = tuple(_axis(attempt, candidate, name, limits[name], evidence) for name in limits)
    if job.options.require and (weak := [a.name for a in axes if a.evidence != "verified"]):
        message = f"{' and '.join(weak)} could only be inferred, for want of an independent answer"
        advice = "give true outputs at another size with --inputs and --expect, or a reference"
        raise RefusalError([refused("not-verified", last_node(model), message, advice)])
    return Checked(model, (*candidate.findings, *evidence.notes), axes, candidate.edited)


def _check_wishes(attempt: Attempt, trace: Trace, limits: Mapping[str, Limits]) -> None:
    """Refuse a pinned size or a range that the model's limits rule out."""
    conditions = trace.solver.conditions()
    for name, axis in attempt.request.independent.items():
        bounds, own = attempt.job.options.ranges.get(name), limits[name]
        wrong = [
            size
            for size in bounds or ()
            if not own.min - own.multiple_of < size <= (own.max or size)
        ]
        wrong += [axis.pin] if axis.pin and not own.accepts(axis.pin) else []
        for size in wrong:
            broken = (
                c
                for c in conditions
                for s in c.gap.symbols
                if s.name == name and not holds([c], {s: size})
            )
            if (condition := next(broken, None)) is not None:
                message = f"{name} cannot be {size}: the model takes {own}"
                raise RefusalError(
                    [
                        refused(
                            "outside-limits", condition.node, message, "ask for sizes within that"
                        )
                    ]
                )


@dataclass
class _Evidence:
    tried: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    sources: dict[str, dict[str, None]] = field(default_factory=lambda: defaultdict(dict))
    partial: set[str] = field(default_factory=set)  # axes whose answers cover shorter inputs only
    notes: list[Finding] = field(default_factory=list)


def _axis(
    attempt: Attempt, candidate: Candidate, name: str, limits: Limits, found: _Evidence
) -> Axis:
    axis, sources = attempt.request.axes[name], tuple(found.sources[name])
    level: Evidence = "verified" if sources else "inferred"
    assumed = any(finding.status == "assumed" for finding in candidate.findings)
    if name in found.partial and assumed and (limits.max is None or limits.max > axis.size):
        level = "inferred"
    if attempt.witness is None:
        level = "unchecked"
    low, high = attempt.job.options.ranges.get(name, (0, math.inf))
    tried = tuple(sorted(size for size in found.tried[name] if low <= size <= high))
    return Axis(name, level, name == attempt.request.batch, axis.traced, limits, tried, sources)


@dataclass
class _Examiner:
    attempt: Attempt
    oracles: Oracles
    prober: Prober
    limits: dict[str, Limits]
    evidence: _Evidence

    def examine(self) -> None:
        job, oracles, request = self.attempt.job, self.oracles, self.attempt.request
        feeds: list[tuple[Sizes, Feed]]
        feeds = [(sizes, self._feed(sizes)) for sizes in self.prober.probes()]
        if job.expected:
            feeds.append(self._given_feed())
        runs = self._run_all(feeds)
        job.progress("comparing with independent answers")
        for run in runs:
            moved = [n for n, size in run.sizes.items() if size != request.axes[n].traced]
            if job.expected and run.feed is feeds[-1][1]:
                oracles.against_truth(run, job.expected, "the expected outputs")
                self._credit(moved, "the expected outputs")
            if oracles.reference(run):
                self._credit(moved, "the reference")
            elif request.batch in moved and oracles.rows(run) and self.attempt.baseline.trusted:
                self._credit([request.batch or ""], "the original, row by row")
        if oracles.declined and not any(
            "the reference" in s for s in self.evidence.sources.values()
        ):
            message = f"the reference gave no answer at a new size: it raised {oracles.declined[0]}"
            self.evidence.notes.append(Finding("reference-failed", None, "note", message))
        for name in request.independent:
            if name != request.batch and not self.evidence.sources[name]:
                self._try_padding(name)
        if oracles.witness.complaint is None:
            complaint = job.lab.runtime.check(job.lab.document.stage(oracles.subject.model))
            if complaint:
                raise oracles.refusal(None, {}, f"the checker objects: {complaint}")

    def _feed(self, sizes: Sizes) -> Feed:
        try:
            return self.attempt.job.feed(self.oracles.binding, sizes)
        except RunError as error:
            raise self.oracles.refusal(None, sizes, str(error), NO_CHECKS) from error

    def _credit(self, names: list[str], source: str) -> None:
        for name in names:
            self.evidence.sources[name][source] = None

    def _given_feed(self) -> tuple[Sizes, Feed]:
        job, request = self.attempt.job, self.attempt.request
        sizes = dict(request.sizes)
        for name in sizes:
            for value, position, term in request.places(name):
                if value in job.samples:
                    sizes[name] = job.samples[value].shape[position] // term.factor
        for name, shape in self.oracles.binding.shapes(sizes).items():
            if name not in job.samples or shape not in (None, job.samples[name].shape):
                wanted = f"{name!r} as {listed(shape or ())}"
                raise InputError(f"to be compared with expect, inputs must hold {wanted}")
        return sizes, dict(job.samples)

    def _run_all(self, feeds: list[tuple[Sizes, Feed]]) -> list[Run]:
        job, oracles = self.attempt.job, self.oracles
        job.progress("running at new sizes")
        ran = []
        for sizes, feed in feeds:
            try:
                ran.append((sizes, feed, job.lab.run(oracles.subject, feed)))
            except RunError as error:
                if self._is_table_limit(sizes, error):
                    continue
                if (other := self._within_hidden_limit(sizes, error)) is None:
                    node = blamed(oracles.subject.model, error)
                    advice = REPORT_IT if error.kind in ("run", "load") else NO_CHECKS
                    raise oracles.refusal(node, sizes, str(error), advice) from error
                ran.append(other)
        for sizes, _, outputs in ran:
            self._check_shapes(sizes, outputs)
            for name, size in sizes.items():
                self.evidence.tried[name].add(size)
        job.progress("running with optimisation")
        runs = []
        for sizes, feed, outputs in ran:
            try:
                runs.append(
                    Run(sizes, feed, outputs, job.lab.run(oracles.subject, feed, optimize=True))
                )
                why = job.lab.tolerance.first(oracles.subject.names, runs[-1].optimized, outputs)
            except RunError as error:
                runs.append(Run(sizes, feed, outputs, outputs))
                why = str(error)
            if why and not self._optimiser_is_at_fault():
                raise oracles.refusal(
                    None, sizes, f"runtime optimisation changes the result: {why}"
                )
        return runs

    def _within_hidden_limit(
        self, sizes: Sizes, error: RunError
    ) -> tuple[Sizes, Feed, Outputs] | None:
        """A run of an unchanged model at other lengths, which shows that they are not baked."""
        request, lab = self.attempt.request, self.attempt.job.lab
        lengths = {n: size for n, size in request.sizes.items() if n != request.batch}
        changed = self.oracles.candidate.edited or not all(
            a.declared for a in request.axes.values()
        )
        if changed or error.kind != "run" or lengths.items() <= sizes.items():
            return None
        for factor in (0.5, 2):
            other = sizes | {name: max(int(size * factor), 2) for name, size in lengths.items()}
            with contextlib.suppress(RunError):
                feed = self._feed(other)
                outputs = lab.run(self.oracles.subject, feed)
                node = blamed(self.oracles.subject.model, error)
                message = f"the model has a limit that was not derived: at {where(sizes)}, {error}"
                name = None if node is None else node.name
                self.evidence.notes.append(Finding("limit", name, "note", message))
                return other, feed, outputs
        return None

    def _optimiser_is_at_fault(self) -> bool:
        """Whether optimisation changes the original's answers too, as it may under quantization."""
        lab, witness = self.attempt.job.lab, self.oracles.witness
        try:
            optimized = lab.run(witness.subject, witness.feed, optimize=True)
        except RunError:
            return True
        strict = replace(lab.tolerance, rtol=lab.tolerance.rtol / 10, norm=lab.tolerance.norm / 10)
        return strict.first(witness.subject.names, optimized, witness.outputs) is not None

    def _is_table_limit(self, sizes: Sizes, error: RunError) -> bool:
        """Whether computed positions ran off a table. The largest size that fits is then noted."""
        job, oracles, traced = self.attempt.job, self.oracles, self.attempt.request.sizes
        node = blamed(oracles.trace.model, error)
        grown = [
            n for n, size in sizes.items() if size > traced[n] and n != self.attempt.request.batch
        ]
        if (
            node is None
            or node.op_type != "Gather"
            or len(grown) != 1
            or "out of data bounds" not in str(error)
        ):
            return False
        if oracles.trace.operand(node, 0).stored is None:
            return False
        name = grown[0]
        self.limits[name] = replace(self.limits[name], max=traced[name])
        message = f"positions run off a table at {name}={sizes[name]}; the traced size is safe"
        self.evidence.notes.append(Finding("limit", node.name, "note", message))
        return job.options.verify

    def _check_shapes(self, sizes: Sizes, outputs: list[object]) -> None:
        oracles, values = self.oracles, self.oracles.binding.at(sizes)
        pairs = zip(
            oracles.trace.model.graph.outputs, oracles.subject.model.graph.outputs, strict=True
        )
        for (value, annotated), result in zip(pairs, outputs, strict=True):
            shape = oracles.trace.sizes(value)
            if shape is None or not isinstance(result, np.ndarray):
                continue
            want = [None if s.has(Kind.OPAQUE, Kind.DATA) else s.evaluate(values) for s in shape]
            if len(want) == result.ndim and all(
                a in (b, None) for a, b in zip(want, result.shape, strict=True)
            ):
                continue
            if oracles.candidate.edited or not all(
                a.declared for a in oracles.request.axes.values()
            ):
                why = f"{value.name!r} is {listed(result.shape)}, and {listed(want)} was predicted"
                raise oracles.refusal(value.producer(), sizes, why)
            # The model is as it came, so the prediction is what is wrong.
            dims = annotate.dims_of(annotated) or ()
            annotate.strip(oracles.subject.model)
            annotate.set_dims(annotated, (None,) * len(dims))

    def _try_padding(self, name: str) -> None:
        attempt, oracles = self.attempt, self.oracles
        traced = attempt.request.sizes
        if not attempt.needs_work(name) or not attempt.baseline.trusted:
            return
        if any(f.code in LENGTH_IN_VALUES or f.after == "last" for f in oracles.candidate.findings):
            return
        symbol = oracles.binding.symbols[name]
        averaged = any(across.how == "mean" for across in roles.mixing(oracles.trace, symbol))
        if averaged or roles.reader(oracles.trace, symbol) is not None:
            return
        sizes = self.prober.near(traced, name, max(traced[name] * 2 // 3, 2))
        if sizes[name] < traced[name] and oracles.padding(name, sizes):
            self._credit([name], "the original on a padded input")
            self.evidence.tried[name].add(sizes[name])
            self.evidence.partial.add(name)
