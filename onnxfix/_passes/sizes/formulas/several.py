"""Rebuild a constant at any size, so that it is what each of several exports holds.

Other exports can refute a formula, so more are tried here than one export would justify.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxfix._passes.sizes.formulas import position_grid, reals, single
from onnxfix._passes.sizes.formulas.constant import Constant, Fit, NoFormulaError, is_uniform
from onnxfix._rewrite.edits import Guard
from onnxfix._rewrite.expr import Expr, arange, call, const, reshape, scalar
from onnxfix._shapes.analysis import Shape
from onnxfix._shapes.guesses import Choices
from onnxfix._sizes.algebra import Size
from onnxfix._sizes.dims import Dim, merged
from onnxfix._sizes.fitting import At

Evaluate = Callable[[Expr, At], np.ndarray | None]
MOST_READINGS = 27
INTERPOLATIONS: tuple[dict[str, Any], ...] = (
    *position_grid.INTERPOLATIONS.values(),
    {"mode": "cubic", "coordinate_transformation_mode": "align_corners"},
    {"mode": "linear", "coordinate_transformation_mode": "align_corners"},
)


@dataclass(frozen=True)
class Sample:
    """The constant in one export."""

    at: At
    array: np.ndarray


Samples = Sequence[Sample]  # those of the other exports


def rebuild(constant: Constant, evaluate: Evaluate) -> Fit:
    array, dims, samples = constant.array, constant.dims, []
    for at, other in constant.analysis.others.constants(constant.node, constant.index):
        with contextlib.suppress(ValueError):  # the node was matched with one that differs
            shape = [int(dim.size.evaluate(at)) for dim in dims]
            fitted = other.reshape(shape) if other.size == np.prod(shape) else other
            samples.append(Sample(at, np.broadcast_to(fitted, shape)))
    for axis, kept in enumerate(single.shrunk(constant).dims):
        if kept != dims[axis] and all(is_uniform(sample.array, axis) for sample in samples):
            samples = [Sample(sample.at, sample.array.take([0], axis)) for sample in samples]
            array, dims = array.take([0], axis), (*dims[:axis], kept, *dims[axis + 1 :])
    constant = replace(constant, array=array, dims=dims, is_checked=bool(samples))
    return _first_fit(constant, samples, evaluate)


def _first_fit(constant: Constant, samples: Samples, evaluate: Evaluate) -> Fit:
    """Return the first formula that gives what every export holds."""
    if not samples:
        return single.rebuild(constant)
    every = [Sample({}, constant.array), *samples]
    for fit in _proposals(constant, every):
        if all(_agree(evaluate(fit.expr, sample.at), sample.array) for sample in every):
            return fit
    for axis, dim in enumerate(constant.dims):
        if dim.parts:
            return Fit.joined(list(_by_parts(constant, samples, axis, evaluate)), axis)
    raise NoFormulaError("no known formula gives what each export holds")


def _proposals(constant: Constant, samples: Samples) -> Iterator[Fit]:
    """Yield what the families give for the constant, and for simple functions of it."""
    dims = constant.dims
    by_columns = tuple(merged(dim.factors[::-1]) if dim.factors else dim for dim in dims)
    for layout in dict.fromkeys([dims, by_columns, tuple(Dim(dim.size) for dim in dims)]):
        yield from _under_each_reading(replace(constant, dims=layout))
    yield from _logits(constant)
    yield from _scaled(constant, samples)
    yield from _stretched(constant)
    yield from _interpolated(constant, samples)


def _agree(got: np.ndarray | None, want: np.ndarray) -> bool:
    if got is None or got.shape != want.shape:
        return False
    if want.dtype.kind != "f":
        return np.array_equal(got, want)
    slack = max(2e-4, 4 * float(np.finfo(want.dtype).eps))
    usual = np.abs(want[np.abs(want) < 1e4])  # a mask's minus infinity sets no scale
    return np.allclose(got, want, slack, slack * float(usual.max(initial=0)), equal_nan=True)


def _by_parts(constant: Constant, samples: Samples, axis: int, evaluate: Evaluate) -> Iterator[Fit]:
    dims, start = constant.dims, Size.of(0)
    for part in map(constant.analysis.solver.structured, dims[axis].parts):
        own, *pieces = (
            Sample(
                s.at, s.array.take(start.evaluate(s.at) + np.arange(part.size.evaluate(s.at)), axis)
            )
            for s in (Sample({}, constant.array), *samples)
        )
        shape = (*dims[:axis], part, *dims[axis + 1 :])
        yield _first_fit(
            replace(constant, array=own.array, dims=shape, is_part=True), pieces, evaluate
        )
        start += part.size


def _under_each_reading(constant: Constant) -> Iterator[Fit]:
    """Yield what one export gives, under each answer to the questions that it raises."""
    queue = [dict(constant.choices.assumed)]
    for assumed in itertools.islice(queue, MOST_READINGS):
        choices = Choices(assumed)
        with contextlib.suppress(NoFormulaError):
            yield single.rebuild(replace(constant, choices=choices))
        asked = {name: g.choices for name, g in choices.guesses.items() if name not in assumed}
        answers = itertools.product(*asked.values())
        queue += [assumed | dict(zip(asked, row, strict=True)) for row in answers if row]


def _logits(constant: Constant) -> Iterator[Fit]:
    array = constant.array
    if array.dtype.kind != "f" or not (np.abs(array) < 12).all():
        return
    shares = (1 / (1 + np.exp(-array.astype(np.float64)))).astype(array.dtype)
    for fit in _under_each_reading(replace(constant, array=shares)):
        odds = call("Div", fit.expr, call("Sub", const(1, array.dtype), fit.expr))
        yield replace(fit, expr=call("Log", odds), kinds=["the logits of a grid"])


def _scaled(constant: Constant, samples: Samples) -> Iterator[Fit]:
    """Yield what one export gives, times a number that follows the sizes."""
    peaks = np.array([np.abs(sample.array).max(initial=0) for sample in samples])
    if peaks.dtype.kind != "f" or not np.isfinite(peaks).all() or not peaks.all():
        return
    term = reals.fit(peaks, [sample.at for sample in samples], constant.analysis.sizes_seen())
    if term is None:
        return
    for fit in _under_each_reading(replace(constant, array=constant.array / peaks[0])):
        kinds = [*fit.kinds, f"a factor of {term.text}"]
        yield replace(fit, expr=call("Mul", fit.expr, term.expr), kinds=kinds)


def _leaves(dims: Shape) -> list[Dim]:
    return [leaf for dim in dims for leaf in dim.factors or (dim,)]


def _stretched(constant: Constant) -> Iterator[Fit]:
    """Along each axis, equal entries are added: within the longest run, or at both ends."""
    leaves = _leaves(constant.dims)
    grid = constant.array.reshape([leaf.traced for leaf in leaves])
    axes = [axis for axis, leaf in enumerate(leaves) if not leaf.static]
    options = [list(_stretches(grid, axis, leaves[axis].size)) for axis in axes]
    for choice in itertools.islice(itertools.product(*options), MOST_READINGS):
        expr: Expr = const(grid)
        for axis, (index, _) in zip(axes, choice, strict=True):
            expr = call("Gather", expr, index, axis=axis)
        expr = reshape(expr, (dim.size for dim in constant.dims))
        yield Fit(expr, ["a pattern with a repeating part"], [g for _, own in choice for g in own])


def _stretches(grid: np.ndarray, axis: int, size: Size) -> Iterator[tuple[Expr, list[Guard]]]:
    count, at = size.traced, arange(size)
    rows = np.moveaxis(grid, axis, 0).reshape(count, -1)
    starts = [0, *(np.flatnonzero((rows[1:] != rows[:-1]).any(axis=1)) + 1).tolist(), count]
    runs = [(a, b) for a, b in itertools.pairwise(starts) if b - a > 1]
    if len(runs) > 1 and runs[0][0] == 0 and runs[-1][1] == count:
        centred = call("Add", at, scalar(Size.of(count // 2) - size // 2))
        yield call("Min", call("Max", centred, scalar(0)), scalar(count - 1)), []
    for head, end in sorted(runs, key=lambda run: run[0] - run[1])[:2]:
        least, from_end = head + count - end, call("Add", at, scalar(count - size))
        ends = call("GreaterOrEqual", from_end, scalar(end))
        index = call("Where", ends, from_end, call("Min", at, scalar(head)))
        yield index, [Guard.at_least(size, least)] * (least > 1)


def _interpolated(constant: Constant, samples: Samples) -> Iterator[Fit]:
    """One export holds the learned grid, and the others hold it resized."""
    leaves = _leaves(constant.dims)
    axes = {axis: leaf.size for axis, leaf in enumerate(leaves) if not leaf.static}
    if constant.array.dtype.kind != "f" or not 0 < len(axes) <= 2:
        return
    for sample, attributes in itertools.product(samples, INTERPOLATIONS):
        grid = sample.array.reshape([leaf.size.evaluate(sample.at) for leaf in leaves])
        if attributes["mode"] != "nearest" and _repeats_rows(grid, axes):
            continue  # it was enlarged itself, and a smooth resize of it fits only by chance
        expr = reshape(
            position_grid.resized(grid, axes, attributes), (d.size for d in constant.dims)
        )
        yield Fit(expr, [f"a learned grid under {attributes['mode']} interpolation"])


def _repeats_rows(grid: np.ndarray, axes: Iterable[int]) -> bool:
    """Whether two neighbours in the middle are equal. A smooth resize clamps those at the ends."""
    moved = (np.moveaxis(grid, axis, 0) for axis in axes if not is_uniform(grid, axis))
    middles = (rows[len(rows) // 4 : len(rows) - len(rows) // 4] for rows in moved)
    return any(np.array_equal(*pair) for rows in middles for pair in itertools.pairwise(rows))
