"""Rebuild a constant at any size, so that it is what each of several exports holds.

Other exports can refute a formula, so more are tried here than one export would justify.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxfix._findings import Choices
from onnxfix._passes.formulas import position_grid, reals, single
from onnxfix._passes.formulas.single import NoFormulaError, Use, is_uniform
from onnxfix._rewrite.edits import Guard
from onnxfix._rewrite.expr import Expr, arange, call, const, reshape, scalar
from onnxfix._shapes.analysis import Shape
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


Samples = Sequence[Sample]  # the first is that of the export under repair
Candidates = Iterator[tuple[Expr, Use]]


def rebuild(use: Use, array: np.ndarray, dims: Shape, evaluate: Evaluate) -> Expr:
    samples = [Sample({}, array)]
    for at, other in use.analysis.others.constants(use.node, use.index):
        with contextlib.suppress(ValueError):  # the node was matched with one that differs
            shape = [int(dim.size.evaluate(at)) for dim in dims]
            fitted = other.reshape(shape) if other.size == np.prod(shape) else other
            samples.append(Sample(at, np.broadcast_to(fitted, shape)))
    kept = single.shrunk(use, array, dims)[1]
    for axis in (axis for axis, dim in enumerate(dims) if kept[axis] != dim):
        if all(is_uniform(sample.array, axis) for sample in samples):
            samples = [Sample(sample.at, sample.array.take([0], axis)) for sample in samples]
            dims = (*dims[:axis], Dim.of(1), *dims[axis + 1 :])
    return _explain(use, samples, dims, evaluate)


def _explain(use: Use, samples: Samples, dims: Shape, evaluate: Evaluate) -> Expr:
    """The first formula that gives every sample. What it needs is recorded in `use`."""
    for family in (_as_from_one, _rearranged, _logits, _filled, _stretched, _interpolated):
        for expr, found in family(use, samples, dims):
            if all(_agree(evaluate(expr, sample.at), sample.array) for sample in samples):
                use.kinds |= found.kinds
                use.guards += found.guards
                use.ramps += found.ramps
                if len(samples) == 1:  # nothing has confirmed the answers
                    use.choices.findings |= found.choices.findings
                return expr
    for axis, dim in enumerate(dims):
        if dim.parts:
            return call("Concat", *_by_parts(use, samples, dims, axis, evaluate), axis=axis)
    raise NoFormulaError("no known formula gives what each export holds")


def _agree(got: np.ndarray | None, want: np.ndarray) -> bool:
    if got is None or got.shape != want.shape:
        return False
    if want.dtype.kind != "f":
        return np.array_equal(got, want)
    slack = max(2e-4, 4 * float(np.finfo(want.dtype).eps))
    usual = np.abs(want[np.abs(want) < 1e4])  # a mask's minus infinity sets no scale
    return np.allclose(got, want, slack, slack * float(usual.max(initial=0)), equal_nan=True)


def _by_parts(use: Use, samples: Samples, dims: Shape, axis: int, evaluate: Evaluate) -> list[Expr]:
    parts = [use.analysis.solver.structured(part) for part in dims[axis].parts]
    edges = list(itertools.accumulate((part.size for part in parts), initial=Size.of(0)))
    exprs, whole, use.whole = [], use.whole, False
    for part, bounds in zip(parts, itertools.pairwise(edges), strict=True):
        pieces = [
            Sample(s.at, s.array.take(range(*(b.evaluate(s.at) for b in bounds)), axis))
            for s in samples
        ]
        exprs.append(_explain(use, pieces, (*dims[:axis], part, *dims[axis + 1 :]), evaluate))
    use.whole = whole
    return exprs


def _fresh(use: Use, kind: str = "", **changes: Any) -> Use:
    empty: dict[str, Any] = {
        "kinds": dict.fromkeys(filter(None, [kind])),
        "guards": [],
        "ramps": [],
    }
    return replace(use, **(empty | changes))


def _as_from_one(use: Use, samples: Samples, dims: Shape) -> Candidates:
    """What the first export alone gives, under each answer to the questions that it raises."""
    queue = [dict(use.choices.assumed)]
    for assumed in itertools.islice(queue, MOST_READINGS):
        trial = _fresh(use, choices=Choices(assumed), checked=len(samples) > 1)
        with contextlib.suppress(NoFormulaError):
            yield single.rebuild(trial, samples[0].array, dims), trial
        questions = [f for f in trial.choices.findings.values() if f.id and f.id not in assumed]
        answers = itertools.product(*(question.choices for question in questions))
        names = [question.id or "" for question in questions]
        queue += [assumed | dict(zip(names, row, strict=True)) for row in answers if row]


def _rearranged(use: Use, samples: Samples, dims: Shape) -> Candidates:
    """A table that runs down the columns of a map, or that ignores how an axis was put together."""
    turned = tuple(merged(dim.factors[::-1]) if dim.factors else dim for dim in dims)
    for other in dict.fromkeys([turned, tuple(Dim(dim.size) for dim in dims)]):
        if other != dims and len(samples) > 1:
            yield from _as_from_one(use, samples, other)


def _logits(use: Use, samples: Samples, dims: Shape) -> Candidates:
    array = samples[0].array
    if array.dtype.kind != "f" or len(samples) == 1 or not (np.abs(array) < 12).all():
        return
    shares = (1 / (1 + np.exp(-array.astype(np.float64)))).astype(array.dtype)
    for expr, trial in _as_from_one(use, [Sample({}, shares), *samples[1:]], dims):
        trial.kinds = {"the logits of a grid": None}
        yield call("Log", call("Div", expr, call("Sub", const(1, array.dtype), expr))), trial


def _filled(use: Use, samples: Samples, dims: Shape) -> Candidates:
    """What the first export gives, times a number that follows the sizes."""
    peaks = np.array([np.abs(sample.array).max(initial=0) for sample in samples])
    if peaks.dtype.kind != "f" or not np.isfinite(peaks).all() or not peaks.all():
        return
    term = reals.fit(peaks, [sample.at for sample in samples], use.analysis.sizes_seen())
    unit = [Sample({}, samples[0].array / peaks[0]), *samples[1:]]
    for expr, trial in _as_from_one(use, unit, dims) if term else ():
        assert term is not None
        trial.kinds[f"a factor of {term.text}"] = None
        yield call("Mul", expr, term.expr), trial


def _leaves(dims: Shape) -> list[Dim]:
    return [leaf for dim in dims for leaf in dim.factors or (dim,)]


def _stretched(use: Use, samples: Samples, dims: Shape) -> Candidates:
    """Along each axis, equal entries are added: within the longest run, or at both ends."""
    leaves = _leaves(dims)
    grid = samples[0].array.reshape([leaf.traced for leaf in leaves])
    axes = [axis for axis, leaf in enumerate(leaves) if not leaf.static]
    options = [list(_stretches(grid, axis, leaves[axis].size)) for axis in axes]
    for choice in itertools.islice(itertools.product(*options), MOST_READINGS):
        expr: Expr = const(grid)
        trial = _fresh(use, "a pattern with a repeating part")
        for axis, (index, guards) in zip(axes, choice, strict=True):
            expr = call("Gather", expr, index, axis=axis)
            trial.guards += guards
        yield reshape(expr, (dim.size for dim in dims)), trial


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


def _interpolated(use: Use, samples: Samples, dims: Shape) -> Candidates:
    """One export holds the learned grid, and the others hold it resized."""
    leaves = _leaves(dims)
    axes = {axis: leaf.size for axis, leaf in enumerate(leaves) if not leaf.static}
    if samples[0].array.dtype.kind != "f" or len(samples) == 1 or not 0 < len(axes) <= 2:
        return
    for sample, attributes in itertools.product(samples, INTERPOLATIONS):
        grid = sample.array.reshape([leaf.size.evaluate(sample.at) for leaf in leaves])
        expr = position_grid.resized(grid, axes, attributes)
        kind = f"a learned grid under {attributes['mode']} interpolation"
        yield reshape(expr, (dim.size for dim in dims)), _fresh(use, kind)
