"""Repairing a traced program and judging the result against the program itself."""

import functools
import math
import traceback
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx

import onnxfix

from . import asks, runtime
from .dims import BATCH, Sizes
from .export import build
from .program import Program

MODES = ("batch", "all", "exports")
VERDICTS = (
    "right",
    "limited",
    "other layout",
    "refused",
    "broken",
    "crash",
    "wrong",
    "misverified",
)


@dataclass(frozen=True)
class Outcome:
    verdict: str
    evidence: str = "-"
    reason: str = ""
    codes: tuple[str, ...] = ()
    details: str = ""
    verified_axes: int = 0
    flagged: bool = False  # whether the report has a suspect or an assumption


def modes_of(program: Program) -> Sequence[str]:
    """Without a second axis the modes would be the same trial."""
    return MODES if len(program.traced) > 1 else MODES[:1]


def trial(program: Program, model: onnx.ModelProto, mode: str) -> Outcome:
    ask = asks.make(program, model, mode)
    try:
        fixed, report = onnxfix.repair_with_report(ask.model, **ask.options)
    except onnxfix.RepairError as error:
        findings = error.report.findings
        codes = tuple(sorted({finding.code for finding in findings if finding.status == "refused"}))
        details = "\n".join(f"{f.code} at {f.node}: {f.message}" for f in findings)
        return Outcome("refused", "-", f"[{', '.join(codes)}] {_brief(error)}", codes, details)
    except Exception as error:
        reason = f"{type(error).__name__}: {_brief(error)}"
        return Outcome("crash", "-", reason, details=traceback.format_exc())
    axes = {_program_axis(program, axis.name): axis for axis in report.axes}
    verified = [name for name, axis in axes.items() if axis.evidence == "verified"]
    # Each verified axis answers for itself, as far as it is verified.
    tops = {name: axes[name].verified_up_to or math.inf for name in verified}
    vouched = [
        s
        for s in (*ask.sizes, *program.other_sizes(verified))
        if all(s[n] == program.traced[n] or s[n] <= tops.get(n, 0) for n in s)
    ]

    def probes(sizes: list[Sizes]) -> list[tuple[Sizes, bool]]:
        distinct = [s for k, s in enumerate(sizes) if ask.covers(s) and s not in sizes[:k]]
        return [(s, all(axis.accepts(s[name]) for name, axis in axes.items())) for s in distinct]

    first = judge(program, fixed, probes(vouched if verified else []))
    first = ("misverified", first[1]) if first[0] == "wrong" else first
    rest = judge(program, fixed, probes([s for s in ask.sizes if s not in vouched or not verified]))
    verdict, reason = max(first, rest, key=lambda found: VERDICTS.index(found[0]))
    deciding = [name for name in axes if name != BATCH] or list(axes)
    evidence = "verified" if set(deciding) <= set(verified) else "inferred"
    flagged = any(finding.status in ("suspect", "assumed") for finding in report.findings)
    return Outcome(verdict, evidence, reason, (), str(report), len(verified), flagged)


def _program_axis(program: Program, name: str) -> str:
    """The report calls an axis that is fixed at a new size by its place, such as `x[1]`."""
    places = {
        f"{x.tensor.name}[{position}]": str(dim)
        for x in program.graph.inputs
        for position, dim in enumerate(x.tensor.dims)
    }
    return places.get(name, name)


def judge(
    program: Program, fixed: onnx.ModelProto, probes: Sequence[tuple[Sizes, bool]]
) -> tuple[str, str]:
    """The worst verdict over pairs of sizes and whether the report accepts them, and why."""
    session = functools.cache(lambda optimise: runtime.load(fixed, optimise))
    found = [("right", "")]
    for sizes, accepted in probes:
        source, feed = build(program, sizes), program.feed(sizes)
        expected = runtime.run(source, feed)
        for optimise in (False, True):
            try:
                got = runtime.call(session(optimise), feed)
                reason = runtime.difference(got, expected, program.mixed is not None)
                is_moved = reason and sizes[BATCH] > 1 and _has_other_layout(got, expected, sizes)
                verdict = "other layout" if is_moved else "wrong"
            except Exception as error:
                verdict, reason = "broken" if accepted else "limited", _brief(error)
            if reason is None:
                continue
            if not optimise:
                found.append((verdict, f"at {sizes}: {reason}"))
            elif _survives_optimisation(source, feed, expected):
                found.append((verdict, f"at {sizes}, with runtime optimisation: {reason}"))
            break
    return max(found, key=lambda item: VERDICTS.index(item[0]))


def _has_other_layout(got: runtime.Arrays, expected: runtime.Arrays, sizes: Sizes) -> bool:
    """Whether each output has the true values, with only the batch in another place."""
    rows = sizes[BATCH]

    def by_sample(array: np.ndarray) -> list[np.ndarray]:
        count = array.size // rows if array.size % rows == 0 else 0
        blocks = (n for n in range(1, count + 1) if count % n == 0)
        return [array.ravel(), *(array.reshape(n, rows, -1).swapaxes(0, 1).ravel() for n in blocks)]

    return all(
        a.size == b.size
        and any(np.allclose(x, y, 1e-3, 1e-4) for x in by_sample(a) for y in by_sample(b))
        for a, b in ((got[name], array) for name, array in expected.items())
    )


def _survives_optimisation(
    source: onnx.ModelProto, feed: runtime.Arrays, expected: runtime.Arrays
) -> bool:
    """False where the runtime's own optimiser breaks even the true model."""
    try:
        return runtime.difference(runtime.run(source, feed, optimise=True), expected) is None
    except Exception:
        return False


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
