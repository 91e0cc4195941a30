"""One queue of attempts at a repair. Each refusal has a type, which says what to try next."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from onnxfix._driver import followers, survey
from onnxfix._driver.loop import PassLoop
from onnxfix._driver.request import batch_is_named
from onnxfix._driver.strategies import Strategy, by_loop, finish, strategies
from onnxfix._errors import InputError
from onnxfix._findings import FixedAxisError, NoVerdictError, RefusalError, SuspectError
from onnxfix._flags import pasteable
from onnxfix._options import Options
from onnxfix._shapes import roles
from onnxfix._shapes.guesses import Guess, Prior
from onnxfix._shapes.request import Request
from onnxfix._verify import final
from onnxfix._verify.candidate import Candidate
from onnxfix._verify.failures import not_verified
from onnxfix._verify.new_sizes import LimitFoundError

MAX_READINGS = 16  # attempts with other answers than the defaults; all other kinds are few


@dataclass(frozen=True, eq=False)
class Start:
    """A loop whose model is the baseline, with what a literal reading of that model shows."""

    loop: PassLoop
    survey: survey.Survey


@dataclass(frozen=True)
class Attempt:
    """All that makes one try at a repair differ from another."""

    start: Start
    request: Request
    options: Options
    answers: Mapping[str, str] = field(default_factory=dict)  # that the search gives to questions
    rank: int = 0  # of the strategy for the batch

    def fork(self) -> PassLoop:
        options = replace(self.options, assume={**self.options.assume, **self.answers})
        return self.start.loop.fork(request=self.request, options=options)

    @property
    def strategy(self) -> Strategy | None:
        return next(itertools.islice(strategies(self.fork()), self.rank, None), None)

    @property
    def key(self) -> tuple[object, ...]:
        return self.request, self.answers, self.rank


@dataclass(frozen=True)
class Delivery:
    """An attempt whose model has passed the final check."""

    attempt: Attempt
    loop: PassLoop
    grades: final.Grades


@dataclass(frozen=True)
class Failure:
    """An attempt that was refused, with its loop as it stood then."""

    attempt: Attempt
    loop: PassLoop
    refusal: RefusalError


class Search:
    """Every attempt starts from `opened`, which has the model as it came."""

    def __init__(self, opened: PassLoop) -> None:
        self.opened, self.job = opened, opened.job
        self.log: list[str] = []

    def run(self, start: Start, requests: Iterable[Request]) -> Delivery | Failure:
        """Return the first attempt that succeeds, or else the failure that says most.

        That is the last one with the default answers and the best strategy, since each such attempt
        removes an obstacle of the one before.
        """
        queue = deque(self._first_attempt(start, request) for request in requests)
        seen, failures, readings = [attempt.key for attempt in queue], list[Failure](), 0
        while queue:
            if isinstance(result := self.attempt(queue.popleft()), Delivery):
                return result
            failures.append(result)
            sooner = [attempt for attempt in self._rearranged(result) if attempt.key not in seen]
            later = (attempt for attempt in self._reread(result) if attempt.key not in seen)
            queue.extendleft(reversed(sooner))
            seen += [attempt.key for attempt in sooner]
            for attempt in itertools.islice(later, MAX_READINGS - readings):
                queue.append(attempt)
                seen.append(attempt.key)
                readings += 1
        plain = [f for f in failures if not f.attempt.answers and not f.attempt.rank]
        if failures[-1].attempt.strategy is by_loop:
            _say_why_no_loop(plain[-1].refusal, failures[-1].refusal)
        return next((f for f in failures if isinstance(f.refusal, NoVerdictError)), plain[-1])

    def attempt(self, attempt: Attempt) -> Delivery | Failure:
        loop, strategy = attempt.fork(), attempt.strategy
        assert strategy is not None
        result: Delivery | Failure
        try:
            candidate = strategy(loop, attempt.start.survey)
            result = Delivery(attempt, loop, _check(loop, candidate, attempt.options.assume))
            loop.findings += result.grades.notes
        except RefusalError as refusal:
            result = Failure(attempt, loop, refusal)
        except InputError as error:
            if not attempt.answers:
                raise
            # One of these answers took away the choice that another makes.
            result = Failure(attempt, loop, not_verified(None, str(error), ""))
        axes = ", ".join(attempt.request.axes) or "no free axis"
        how = strategy.__name__.replace("_", " ")
        answers = f" with {pasteable(assume=attempt.answers)}" if attempt.answers else ""
        end = "succeeded" if isinstance(result, Delivery) else f"refused: {result.refusal}"
        self.log.append(f"{axes}, {how}{answers}: {end}")
        return result

    def _first_attempt(self, start: Start, request: Request) -> Attempt:
        if not batch_is_named(request, self.opened.goal.options) and _is_indexed(
            start.loop, request
        ):
            request = replace(request, batch=None)
        request = followers.tie_names(start.loop, request)
        if followers.has_loose_mask(start.loop, request):
            request = followers.derive(start.loop, request)
        return Attempt(start, request, self.opened.goal.options)

    def _rearranged(self, failure: Failure) -> Iterator[Attempt]:
        """Yield the attempts that keep the answers: another strategy, or other axes."""
        attempt, loop = failure.attempt, failure.attempt.start.loop
        if isinstance(failure.refusal, SuspectError):
            return
        if (following := replace(attempt, rank=attempt.rank + 1)).strategy is not None:
            yield following
        if attempt.rank or attempt.answers:
            return
        # Axis 0 may have been taken for the batch only by its position.
        if not batch_is_named(attempt.request, attempt.options) and mixing_nodes(
            loop, attempt.request
        ):
            yield replace(attempt, request=replace(attempt.request, batch=None))
        elif isinstance(failure.refusal, FixedAxisError):
            yield replace(attempt, request=followers.derive(loop, attempt.request))

    def _reread(self, failure: Failure) -> Iterator[Attempt]:
        """Yield the attempts with other answers, which true outputs can then judge."""
        attempt = failure.attempt
        if attempt.rank or not self.job.has_truth:
            return
        given = {**attempt.options.assume, **attempt.answers}
        surveyed = attempt.start.survey.guesses
        asked = [
            g
            for g in failure.loop.guesses[len(attempt.start.loop.guesses) :]
            if not g.is_stated_in(given)
        ]
        # The answer to a question of the survey changes what was traced, so it starts anew.
        if answers := {g.id or "": g.choices[-1] for g in surveyed if not g.is_answered}:
            options = replace(attempt.options, assume=given | answers)
            loop = self.opened.fork(options=options)
            try:
                start = Start(loop, survey.establish(loop))
                yield replace(self._first_attempt(start, start.survey.request), answers=answers)
            except RefusalError:
                pass
        for answers in _other_answers(asked):
            yield replace(attempt, answers={**attempt.answers, **answers})


def _say_why_no_loop(refusal: RefusalError, of_the_loop: RefusalError) -> None:
    """Replace the advice with why the Loop failed, since `--loop-batch` was already given."""
    first, why = refusal.findings[0], of_the_loop.findings[0].message
    if first.id is None and first.message != why:
        advice = f"keep the batch at its traced size, since a Loop fails too: {why}"
        refusal.findings = [replace(first, advice=advice), *refusal.findings[1:]]


def mixing_nodes(loop: PassLoop, request: Request) -> list[ir.Node]:
    """Return the nodes that mix the samples of a batch which was traced above 1."""
    if request.batch not in request.independent or request.sizes[request.batch or ""] <= 1:
        return []
    analysis = loop.analyse_for_repair(request)
    batch = analysis.reading.binding.batch
    assert batch is not None
    return [across.node for across in roles.mixing(analysis, batch)]


def _is_indexed(loop: PassLoop, request: Request) -> bool:
    """Whether another input holds positions along the batch, as a graph's edges do of its nodes."""
    if request.batch not in request.independent:
        return False
    analysis = loop.job.analyse(loop.model, request)
    return any(
        name not in request.batch_axes and analysis.reading.batch in role.below
        for name, role in roles.input_roles(analysis).items()
    )


def _other_answers(guesses: Sequence[Guess]) -> Iterator[dict[str, str]]:
    """Unanswered questions come first. Those of one kind are answered alike, as layers repeat."""
    open_ = [g for g in guesses if not g.is_answered and g.prior is Prior.OPEN] or guesses
    kinds: dict[tuple[str, int], list[Guess]] = {}
    for guess in open_:
        kinds.setdefault((guess.code, len(guess.choices)), []).append(guess)
    for group in (*kinds.values(), *([guess] for guess in open_)):
        for k in range(len(group[0].choices)):
            stays = all(
                g.choices[k] == g.taken and (g.is_answered or g.prior is Prior.SUSPECT)
                for g in group
            )
            if not stays:
                yield {guess.id or "": guess.choices[k] for guess in group}


def _check(loop: PassLoop, candidate: Candidate, stated: Mapping[str, str]) -> final.Grades:
    """Run the final check. A limit that it meets gets a guard, and each guard narrows an axis."""
    while True:
        try:
            return final.check(loop.job, candidate, stated)
        except LimitFoundError as found:
            loop.guards.append(found.guard)
            loop.findings.append(found.note)
            guarded = finish(loop, candidate.resizing)
            candidate = replace(
                candidate, model=guarded.model, analysis=guarded.analysis, edited=True
            )
