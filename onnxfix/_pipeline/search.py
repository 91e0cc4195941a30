"""Find a repair that passes the final check, or say what would."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from onnxfix._analysis import roles
from onnxfix._findings import Choices, Finding, RefusalError
from onnxfix._options import Multiple
from onnxfix._pipeline import final
from onnxfix._pipeline.job import Baseline, Job
from onnxfix._pipeline.request import Request
from onnxfix._pipeline.steps import Witness
from onnxfix._pipeline.strategies import Attempt
from onnxfix._report import Dims

MAX_READINGS = 12  # tried against a reference
MAX_FALLBACKS = 4


@dataclass(frozen=True)
class Search:
    """What stays the same from one attempt to the next."""

    job: Job
    baseline: Baseline
    witness: Witness | None
    declared: Mapping[str, Dims | None]  # the dims of the original's outputs

    def deliver(self, request: Request) -> final.Checked:
        try:
            return self._try_readings(request)
        except RefusalError:
            if not self._is_no_batch(request):
                raise
        return self._try_readings(replace(request, batch=None))

    def _is_no_batch(self, request: Request) -> bool:
        """Whether axis 0 was taken for the batch only by its position, and its rows mix."""
        binding, name = request.bind(), request.batch or ""
        if binding.batch is None or self.job.options.batch or "batch" in name.lower():
            return False
        trace = self.job.trace(self.baseline.model, binding, Choices(self.job.options.assume))
        return binding.batch.traced > 1 and bool(roles.mixing(trace, binding.batch))

    def _try_readings(self, request: Request) -> final.Checked:
        """With true answers at hand, the open questions are settled by trying each reading."""
        options = self.job.options
        queue, first = [dict(options.assume)], None
        has_truth = self.witness is not None and (
            options.reference is not None or self.job.expected
        )
        for assume in itertools.islice(queue, MAX_READINGS):
            try:
                checked = self._try_strategies(request, assume)
            except RefusalError as refusal:
                first = first or refusal
                readings = _readings(refusal.findings, assume) if has_truth else ()
                queue += [reading for reading in readings if reading not in queue]
                continue
            if assume == options.assume or all(a.evidence == "verified" for a in checked.axes):
                return checked
        assert first is not None
        raise first

    def _try_strategies(self, request: Request, assume: Mapping[str, str]) -> final.Checked:
        attempt = Attempt(self.job, replace(self.baseline, request=request), self.witness, assume)
        refusals = []
        for strategy in attempt.strategies():
            questions: list[Finding] = []
            try:
                candidate = strategy()
                questions = [f for f in candidate.findings if f.status == "assumed"]
                return final.check(attempt, candidate, self.declared)
            except RefusalError as refusal:
                refusals.append(RefusalError([*refusal.findings, *questions]))
        raise refusals[0]

    def suggest(self, request: Request) -> tuple[str, ...]:
        """Flags with which part of a refused request succeeds. Each is tried before it is named."""
        options = self.job.options
        if request.batch is not None and not options.loop_batch:
            looping = replace(
                self, job=replace(self.job, options=replace(options, loop_batch=True))
            )
            if looping._succeeds(request):
                return (*_flags(request), "--loop-batch")
        lengths = [name for name in request.independent if name != request.batch]
        subsets = [[name] for name in request.independent] + ([lengths] if len(lengths) > 1 else [])
        subsets.sort(key=lambda names: request.batch in names)
        for names in subsets[:MAX_FALLBACKS]:
            if all(request.axes[name].traced for name in names) and len(names) < len(
                request.independent
            ):
                smaller = request.fixing({name: request.axes[name].size for name in names})
                if self._succeeds(smaller):
                    return _flags(smaller)
        return ()

    def _succeeds(self, request: Request) -> bool:
        self.job.progress("looking for what would succeed")
        try:
            self._try_strategies(request, self.job.options.assume)
        except RefusalError:
            return False
        return True


def _readings(findings: list[Finding], assume: dict[str, str]) -> Iterator[dict[str, str]]:
    """Other answers. Questions of one kind are answered alike first, as layers repeat."""
    open_ = [f for f in findings if f.id and f.id not in assume]
    unanswered = [f for f in open_ if f.status == "refused"]
    kinds: dict[tuple[str, int], list[Finding]] = {}
    for finding in unanswered or open_:
        kinds.setdefault((finding.code, len(finding.choices)), []).append(finding)
    for group in (*kinds.values(), *([finding] for finding in unanswered or open_)):
        for k in range(len(group[0].choices)):
            if any(f.choices[k] != f.after for f in group):
                yield assume | {f.id or "": f.choices[k] for f in group}


def _flags(request: Request) -> tuple[str, ...]:
    def spell(term: int | Multiple) -> str:
        pin = None if isinstance(term, int) else request.axes[term.name].pin
        return str(term if pin is None or isinstance(term, int) else pin * term.factor)

    shapes = (
        f"{name}:{','.join(map(spell, terms))}" for name, terms in request.inputs.items() if terms
    )
    return tuple(word for shape in shapes for word in ("--shape", shape))
