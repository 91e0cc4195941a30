"""Tell the limits of an architecture from sizes that were baked, by trying numbers.

"A multiple of 32" holds again and again as an axis grows, and "at most 512" holds over a wide
range. A baked size holds at one value, or at the few that a stride rounds to it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxfix._results import Limits
from onnxfix._sizes.algebra import Kind, Pair, Size, Symbol, product, total
from onnxfix._sizes.solver import Condition

DENSE = 4096  # every size up to here is tried, and as many around the traced one
LARGEST = 1 << 24
DRAWS = 256  # combinations of sizes that are tried against a condition on several axes
COMPOSITE = 2**7 * 3 * 5 * 7


def holds(conditions: Iterable[Condition], values: Mapping[Symbol, Any]) -> Any:
    result: Any = True
    for gap, equal in {(c.gap, c.equal) for c in conditions}:
        value = gap.evaluate(values)
        result = result & (value == 0 if equal else value >= 0)
    return result


def sizes_to_try(symbol: Symbol) -> np.ndarray:
    around = np.arange(max(symbol.traced - DENSE, DENSE), symbol.traced + DENSE)
    return np.concatenate([np.arange(1, DENSE), around])


def pinned(condition: Condition) -> list[Symbol]:
    """The input axes that a condition holds to one size, or nearly."""
    symbols = condition.gap.symbols
    if not condition.equal:
        return []
    bases: list[dict[Symbol, Any]] = [{}]
    bases += [{s: COMPOSITE * (k + 2) + r for k, s in enumerate(symbols)} for r in (0, 1)]
    if any(holds([condition], base) for base in bases[1:]):
        return []
    clamps = any(isinstance(atom, Pair) and not atom.is_floor for atom in condition.gap.atoms)

    def is_loose(symbol: Symbol, base: dict[Symbol, Any]) -> bool:
        grid = sizes_to_try(symbol)
        found = grid[holds([condition], base | {symbol: grid})]
        if len(found) < 2:
            return False
        dense = 3 * np.diff(found).max() <= found[-1] - found[0]  # and not a few isolated roots
        wide = dense and found[-1] >= 2 * found[0] + 2 and (clamps or not condition.right.number)
        return bool(found[-1] - found[0] > DENSE // 2 or (wide and condition.left.number is None))

    def is_idle(symbol: Symbol) -> bool:
        return condition.gap.divide(Size.of(symbol)) is not None

    return [s for s in symbols if not is_idle(s) and not any(is_loose(s, b) for b in bases)]


def tie(condition: Condition) -> tuple[Symbol, Size] | None:
    """Return `(axis, size)` where the condition says that one input axis follows from the others.

    `m == n//2` gives `(m, n//2)`. `m//2 == n//2` gives `(m, n)`, unless they were traced apart.
    """
    if not condition.equal or len(condition.gap.symbols) < 2:
        return None
    for symbol in reversed(condition.gap.symbols):
        line = condition.gap.linear_in(symbol)
        size = None if line is None else (-line[1]).divide(line[0])
        if size is not None and size.has(Kind.FREE) and _can_be_an_axis(size):
            return symbol, size
    for leader, symbol in itertools.combinations(condition.gap.symbols, 2):
        were_apart = leader.recorded and symbol.recorded and leader.traced != symbol.traced
        are_inputs = leader.kind is symbol.kind is Kind.FREE
        when_equal = condition.gap.substitute({symbol: Size.of(leader)}.get)
        if are_inputs and not were_apart and when_equal == 0:
            return symbol, Size.of(leader)
    return None


def _can_be_an_axis(size: Size) -> bool:
    """Return whether the size is a polynomial that is never 0, or a length after some strides."""
    pairs = [atom for atom in size.atoms if isinstance(atom, Pair)]
    if not pairs:
        return size.never_below(1)
    is_strided = len(size.symbols) == 1 and all(pair.stride for pair in pairs)
    return is_strided and size.traced > 0 and all(factor > 0 for m, factor in size.terms if m)


def limits_of(symbol: Symbol, conditions: Sequence[Condition]) -> Limits:
    """The sizes that one axis takes while the others stay as traced."""
    own = [c for c in conditions if symbol in c.gap.atoms]
    if not own:
        return Limits()
    grid = sizes_to_try(symbol)
    found = grid[holds(own, {symbol: grid})]
    if not len(found):
        return Limits(symbol.traced, symbol.traced)
    low, top = int(found[0]), int(found[-1])
    if low > DENSE:
        low = _last(lambda n: not holds(own, {symbol: n}), DENSE, low) + 1
    step = math.gcd(*np.diff(found).tolist()) or 1
    gaps = np.diff(found[found < DENSE])
    if len(gaps) and gaps.max() > step:
        # Runs of sizes work, as 29..32 and 61..64 do. The checks step from the traced size.
        period = next(
            (p for p in range(step, DENSE // 4) if _repeats(found[found < DENSE], p)), step
        )
        low = next(int(n) for n in found if (n - symbol.traced) % period == 0 or n == top)
        top, step = top - (top - low) % period, period
    most = top + step * _last(lambda k: holds(own, {symbol: top + k * step}), 0, LARGEST // step)
    works = np.isin(span := np.arange(low, min(most + 1, DENSE)), found)
    others = np.setdiff1d(span[works] % step, np.append(span[~works] % step, low % step))
    return Limits(low, None if most >= LARGEST else most, step, low % step, tuple(others.tolist()))


def limits_among(
    symbols: Iterable[Symbol], conditions: Sequence[Condition]
) -> tuple[dict[Symbol, Limits], list[Condition]]:
    """Return the limits of each axis, and those on several axes that these leave unsaid.

    With a table of 448 positions, `past` takes up to 447 and so does `seq`, and `past+seq <= 448`.
    """
    limits = {symbol: limits_of(symbol, conditions) for symbol in symbols}
    shared = (c for c in conditions if sum(symbol in limits for symbol in c.gap.symbols) > 1)
    distinct = {(c.gap, c.equal): c for c in shared}.values()
    narrow = dict(limits)  # each with the other axes as traced

    def unsaid(drawn: Mapping[Symbol, np.ndarray]) -> dict[tuple[Size, bool], Condition]:
        joint = [c for c in distinct if not np.all(holds([c], drawn))]
        return {(c.gap, c.equal): c for c in (_as_bound(c, narrow) for c in reversed(joint))}

    bounds = unsaid(_drawn(limits)) if distinct else {}
    for symbol in {s for c in bounds.values() if not c.equal for s in c.gap.symbols} & {*limits}:
        least = {s: Size.of(own.min) for s, own in limits.items() if s is not symbol}
        alone = [
            replace(c, left=c.left.substitute(least.get), right=c.right.substitute(least.get))
            for c in conditions
        ]
        if (most := limits[symbol].max) is not None:
            wide = limits_of(symbol, alone).max
            limits[symbol] = replace(limits[symbol], max=wide and max(wide, most))
    kept: list[Condition] = []
    drawn = _drawn(limits) if bounds else {}
    bounds |= unsaid(drawn) if bounds else {}  # the wider limits may leave more unsaid
    for condition in sorted(bounds.values(), key=lambda c: (c.equal, c.gap.traced)):
        if np.any(holds(kept, drawn) & ~holds([condition], drawn)):
            kept.append(condition)
    return limits, kept


def _drawn(limits: Mapping[Symbol, Limits]) -> dict[Symbol, np.ndarray]:
    random, drawn = np.random.default_rng(0), {}
    for symbol, own in limits.items():
        steps = ((own.max or 2 * max(symbol.traced, own.min, 32)) - own.min) // own.multiple_of
        drawn[symbol] = own.min + own.multiple_of * random.integers(0, steps + 1, DRAWS)
    return drawn


def _as_bound(condition: Condition, limits: Mapping[Symbol, Limits]) -> Condition:
    """Return `past+seq <= 448` for `seq == min(448, past+seq) - min(448, past)`, or any like it."""
    symbols = condition.gap.symbols
    if not {*symbols} <= {*limits} or limits[symbols[0]].max is None:
        return condition
    corner = {symbols[0]: limits[symbols[0]].max}
    drawn = _drawn({s: replace(limits[s], max=2 * (limits[s].max or s.traced)) for s in symbols})
    for size in (total(map(Size.of, symbols)), product(map(Size.of, symbols))):
        bound = Condition(Size.of(size.evaluate(corner)), size, False, condition.node)
        if np.array_equal(holds([bound], drawn), holds([condition], drawn)):
            return bound
    return condition


def _repeats(found: np.ndarray, period: int) -> bool:
    return bool(np.isin(found[found + period <= found[-1]] + period, found).all())


def _last(test: Callable[[int], Any], low: int, high: int) -> int:
    """The last number in low..high that passes, where those that pass come first."""
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if test(middle) else (low, middle - 1)
    return low
