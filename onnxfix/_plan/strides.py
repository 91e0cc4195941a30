"""Plan every repair that follows from reading a model's axes by their strides."""

from __future__ import annotations

from dataclasses import dataclass

from onnxfix._analysis.limits import holds, pinned, tie
from onnxfix._analysis.sizes import Size
from onnxfix._analysis.solver import Condition
from onnxfix._analysis.trace import Trace
from onnxfix._findings import Choices, Finding, refused
from onnxfix._plan import alignment, constants, indices, pools, scalars, targets
from onnxfix._plan.expr import Repair
from onnxfix._plan.guards import Guard


@dataclass
class Plan:
    """The passes in the order to apply them, and what was assumed or stands in the way."""

    repairs: list[Repair]
    guards: list[Guard]
    findings: list[Finding]

    @property
    def refusals(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.status == "refused"]


def plan(trace: Trace, choices: Choices) -> Plan:
    _question_single_steps(trace, choices)
    uses = indices.index_uses(trace)
    grown, rebuilt = constants.plan(trace, choices, uses)
    pooled, guards = pools.plan(trace, choices)
    repairs = [
        alignment.squeezes(trace),
        targets.plan(trace),
        grown,
        indices.plan(trace, choices, uses),
        scalars.plan(trace, choices, rebuilt),
        pooled,
    ]
    guards += [guard for use in rebuilt for guard in use.guards]
    for length, rows in trace.noted("table-cut").values():
        if (size := trace.solver.size(length)).number is None:
            guards.append(Guard(size // (rows + 1), f"{size} <= {rows}"))
    return Plan([r for r in repairs if r], guards, [*conflicts(trace), *choices.findings.values()])


def _question_single_steps(trace: Trace, choices: Choices) -> None:
    """At a length of 1, a causal mask, a division by it or a kernel over it leave no sign."""
    symbols = (
        s for shape in trace.reading.inputs.values() for d in shape or () for s in d.size.symbols
    )
    for symbol in dict.fromkeys(symbols):
        if symbol.traced != 1 or not symbol.recorded or Size.of(symbol) == trace.reading.batch:
            continue
        message = f"{symbol.name} was 1 at export, where a mask or a mean over it vanishes"
        for across in trace.across:
            size = trace.solver.size(across.dim.size)
            if symbol in size.atoms and (across.how == "dot" or size.traced == 1):
                choices.ask("traced-at-one", across.node, message, ["as-written"])
                break


def conflicts(trace: Trace) -> list[Finding]:
    """A refusal for each size that the graph still holds to one value, at the first node to."""
    findings, batch = {}, trace.reading.batch
    for condition in trace.solver.conditions():
        gap = condition.gap
        if gap in findings or -gap in findings:
            continue
        narrows_batch = batch is not None and not _takes_any(condition, trace)
        if gap.number is not None or pinned(condition) or narrows_batch:
            findings[gap] = _conflict(condition)
    return list(findings.values())


def _takes_any(condition: Condition, trace: Trace) -> bool:
    batch = trace.reading.batch.symbol if trace.reading.batch is not None else None
    if batch is None or not batch.recorded or not holds([condition], {}):
        return True
    return all(holds([condition], {batch: rows}) for rows in (1, 2, 3, 5, 64))


def _conflict(condition: Condition) -> Finding:
    node = condition.node
    if condition.gap.number is not None:
        message = f"{node.op_type} needs {condition}, so the model runs at no size"
        return refused("shape-mismatch", node, message, "check the export: its operands do not fit")
    if (tied := tie(condition)) is not None:
        message = f"{node.op_type} needs {tied[0].name} == {tied[1]}"
        return refused("fixed-size", node, message, "give those axes one name")
    message = f"{node.op_type} needs {condition}, which holds only near the traced size"
    return refused("fixed-size", node, message, "keep that axis at its traced size")
