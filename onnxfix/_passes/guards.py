"""Make a model fail loudly at sizes where it would otherwise run and answer wrongly.

f(x)  ->  f(Reshape(x, Shape(x) + Gather([0], violation)))

The Gather is out of range unless the violation is 0, and its name states the rule.
"""

from __future__ import annotations

from onnxfix._passes.base import Context, Pass
from onnxfix._rewrite.edits import Guard, Rewrite
from onnxfix._rewrite.expr import (
    Call,
    Expr,
    call,
    ref,
    sizes,
)


def plan(context: Context) -> Rewrite:
    rewrite, graph = Rewrite(), context.model.graph
    by_input: dict[str, list[Guard]] = {}
    for guard in dict.fromkeys(context.guards):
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
                rewrite.edit(use.node).operands[use.idx] = call("Reshape", ref(value), target)
    return rewrite


PASS = Pass("guards", plan)
