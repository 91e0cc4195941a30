"""The final check: run a candidate at new sizes, and say how far each axis can be trusted."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from onnxfix._passes.batch import own_scale
from onnxfix._results import Axis, Finding, Limits
from onnxfix._shapes.guesses import Prior
from onnxfix._sizes.limits import holds, limits_among
from onnxfix._sizes.solver import Condition
from onnxfix._verify import grading, non_finite
from onnxfix._verify.candidate import Candidate
from onnxfix._verify.evidence import Comparison
from onnxfix._verify.failures import limit_note, outside_limits
from onnxfix._verify.job import Job
from onnxfix._verify.new_sizes import run_all
from onnxfix._verify.oracles import cache, coupling, fixed_size, other_batch, padding, truth
from onnxfix._verify.validation import Validation


@dataclass(frozen=True)
class Grades:
    """The axes of a candidate with their evidence, and what the check has to note."""

    axes: tuple[Axis, ...]
    notes: list[Finding]
    joint_limits: tuple[Condition, ...]
    meets_truth: bool = False  # whether it was compared with true outputs at any size


def check(job: Job, candidate: Candidate, stated: Mapping[str, str]) -> Grades:
    """Run the candidate at new sizes, and grade its axes. What the user has `stated` is no guess.

    Raises `RefusalError`, or `LimitFoundError` if the candidate needs another guard.
    """
    analysis, request = candidate.analysis, candidate.request
    conditions, symbols = analysis.solver.conditions(), analysis.reading.binding.symbols
    by_symbol, shared = limits_among(symbols.values(), conditions)
    limits = {name: by_symbol[symbol] for name, symbol in symbols.items()}
    _check_wishes(job, candidate, limits)
    axes = [
        Axis(n, "unchecked", n == request.batch, request.axes[n].traced, limits[n]) for n in limits
    ]
    notes = [
        replace(limit_note(c.node, "several axes are limited together"), after=str(c))
        for c in shared
    ]
    if quantizer := own_scale.first_sharing(analysis):
        notes.append(
            coupling.coupling_note(
                quantizer, *own_scale.sharing(quantizer, job.options.assume, request)
            )
        )
    guesses = [guess for guess in candidate.guesses if not guess.is_stated_in(stated)]
    if candidate.baseline is None:
        grading.refuse_open_questions([g for g in guesses if g.prior is not Prior.LIKELY])
        return Grades(tuple(axes), notes, tuple(shared))
    validation = Validation(job, candidate, candidate.baseline, limits)
    comparisons = _compare(validation)
    if complaint := candidate.baseline.last_complaint(job, candidate.model):
        raise validation.refusal(None, {}, complaint)
    axes = grading.graded(validation, axes, comparisons, guesses)
    if (source := non_finite.first_source(job, candidate.baseline)) is not None:
        axes = grading.without_numbers(validation, axes, source)
    if job.options.require:
        grading.require_verified(validation, axes)
    meets_truth = any(run.could_fail for run in validation.confirmed)
    return Grades(tuple(axes), notes + validation.notes, tuple(shared), meets_truth)


def _compare(validation: Validation) -> list[Comparison]:
    runs = run_all(validation)
    validation.job.progress("comparing with independent outputs")
    found = truth.compare(validation, runs)
    # The source outranks the original, which may couple its rows otherwise at another batch.
    answered = [
        c.sizes
        for c in found
        if c.source == validation.job.options.reference_name
        and c.discriminating.issuperset(validation.data_outputs)
    ]
    found += other_batch.compare(validation, [run for run in runs if run.sizes not in answered])
    elsewhere = [*(export.sizes for export in validation.job.exports), *filter(None, answered)]
    traced = validation.request.sizes
    unanswered = [
        n for n in validation.prober.lengths if all(s.get(n) == traced[n] for s in elsewhere)
    ]
    found += padding.compare(validation, unanswered)
    return found + fixed_size.compare(validation) + cache.compare(validation)


def _check_wishes(job: Job, candidate: Candidate, limits: Mapping[str, Limits]) -> None:
    """Refuse a pinned size or a range that the model's limits rule out."""
    conditions = candidate.analysis.solver.conditions()
    symbols = candidate.analysis.reading.binding.symbols
    for name, axis in candidate.request.independent.items():
        own, ends = limits[name], filter(None, job.options.ranges.get(name, ()))
        wrong = [size for size in ends if not own.min - own.multiple_of < size <= (own.max or size)]
        wrong += [axis.pin] if axis.pin and not own.accepts(axis.pin) else []
        for size in wrong:
            for condition in (c for c in conditions if symbols[name] in c.gap.atoms):
                if not holds([condition], {symbols[name]: size}):
                    raise outside_limits(
                        condition.node, f"{name} cannot be {size}: the model takes {own}"
                    )
