"""The source model's own answers: expected outputs, and a reference function."""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix._results import Finding
from onnxfix._verify import rivals, ties
from onnxfix._verify.compare import Difference, Tolerance, largest_gap, varies
from onnxfix._verify.evidence import Answer, Comparison
from onnxfix._verify.exam import Exam, FeedMaker, Run, where
from onnxfix._verify.examples import in_order
from onnxfix._verify.new_sizes import run_at
from onnxfix._verify.probes import Sizes, unique
from onnxfix._verify.rows import as_row
from onnxfix._verify.runner import Feed, Outputs, Runner
from onnxfix._verify.runtime import RunError

logger = logging.getLogger("onnxfix")
FRESH_SEED = 100  # above those of the other checks
ADVICE = "the file holds the traced size in a way that cannot be recovered from it"


def compare(exam: Exam, runs: list[Run]) -> list[Comparison]:
    found, sources = [], set[str]()
    exports = {example.source for example in exam.job.examples if example.made_up}
    for run in (run for run in runs if run.expected is not None):
        off = _difference(exam, run, run.expected or ())
        louder = run.source in sources & exports  # the first input of an export is a plain one
        if not (off and louder and exam.is_unstable(exam.staged, run.feed)):
            found.append(_record(exam, run, run.expected or (), run.source, off))
        sources.add(run.source)
    return found if exam.job.options.reference is None else found + _Reference(exam).compare(runs)


def telling(
    tolerance: Tolerance, names: Sequence[str], got: Outputs, want: Sequence[Any], other: Outputs
) -> frozenset[str]:
    """The outputs on which `got` could have differed from `want`. `other` is for another input."""
    return frozenset(
        name
        for name, a, b, c in zip(names, got, want, other, strict=False)
        if not (_is_blank(a) or _has_nan(a)) and varies(a, c, tolerance.of(name), largest_gap(a, b))
    )


def _is_blank(output: Any) -> bool:
    """Zeros, or one number throughout, come out of a threshold whatever follows it."""
    if not isinstance(output, np.ndarray) or output.dtype.kind in "OSU":
        return False
    return not output.any() or (output.size > 1 and bool((output == output.flat[0]).all()))


def _has_nan(output: Any) -> bool:
    """NaN equals NaN, whatever numbers went into it."""
    return isinstance(output, np.ndarray) and bool((output != output).any())


def difference(
    runner: Runner, model: ir.Model, feed: Feed, got: Outputs, want: Sequence[Any]
) -> Difference | None:
    """How a model's outputs differ from the true ones, near ties aside."""
    want = list(map(as_row, want, got))
    found = runner.tolerance.compare_all([v.name or "" for v in model.graph.outputs], got, want)
    return found and ties.up_to_ties(runner, model, feed, got, want, found)


def _difference(exam: Exam, run: Run, want: Sequence[Any]) -> Difference | None:
    return difference(exam.runner, exam.candidate.model, run.feed, run.outputs, want)


def _hold(exam: Exam, run: Run, want: Sequence[Any], source: str) -> Comparison:
    return _record(exam, run, want, source, _difference(exam, run, want))


def _record(
    exam: Exam, run: Run, want: Sequence[Any], source: str, found: Difference | None
) -> Comparison:
    if found and found.certain and not exam.candidate.edited and exam.rounding_explains(run, want):
        found = Difference("rounding errors are as large as what differs", certain=False)
    if found and found.certain:
        raise exam.refusal(
            None, run.sizes, f"the result differs from {source}: {found.why}", ADVICE
        )
    doubt = f"at {where(run.sizes)} it is close to {source}, but {found.why}" if found else None
    exam.answered += [] if found else [run]
    told: frozenset[str] = frozenset()
    # A louder input would not do: it may pass a threshold that hid a fault from this one.
    for seed in () if exam.has_empty_output(run.outputs) or not run.sizes else (7, 8, 9):
        with contextlib.suppress(RunError):
            other = exam.run(exam.feed(run.sizes, seed=seed))
            told |= telling(exam.runner.tolerance, exam.staged.names, run.outputs, want, other)
        if told.issuperset(exam.data_outputs):
            break
    flat = frozenset(name for name in run.sizes if _is_flat(exam, run.feed, name))
    return Comparison(Answer.TRUE, source, run.sizes, told, doubt, flat=flat)


def _is_flat(exam: Exam, feed: Feed, name: str) -> bool:
    """Whether the data is the same all along an axis, as in a dummy input of zeros or ones."""
    masks = {value.name for value in exam.sampler.inputs if exam.sampler.is_mask(value)}
    places = [(feed.get(n), axis) for n, axis, _ in exam.request.places(name) if n not in masks]
    return bool(places) and all(
        isinstance(a, np.ndarray)
        and (_is_blank(a) or (a.shape[axis] > 1 and (a == a.take([0], axis)).all()))
        for a, axis in places
    )


def _longest(exam: Exam, answered: list[Sizes]) -> list[Sizes]:
    """For each length, the answered sizes at which it is largest, if that is above the traced."""
    ranked = sorted(answered, key=lambda sizes: -math.prod(sizes.values()))
    tops = ((n, max(ranked, key=itemgetter(n))) for n in exam.prober.lengths if ranked)
    return unique([sizes for name, sizes in tops if sizes[name] > exam.request.sizes[name]])


class _Reference:
    """A function of the feed. It raises at sizes that the source does not take."""

    def __init__(self, exam: Exam) -> None:
        self.exam, self.name = exam, exam.job.options.reference_name
        self.declined: list[str] = []

    def answer(self, feed: Feed) -> Sequence[Any] | None:
        function = self.exam.job.options.reference
        assert function is not None
        try:
            truth = function(
                {n: a.copy() if isinstance(a, np.ndarray) else a for n, a in feed.items()}
            )
        except Exception as error:
            logger.info("%s does not take an input: %r", self.name, error)
            self.declined.append(repr(error))
            return None
        return in_order(truth, self.exam.baseline.staged.names, self.name)

    def compare(self, runs: list[Run]) -> list[Comparison]:
        exam, traced = self.exam, self.exam.request.sizes
        found: list[Comparison] = []
        enlivened: set[str] = set()
        for run in runs:
            if not self._is_offered(run.sizes) or (want := self.answer(run.feed)) is None:
                continue
            found.append(_hold(exam, run, want, self.name))
            moved = {name for name, size in run.sizes.items() if size != traced[name]}
            pinned = any(exam.request.axes[name].pin == run.sizes[name] for name in moved)
            silent = not found[-1].telling.issuperset(exam.data_outputs)
            if moved - enlivened or pinned or (moved and silent):
                found += self._enliven(run, found[-1].telling)
                enlivened |= {name for name in moved if run.sizes[name] > 1}
        for ladder in (ladder for name in traced for ladder in exam.prober.extremes(name)):
            if all(map(self._is_offered, ladder)):
                found += self._first_answered(
                    [s for s in ladder if all(s != c.sizes for c in found)]
                )
        for name in exam.prober.lengths:
            for _, differs in rivals.of_axis(exam, name):
                sizes = traced | {name: rivals.nearest(exam, name, differs) or traced[name]}
                if self._is_offered(sizes) and not any(differs(c.sizes[name]) for c in found):
                    found += self._first_answered([sizes])
        for sizes in _longest(exam, [dict(comparison.sizes) for comparison in found]):
            self._repeat(sizes)
        if self.declined and all(comparison.sizes == traced for comparison in found):
            message = f"{self.name} gave no answer at a new size: it raised {self.declined[0]}"
            exam.notes.append(Finding("reference-failed", None, "note", message))
        return found

    def _is_offered(self, sizes: Sizes) -> bool:
        """Of an axis that will be fixed, only that size and the traced one are of concern."""
        axes = self.exam.request.axes
        return all(
            not axes[n].pin or size in (axes[n].pin, axes[n].size) for n, size in sizes.items()
        )

    def _first_answered(self, ladder: list[Sizes]) -> list[Comparison]:
        """The source is asked first, since the model need not run where that does not."""
        for sizes in ladder:
            with contextlib.suppress(RunError):
                if (want := self.answer(feed := self.exam.feed(sizes))) is None:
                    continue
                run = run_at(self.exam, sizes, feed, optional=True)
                if run is not None and run.feed is feed:
                    found = _hold(self.exam, run, want, self.name)
                    silent = not found.telling.issuperset(self.exam.data_outputs)
                    return [found, *(self._enliven(run, found.telling) if silent else ())]
        return []

    def _repeat(self, sizes: Sizes) -> None:
        """Look for a fault on more inputs. A maximum may pass over the few positions it moves."""
        exam = self.exam
        for seed in range(FRESH_SEED, FRESH_SEED + exam.prober.repeats(sizes)):
            with contextlib.suppress(RunError):
                run = Run(sizes, feed := exam.feed(sizes, seed=seed), exam.run(feed))
                if (want := self.answer(feed)) is None:
                    continue
                off = _difference(exam, run, want)
                if off and not exam.is_unstable(exam.staged, feed):
                    _record(exam, run, want, self.name, off)

    def _enliven(self, quiet: Run, told: frozenset[str]) -> list[Comparison]:
        """Compare on each real example and on louder inputs, twice or until each output tells."""
        exam, real = self.exam, len(self.exam.real_feeds())
        found: list[Comparison] = []
        for position, make in enumerate(exam.livelier_feeds()):
            with contextlib.suppress(RunError):
                run = Run(quiet.sizes, feed := make(quiet.sizes), exam.run(feed))
                if (want := self.answer(feed)) is None:
                    continue
                off = _difference(exam, run, want)
                if off and (exam.is_unstable(exam.staged, feed) or self._is_foreign(make)):
                    continue
                found.append(_record(exam, run, want, self.name, off))
                told |= found[-1].telling
                if told.issuperset(exam.data_outputs) and found[1:] and position >= real:
                    break
        return found

    def _is_foreign(self, make: FeedMaker) -> bool:
        """Whether the original misses the source on such inputs at the traced size too.

        A quantized model saturates where its source does not.
        """
        exam = self.exam
        if not exam.runner.tolerance.norm and not all(
            a.traced for a in exam.request.independent.values()
        ):
            return False
        feed = make(exam.request.sizes)
        want, got = self.answer(feed), exam.runner.run(exam.baseline.staged, feed)
        return want is None or bool(exam.runner.tolerance.compare_all(exam.staged.names, got, want))
