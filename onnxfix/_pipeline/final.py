"""The final check: run a candidate at new sizes, and say how far each axis can be trusted."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxfix._analysis.limits import holds, limits_of
from onnxfix._analysis.trace import Trace
from onnxfix._findings import Finding, RefusalError, refused
from onnxfix._passes import annotate
from onnxfix._pipeline.examine import Examiner, Tally
from onnxfix._pipeline.oracles import Oracles
from onnxfix._pipeline.probes import Prober
from onnxfix._pipeline.steps import last_node
from onnxfix._pipeline.strategies import Attempt, Candidate
from onnxfix._plan import strides
from onnxfix._report import Axis, Dims, Evidence, Limits


@dataclass(frozen=True)
class Checked:
    """A model that may be handed over."""

    model: ir.Model
    findings: tuple[Finding, ...]
    axes: tuple[Axis, ...]
    edited: bool


def check(attempt: Attempt, candidate: Candidate, declared: Mapping[str, Dims | None]) -> Checked:
    """Annotate and check `candidate`. `declared` has the dims of the original's outputs."""
    job, request = attempt.job, attempt.request
    job.progress("deriving the shapes")
    binding = request.bind()
    trace = job.trace(candidate.model, binding)
    if conflicts := strides.conflicts(trace):
        raise RefusalError(conflicts)
    conditions = trace.solver.conditions()
    limits = {name: limits_of(symbol, conditions) for name, symbol in binding.symbols.items()}
    _check_wishes(attempt, trace, limits)
    model = candidate.model.clone()
    annotate.annotate(model, trace, declared)
    evidence = Tally()
    if attempt.witness is not None:
        prober = Prober(request, binding, conditions, limits, job.options.ranges)
        subject = job.lab.load(model)
        oracles = Oracles(job, request, binding, attempt.witness, candidate, subject, trace)
        Examiner(attempt, oracles, prober, limits, evidence).examine()
    axes = tuple(_axis(attempt, name, limits[name], evidence) for name in limits)
    if job.options.require and (weak := [a.name for a in axes if a.evidence != "verified"]):
        message = f"{' and '.join(weak)} could only be inferred, for want of an independent answer"
        advice = "give true outputs at another size with --inputs and --expect, or a reference"
        raise RefusalError([refused("not-verified", last_node(model), message, advice)])
    return Checked(model, (*candidate.findings, *evidence.notes), axes, candidate.edited)


def _check_wishes(attempt: Attempt, trace: Trace, limits: Mapping[str, Limits]) -> None:
    """Refuse a pinned size or a range that the model's limits rule out."""
    conditions = trace.solver.conditions()
    for name, axis in attempt.request.independent.items():
        bounds, own = attempt.job.options.ranges.get(name), limits[name]
        wrong = [
            size
            for size in bounds or ()
            if not own.min - own.multiple_of < size <= (own.max or size)
        ]
        wrong += [axis.pin] if axis.pin and not own.accepts(axis.pin) else []
        for size in wrong:
            broken = (
                c
                for c in conditions
                for s in c.gap.symbols
                if s.name == name and not holds([c], {s: size})
            )
            if (condition := next(broken, None)) is not None:
                message = f"{name} cannot be {size}: the model takes {own}"
                raise RefusalError(
                    [
                        refused(
                            "outside-limits", condition.node, message, "ask for sizes within that"
                        )
                    ]
                )


def _axis(attempt: Attempt, name: str, limits: Limits, found: Tally) -> Axis:
    axis, sources = attempt.request.axes[name], tuple(found.sources[name])
    level: Evidence = "verified" if sources else "inferred"
    if name in found.doubted and (limits.max is None or limits.max > axis.size):
        level = "inferred"
    if attempt.witness is None:
        level = "unchecked"
    low, high = attempt.job.options.ranges.get(name, (0, math.inf))
    tried = tuple(sorted(size for size in found.tried[name] if low <= size <= high))
    return Axis(name, level, name == attempt.request.batch, axis.traced, limits, tried, sources)
