"""Ask of each guess whether its other readings would have failed a comparison with true outputs.

This is mutation testing. It knows no operator: a guess brings its readings, and the way to build
each. The original cannot judge a reading, since it holds the same number under all of them.
"""

from __future__ import annotations

import enum
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxfix._errors import InputError
from onnxfix._findings import FixedAxisError, RefusalError
from onnxfix._flags import pasteable
from onnxfix._graphs import label
from onnxfix._rewrite.apply import apply
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.saved_shapes import stripped
from onnxfix._shapes.guesses import LIMIT, UNKNOWN, Guess, value_at
from onnxfix._verify.probes import Sizes
from onnxfix._verify.rows import Rows
from onnxfix._verify.runner import Feed, Outputs
from onnxfix._verify.runtime import RunError
from onnxfix._verify.validation import Run, Validation

NEARBY = 256  # sizes among which two readings must part, if they ever do
MOST_MUTANTS = 48  # each loads a model; an alternative that is left untried survives
MOST_SIZES = 3  # at which one alternative is written into the model


class Standing(enum.Enum):
    """What the true outputs say about an alternative."""

    UNASKED = enum.auto()  # it equals the taken reading at all their sizes
    FITS = enum.auto()  # it differs, and no output shows that
    REFUTED = enum.auto()


@dataclass(frozen=True, eq=False)
class Alternative:
    """A reading of a guess that was not taken."""

    guess: Guess
    name: str

    @property
    def kind(self) -> tuple[str, ...]:
        """Alternatives of one kind, as in repeated layers, are tried together."""
        return self.guess.code, self.guess.node.op_type, self.guess.taken, self.name

    @property
    def is_number(self) -> bool:
        return all(self.guess.readings[n] is not None for n in (self.name, self.guess.taken))

    def gap(self, sizes: Mapping[str, int], traced: Mapping[str, int]) -> float:
        """Return how far it is from the taken reading. Without formulas, a new size gives 1."""
        other, taken = (self.guess.readings[name] for name in (self.name, self.guess.taken))
        if other is None or taken is None:
            return any(
                sizes.get(name, size) != size
                for name, size in traced.items()
                if name in self.guess.axes
            )
        a, b = value_at(other, sizes), value_at(taken, sizes)
        # A stored float is off its formula by a rounding error.
        is_exact = isinstance(a, int) and isinstance(b, int)
        return 0 if not is_exact and value_at(other, {}) == a else abs(a - b)

    def __str__(self) -> str:
        if self.name in self.guess.choices:
            return pasteable(assume={self.guess.id: self.name})
        return f"{self.name} at {label(self.guess.node)}"


def alternatives_of(guesses: Iterable[Guess]) -> list[Alternative]:
    """A limit is no reading of the source. Within one, the readings that have no formula agree."""
    every = (Alternative(g, n) for g in guesses for n in g.readings if n not in (g.taken, LIMIT))
    return [other for other in every if other.is_number or other.guess.taken != LIMIT]


class Judge:
    """Tries alternatives against the runs that agreed with true outputs."""

    def __init__(self, validation: Validation) -> None:
        self.validation, self.traced, self._mutants = validation, validation.request.sizes, 0
        self._tried: dict[tuple[object, ...], bool | None] = {}
        self._nearby = functools.cache(self._sizes_near_the_trace)

    def survivors(
        self, others: Sequence[Alternative], name: str, up_to: float = math.inf
    ) -> Iterator[Alternative]:
        """Yield those that are not refuted, and differ at a size of this axis up to `up_to`."""
        for other in (other for other in others if name in other.guess.axes):
            sizes = (sizes for sizes in self._nearby(name) if sizes[name] <= up_to)
            if any(other.gap(at, self.traced) for at in sizes):
                peers = [peer for peer in others if peer.kind == other.kind]
                if self.standing(other, peers) is not Standing.REFUTED:
                    yield other

    def parting_sizes(self, other: Alternative, name: str) -> Sizes:
        """Return sizes near the traced ones at which the two readings lie far apart."""
        differing = (at for at in self._nearby(name) if other.gap(at, self.traced))
        return max(itertools.islice(differing, 16), key=lambda at: other.gap(at, self.traced))

    def is_unasked(self, other: Alternative) -> bool:
        return not self._differing_runs(other)

    def standing(self, other: Alternative, peers: Sequence[Alternative]) -> Standing:
        if not (runs := self._differing_runs(other)):
            return Standing.UNASKED
        # Another export holds the number itself.
        is_shown = other.guess.id is None and any(run.is_export for run in runs)
        key = (other.kind, other.guess.axes, *map(id, runs))
        if not is_shown and key not in self._tried:
            self._tried[key] = self._fails(other, peers, runs)
        fails = is_shown or self._tried[key]
        if fails is None:  # it cannot be built, so only its formula can speak
            is_formula = other.is_number or other.name == UNKNOWN
            fails = is_formula and any(run.could_fail for run in runs)
        return Standing.REFUTED if fails else Standing.FITS

    def _sizes_near_the_trace(self, name: str) -> list[Sizes]:
        validation, pin = self.validation, self.validation.request.axes[name].pin
        nearby = itertools.islice(
            validation.prober.fitting(self.traced, name, self.traced[name]), NEARBY
        )
        return [self.traced | {name: size} for size in ([pin] if pin else nearby)]

    def _differing_runs(self, other: Alternative) -> list[Run]:
        """Return the runs at whose sizes the alternative differs, the widest gap first."""
        runs = (
            run
            for run in self.validation.confirmed
            if not (run.is_export and other.guess.is_fitted)
        )
        gaps = [(other.gap(run.sizes, self.traced), run) for run in runs if run.sizes]
        return [run for gap, run in sorted(gaps, key=lambda pair: -pair[0]) if gap]

    def _fails(
        self, other: Alternative, peers: Sequence[Alternative], runs: list[Run]
    ) -> bool | None:
        """Return whether a model with these readings fails a run, or None if none can be built."""
        resizing = self.validation.candidate.resizing
        is_planned = other.name in other.guess.choices and other.guess.id in resizing.questions
        if not (is_planned or other.guess.write):
            return None
        self._mutants += 1
        if self._mutants > MOST_MUTANTS:
            return False
        try:
            return (
                self._planned_fails(peers, runs) if is_planned else self._edited_fails(peers, runs)
            )
        except RunError:
            return None

    def _edited_fails(self, peers: Sequence[Alternative], runs: list[Run]) -> bool:
        for items in list(dict.fromkeys(tuple(run.sizes.items()) for run in runs))[:MOST_SIZES]:
            rewrite, sizes = Rewrite(), dict(items)
            for peer in peers:
                expression, write = peer.guess.readings[peer.name], peer.guess.write
                if write is not None and expression is not None:
                    write(rewrite, value_at(expression, sizes))
            mutant = apply(self.validation.candidate.model, rewrite)[0]
            if self._differs(
                mutant, [(run.feed, run.outputs) for run in runs if run.sizes == sizes]
            ):
                return True
        return False

    def _planned_fails(self, peers: Sequence[Alternative], runs: list[Run]) -> bool | None:
        validation, resizing = self.validation, self.validation.candidate.resizing
        try:
            mutant = resizing.under({peer.guess.id or "": peer.name for peer in peers})
        except FixedAxisError:  # such a source takes no other size, and this one does
            return True
        except (RefusalError, InputError):
            return None
        # The sizes are repaired before the batch is, so both models may take the traced batch only.
        batch, own = validation.request.batch or "", validation.runner.load(resizing.model)
        feeds = [run.feed for run in runs]
        if batch in self.traced and batch not in resizing.request.axes:
            rows = Rows(validation.runner, own, self.traced[batch], validation.request.batch_axes)
            counts = ((run.feed, run.sizes[batch]) for run in runs)
            feeds = [rows.pick(feed, n, [k % n for k in range(rows.group)]) for feed, n in counts]
        return self._differs(mutant, [(feed, validation.runner.run(own, feed)) for feed in feeds])

    def _differs(self, mutant: ir.Model, runs: Sequence[tuple[Feed, Outputs]]) -> bool:
        runner = self.validation.runner
        staged = runner.load(stripped(mutant))
        try:
            return any(
                runner.tolerance.first(staged.names, runner.run(staged, f), y) for f, y in runs
            )
        except RunError as error:
            if error.kind != "run":
                raise
            return True
