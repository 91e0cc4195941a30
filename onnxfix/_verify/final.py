"""The final check: run a candidate at new sizes, and say how far each axis can be trusted."""

from __future__ import annotations

import math
from collections.abc import Mapping

import onnx_ir as ir

from onnxfix._findings import RefusalError, refused
from onnxfix._graphs import last_node
from onnxfix._results import Axis, Evidence, Finding, Limits
from onnxfix._sizes.limits import holds, limits_of
from onnxfix._verify.candidate import Candidate
from onnxfix._verify.examine import Examiner, Tally
from onnxfix._verify.job import Job
from onnxfix._verify.oracles import Oracles
from onnxfix._verify.probes import Prober


def check(job: Job, candidate: Candidate) -> tuple[tuple[Axis, ...], list[Finding]]:
    """The axes of `candidate` with their evidence, and any notes. Raises `RefusalError`."""
    analysis, request = candidate.analysis, candidate.request
    binding, conditions = analysis.reading.binding, analysis.solver.conditions()
    limits = {name: limits_of(symbol, conditions) for name, symbol in binding.symbols.items()}
    _check_wishes(job, candidate, limits)
    evidence = Tally()
    if candidate.baseline is not None:
        prober = Prober(request, binding, conditions, limits, job.options.ranges)
        staged = job.runner.load(candidate.model)
        oracles = Oracles(job, request, binding, candidate.baseline, candidate, staged, analysis)
        Examiner(job, candidate, oracles, prober, limits, evidence).examine()
    axes = tuple(_axis(job, candidate, name, limits[name], evidence) for name in limits)
    if job.options.require and (weak := [a.name for a in axes if a.evidence != "verified"]):
        message = f"{' and '.join(weak)} could only be inferred, for want of an independent answer"
        advice = "give true outputs at another size with --inputs and --expect, or a reference"
        raise not_verified(last_node(candidate.model), message, advice)
    return axes, evidence.notes


def not_verified(node: ir.Node | None, message: str, advice: str) -> RefusalError:
    return RefusalError([refused("not-verified", node, message, advice)])


def _check_wishes(job: Job, candidate: Candidate, limits: Mapping[str, Limits]) -> None:
    """Refuse a pinned size or a range that the model's limits rule out."""
    conditions = candidate.analysis.solver.conditions()
    for name, axis in candidate.request.independent.items():
        bounds, own = job.options.ranges.get(name), limits[name]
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


def _axis(job: Job, candidate: Candidate, name: str, limits: Limits, found: Tally) -> Axis:
    axis, sources = candidate.request.axes[name], tuple(found.sources[name])
    level: Evidence = "verified" if sources else "inferred"
    if name in found.doubted and (limits.max is None or limits.max > axis.size):
        level = "inferred"
    if candidate.baseline is None:
        level = "unchecked"
    low, high = job.options.ranges.get(name, (0, math.inf))
    tried = tuple(sorted(size for size in found.tried[name] if low <= size <= high))
    return Axis(name, level, name == candidate.request.batch, axis.traced, limits, tried, sources)
