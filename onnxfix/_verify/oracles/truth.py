"""The source model's own answers: expected outputs, and a reference function."""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix._results import Finding
from onnxfix._verify import ties
from onnxfix._verify.compare import Difference, Tolerance, largest_gap, varies
from onnxfix._verify.evidence import Comparison, OracleKind
from onnxfix._verify.examples import in_order
from onnxfix._verify.new_sizes import run_at
from onnxfix._verify.probes import Sizes, unique
from onnxfix._verify.rows import as_row
from onnxfix._verify.runner import Feed, Outputs, Runner
from onnxfix._verify.runtime import RunError
from onnxfix._verify.validation import FeedMaker, Run, Validation, where

logger = logging.getLogger("onnxfix")
FRESH_SEED = 100  # above those of the other checks
ADVICE = "if the true outputs are right, the file has lost a size; export that axis as dynamic"


def compare(validation: Validation, runs: list[Run]) -> list[Comparison]:
    found, sources = [], set[str]()
    exports = {example.source for example in validation.job.examples if example.made_up}
    for run in (run for run in runs if run.expected is not None):
        off = _difference(validation, run, run.expected or ())
        is_amplified = (
            run.source in sources & exports
        )  # the first input of an export is a plain one
        if not (off and is_amplified and validation.is_unstable(validation.staged, run.feed)):
            found.append(_record(validation, run, run.expected or (), run.source, off))
        sources.add(run.source)
    return (
        found
        if validation.job.options.reference is None
        else found + _Reference(validation).compare(runs)
    )


def ask_reference(validation: Validation, sizes: Sizes) -> list[Comparison]:
    """Compare at these sizes too, if there is a reference and it takes them."""
    reference = _Reference(validation)
    can_ask = validation.job.options.reference is not None and reference.is_offered(sizes)
    return reference.first_answered([sizes]) if can_ask else []


def discriminating(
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


def _difference(validation: Validation, run: Run, want: Sequence[Any]) -> Difference | None:
    return difference(validation.runner, validation.candidate.model, run.feed, run.outputs, want)


def _hold(validation: Validation, run: Run, want: Sequence[Any], source: str) -> Comparison:
    return _record(validation, run, want, source, _difference(validation, run, want))


def _record(
    validation: Validation, run: Run, want: Sequence[Any], source: str, found: Difference | None
) -> Comparison:
    if (
        found
        and found.certain
        and not validation.candidate.edited
        and validation.rounding_explains(run, want)
    ):
        found = Difference(
            "the difference is no larger than rounding errors can explain", certain=False
        )
    if found and found.certain:
        raise validation.refusal(
            None, run.sizes, f"the result differs from {source}: {found.why}", ADVICE
        )
    inconclusive = (
        f"at {where(run.sizes)} it is close to {source}, but {found.why}" if found else None
    )
    varying = varying_outputs(validation, run, want)
    flat = frozenset(name for name in run.sizes if _is_flat(validation, run.feed, name))
    if not found:
        validation.confirmed.append(
            replace(run, could_fail=varying.issuperset(validation.data_outputs))
        )
    return Comparison(OracleKind.TRUE, source, run.sizes, varying, inconclusive, flat=flat)


def varying_outputs(validation: Validation, run: Run, want: Sequence[Any]) -> frozenset[str]:
    """Return the outputs of a run that another input changes, so that a comparison could fail.

    A scaled input would not do: it may pass a threshold that hid a fault from this one.
    """
    varying: frozenset[str] = frozenset()
    if (
        validation.has_empty_output(run.outputs)
        or run.sizes.keys() != validation.request.sizes.keys()
    ):
        return varying
    for seed in (7, 8, 9):
        with contextlib.suppress(RunError):
            other = validation.run(validation.feed(run.sizes, seed=seed))
            varying |= discriminating(
                validation.runner.tolerance, validation.staged.names, run.outputs, want, other
            )
        if varying.issuperset(validation.data_outputs):
            break
    return varying


def _is_flat(validation: Validation, feed: Feed, name: str) -> bool:
    """Whether the data is the same all along an axis, as in a dummy input of zeros or ones."""
    masks = {value.name for value in validation.sampler.inputs if validation.sampler.is_mask(value)}
    places = [
        (feed.get(n), axis) for n, axis, _ in validation.request.places(name) if n not in masks
    ]
    return bool(places) and all(
        isinstance(a, np.ndarray)
        and (_is_blank(a) or (a.shape[axis] > 1 and (a == a.take([0], axis)).all()))
        for a, axis in places
    )


def _longest(validation: Validation, answered: list[Sizes]) -> list[Sizes]:
    """For each length, the answered sizes at which it is largest, if that is above the traced."""
    ranked = sorted(answered, key=lambda sizes: -math.prod(sizes.values()))
    tops = ((n, max(ranked, key=itemgetter(n))) for n in validation.prober.lengths if ranked)
    return unique([sizes for name, sizes in tops if sizes[name] > validation.request.sizes[name]])


class _Reference:
    """A function of the feed. It raises at sizes that the source does not take."""

    def __init__(self, validation: Validation) -> None:
        self.validation, self.name = validation, validation.job.options.reference_name
        self.declined: list[str] = []

    def answer(self, feed: Feed) -> Sequence[Any] | None:
        function = self.validation.job.options.reference
        assert function is not None
        try:
            truth = function(
                {n: a.copy() if isinstance(a, np.ndarray) else a for n, a in feed.items()}
            )
        except Exception as error:
            logger.info("%s does not take an input: %r", self.name, error)
            self.declined.append(repr(error))
            return None
        return in_order(truth, self.validation.baseline.staged.names, self.name)

    def compare(self, runs: list[Run]) -> list[Comparison]:
        validation, traced = self.validation, self.validation.request.sizes
        found: list[Comparison] = []
        amplified_along: set[str] = set()
        for run in runs:
            if not self.is_offered(run.sizes) or (want := self.answer(run.feed)) is None:
                continue
            found.append(_hold(validation, run, want, self.name))
            moved = {name for name, size in run.sizes.items() if size != traced[name]}
            pinned = any(validation.request.axes[name].pin == run.sizes[name] for name in moved)
            is_vacuous = not found[-1].discriminating.issuperset(validation.data_outputs)
            if moved - amplified_along or pinned or (moved and is_vacuous):
                found += self._on_amplified_inputs(run, found[-1].discriminating)
                amplified_along |= {name for name in moved if run.sizes[name] > 1}
        for ladder in (ladder for name in traced for ladder in validation.prober.extremes(name)):
            if all(map(self.is_offered, ladder)):
                found += self.first_answered(
                    [s for s in ladder if all(s != c.sizes for c in found)]
                )
        for sizes in _longest(validation, [dict(comparison.sizes) for comparison in found]):
            self._repeat(sizes)
        if self.declined and all(comparison.sizes == traced for comparison in found):
            message = f"{self.name} gave no answer at a new size: it raised {self.declined[0]}"
            validation.notes.append(Finding("reference-failed", None, "note", message))
        return found

    def is_offered(self, sizes: Sizes) -> bool:
        """Of an axis that will be fixed, only that size and the traced one are of concern."""
        axes = self.validation.request.axes
        return all(
            not axes[n].pin or size in (axes[n].pin, axes[n].size) for n, size in sizes.items()
        )

    def first_answered(self, ladder: list[Sizes]) -> list[Comparison]:
        """The source is asked first, since the model need not run where that does not."""
        for sizes in ladder:
            with contextlib.suppress(RunError):
                if (want := self.answer(feed := self.validation.feed(sizes))) is None:
                    self.validation.declined.append(sizes)
                    continue
                run = run_at(self.validation, sizes, feed, optional=True)
                if run is not None and run.feed is feed:
                    found = _hold(self.validation, run, want, self.name)
                    is_vacuous = not found.discriminating.issuperset(self.validation.data_outputs)
                    return [
                        found,
                        *(
                            self._on_amplified_inputs(run, found.discriminating)
                            if is_vacuous
                            else ()
                        ),
                    ]
        return []

    def _repeat(self, sizes: Sizes) -> None:
        """Look for a fault on more inputs. A maximum may pass over the few positions it moves."""
        validation = self.validation
        for seed in range(FRESH_SEED, FRESH_SEED + validation.prober.repeats(sizes)):
            with contextlib.suppress(RunError):
                run = Run(sizes, feed := validation.feed(sizes, seed=seed), validation.run(feed))
                if (want := self.answer(feed)) is None:
                    continue
                off = _difference(validation, run, want)
                if off and not validation.is_unstable(validation.staged, feed):
                    _record(validation, run, want, self.name, off)

    def _on_amplified_inputs(self, quiet: Run, varying: frozenset[str]) -> list[Comparison]:
        """Compare on each real example and on louder inputs, twice or until each output tells."""
        validation, real = self.validation, len(self.validation.real_feeds())
        found: list[Comparison] = []
        for position, make in enumerate(validation.amplified_feeds()):
            with contextlib.suppress(RunError):
                run = Run(quiet.sizes, feed := make(quiet.sizes), validation.run(feed))
                if (want := self.answer(feed)) is None:
                    continue
                off = _difference(validation, run, want)
                if off and (
                    validation.is_unstable(validation.staged, feed) or self._is_foreign(make)
                ):
                    continue
                found.append(_record(validation, run, want, self.name, off))
                varying |= found[-1].discriminating
                if varying.issuperset(validation.data_outputs) and found[1:] and position >= real:
                    break
        return found

    def _is_foreign(self, make: FeedMaker) -> bool:
        """Whether the original misses the source on such inputs at the traced size too.

        A quantized model saturates where its source does not.
        """
        validation = self.validation
        if not validation.runner.tolerance.norm and not all(
            a.traced for a in validation.request.independent.values()
        ):
            return False
        feed = make(validation.request.sizes)
        want, got = self.answer(feed), validation.runner.run(validation.baseline.staged, feed)
        return want is None or bool(
            validation.runner.tolerance.compare_all(validation.staged.names, got, want)
        )
