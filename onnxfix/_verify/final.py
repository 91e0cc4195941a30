"""The final check: run a candidate at new sizes, and say how far each axis can be trusted."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from onnxfix._findings import RefusalError, refused
from onnxfix._graphs import label, last_node
from onnxfix._passes.batch import own_scale
from onnxfix._results import Axis, Finding, Limits
from onnxfix._shapes.analysis import Origin, ShapeAnalysis
from onnxfix._sizes.algebra import Symbol
from onnxfix._sizes.limits import holds, joint, limits_of
from onnxfix._verify import doubts, remainders, rivals
from onnxfix._verify.answers import cache, other_batch, padding, sensitivity, truth
from onnxfix._verify.candidate import Candidate
from onnxfix._verify.evidence import Comparison, Demands, grade
from onnxfix._verify.exam import Exam
from onnxfix._verify.failures import limit_note, outside_limits
from onnxfix._verify.job import Job
from onnxfix._verify.new_sizes import run_all


def check(job: Job, candidate: Candidate) -> tuple[tuple[Axis, ...], list[Finding]]:
    """The axes of `candidate` with their evidence, and any notes.

    Raises `RefusalError`, or `LimitFoundError` if the candidate needs another guard.
    """
    analysis, request = candidate.analysis, candidate.request
    conditions, symbols = analysis.solver.conditions(), analysis.reading.binding.symbols
    limits = {name: limits_of(symbol, conditions) for name, symbol in symbols.items()}
    _check_wishes(job, candidate, limits)
    axes = [
        Axis(n, "unchecked", n == request.batch, request.axes[n].traced, limits[n]) for n in limits
    ]
    notes = []
    if shared := joint({s: limits[name] for name, s in symbols.items()}, conditions):
        message = f"each axis's limits hold with the others as traced; together they need {shared}"
        notes.append(limit_note(shared.node, message))
    if quantizer := own_scale.first_sharing(analysis):
        notes.append(
            other_batch.coupling_note(
                quantizer, *own_scale.sharing(quantizer, job.options.assume, request)
            )
        )
    if candidate.baseline is None:
        return tuple(axes), notes
    exam = Exam(job, candidate, candidate.baseline, limits)
    comparisons = _examine(exam)
    if complaint := candidate.baseline.last_complaint(job, candidate.model):
        raise exam.refusal(None, {}, complaint)
    taken = doubts.maybe_traced(exam, comparisons)
    axes = [_graded(exam, axis, comparisons, taken) for axis in axes]
    for axis in (a for a in axes if candidate.needs_rows and a.batch and a.evidence != "verified"):
        raise exam.refusal(None, {}, f"the rows could not be checked: {axis.reason}")
    if job.options.require and (weak := [a for a in axes if a.evidence != "verified"]):
        message = "; ".join(f"{axis.name} could only be inferred: {axis.reason}" for axis in weak)
        advice = "give true outputs at such a size with --inputs and --expect, or a reference"
        raise not_verified(last_node(candidate.model), message, advice)
    return tuple(axes), notes + exam.notes


def not_verified(node: ir.Node | None, message: str, advice: str) -> RefusalError:
    return RefusalError([refused("not-verified", node, message, advice)])


def _examine(exam: Exam) -> list[Comparison]:
    runs = run_all(exam)
    exam.job.progress("comparing with independent answers")
    found = truth.compare(exam, runs)
    # The source outranks the original, which may couple its rows otherwise at another batch.
    answered = [
        c.sizes
        for c in found
        if c.source == exam.job.options.reference_name and c.telling.issuperset(exam.data_outputs)
    ]
    found += other_batch.compare(exam, [run for run in runs if run.sizes not in answered])
    elsewhere = [*(export.sizes for export in exam.job.exports), *filter(None, answered)]
    traced = exam.request.sizes
    unanswered = [n for n in exam.prober.lengths if all(s.get(n) == traced[n] for s in elsewhere)]
    found += padding.compare(exam, unanswered)
    return found + cache.compare(exam)


def _graded(
    exam: Exam, axis: Axis, comparisons: list[Comparison], taken: list[Mapping[str, int]]
) -> Axis:
    name, free, symbol = axis.name, exam.request.axes[axis.name], exam.binding.symbols[axis.name]
    low, top = exam.prober.bounds(name)
    shown = any(export.sizes.get(name) != free.size for export in exam.job.exports)
    fitting = {*free.maybe_traced, *(sizes[name] for sizes in taken if name in sizes)}
    demands = Demands(
        outputs=exam.data_outputs,
        maybe_traced=None if free.traced is None else {free.traced, *fitting},
        pin=free.pin,
        low=low,
        top=top,
        masks=_masks_by_position(exam.analysis, symbol) and not _exports_show_mask(exam, name),
        freed=free.needs_work and name != exam.request.batch,
        remainders=list(remainders.needed(exam, name)),
        moves=[*exam.prober.movements(name), *doubts.beyond_lone_blocks(exam, name)],
        guesses=list(rivals.of_axis(exam, name)),
        twins=[
            other
            for other in (exam.prober.lengths if name != exam.request.batch else ())
            if other != name and exam.request.axes[other].traced == free.traced
        ],
        no_answer=exam.no_answer.get(name),
        doubt=doubts.doubt(exam, name, taken),
        unseen=_unseen(exam, name, shown),
    )
    least, most = exam.job.options.ranges.get(name, (0, None))
    tried = sorted(size for size in exam.tried[name] if least <= size <= (most or size))
    ran = replace(
        axis,
        limits=exam.limits[name],
        tried=tuple(tried),
        untried=tuple(sorted(exam.untried[name])),
    )
    return grade(ran, free.size, demands, comparisons)


def _unseen(exam: Exam, name: str, shown: bool) -> str | None:
    if name != exam.request.batch:
        return None if shown else sensitivity.unseen_number(exam, name)
    quantizer = own_scale.first_sharing(exam.analysis)
    return None if quantizer is None else f"the samples share the scale of {label(quantizer)}"


def _exports_show_mask(exam: Exam, name: str) -> bool:
    """Other exports hold the mask itself, which is taken as enough. A note says how far they go."""
    lengths = {
        exam.request.sizes[name],
        *(e.sizes[name] for e in exam.job.exports if name in e.sizes),
    }
    if len(lengths) > 1 and (exam.prober.bounds(name)[1] or math.inf) > max(lengths):
        message = f"a mask follows {name}, and a window wider than {max(lengths)} would not show"
        advice = "if the model has one, give an export at more than its width with --also"
        exam.notes.append(Finding("unseen-window", None, "note", message, advice=advice))
    return len(lengths) > 1


def _masks_by_position(analysis: ShapeAnalysis, symbol: Symbol) -> bool:
    """Whether something that is no data has an entry for each pair of positions."""
    tensors = (
        value for value, tensor in analysis.tensors.items() if tensor.origin is not Origin.DATA
    )
    pairs = any(sum(symbol in size.atoms for size in analysis.sizes(v) or ()) > 1 for v in tensors)
    return pairs or any(
        node.op_type == "Trilu" or node.attributes.get_int("is_causal") for node in analysis.nodes
    )


def _check_wishes(job: Job, candidate: Candidate, limits: Mapping[str, Limits]) -> None:
    """Refuse a pinned size or a range that the model's limits rule out."""
    conditions, symbols = (
        candidate.analysis.solver.conditions(),
        candidate.analysis.reading.binding.symbols,
    )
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
