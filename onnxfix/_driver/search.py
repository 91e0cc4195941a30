"""Find a repair that passes the final check, or say what would."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from onnxfix._budget import OutOfTimeError
from onnxfix._driver import followers
from onnxfix._driver.loop import PassLoop
from onnxfix._driver.request import batch_is_named
from onnxfix._driver.strategies import finish, strategies
from onnxfix._driver.survey import Survey
from onnxfix._errors import InputError
from onnxfix._findings import NoVerdictError, RefusalError, suspects
from onnxfix._flags import pasteable, spell_dim
from onnxfix._graphs import last_node
from onnxfix._options import Options
from onnxfix._passes import fixed_size, same_padding
from onnxfix._results import Axis, Finding
from onnxfix._shapes import readings, roles
from onnxfix._shapes.request import Request
from onnxfix._verify import failures, final
from onnxfix._verify.candidate import Candidate
from onnxfix._verify.new_sizes import LimitFoundError

MAX_READINGS = 12  # tried against a reference
MAX_FALLBACKS = 4


@dataclass(frozen=True)
class Delivery:
    """A loop whose model has passed the final check."""

    loop: PassLoop
    axes: tuple[Axis, ...]


@dataclass(frozen=True)
class Search:
    """Every attempt is a fork of `start`, whose model is the baseline."""

    start: PassLoop
    survey: Survey

    def deliver(self, request: Request) -> Delivery:
        """Where an input's axis stands in the way, it is made to follow the others."""
        request = followers.tie_names(self.start, request)
        if followers.has_loose_mask(self.start, request):
            return self._deliver(followers.derive(self.start, request))
        try:
            return self._deliver(request)
        except RefusalError as refusal:
            fixed = any(finding.code == fixed_size.CODE for finding in refusal.findings)
            if not fixed or (tied := followers.derive(self.start, request)) == request:
                raise
        return self._deliver(tied)

    def _deliver(self, request: Request) -> Delivery:
        try:
            return self._try_readings(request)
        except RefusalError:
            if not self._is_no_batch(request):
                raise
        return self._try_readings(replace(request, batch=None))

    def mixers(self, request: Request) -> list[ir.Node]:
        """The nodes that mix the rows of a batch which was traced above 1."""
        if request.batch not in request.independent or request.sizes[request.batch or ""] <= 1:
            return []
        analysis = self.start.analyse_for_repair(request)
        batch = analysis.reading.binding.batch
        assert batch is not None
        return [across.node for across in roles.mixing(analysis, batch)]

    def _is_no_batch(self, request: Request) -> bool:
        """Whether axis 0 was taken for the batch only by its position, and its rows mix."""
        return not batch_is_named(request, self.start.goal.options) and bool(self.mixers(request))

    def _try_readings(self, request: Request) -> Delivery:
        """With true answers at hand, the open questions are settled by trying each reading."""
        options, has_truth = self.start.goal.options, self.start.job.has_truth
        queue, first, as_written = [dict(options.assume)], None, None
        waiting, unrefuted = itertools.islice(queue, MAX_READINGS), []
        for assume in waiting:
            try:
                found = self._try_strategies(request, replace(options, assume=assume))
            except InputError:
                if assume == options.assume:
                    raise
                continue  # one of these answers took away the choice that another makes
            except RefusalError as refusal:
                first = first or refusal
                if not _refutes(refusal):
                    unrefuted.append(assume)
                more = _readings(self._testable(refusal.findings), assume) if has_truth else ()
                queue.extend(reading for reading in more if reading not in queue)
                continue
            doubts = [f for f in suspects(found.loop.findings) if has_truth and _in_doubt(f, found)]
            if assume == options.assume:
                if not doubts:
                    return found
                as_written = found
                queue += _readings(doubts, assume)
            elif self._was_told(found) and not doubts:
                others = (*unrefuted, *waiting)
                rivals = [r for r in others if r.keys() == assume.keys() and r != assume]
                return self._against(found, rivals)
        if as_written is not None:
            return as_written
        assert first is not None
        raise first

    def _testable(self, findings: list[Finding]) -> list[Finding]:
        """The exports that a formula was fitted to cannot choose it as well."""
        job = self.start.job
        further = job.options.reference is not None or any(e.outputs for e in job.given)
        return [finding for finding in findings if further or finding.code != readings.CODE]

    def _against(self, found: Delivery, rivals: list[dict[str, str]]) -> Delivery:
        """Answers verify a reading only if they refute its rivals."""
        goal = found.loop.goal
        for assume in rivals:
            name = next(n for n in assume if assume[n] != goal.options.assume[n])
            flag = pasteable(assume={name: assume[name]})
            try:
                self._try_strategies(goal.request, replace(goal.options, assume=assume))
                reason = f"the true answers also fit {flag}"
            except InputError:
                continue
            except RefusalError as refusal:
                if _refutes(refusal):
                    continue
                reason = f"the true answers may also fit {flag}, which cannot be repaired"
            break
        else:
            return found
        if goal.options.require:
            raise final.not_verified(last_node(found.loop.model), reason, "give a further answer")
        lengths = [axis for axis in found.axes if not axis.batch] or found.axes
        axes = (
            replace(axis, evidence="inferred", reason=reason) if axis in lengths else axis
            for axis in found.axes
        )
        return Delivery(found.loop, tuple(axes))

    def _was_told(self, found: Delivery) -> bool:
        """Whether true answers at new sizes speak for this reading, along every axis."""
        sources = self.start.job.true_sources
        return all(
            axis.evidence == "verified"
            or (sources.intersection(axis.checked_against) and set(axis.compared) - {axis.traced})
            for axis in found.axes
        )

    def _try_strategies(self, request: Request, options: Options) -> Delivery:
        refusals = []
        for strategy in strategies(self.start.fork(request=request, options=options)):
            loop = self.start.fork(request=request, options=options)
            try:
                axes, notes = _check(loop, strategy(loop, self.survey))
            except RefusalError as refusal:
                assumed = [f for f in loop.findings if f.status in ("assumed", "suspect")]
                kind = NoVerdictError if isinstance(refusal, NoVerdictError) else RefusalError
                refusals.append(kind([*refusal.findings, *assumed], loop.runs))
                continue
            loop.findings += notes
            return Delivery(loop, axes)
        raise next((r for r in refusals if isinstance(r, NoVerdictError)), refusals[0])

    def suggest(self, request: Request, findings: Sequence[Finding] = ()) -> dict[str, Any]:
        """Options with which part of a refused request succeeds, as a trial has shown."""
        options, request = self.start.goal.options, followers.derive(self.start, request)
        attempts = []
        if any((f.code, f.after) == (same_padding.CODE, "limit") for f in findings):
            as_same = {**options.assume, same_padding.CODE: "same"}
            attempts.append((request, replace(options, assume=as_same)))
        if request.batch is not None and not options.loop_batch:
            attempts.append((request, replace(options, loop_batch=True)))
        lengths = [name for name in request.independent if name != request.batch]
        subsets = [[name] for name in request.independent] + ([lengths] if len(lengths) > 1 else [])
        subsets = [names for names in subsets if not _misses_a_refusal(names, lengths, findings)]
        subsets.sort(key=lambda names: request.batch in names)
        for names in subsets[:MAX_FALLBACKS]:
            axes = (request.axes[name] for name in names)
            traced = all(axis.traced and axis.maybe_traced <= {axis.traced} for axis in axes)
            if traced and len(names) < len(request.independent):
                sizes = {name: request.axes[name].size for name in names}
                attempts.append((request.fixing(sizes), options))
        for attempt in attempts:
            self.start.job.progress("looking for what would succeed")
            with contextlib.suppress(RefusalError, OutOfTimeError):
                found = self._try_strategies(*attempt).loop.findings
                if not suspects(found):
                    return keywords_for(*attempt, [*self.start.findings, *found])
        return {}


def _misses_a_refusal(fixing: list[str], lengths: list[str], findings: Sequence[Finding]) -> bool:
    """Whether a refusal speaks of other lengths alone, so that fixing these cannot help."""
    spoken_of = (
        {name for name in lengths if re.search(rf"(?<!\w){re.escape(name)}(?!\w)", f.message)}
        for f in findings
        if f.status == "refused"
    )
    return fixing[0] in lengths and any(names and names.isdisjoint(fixing) for names in spoken_of)


def _check(loop: PassLoop, candidate: Candidate) -> tuple[tuple[Axis, ...], list[Finding]]:
    """The final check. A limit that it meets gets a guard, and each guard narrows an axis."""
    while True:
        try:
            return final.check(loop.job, candidate)
        except LimitFoundError as found:
            loop.guards.append(found.guard)
            loop.findings.append(found.note)
            guarded = finish(loop, candidate.unbatched)
            candidate = replace(
                guarded,
                ragged=candidate.ragged,
                picker=candidate.picker,
                needs_rows=candidate.needs_rows,
            )


def _refutes(refusal: RefusalError) -> bool:
    """Whether the reading was built and failed. One that cannot be built may still be true."""
    failed = any(finding.code == failures.CODE for finding in refusal.findings)
    return failed and not isinstance(refusal, NoVerdictError)


def _in_doubt(suspect: Finding, found: Delivery) -> bool:
    return any(axis.name in suspect.axes and not axis.compared for axis in found.axes)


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


def keywords_for(request: Request, options: Options, findings: Sequence[Finding]) -> dict[str, Any]:
    """All that a caller has to say for this repair, which gave these findings."""
    pins = {name: axis.pin for name, axis in request.axes.items() if axis.pin}
    shapes = request.fixing(pins).bind().inputs
    free = request.axes.keys() - pins.keys()
    asked = {name for finding in findings if finding.id for name in (finding.id, finding.code)}
    keywords = {
        "shapes": {n: tuple(spell_dim(d.size) for d in dims) for n, dims in shapes.items() if dims},
        "ranges": {name: tuple(ends) for name, ends in options.ranges.items() if name in free},
        "traced": {name: size for name, size in options.traced.items() if name in request.axes},
        "batch": options.batch if options.batch in (*free, "none") else None,
        "assume": {name: choice for name, choice in options.assume.items() if name in asked},
        "custom_ops": tuple(os.fspath(path) for path in options.custom_ops),
        "loop_batch": options.loop_batch,
    }
    return {name: value for name, value in keywords.items() if value}
