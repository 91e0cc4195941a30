"""Grade each axis: by the comparisons, and by the readings that those leave possible."""

from __future__ import annotations

import math
from dataclasses import replace

import onnx_ir as ir

from onnxfix._findings import RefusalError, SuspectError, refused
from onnxfix._graphs import label, last_node
from onnxfix._passes.batch import own_scale
from onnxfix._passes.sizes import kept_numbers
from onnxfix._render import NOT_FINITE
from onnxfix._results import Axis, Finding
from onnxfix._shapes.baked_axes import pins_of
from onnxfix._shapes.guesses import UNKNOWN, Guess, Prior
from onnxfix._sizes.limits import holds
from onnxfix._verify.alternatives import Alternative, Judge, alternatives_of
from onnxfix._verify.evidence import Comparison, OracleKind, Requirements, grade
from onnxfix._verify.failures import not_verified
from onnxfix._verify.oracles import truth
from onnxfix._verify.probes import Sizes
from onnxfix._verify.validation import Validation

MOST_PROBES = 4  # further questions to a reference, for each axis


def graded(
    validation: Validation, axes: list[Axis], comparisons: list[Comparison], guesses: list[Guess]
) -> list[Axis]:
    """Return the axes with their evidence. Raise `SuspectError` if a question stays open."""
    judge, asked = Judge(validation), alternatives_of(guesses)
    others: dict[str, list[Alternative]] = {}
    for axis in axes:
        first = _by_comparisons(validation, axis, comparisons)
        if axis.batch and validation.candidate.needs_rows and first.reason:
            raise validation.refusal(None, {}, f"the samples could not be checked: {first.reason}")
        # The original's own samples verify a batch in whichever layout the guesses gave it.
        by_rows = any(c.oracle is OracleKind.ROWS and c.discriminating for c in comparisons)
        others[axis.name] = [] if axis.batch and by_rows and not first.reason else list(asked)
        free = validation.request.axes[axis.name]
        if not first.reason and (free.needs_work or not free.pin):
            kept = kept_numbers.guesses(validation.analysis, axis.name, free.needs_work)
            others[axis.name] += alternatives_of(kept)
        if validation.job.options.reference is not None:
            comparisons += _where_readings_part(judge, others[axis.name], axis.name)
    refuse_open_questions([a.guess for a in asked if _is_open(judge, a, asked)])
    axes = [_by_comparisons(validation, axis, comparisons) for axis in axes]
    return [_by_alternatives(judge, axis, others[axis.name]) for axis in axes]


def _by_comparisons(validation: Validation, axis: Axis, comparisons: list[Comparison]) -> Axis:
    name, free = axis.name, validation.request.axes[axis.name]
    no_oracle = validation.no_oracle.get(name)
    if (vouched := validation.job.vouched.get(name)) is not None:
        no_oracle = (
            f"its metadata says verified up to {vouched}, "
            "but this call had no independent outputs to show that again"
            if vouched and (free.pin or 0) <= vouched
            else "onnxfix wrote this model, and had not verified it that far"
        )
        comparisons = [
            c for c in comparisons if c.oracle is OracleKind.TRUE or c.sizes.get(name, 0) <= vouched
        ]
    required = Requirements(
        validation.data_outputs,
        None
        if free.traced is None
        else {free.traced, *free.maybe_traced, *_taken_as_baked(validation, name)},
        free.pin,
        *validation.prober.bounds(name),
        any(export.sizes.get(name, free.size) != free.size for export in validation.job.exports),
        no_oracle,
    )
    least, most = validation.job.options.ranges.get(name, (0, None))
    tried = tuple(
        sorted(size for size in validation.tried[name] if least <= size <= (most or size))
    )
    untried = tuple(sorted(validation.untried[name]))
    axis = grade(
        replace(axis, limits=validation.limits[name], tried=tried, untried=untried),
        required,
        comparisons,
    )
    quantizer = (
        own_scale.first_sharing(validation.analysis) if axis.batch and free.pin != 1 else None
    )
    return (
        axis
        if quantizer is None
        else _inferred(axis, f"the samples share the scale of {label(quantizer)}")
    )


def _taken_as_baked(validation: Validation, name: str) -> set[int]:
    """Return the sizes of true outputs that a baked original takes. Any may be the traced one."""
    request, given = validation.baseline.request.as_declared(), validation.job.options.traced
    if not validation.confirmed or not any(
        a.baked and n not in given for n, a in request.axes.items()
    ):
        return set()
    analysis = validation.job.analyse(validation.baseline.staged.model, request)
    conditions, binding = analysis.solver.conditions(), analysis.reading.binding
    if not any(condition in conditions for condition in pins_of(analysis)):
        return set()
    static = {n: size for n, size in validation.request.sizes.items() if n not in request.axes}
    runs = (
        run for run in validation.confirmed if run.sizes and static.items() <= run.sizes.items()
    )
    return {run.sizes[name] for run in runs if holds(conditions, binding.at(run.sizes))}


def _where_readings_part(judge: Judge, others: list[Alternative], name: str) -> list[Comparison]:
    """Ask the reference at sizes that may refute the alternatives which are left."""
    found, asked = [], list[Sizes]()
    for other in judge.survivors(others, name):
        if (sizes := judge.parting_sizes(other, name)) not in asked and len(asked) < MOST_PROBES:
            asked.append(sizes)
            found += truth.ask_reference(judge.validation, sizes)
    return found


def _is_open(judge: Judge, other: Alternative, others: list[Alternative]) -> bool:
    """Return whether a guess that has no likely reading is still in doubt for this alternative."""
    guess = other.guess
    if guess.prior is Prior.LIKELY or other.name not in (*guess.choices, UNKNOWN):
        return False
    if guess.prior is Prior.OPEN and not judge.is_unasked(other):
        return False
    peers = [other, *(peer for peer in others if peer.kind == other.kind and peer is not other)]
    axes = guess.axes & judge.traced.keys()
    return not axes or any(other in judge.survivors(peers, name) for name in axes)


def refuse_open_questions(guesses: list[Guess]) -> None:
    if guesses:
        message = "no true output settles what this node means"
        raise SuspectError(not_verified(guesses[0].node, message, "choose with --assume").findings)


def _by_alternatives(judge: Judge, axis: Axis, others: list[Alternative]) -> Axis:
    if axis.reason is not None:
        return axis
    other = next(judge.survivors(others, axis.name, axis.verified_up_to or math.inf), None)
    if other is None:
        return axis
    sizes = judge.parting_sizes(other, axis.name)
    advice = (
        f"; a true output at {axis.name}={sizes[axis.name]} may tell"
        if judge.is_unasked(other)
        else ""
    )
    return _inferred(axis, f"every comparison also fits {other}{advice}")


def _inferred(axis: Axis, reason: str) -> Axis:
    return replace(axis, evidence="inferred", verified_up_to=None, reason=axis.reason or reason)


def without_numbers(validation: Validation, axes: list[Axis], source: ir.Node) -> list[Axis]:
    """Return the axes of a model that gives NaN or infinity, which `source` makes first."""
    is_given = bool(validation.job.given)
    message = (
        f"{source.op_type} makes NaN or infinity of {'your' if is_given else 'ordinary'} inputs"
    )
    advice = "if they are outside what the model is for, give real ones with --inputs"
    if validation.job.options.require:
        raise RefusalError([refused(NOT_FINITE, source, message, advice)])
    note = Finding(NOT_FINITE, label(source), "note", message, advice=None if is_given else advice)
    validation.notes.append(note)
    return [_inferred(axis, f"{label(source)} makes NaN or infinity") for axis in axes]


def require_verified(validation: Validation, axes: list[Axis]) -> None:
    """An open range goes beyond any comparison, but a reference has been asked far out."""
    options, reasons = validation.job.options, []
    for axis in axes:
        if axis.reason is not None:
            reasons.append(f"{axis.name} could only be inferred: {axis.reason}")
        elif axis.verified_up_to is not None and axis.name in options.ranges:
            top = (
                validation.prober.bounds(axis.name)[1]
                if not validation.request.axes[axis.name].pin
                else 1
            )
            declined = max((sizes[axis.name] for sizes in validation.declined), default=0)
            if top is None and options.reference is not None and declined <= axis.verified_up_to:
                continue
            if (
                top is None
                or validation.prober.toward(axis.name, top)[axis.name] > axis.verified_up_to
            ):
                reasons.append(
                    f"{axis.name} is verified up to {axis.verified_up_to}, short of its range"
                )
    if reasons:
        advice = (
            "give true outputs at such a size with --inputs and --expect, --also or a reference"
        )
        raise not_verified(last_node(validation.candidate.model), "; ".join(reasons), advice)
