"""A node that takes one size only, or none. There is no repair for it."""

from __future__ import annotations

from dataclasses import replace

from onnxfix._findings import FixedAxisError, refused
from onnxfix._passes.base import Context, Pass
from onnxfix._results import Finding
from onnxfix._rewrite.edits import Rewrite
from onnxfix._shapes.analysis import ShapeAnalysis
from onnxfix._sizes.algebra import Symbol
from onnxfix._sizes.limits import holds, limits_of, pinned, tie
from onnxfix._sizes.solver import Condition

CODE = "fixed-size"


def plan(context: Context) -> Rewrite:
    return Rewrite(findings=_conflicts(context.analysis))


def mismatches(analysis: ShapeAnalysis, tried: bool = False) -> list[Finding]:
    """The refusals for nodes whose operands fit at no size. `tried` says that a run failed too."""
    found = (finding for finding in _conflicts(analysis) if finding.code == "shape-mismatch")
    return [replace(f, message=f.message + ", and the model does not run" * tried) for f in found]


def _conflicts(analysis: ShapeAnalysis) -> list[Finding]:
    """A refusal for each size that the graph still holds to one value, at the first node to."""
    findings, batch = {}, analysis.reading.batch
    for condition in analysis.solver.conditions():
        gap = condition.gap
        if gap in findings or -gap in findings:
            continue
        narrows_batch = batch is not None and not _takes_any(condition, analysis)
        if gap.number is not None or pinned(condition) or narrows_batch:
            findings[gap] = _conflict(condition)
    return list(findings.values())


def _takes_any(condition: Condition, analysis: ShapeAnalysis) -> bool:
    batch = analysis.reading.batch.symbol if analysis.reading.batch is not None else None
    if batch is None or not batch.recorded or not holds([condition], {}):
        return True
    return all(holds([condition], {batch: rows}) for rows in (1, 2, 3, 5, 64))


def _conflict(condition: Condition) -> Finding:
    node = condition.node
    if condition.gap.number is not None:
        message = f"{node.op_type} needs {condition}, which no size gives"
        return refused("shape-mismatch", node, message, "check the export: its operands do not fit")
    if (tied := tie(condition)) is not None:
        message = f"{node.op_type} needs {tied[0].name} == {tied[1]}"
        return refused(CODE, node, message, "give those axes one name")
    symbols = [s for s in pinned(condition) or condition.gap.symbols if s.source is not None]
    sizes = " and ".join(_working_sizes(symbol, condition) for symbol in symbols)
    message = f"this {node.op_type} works only for {sizes or condition}"
    if len(symbols) > 1:
        message += f", or where else {condition}"
    axes = " and ".join(symbol.name for symbol in symbols) or "that axis"
    return refused(CODE, node, message, f"give {axes} a fixed size in --shape")


def _working_sizes(symbol: Symbol, condition: Condition) -> str:
    """Return "height from 33 to 80 (axis 2 of 'x')"."""
    limits, source = limits_of(symbol, [condition]), symbol.source
    sizes = (
        f"from {limits.min} to {limits.max}"
        if limits.multiple_of == 1 and limits.max
        else f"of {limits}"
    )
    sizes = f"= {limits.min}" if limits.min == limits.max else sizes
    return f"{symbol.name} {sizes}" + (
        f" (axis {source.index} of {source.value!r})" if source else ""
    )


PASS = Pass(CODE, plan, refusal=FixedAxisError)
