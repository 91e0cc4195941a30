"""What torch.export assumed of the sizes and int arguments, as guards for the model.

A Python branch such as `if x.size(1) <= 4096` leaves only one side in the graph. torch records the
condition, and its ONNX exporter drops it.
"""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import sympy
import torch
from torch.export import ExportedProgram

from onnxfix._rewrite.edits import Guard
from onnxfix._sizes.algebra import Kind, Size, SizeSource, Symbol, minimum, product, total
from onnxfix._sizes.limits import DENSE, LARGEST
from onnxfix.torch._arguments import Arguments
from onnxfix.torch._reference import Inputs

SPECIAL = 2  # torch takes every size to be 2 or more, and its graphs work at 1 all the same
Meanings = Mapping[sympy.Expr, Size]


def assumed_by(exported: ExportedProgram, inputs: Inputs, names: Mapping[str, Any]) -> list[Guard]:
    """Return a guard for each assumption that some size or argument can break.

    Its symbols say where the model reads them. `names` has the dims of each input, for the text.
    """
    traced = dict(_symbolic_inputs(exported, inputs, names))
    meanings = {value.node.expr: Size.of(symbol) for symbol, value in reversed(traced.items())}
    guards = [g for symbol, value in traced.items() for g in _bounds(exported, symbol, value)]
    for environment in {value.node.shape_env for value in traced.values()}:
        for recorded in environment.deferred_runtime_asserts.values():
            guards += [g for entry in recorded for g in _guards(entry.expr, meanings)]
    return [g for g in {g.rule: g for g in guards}.values() if any(breaking_values(g))]


def holds(guard: Guard, values: Mapping[Symbol, Any]) -> Any:
    gap = (guard.left - guard.right).evaluate(values)
    return gap == 0 if guard.equal else gap >= 0


def allows(guard: Guard, arguments: Arguments, inputs: Inputs) -> bool:
    def read(source: SizeSource) -> int:
        leaf = arguments.leaves[inputs[source.value]]
        return leaf.shape[source.index] if source.of_shape else int(leaf)

    symbols = (guard.left - guard.right).symbols
    return bool(holds(guard, {s: read(s.source) for s in symbols if s.source}))


def breaking_values(guard: Guard) -> Iterator[tuple[Symbol, int]]:
    """Yield each symbol that can break the guard alone, with its nearest value that does."""
    for symbol in (guard.left - guard.right).symbols:
        least = SPECIAL if symbol.kind is Kind.FREE else symbol.traced - DENSE
        near = np.arange(least, symbol.traced + DENSE)
        values = np.concatenate([near, 2 ** np.arange(DENSE.bit_length(), LARGEST.bit_length())])
        if (broken := values[~holds(guard, {symbol: values})]).size:
            # Layers have their own troubles with tiny sizes, so a larger size is the better trial.
            above = broken[broken > symbol.traced]
            yield symbol, int(above.min() if above.size else broken.max())


def _symbolic_inputs(
    exported: ExportedProgram, inputs: Inputs, names: Mapping[str, Any]
) -> Iterator[tuple[Symbol, torch.SymInt]]:
    traced = {node.name: node.meta.get("val") for node in exported.graph.nodes}
    leaves = [traced.get(argument) for argument in exported.graph_signature.user_inputs]
    for name, leaf in inputs.items():
        value = leaves[leaf]
        if isinstance(value, torch.SymInt) and value.node.hint is not None:
            yield Symbol(name, Kind.DATA, value.node.hint, SizeSource(name, 0, False)), value
        for axis, dim in enumerate(value.shape if isinstance(value, torch.Tensor) else ()):
            if isinstance(dim, torch.SymInt) and dim.node.hint is not None:
                text = str(names[name][axis])
                yield Symbol(text, Kind.FREE, dim.node.hint, SizeSource(name, axis)), dim


def _bounds(exported: ExportedProgram, symbol: Symbol, value: torch.SymInt) -> Iterator[Guard]:
    if (bounds := exported.range_constraints.get(value.node.expr)) is None:
        return
    if bounds.upper.is_Integer:
        yield Guard.at_most(Size.of(symbol), int(bounds.upper))
    # A derived size such as `16*h` is assumed to be 32 or more, for its root to be 2.
    special = value.node.expr.subs(dict.fromkeys(value.node.expr.free_symbols, SPECIAL))
    if bounds.lower.is_Integer and bounds.lower > (special if symbol.kind is Kind.FREE else 0):
        yield Guard.at_least(Size.of(symbol), int(bounds.lower))


def _guards(condition: Any, meanings: Meanings) -> Iterator[Guard]:
    if not condition.is_Relational or not condition.free_symbols <= meanings.keys():
        return
    try:
        left, right = (_size(side, meanings) for side in _in_whole_numbers(condition))
    except NotImplementedError:
        yield from _bounds_by_search(condition, meanings)
        return
    rule = f"{left} {condition.rel_op} {right}"
    larger, smaller = {
        "<=": (right, left),
        "<": (right, left + 1),
        ">": (left, right + 1),
        "!=": ((left - right) * (left - right), Size.of(1)),
    }.get(condition.rel_op, (left, right))
    yield Guard(larger, smaller, condition.rel_op == "==", rule)


def _conversions(expr: Any) -> list[Any]:
    return [part for part in sympy.preorder_traversal(expr) if type(part).__name__ == "ToFloat"]


def _in_whole_numbers(condition: Any) -> Sequence[Any]:
    """Return the two sides, with `height < 1.5*width` as `2*height` and `3*width`."""
    conversions = {part: part.args[0] for part in _conversions(condition)}
    if len(conversions) < 2:
        return condition.args
    ratios = {x: sympy.Rational(repr(float(x))) for x in condition.atoms(sympy.Float)}
    scale = math.lcm(*(ratio.q for ratio in ratios.values()))
    if scale > LARGEST:
        raise NotImplementedError
    return [sympy.expand(side.xreplace(conversions | ratios) * scale) for side in condition.args]


def _bounds_by_search(condition: Any, meanings: Meanings) -> Iterator[Guard]:
    """Yield the ends of the range in which a condition on floats holds, as `sqrt(seq) <= 70`."""
    counts = condition.free_symbols
    if len(counts) > 1:  # it may be a function of one count, such as `height*width`
        counts = {part.args[0] for part in _conversions(condition)}
    if len(counts) != 1:
        return
    (count,), variable = counts, sympy.Dummy(integer=True, positive=True)
    general = condition.xreplace({count: variable})
    try:
        size = _size(count, meanings)
    except NotImplementedError:
        return
    if general.free_symbols != {variable}:
        return

    def fails(number: int) -> bool:
        return not general.subs(variable, number)

    above, below = range(size.traced, LARGEST), range(size.traced, SPECIAL - 1, -1)
    for numbers, guard in ((above, Guard.at_most), (below, Guard.at_least)):
        if numbers and fails(numbers[-1]):
            yield guard(size, numbers[bisect.bisect_left(numbers, True, key=fails) - 1])


def _size(expr: Any, meanings: Meanings) -> Size:
    """Return a sympy expression as a size. Raises NotImplementedError if it is no integer one."""
    if expr in meanings or expr.is_Integer:
        return meanings[expr] if expr in meanings else Size.of(int(expr))
    kind, parts = type(expr).__name__, [_size(part, meanings) for part in expr.args]
    if kind in ("Add", "Mul"):
        return (total if kind == "Add" else product)(parts)
    if kind in ("Min", "Max"):
        sign = 1 if kind == "Min" else -1
        return functools.reduce(minimum, (part * sign for part in parts)) * sign
    if kind in ("FloorDiv", "CleanDiv"):
        return parts[0] // parts[1]
    if kind in ("Mod", "PythonMod"):
        return parts[0] - parts[0] // parts[1] * parts[1]
    if kind in ("Pow", "PowByNatural") and (parts[1].number or 0) > 0:
        return product([parts[0]] * parts[1].traced)
    raise NotImplementedError
