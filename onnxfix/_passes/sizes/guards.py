"""Make a model stop outside its limits, where it might otherwise run and answer wrongly.

f(x)  ->  f(Reshape(x, Shape(x) + Cast(Less(12, seq))))

The Reshape asks for more elements than there are whenever the rule is broken, and its name states
the rule. Every runtime must reject that. An index out of range would not do, since OpenVINO lets
it through, and neither would a violation computed with Abs, which OpenVINO drops from shapes.
An equality is tested as `0 < gap*gap`, since onnxslim folds an Equal of sizes by their formulas.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxfix._families import BROADCASTING, VIEWS
from onnxfix._graphs import dims_of, real_inputs
from onnxfix._passes.base import Context, Pass
from onnxfix._rewrite.edits import Guard, Rewrite
from onnxfix._rewrite.expr import Expr, call, cast, ref, scalar, sizes
from onnxfix._shapes.analysis import Origin
from onnxfix._sizes.algebra import Size, Symbol
from onnxfix._sizes.limits import LARGEST, holds, sizes_to_try
from onnxfix._sizes.solver import Condition

# No runtime can go on where the operands of these do not fit. A Slice, a Gather or a pool can.
STRICT = {*BROADCASTING, "Reshape", "Concat", "MatMul", "Gemm", "Einsum", "Conv", "SpaceToDepth"}


def plan(context: Context) -> Rewrite:
    rewrite = Rewrite()
    used = {value.name: value for value in real_inputs(context.model) if value.uses()}
    checked: dict[ir.Value, Expr] = {}
    guards = [*context.guards, *_exporters_guards(context)]
    for guard in {g.rule: g for g in (*guards, *_unenforced(context, guards))}.values():
        symbols = (guard.left - guard.right).symbols
        sources = [symbol.source.value for symbol in symbols if symbol.source is not None]
        if (value := next((used[name] for name in sources if name in used), None)) is not None:
            so_far = _shielded(checked[value], value) if value in checked else ref(value)
            checked[value] = _guarded(so_far, value, guard)
    for value, expr in checked.items():
        for use in value.uses():
            is_view = use.node.op_type in (*VIEWS, "Identity", "Cast", "Dropout")
            rewrite.edit(use.node).operands[use.idx] = _shielded(expr, value) if is_view else expr
    return rewrite


def _exporters_guards(context: Context) -> Iterator[Guard]:
    """Yield the options' guards, whose symbols are places in the inputs, on the axes there."""
    inputs = context.goal.request.bind().inputs

    def axis_at(symbol: Symbol) -> Size | None:
        source = symbol.source
        return (
            (inputs[source.value] or ())[source.index].size if source and source.of_shape else None
        )

    for guard in context.goal.options.guards:
        yield replace(
            guard, left=guard.left.substitute(axis_at), right=guard.right.substitute(axis_at)
        )


def _guarded(expr: Expr, value: ir.Value, guard: Guard) -> Expr:
    is_scalar = dims_of(value) == ()  # its shape has no entry to add to
    shape = sizes([1]) if is_scalar else call("Shape", ref(value))
    passed = call("Reshape", expr, call("Add", shape, _violation(guard)))
    passed = replace(passed, name=Guard.PREFIX + guard.rule)
    # The runtime would merge a second Reshape with the first, and so drop the guard.
    return call("Gather", passed, scalar(0)) if is_scalar else passed


def _shielded(expr: Expr, value: ir.Value) -> Expr:
    """Return a copy of a guarded input. Optimisers drop a Reshape that only feeds another."""
    if not dims_of(value):
        return expr
    length = call("Gather", call("Shape", ref(value)), sizes([0]))
    return call("Slice", expr, sizes([0]), length, sizes([0]))


def _violation(guard: Guard) -> Expr:
    """1 where the rule is broken, and else 0. The shape rule of Reshape reads this form back."""
    sides: tuple[Expr, Expr] = sizes([guard.left]), sizes([guard.right])
    if guard.equal:
        gap = call("Sub", *sides)
        sides = sizes([0]), call("Mul", gap, gap)
    return cast(call("Less", *sides), np.bool_, np.int64)


def _unenforced(context: Context, guards: Sequence[Guard]) -> Iterator[Guard]:
    """Guards for the conditions on freed axes that nothing else would stop a run at."""
    freed = set(context.goal.request.to_free)
    if not freed and not context.nodes("Slice"):
        return
    # A condition in a body need not hold where that body does not run.
    conditions = context.analysis.solver.conditions()
    conditions = [c for c in conditions if c.node.graph is context.model.graph and holds([c], {})]
    enforced = [c for c in conditions if c.node.op_type in STRICT]
    rebound = context.analysis.reading.binding.rebound
    enforced += [
        Condition(rebound(g.left), rebound(g.right), g.equal, context.analysis.nodes[0])
        for g in guards
    ]
    lax = {(c.gap, c.equal): c for c in conditions if c.node.op_type not in STRICT}
    for condition in sorted(lax.values(), key=lambda c: _excluded(c, []), reverse=True):
        concerned = any(s.name in freed for s in condition.gap.symbols) or _ends_a_table(
            context, condition
        )
        if concerned and _excluded(condition, enforced):
            enforced.append(condition)
            yield Guard(condition.left, condition.right, condition.equal, _in_words(condition))


def _ends_a_table(context: Context, condition: Condition) -> bool:
    """Beyond its table, a Slice gives other rows. So does an axis that otherwise works."""
    node = condition.node
    stored = node.op_type == "Slice" and context.analysis.operand(node, 0).origin is Origin.CONSTANT
    return stored and not holds([condition], dict.fromkeys(condition.gap.symbols, LARGEST))


def _excluded(condition: Condition, others: list[Condition]) -> int:
    """How many sizes the condition rules out that the others allow, one axis at a time.

    The other axes stand as traced, and then at 1.
    """
    symbols, count = condition.gap.symbols, 0
    related = [c for c in others if set(c.gap.symbols) <= set(symbols)]
    for symbol in symbols:
        for rest in ({}, dict.fromkeys(symbols, 1))[: len(symbols)]:
            values = rest | {symbol: sizes_to_try(symbol)}
            count += int(np.sum(holds(related, values) & ~holds([condition], values)))
    return count


def _in_words(condition: Condition) -> str:
    gap = condition.gap
    constant = sum(c for monomial, c in gap.terms if not monomial)
    if condition.equal:
        return str(condition)
    if gap.terms[0][1] < 0:
        return f"{constant - gap} <= {constant}"
    return f"{gap - constant} >= {-constant}"


PASS = Pass("guards", plan)
