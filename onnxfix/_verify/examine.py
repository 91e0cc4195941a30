"""Run a candidate at new sizes, and gather the evidence for each axis."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np

from onnxfix._errors import InputError
from onnxfix._findings import REPORT_IT
from onnxfix._graphs import dims_of
from onnxfix._results import Finding, Limits, listed
from onnxfix._rewrite import saved_shapes
from onnxfix._shapes import roles
from onnxfix._shapes.analysis import How
from onnxfix._sizes.algebra import Kind
from onnxfix._verify.candidate import Candidate
from onnxfix._verify.failures import NO_CHECKS, blamed
from onnxfix._verify.job import Job
from onnxfix._verify.oracles import Oracles, Run, where
from onnxfix._verify.probes import Prober, Sizes
from onnxfix._verify.runner import Feed, Outputs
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


@dataclass
class Tally:
    """What the runs showed, by axis."""

    tried: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    sources: dict[str, dict[str, None]] = field(default_factory=lambda: defaultdict(dict))
    # Axes with answers for shorter inputs only, and a reason to think that longer ones differ.
    doubted: set[str] = field(default_factory=set)
    notes: list[Finding] = field(default_factory=list)


@dataclass
class Examiner:
    """Refuses the candidate at the first disagreement."""

    job: Job
    candidate: Candidate
    oracles: Oracles
    prober: Prober
    limits: dict[str, Limits]
    evidence: Tally

    def examine(self) -> None:
        job, oracles, request = self.job, self.oracles, self.candidate.request
        feeds: list[tuple[Sizes, Feed]]
        feeds = [(sizes, self._feed(sizes)) for sizes in self.prober.probes()]
        if job.expected:
            feeds.append(self._given_feed())
        runs = self._run_all(feeds)
        job.progress("comparing with independent answers")
        answered = False
        for run in runs:
            moved = [n for n, size in run.sizes.items() if size != request.axes[n].traced]
            if job.expected and run.feed is feeds[-1][1]:
                oracles.against_truth(run, job.expected, "the expected outputs")
                self._credit(moved, "the expected outputs")
            if oracles.reference(run):
                self._credit(moved, job.options.reference_name)
                answered |= bool(moved)
            elif request.batch in moved and oracles.rows(run) and self.candidate.trusted:
                self._credit([request.batch or ""], "the original, row by row")
        if oracles.declined and not answered:
            message = f"{job.options.reference_name} gave no answer at a new size"
            message += f": it raised {oracles.declined[0]}"
            self.evidence.notes.append(Finding("reference-failed", None, "note", message))
        for name in request.independent:
            if name != request.batch and not self.evidence.sources[name]:
                self._try_padding(name)
        if complaint := oracles.baseline.new_complaint(job, self.candidate.model):
            raise oracles.refusal(None, {}, complaint)

    def _feed(self, sizes: Sizes) -> Feed:
        try:
            return self.job.feed(self.oracles.binding, sizes)
        except RunError as error:
            raise self.oracles.refusal(None, sizes, str(error), NO_CHECKS) from error

    def _credit(self, names: list[str], source: str) -> None:
        for name in names:
            self.evidence.sources[name][source] = None

    def _given_feed(self) -> tuple[Sizes, Feed]:
        job, request = self.job, self.candidate.request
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
        job, oracles = self.job, self.oracles
        job.progress("running at new sizes")
        ran = []
        for sizes, feed in feeds:
            try:
                ran.append((sizes, feed, job.runner.run(oracles.staged, feed)))
            except RunError as error:
                if self._is_table_limit(sizes, error):
                    continue
                if (other := self._within_hidden_limit(sizes, error)) is None:
                    node = blamed(oracles.staged.model, error)
                    advice = REPORT_IT if error.kind in ("run", "load") else NO_CHECKS
                    raise oracles.refusal(node, sizes, str(error), advice) from error
                ran.append(other)
        for sizes, _, outputs in ran:
            self._check_shapes(sizes, outputs)
            for name, size in sizes.items():
                self.evidence.tried[name].add(size)
        job.progress("running with optimisation")
        for sizes, feed, outputs in ran:
            try:
                optimized = job.runner.run(oracles.staged, feed, optimize=True)
                why = job.runner.tolerance.first(oracles.staged.names, optimized, outputs)
            except RunError as error:
                why = str(error)
            if why and not self._optimiser_is_at_fault:
                raise oracles.refusal(
                    None, sizes, f"runtime optimisation changes the result: {why}"
                )
        return [Run(*run) for run in ran]

    def _within_hidden_limit(
        self, sizes: Sizes, error: RunError
    ) -> tuple[Sizes, Feed, Outputs] | None:
        """A run of an unchanged model at other lengths, which shows that they are not baked."""
        request, runner = self.candidate.request, self.job.runner
        lengths = {n: size for n, size in request.sizes.items() if n != request.batch}
        if not self.candidate.as_it_came or error.kind != "run" or lengths.items() <= sizes.items():
            return None
        for factor in (0.5, 2):
            other = sizes | {name: max(int(size * factor), 2) for name, size in lengths.items()}
            with contextlib.suppress(RunError):
                feed = self._feed(other)
                outputs = runner.run(self.oracles.staged, feed)
                node = blamed(self.oracles.staged.model, error)
                message = f"the model has a limit that was not derived: at {where(sizes)}, {error}"
                name = None if node is None else node.name
                self.evidence.notes.append(Finding("limit", name, "note", message))
                return other, feed, outputs
        return None

    @functools.cached_property
    def _optimiser_is_at_fault(self) -> bool:
        """Whether optimisation changes the original's answers too, as it may under quantization."""
        runner, baseline = self.job.runner, self.oracles.baseline
        try:
            optimized = runner.run(baseline.staged, baseline.feed, optimize=True)
        except RunError:
            return True
        strict = replace(
            runner.tolerance, rtol=runner.tolerance.rtol / 10, norm=runner.tolerance.norm / 10
        )
        return strict.first(baseline.staged.names, optimized, baseline.outputs) is not None

    def _is_table_limit(self, sizes: Sizes, error: RunError) -> bool:
        """Whether computed positions ran off a table. The largest size that fits is then noted."""
        oracles, traced = self.oracles, self.candidate.request.sizes
        node = blamed(oracles.analysis.model, error)
        grown = [
            n for n, size in sizes.items() if size > traced[n] and n != self.candidate.request.batch
        ]
        if node is None or node.op_type != "Gather" or len(grown) != 1 or error.cause != "index":
            return False
        if oracles.analysis.operand(node, 0).stored is None:
            return False
        name = grown[0]
        self.limits[name] = replace(self.limits[name], max=traced[name])
        message = f"positions run off a table at {name}={sizes[name]}; the traced size is safe"
        self.evidence.notes.append(Finding("limit", node.name, "note", message))
        return True

    def _check_shapes(self, sizes: Sizes, outputs: list[object]) -> None:
        oracles, values = self.oracles, self.oracles.binding.at(sizes)
        pairs = zip(
            oracles.analysis.model.graph.outputs, self.candidate.model.graph.outputs, strict=True
        )
        for (value, annotated), result in zip(pairs, outputs, strict=True):
            shape = oracles.analysis.sizes(value)
            if shape is None or not isinstance(result, np.ndarray):
                continue
            want = [None if s.has(Kind.OPAQUE, Kind.DATA) else s.evaluate(values) for s in shape]
            if len(want) == result.ndim and all(
                a in (b, None) for a, b in zip(want, result.shape, strict=True)
            ):
                continue
            if not self.candidate.as_it_came:
                why = f"{value.name!r} is {listed(result.shape)}, and {listed(want)} was predicted"
                raise oracles.refusal(value.producer(), sizes, why)
            # The model is as it came, so the prediction is what is wrong.
            dims = dims_of(annotated) or ()
            saved_shapes.strip(self.candidate.model)
            saved_shapes.set_dims(annotated, (None,) * len(dims))

    def _try_padding(self, name: str) -> None:
        request, oracles = self.candidate.request, self.oracles
        traced = request.sizes
        if not request.axes[name].needs_work or not self.candidate.trusted:
            return
        if any(f.code in LENGTH_IN_VALUES or f.after == "last" for f in oracles.candidate.findings):
            return
        symbol = oracles.binding.symbols[name]
        averaged = any(across.how is How.MEAN for across in roles.mixing(oracles.analysis, symbol))
        if averaged or roles.reader(oracles.analysis, symbol) is not None:
            return
        sizes = self.prober.near(traced, name, max(traced[name] * 2 // 3, 2))
        if sizes[name] < traced[name] and oracles.padding(name, sizes):
            self._credit([name], "the original on a padded input")
            self.evidence.tried[name].add(sizes[name])
            assumed = any(f.status == "assumed" for f in oracles.candidate.findings)
            if assumed or any(
                oracles.analysis.is_lone_block(n, symbol) for n in oracles.analysis.nodes
            ):
                self.evidence.doubted.add(name)
