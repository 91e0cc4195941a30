"""Recover the sizes at export of axes that the file declares dynamic.

Baked numbers impose equations, such as `N * 320000 == 640000`. Their solutions are ranked by how
well they agree with stale annotations and with the axes of the baked Reshape targets.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from onnxfix._shapes.analysis import ShapeAnalysis
from onnxfix._sizes.algebra import Kind, Size, Symbol, product
from onnxfix._sizes.limits import holds
from onnxfix._sizes.solver import Condition

Table = dict[Symbol, np.ndarray]  # one column per axis, one row per solution
MAX_ROWS = 200_000
MAX_SIZE = 1 << 26


def hints(analysis: ShapeAnalysis) -> list[tuple[Size, int]]:
    """Sizes that vary, each with the number that an annotation gives it."""
    found: dict[tuple[Size, int], None] = {}
    for value, tensor in analysis.tensors.items():
        if value.shape is None or tensor.shape is None or len(value.shape) != len(tensor.shape):
            continue
        for noted, dim in zip(value.shape, tensor.shape, strict=True):
            derived = not dim.static and not dim.size.has(Kind.OPAQUE, Kind.DATA)
            if isinstance(noted, int) and noted > 0 and derived and not value.is_graph_input():
                found[dim.size, noted] = None
    return list(found)


def solve(
    analysis: ShapeAnalysis, unknowns: Sequence[Symbol], equations: Sequence[Condition]
) -> list[dict[Symbol, int]]:
    """The likeliest solutions, all equally good, the squarest first."""
    table: Table = {}
    batch = analysis.reading.batch.symbols if analysis.reading.batch is not None else ()
    waiting = list({c.gap: c for c in equations}.values())
    while waiting:
        missing = {c: [s for s in unknowns if s in c.gap.atoms and s not in table] for c in waiting}
        equation = min(waiting, key=lambda c: len(missing[c]))
        waiting.remove(equation)
        new = sorted(missing[equation], key=lambda s: s not in batch)
        for symbol in new[:-1]:
            table = _cross(table, symbol, 64 if symbol in batch and len(new) > 2 else 1024)
        if new:
            table = _extend(table, new[-1], equation.gap)
        table = _keep(table, holds([equation], table))
    if not table or not _rows(table):
        return []
    others_ = [c for c in analysis.solver.conditions() if set(c.gap.symbols) <= set(table)]
    if np.any(valid := holds(others_, table)):
        table = _keep(table, valid)
    for score in (_hinted(analysis, table), None):
        score = _aligned(analysis, table) if score is None else score
        table = _keep(table, score == np.max(score))
    rows = [{s: int(column[i]) for s, column in table.items()} for i in range(_rows(table))]
    return sorted(rows, key=lambda row: _oddness(row, batch))


def _rows(table: Table) -> int:
    return len(next(iter(table.values()), [None]))


def _keep(table: Table, mask: np.ndarray | bool) -> Table:
    return {s: column[np.broadcast_to(mask, column.shape)] for s, column in table.items()}


def _cross(table: Table, symbol: Symbol, most: int) -> Table:
    rows = _rows(table)
    most = max(1, min(most, MAX_ROWS // max(rows, 1)))
    grown = {s: np.repeat(column, most) for s, column in table.items()}
    return grown | {symbol: np.tile(np.arange(1, most + 1), rows)}


def _extend(table: Table, symbol: Symbol, gap: Size) -> Table:
    """Add the values of `symbol` at which `gap`, taken to be monotonic, is zero."""
    rows = _rows(table)

    def at(values: np.ndarray) -> np.ndarray:
        return gap.evaluate(table | {symbol: values})

    sign = np.where(at(np.full(rows, 1 << 16)) >= at(np.ones(rows, np.int64)), 1, -1)

    def first(bound: int) -> np.ndarray:
        low, high = np.ones(rows, np.int64), np.full(rows, MAX_SIZE)
        while (low < high).any():
            middle = (low + high) // 2
            reached = at(middle) * sign >= bound
            low, high = np.where(reached, low, middle + 1), np.where(reached, middle, high)
            low = np.minimum(low, high)
        return low

    low = first(0)
    counts = np.clip(first(1) - low, 0, 1024)
    owner = np.repeat(np.arange(rows), counts)[:MAX_ROWS]
    offset = np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]
    return {s: column[owner] for s, column in table.items()} | {symbol: low[owner] + offset}


def _hinted(analysis: ShapeAnalysis, table: Table) -> np.ndarray:
    # An output that is declared as `height` and computed as 8 speaks for a height of 8.
    named = [
        (size, number)
        for value, axis, size in analysis.output_demands()
        if size.symbols and (number := (analysis.sizes(value) or ())[axis].number)
    ]
    usable = [(s, n) for s, n in (*hints(analysis), *named) if set(s.symbols) <= set(table)]
    return sum((s.evaluate(table) == n for s, n in usable), np.zeros(_rows(table), np.int64))


def _aligned(analysis: ShapeAnalysis, table: Table) -> np.ndarray:
    """How many axis borders of the baked Reshape targets are borders of their inputs too."""
    score = np.zeros(_rows(table), np.int64)
    for before, after in dict.fromkeys(_reshapes(analysis)):
        for target in (product(after[:k]) for k in range(1, len(after))):
            sources = [product(before[:k]) for k in range(1, len(before))]
            if target.number is not None:
                known = [s for s in sources if s.symbols and set(s.symbols) <= set(table)]
                score += sum(s.evaluate(table) == target.number for s in known) > 0
    return score


def _reshapes(analysis: ShapeAnalysis) -> Iterator[tuple[tuple[Size, ...], tuple[Size, ...]]]:
    for node in analysis.nodes:
        if node.op_type == "Reshape":
            before, after = analysis.sizes(node.inputs[0]), analysis.sizes(node.outputs[0])
            if before is not None and after is not None:
                yield before, after


def _oddness(row: dict[Symbol, int], batch: Sequence[Symbol]) -> tuple[float, ...]:
    others = [n for symbol, n in row.items() if symbol not in batch] or [1]
    roundness = sum((n & -n).bit_length() for n in others)
    rows = sum(n for symbol, n in row.items() if symbol in batch)
    return (rows, round(max(others) / min(others)), -roundness, max(others) / min(others))


def size_hints(
    symbols: Sequence[Symbol],
    conditions: Sequence[Condition],
    fixed: dict[Symbol, int],
    near: dict[Symbol, int],
) -> dict[Symbol, int]:
    """Sizes at which the model should run, for axes whose traced size makes no difference."""
    values = {s: fixed.get(s, near.get(s, s.traced)) for s in symbols}
    free = [s for s in symbols if s not in fixed]
    for step in (1, 2, 4, 8, 32, 64):  # some conditions are met only by all axes together
        rounded = values | {s: -(-values[s] // step) * step for s in free if values[s] > 8}
        if holds(conditions, rounded):
            return rounded
    sizes = np.arange(2, 1 << 15)
    for _, symbol in itertools.product(range(2), free):
        if holds(conditions, values):
            break
        own = [c for c in conditions if symbol in c.gap.atoms]
        found = sizes[np.broadcast_to(holds(own, values | {symbol: sizes}), sizes.shape)]
        if not len(found):  # the other axes may be in the way
            alone = [c for c in own if set(c.gap.symbols) - set(fixed) == {symbol}]
            found = sizes[np.broadcast_to(holds(alone, values | {symbol: sizes}), sizes.shape)]
        if len(found):
            position = np.searchsorted(found, near.get(symbol, symbol.traced))
            values[symbol] = int(found[min(position, len(found) - 1)])
    return values
