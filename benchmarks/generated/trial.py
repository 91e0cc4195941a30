"""Repairing a traced program and judging the result against the program itself."""

import functools
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx

import onnxfix

from . import runtime
from .dims import BATCH, Sizes
from .export import build
from .program import Program

MODES = ("batch", "all")
VERDICTS = ("right", "limited", "refused", "broken", "crash", "wrong")


@dataclass(frozen=True)
class Outcome:
    verdict: str
    evidence: str = "-"
    reason: str = ""
    codes: tuple[str, ...] = ()
    details: str = ""


def modes_of(program: Program) -> Sequence[str]:
    """Without a second axis the two modes would be the same trial."""
    return MODES if len(program.traced) > 1 else MODES[:1]


def free_axes(program: Program, mode: str) -> list[str]:
    return [BATCH] if mode == "batch" else list(program.traced)


def request(program: Program, mode: str) -> dict[str, list[int | str]]:
    free = free_axes(program, mode)
    return {
        x.tensor.name: [str(d) if str(d) in free else d.at(program.traced) for d in x.tensor.dims]
        for x in program.graph.inputs
    }


def trial(program: Program, model: onnx.ModelProto, mode: str) -> Outcome:
    sizes = [program.traced, *program.other_sizes(free_axes(program, mode))]
    try:
        fixed, report = onnxfix.repair_with_report(
            model, shapes=request(program, mode), batch=BATCH
        )
        accepted = [all(axis.accepts(s[axis.name]) for axis in report.axes) for s in sizes]
    except onnxfix.RepairError as error:
        findings = error.report.findings
        codes = tuple(sorted({str(finding.code) for finding in findings}))
        details = "\n".join(f"{f.code} at {f.node}: {f.message}" for f in findings)
        return Outcome("refused", "-", f"[{', '.join(codes)}] {_brief(error)}", codes, details)
    except Exception as error:
        reason = f"{type(error).__name__}: {_brief(error)}"
        return Outcome("crash", "-", reason, details=traceback.format_exc())
    verdict, reason = judge(program, fixed, list(zip(sizes, accepted, strict=True)))
    return Outcome(verdict, _evidence(report.axes), reason)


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
                verdict = "wrong"
                reason = runtime.difference(runtime.call(session(optimise), feed), expected)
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


def _survives_optimisation(
    source: onnx.ModelProto, feed: runtime.Arrays, expected: runtime.Arrays
) -> bool:
    """False where the runtime's own optimiser breaks even the true model."""
    try:
        return runtime.difference(runtime.run(source, feed, optimise=True), expected) is None
    except Exception:
        return False


def _evidence(axes: Sequence[Any]) -> str:
    deciding = [axis for axis in axes if axis.name != BATCH] or axes
    return "verified" if all(axis.evidence == "verified" for axis in deciding) else "inferred"


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
