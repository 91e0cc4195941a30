"""The mask of shifted windows, which keeps apart the cells that a roll made neighbours.

Only the last window along each axis has such cells, so all the others are alike.
"""

from __future__ import annotations

import numpy as np

from onnxfix._idioms.shifted_windows.shifts import Shift, is_same_stage, shifts
from onnxfix._passes.sizes.formulas.constant import Constant, Fit, family
from onnxfix._passes.sizes.formulas.lines import Axes, corner
from onnxfix._rewrite.edits import Guard
from onnxfix._rewrite.expr import Expr, arange, call, const, scalar


@family
def mask(constant: Constant) -> Fit | None:
    """The varying axes count either windows, with pairs of cells in the last two axes, or cells."""
    array, axes = constant.grid, constant.axes
    if not axes or constant.varies_by_sample:
        return None
    known, tails = list(shifts(constant.analysis)), {}
    for axis, size in axes.items():
        fitting = (_tail(array, axes, axis, shift) for shift in known)
        if not (tail := next(filter(None, fitting), 0)):
            return None
        inner = array.take(range(size.traced - tail), axis)
        if not inner.size or not (inner == inner.take([0], axis)).all():
            return None
        tails[axis] = tail
    for axis, tail in tails.items():
        array = array.take(range(-tail - 1, 0), axis)
    expr: Expr = const(array)
    for axis, size in axes.items():
        from_end = call("Sub", arange(size), scalar(size - tails[axis] - 1))
        expr = call("Gather", expr, call("Max", from_end, scalar(0)), axis=axis)
    # With a single window, some sources shift it and others do not.
    guards = [Guard.at_least(size, 2 * tails[axis]) for axis, size in axes.items()]
    return constant.from_grid(Fit(expr, ["the mask of shifted windows"], guards))


def _tail(array: np.ndarray, axes: Axes, axis: int, shift: Shift) -> int:
    """The entries that the last window has along the axis, if it is divided as `shift` says."""
    size = axes[axis]
    if is_same_stage(size, shift.size):
        return shift.window * _has_regions(np.moveaxis(array, axis, 0), shift)
    if not is_same_stage(size * shift.window, shift.size) or axis == array.ndim - 1:
        return 0
    if array.shape[axis + 1] == shift.window and axis + 1 not in axes:
        cells = np.moveaxis(array, (axis, axis + 1), (0, 1))
        if _has_regions(cells, shift):
            return 1
    apart = corner(np.flip(array, axis), axes) != corner(array, axes)
    has_pairs = max(axes) < array.ndim - 2 and array.shape[-1] == array.shape[-2]
    return int(has_pairs and np.isclose(apart[..., 0, :].mean(), shift.count / shift.window))


def _has_regions(cells: np.ndarray, shift: Shift) -> bool:
    """Whether the values change only where the last window starts, and where the moved cells do."""
    rows = cells.reshape(shift.size.traced, -1)
    borders = len(rows) - 1 - np.flatnonzero((rows[1:] != rows[:-1]).any(axis=1))
    return {*borders} - {shift.window} == {shift.count}
