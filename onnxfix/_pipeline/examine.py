"""Run a candidate at new sizes, and gather the evidence for each axis."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np

from onnxfix._analysis import roles
from onnxfix._analysis.sizes import Kind
from onnxfix._errors import InputError
from onnxfix._findings import Finding, listed
from onnxfix._passes import annotate
from onnxfix._pipeline.oracles import Oracles, Run, where
from onnxfix._pipeline.probes import Prober, Sizes
from onnxfix._pipeline.steps import NO_CHECKS, REPORT_IT, blamed
from onnxfix._pipeline.strategies import Attempt
from onnxfix._report import Limits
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

    attempt: Attempt
    oracles: Oracles
    prober: Prober
    limits: dict[str, Limits]
    evidence: Tally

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
            assumed = any(f.status == "assumed" for f in oracles.candidate.findings)
            if assumed or any(oracles.trace.is_lone_block(n, symbol) for n in oracles.trace.nodes):
                self.evidence.doubted.add(name)
