"""Make a model fail loudly at sizes where it would otherwise run and answer wrongly.

f(x)  ->  f(Reshape(x, Shape(x) + Gather([0], violation)))

The Gather is out of range unless the violation is 0, and its name states the rule.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import onnx_ir as ir

from onnxfix._analysis.sizes import Size
from onnxfix._plan.expr import Call, Expr, Repair, call, ref, sizes


@dataclass(frozen=True)
class Guard:
    """`violation` is 0 where `rule` holds, and positive elsewhere."""

    violation: Size
    rule: str


def plan(model: ir.Model, guards: Iterable[Guard]) -> Repair:
    repair, graph = Repair("guards"), model.graph
    by_input: dict[str, list[Guard]] = {}
    for guard in dict.fromkeys(guards):
        source = guard.violation.symbols[0].source if guard.violation.symbols else None
        if source is not None:
            by_input.setdefault(source.value, []).append(guard)
    for value in (value for value in graph.inputs if value.name in by_input):
        target: Expr = call("Shape", ref(value))
        for guard in by_input[value.name or ""]:
            name = f"onnxfix requires {guard.rule}"
            target = call(
                "Add", target, Call("Gather", (sizes([0]), sizes([guard.violation])), (), name)
            )
        for use in value.uses():
            if use.node.op_type not in ("Shape", "Size"):
                repair.edit(use.node).operands[use.idx] = call("Reshape", ref(value), target)
    return repair
