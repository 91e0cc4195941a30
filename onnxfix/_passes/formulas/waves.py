"""Sinusoidal and rotary position tables: every column is `sin(w * i)` or `cos(w * i)`."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from onnxfix._passes.formulas.lines import Axes, corner, index_grid
from onnxfix._rewrite.expr import Expr, arange, call, cast, const, scalar

FEWEST = 5  # positions, below which anything fits
SLACK = 1e-4


def wave(
    array: np.ndarray, axes: Axes, twins: Iterable[np.ndarray], by_share: bool = False
) -> Expr | None:
    """Rebuild a table. `twins` are its possible partners: a table of sines has one of cosines.

    A slow cosine is flat over the stored positions, so its frequency is taken from its sine.
    With `by_share`, an axis of any size runs through the angles that the traced one does.
    """
    if array.dtype not in (np.float32, np.float64) or not np.isfinite(array).all():
        return None
    if min(array.shape[axis] for axis in axes) < (FEWEST if len(axes) == 1 else 3):
        return None
    table = array.astype(np.float64)
    squares = ((twin, table**2 + twin.astype(np.float64) ** 2) for twin in twins)
    twin = next((t for t, total in squares if np.ptp(total) < SLACK < total.flat[0]), None)
    start = corner(table, axes)
    cosine = start != 0
    amplitude = np.abs(start).max() or (1.0 if twin is None else np.abs(corner(twin, axes)).max())
    rates, sign = {}, np.where(cosine, np.sign(start), 0)
    for axis in axes:
        rate, direction = _sine_rates(table / amplitude, axes, axis)
        sign = np.where(cosine | (direction == 0), sign, direction)
        rate = np.where(cosine, 0, rate)
        if twin is not None:
            rate = np.where(cosine, _sine_rates(twin / amplitude, axes, axis)[0], rate)
        elif cosine.sum() == (~cosine).sum():
            rate[cosine] = rate[~cosine]
        rates[axis] = rate.astype(array.dtype)
    angle = sum(rate * index_grid(array, axis) for axis, rate in rates.items())
    fit = np.where(cosine, np.cos(angle), np.sin(angle)) * sign * amplitude
    if not np.allclose(fit, table, rtol=0, atol=SLACK * amplitude) or spans_periods(array, axes):
        return None
    terms = [
        call("Mul", cast(arange(axes[a], a, array.ndim), np.int64, array.dtype), const(rate))
        for a, rate in rates.items()
    ]
    if by_share:
        pairs = zip(terms, (axes[a] for a in rates), strict=True)
        counts = ((term, const(n.traced, array.dtype), scalar(n, array.dtype)) for term, n in pairs)
        terms = [call("Div", call("Mul", term, traced), size) for term, traced, size in counts]
    angles = terms[0] if len(terms) == 1 else call("Sum", *terms)
    parts = [
        call("Mul", call(op_type, angles), const(sign * amplitude * mask, array.dtype))
        for op_type, mask in (("Cos", cosine), ("Sin", ~cosine))
        if mask.any()
    ]
    return parts[0] if len(parts) == 1 else call("Add", *parts)


def _along(table: np.ndarray, axes: Axes, axis: int) -> np.ndarray:
    return corner(table, {a: size for a, size in axes.items() if a != axis})


def _sine_rates(table: np.ndarray, axes: Axes, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """Each column's frequency and sign as a sine: a first guess, refined over ever more rows."""
    rows, index = _along(table, axes, axis), index_grid(table, axis)
    second = corner(table, axes, axis)
    sign, rate = np.sign(second), np.arcsin(np.clip(np.abs(second), 0, 1))
    for reach in (8, 64, 512, rows.shape[axis], rows.shape[axis]):
        slope = index * np.cos(rate * index) * (index < reach)
        error = rows * sign - np.sin(rate * index)
        weight = (slope**2).sum(axis, keepdims=True)
        rate = rate + (slope * error).sum(axis, keepdims=True) / np.maximum(weight, 1e-12)
    return rate, sign


def spans_periods(array: np.ndarray, axes: Axes) -> bool:
    """Whether the fastest column is a wave fitted to the length, as in a window function."""
    for axis in axes:
        count = array.shape[axis]
        if array.dtype.kind != "f" or count < FEWEST:
            continue
        rows = np.moveaxis(_along(array.astype(np.float64), axes, axis), axis, 0)
        steps = np.diff(rows.reshape(count, -1), axis=0)
        middle, around = steps[1:-1], steps[2:] + steps[:-2]
        power = (middle**2).sum(axis=0)
        cosines = (middle * around).sum(axis=0) / np.maximum(2 * power, 1e-30)
        if not np.allclose(around, 2 * cosines * middle, atol=SLACK) or not (power > SLACK).any():
            continue
        rate = np.arccos(np.clip(cosines[power > SLACK].min(), -1, 1))
        turns = np.array([count - 1, count]) * rate / np.pi
        if abs(rate - 1) > 1e-3 and np.any((np.abs(turns - turns.round()) < 2e-3) & (turns > 0.5)):
            return True
    return False


def row_rates(cosines: np.ndarray, sines: np.ndarray, positions: np.ndarray) -> np.ndarray | None:
    """The frequency of each column, given one row of a rotary table for each of some positions."""
    turned = (cosines + 1j * sines.astype(np.float64)).reshape(len(positions), -1)
    slack = max(SLACK, 4 * float(np.finfo(sines.dtype).eps))
    amplitude = np.abs(turned).mean()
    if np.ptp(np.abs(turned)) > slack * amplitude or not 0 < positions.max() < 1 << 16:
        return None
    far = int(positions.argmax())
    # The angle at the farthest position is known up to whole turns, which the others decide.
    turns = np.arange(-(positions[far] // 2), positions[far] // 2 + 1)[:, None]
    rates = (np.angle(turned[far]) + 2 * np.pi * turns) / positions[far]
    waves = np.exp(1j * rates * positions[:, None, None]) * amplitude
    fits = np.abs(waves - turned[:, None]).max(axis=0) < 10 * slack * amplitude
    slowest = np.where(fits, np.abs(rates), np.inf).argmin(axis=0)
    return np.take_along_axis(rates, slowest[None], 0)[0] if fits.any(axis=0).all() else None
