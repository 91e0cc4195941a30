"""Ranges, grids and masks by distance. Each formula must give back the stored values.

The functions take the constant with one axis per factor, and the sizes of the axes along which
it varies. They return None when their formula does not fit.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np
import numpy.typing as npt

from onnxfix._rewrite.expr import Expr, arange, call, cast, const, scalar, sizes
from onnxfix._shapes.priors import SMALL
from onnxfix._sizes.algebra import Size

Axes = Mapping[int, Size]
ROUND_STARTS = (0, 0.5, -0.5, 1)  # in steps: corners, centres, and counting from one


def corner(array: np.ndarray, axes: Axes, moved: int | None = None) -> np.ndarray:
    """The entries at index 0 of the varying axes, but at 1 of the axis `moved`."""
    at = [slice(int(a == moved), int(a == moved) + 1) for a in range(array.ndim)]
    return array[tuple(at[a] if a in axes else slice(None) for a in range(array.ndim))]


def index_grid(array: np.ndarray, axis: int) -> np.ndarray:
    return np.arange(array.shape[axis]).reshape([-1 if a == axis else 1 for a in range(array.ndim)])


def _reproduces(fit: np.ndarray, array: np.ndarray) -> bool:
    if array.dtype.kind != "f":
        return np.array_equal(fit, array)
    slack = 4 * float(np.finfo(array.dtype).eps) * float(np.abs(array).max())
    return bool(np.all(np.abs(fit - array) <= slack))


def fit_line(array: np.ndarray, axes: Axes) -> tuple[np.ndarray, dict[int, np.ndarray]] | None:
    """`(base, steps)` such that the array is `base + sum(steps[axis] * index)`."""
    if array.dtype.kind not in "iuf" or not np.isfinite(array).all():
        return None
    exact = array.astype(np.float64 if array.dtype.kind == "f" else np.int64)
    base, steps = corner(exact, axes), {}
    for axis in axes:
        span = corner(np.flip(exact, axis), axes) - base
        count = array.shape[axis] - 1
        steps[axis] = span / count if array.dtype.kind == "f" else span // count
    fit = base + sum(steps[axis] * index_grid(array, axis) for axis in axes)
    return (base, steps) if _reproduces(fit, array) else None


def line(
    array: np.ndarray,
    axes: Axes,
    stride: Callable[[int], Size | None],
    start: Callable[[int], Size | None],
    ask: Callable[[int, float, str | None], str],
) -> Expr | None:
    """Ranges, grids and index tables.

    `stride` and `start` name the size that a step or a first value stands for, if any. `ask`
    settles a step that is not round, which may or may not depend on the length.
    """
    if (fit := fit_line(array, axes)) is None:
        return None
    base, steps = fit
    work = np.int64 if array.dtype.kind != "f" else np.promote_types(array.dtype, np.float32)
    terms: list[Expr] = []
    for axis, step in steps.items():
        size, count = axes[axis], array.shape[axis]
        moving = step != 0
        lengths, first = np.unique(np.abs(step[moving])), base[moving] / step[moving]
        lengths = (
            lengths[:1] if len(lengths) and np.allclose(lengths, lengths[0], 1e-4) else lengths
        )
        whole = bool(np.all(lengths % 1 == 0))
        if not whole and count < 4:
            return None  # a few points fit a line by chance
        position = cast(arange(size, axis, array.ndim), np.int64, work)
        reading = "step"
        normalised = count < 4 and array.dtype.kind == "f" and np.abs(array).max() == 1
        if (normalised or not whole) and len(lengths) == 1:
            likely = _likely_reading(base[moving], step[moving], count, lengths[0])
            reading = ask(axis, float(lengths[0]), likely)
        if reading == "span":
            position = call("Div", position, call("Max", scalar(size - 1, work), const(1, work)))
            step = step * (count - 1)
        elif reading == "cells":
            centre = 0.5 if np.allclose(np.abs(first) % 1, 0.5) else 0
            position = call("Div", call("Add", position, const(centre, work)), scalar(size, work))
            base, step = base - step * centre, step * count
        elif not np.isin(first, ROUND_STARTS).any() and (shift := _shift(first, size, start)):
            offset, traced = _offset(*shift, work)
            position, base = call("Add", position, offset), base - step * traced
        grown = stride(int(lengths[0])) if whole and len(lengths) == 1 else None
        if grown is not None:
            position, step = call("Mul", position, scalar(grown, work)), np.sign(step)
        terms.append(_scaled(position, step, work))
    total = terms[0]
    for term in [*terms[1:], *([const(base, work)] if base.any() or base.size > 1 else [])]:
        total = call("Add", total, term)
    return cast(total, work, array.dtype)


def _likely_reading(base: np.ndarray, step: np.ndarray, count: int, length: float) -> str | None:
    """Return "span" for `linspace(0, 1, n)`, and "cells" for `(arange(n) + 0.5) / n`."""
    ends = np.concatenate([base, base + step * (count - 1)])
    if np.allclose(ends, np.round(ends)) and length * 64 % 1 != 0:
        return "span"
    # Cells that fill -1..1 or 0..1 exactly are normalised, unless they are very few.
    edges = np.concatenate([base - step / 2, base + step * (count - 0.5)])
    return "cells" if count > SMALL and np.isin(edges.round(5), (-1, 0, 1)).all() else None


def _offset(doubled: Size, has_halves: bool, work: npt.DTypeLike) -> tuple[Expr, float]:
    """Return half of `doubled`, and its traced value."""
    if has_halves:
        return call("Mul", scalar(doubled, work), const(0.5, work)), doubled.traced / 2
    return scalar(doubled // 2, work), doubled.traced // 2


def quantized_cells(array: np.ndarray, axes: Axes, scale: float) -> Expr | None:
    """Coordinates that rise by whole steps, up to their rounding. Fewer cells take the first."""
    values = array.astype(np.float64) * scale
    fit = corner(values, axes)
    for axis in axes:
        span = corner(np.flip(values, axis), axes) - corner(values, axes)
        step = np.round(span / (array.shape[axis] - 1))
        if not step.any() or np.abs(step).max() < 2 * scale:
            return None
        fit = fit + step * index_grid(array, axis)
    if np.abs(fit - values).max() > 1.001 * scale:
        return None
    return call("Slice", const(array), sizes([0] * len(axes)), sizes(axes.values()), sizes(axes))


def _scaled(position: Expr, step: np.ndarray, dtype: object) -> Expr:
    if (step == step.flat[0]).all():
        step = step.ravel()[0]
    return position if np.all(step == 1) else call("Mul", position, const(step, dtype))


def _shift(
    first: np.ndarray, size: Size, start: Callable[[int], Size | None]
) -> tuple[Size, bool] | None:
    """Twice the index at which a ramp starts, where that is a size, and whether it may be odd."""
    count = size.traced
    if np.allclose(first, 1 - count):
        return (1 - size) * 2, False
    if np.allclose(first, -count):
        return -size * 2, False
    if np.allclose(first, (1 - count) / 2):
        return 1 - size, count % 2 == 0
    if np.allclose(first, -(count // 2)):
        return -(size // 2) * 2, False
    found = start(int(first[0])) if np.all(first == int(first[0])) else None
    return None if found is None else (found * 2, False)


def diagonals(array: np.ndarray, rows: int, columns: int) -> np.ndarray | None:
    """The value on each diagonal, bottom left first, along the last axis, if each has just one."""
    square = np.moveaxis(array, (rows, columns), (-2, -1))
    if not np.array_equal(square[..., 1:, 1:], square[..., :-1, :-1]):
        return None
    return np.concatenate([square[..., :0:-1, 0], square[..., 0, :]], axis=-1)


def band(array: np.ndarray, axes: Axes) -> Expr | None:
    """Causal and band masks, and biases that are linear in the distance on either side."""
    if len(axes) != 2 or min(array.shape[axis] for axis in axes) < 3:
        return None
    (rows, height), (columns, width) = axes.items()
    table = diagonals(array, rows, columns)
    # The last row lines up with the last column, as new tokens do after cached ones.
    if table is None or not all(c > 0 for monomial, c in (width - height).terms if monomial):
        return None
    centre, last = array.shape[columns] - 1, table.shape[-1] - 1
    changes = np.flatnonzero((table[..., 1:] != table[..., :-1]).reshape(-1, last).any(axis=0))
    is_mask = len(np.unique(table)) <= 2 and len(changes) <= 2
    if is_mask and changes[0] > 0 and changes[-1] < last - 1:
        low, high, slopes = int(changes[0]), int(changes[-1]) + 1, None
    elif array.dtype.kind == "f" and (slopes := _slopes(table, centre)) is not None:
        low, high = centre - 1, centre + 1
    else:
        return None
    distance = call("Sub", arange(width, 1, 2), arange(height, 0, 2))
    at = call("Add", distance, scalar(height - width + centre - low))
    inside = call("Min", call("Max", at, scalar(0)), scalar(high - low))
    values: Expr = call("Gather", const(table[..., low : high + 1]), inside, axis=array.ndim - 2)
    if slopes is not None:
        beyond = call("Sub", at, inside)
        for bound, slope in zip(("Min", "Max"), slopes, strict=True):
            steps = cast(call(bound, beyond, scalar(0)), np.int64, array.dtype)
            values = call("Add", values, call("Mul", steps, const(slope[..., None], array.dtype)))
    order = [a for a in range(array.ndim) if a not in axes] + [rows, columns]
    if order != sorted(order):
        values = call("Transpose", values, perm=np.argsort(order).tolist())
    return values


def _slopes(table: np.ndarray, centre: int) -> list[np.ndarray] | None:
    slopes = []
    for side in (table[..., :centre], table[..., centre + 1 :]):
        flat = bool((side == side[..., :1]).all())
        fit = None if flat else fit_line(side, {side.ndim - 1: Size.of(0)})
        if side.shape[-1] < 3 or not (flat or fit):
            return None
        slopes.append(fit[1][side.ndim - 1] if fit else np.zeros_like(side[..., :1]))
    return slopes
