"""Sinusoidal and rotary position tables, in which every column is `sin(w * i)` or `cos(w * i)`.

A table from position 0 on shows each frequency directly. A few rows further on, or rows in 16 bits,
do not show them well enough. But the frequencies are nearly always powers of a round number, which
one row is enough to find, and all the others then confirm.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from onnxfix._passes.sizes.formulas.lines import Axes, corner, index_grid
from onnxfix._rewrite.expr import Expr, arange, call, cast, const, scalar
from onnxfix._sizes.algebra import Size

FEWEST = 5  # positions, below which anything fits
SLACK = 1e-4
FEWEST_RATES = 3  # one gives the base, and the first is 1 whatever that is
MOST_DIGITS = 3  # of the base
MOST_SCALE = 100


def from_zero(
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
    return _waves(angles, cosine, sign * amplitude, array.dtype)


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


def _row_rates(cosines: np.ndarray, sines: np.ndarray, positions: np.ndarray) -> np.ndarray | None:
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


def rows(
    table: np.ndarray, twins: Iterable[np.ndarray], first: Size, count: Size, axis: int
) -> Expr | None:
    """Return the rows for `count` positions from `first` on, which lie along `axis` of `table`."""
    if table.size != count.traced * table.shape[-1] or axis == table.ndim - 1:
        return None
    at = call("Add", arange(count, axis, table.ndim), scalar(first))
    return at_positions(table, twins, first.traced + np.arange(count.traced), at)


def at_positions(
    table: np.ndarray, twins: Iterable[np.ndarray], positions: np.ndarray, at: Expr
) -> Expr | None:
    """Return the formula of a table with a row for each of `positions`, at the positions `at`."""
    if table.dtype.kind != "f" or not positions[-1] or not np.isfinite(table).all():
        return None
    flat, slack = table.reshape(len(positions), -1), _slack(table.dtype, positions[-1])
    for partner, is_cosine in _partners(flat, twins):
        cosines, sines = np.where(is_cosine, flat, partner), np.where(is_cosine, partner, flat)
        if not np.isfinite(partner).all():
            continue
        turned = cosines + 1j * sines.astype(np.float64)
        amplitude = float(np.abs(turned).mean())
        if not 0 <= np.ptp(np.abs(turned)) < 2 * slack * amplitude:
            continue
        amplitude = 1.0 if abs(amplitude - 1) < slack else amplitude
        rates = _powers(turned / amplitude, positions, table.dtype)
        # A few neighbouring rows in 16 bits fit too many frequencies.
        are_apart = np.ptp(positions) >= len(positions)
        if rates is None and (are_apart or (table.dtype.itemsize > 2 and len(positions) > 2)):
            rates = _row_rates(cosines, sines, positions)
        elif rates is None and table.dtype.itemsize > 2:
            rates = _scaled(turned, positions)
        if rates is not None:
            angles = call("Mul", cast(at, np.int64, np.float32), const(rates, np.float32))
            return cast(_waves(angles, is_cosine, amplitude, np.float32), np.float32, table.dtype)
    return None


def _partners(
    flat: np.ndarray, twins: Iterable[np.ndarray]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Where each column's other wave may be, with the columns that are then the cosines."""
    width = flat.shape[1]
    column = np.arange(width)
    layouts = [(twin.reshape(flat.shape), column >= 0) for twin in twins]
    if width % 2 == 0:
        layouts.append((np.roll(flat, width // 2, 1), column >= width // 2))
        layouts.append((flat[:, column ^ 1], column % 2 == 1))
    for partner, is_cosine in layouts:
        yield partner, is_cosine
        yield partner, ~is_cosine


def _slack(dtype: np.dtype, position: int) -> float:
    """What storing a wave loses, and what the source lost in the angle, which is a float32."""
    return 2 * float(np.finfo(dtype).eps) + 4e-7 * (position + 1)


def _numbered(turned: np.ndarray) -> np.ndarray:
    """For each column, how many other frequencies come before its own."""
    waves = [(column.real.tobytes(), np.abs(column.imag).tobytes()) for column in turned.T]
    order = {wave: k for k, wave in enumerate(dict.fromkeys(waves))}
    return np.array([order[wave] for wave in waves])


def _powers(turned: np.ndarray, positions: np.ndarray, dtype: np.dtype) -> np.ndarray | None:
    """Frequencies `base ** (-k / n)`, with k rising along the columns, that give these rows."""
    count = int((index := _numbered(turned)).max()) + 1
    slowest = abs(np.angle(turned[-1, index.argmax()])) / positions[-1]
    if count < FEWEST_RATES or not 1e-9 < slowest < 1:
        return None
    for digits in range(MOST_DIGITS):
        for span in (count, count - 1):
            base = float(f"{slowest ** (-span / (count - 1)):.{digits}e}")
            rates = base ** (-index / span)
            fit = np.exp(1j * rates * positions[:, None])
            signs = np.where((fit.imag * turned.imag).sum(axis=0) < 0, -1, 1)
            # A small sine is stored more exactly than its cosine, so each is judged by itself.
            slack = _slack(dtype, 0) * np.abs(fit.imag) + 4e-7 * rates * positions[:, None] + 1e-7
            if (np.abs(fit.imag * signs - turned.imag) <= slack).all() and np.allclose(
                fit.real, turned.real, 0, _slack(dtype, positions[-1])
            ):
                return rates * signs
    return None


def _scaled(turned: np.ndarray, positions: np.ndarray) -> np.ndarray | None:
    """Frequencies that were lowered for longer contexts, some or all of them.

    An angle is known up to whole turns, which follow from the slower columns. That the fastest then
    comes to 1, or to a whole fraction of it, confirms them all.
    """
    index = _numbered(turned)
    angles: list[float] = []
    for angle in np.angle(turned[-1, np.unique(index, return_index=True)[1]])[::-1]:
        likely = angles[-1] ** 2 / angles[-2] if len(angles) > 1 and angles[-2] else 0
        angles.append(angle + 2 * np.pi * round((min(likely, positions[-1]) - angle) / (2 * np.pi)))
    if len(angles) < FEWEST_RATES or not (np.diff(angles, prepend=0) > 0).all():
        return None
    rates, factor = np.array(angles[::-1])[index] / positions[-1], positions[-1] / angles[-1]
    fit = np.exp(1j * rates * positions[:, None]) * np.abs(turned)
    whole = 0.5 < factor < MOST_SCALE and abs(factor / round(factor) - 1) < 1e-5
    return rates if whole and np.allclose(fit, turned, 0, 1e-4) else None


def has_partner(table: np.ndarray, twins: Iterable[np.ndarray]) -> bool:
    """Whether the table holds waves of several frequencies, at whichever position."""
    flat = table.reshape(-1, table.shape[-1]).astype(np.float64)
    powers = (flat**2 + partner.astype(np.float64) ** 2 for partner, _ in _partners(flat, twins))
    varied = len(np.unique(np.abs(flat))) >= FEWEST_RATES
    return varied and any(np.ptp(power) < 4e-3 * power.max() for power in powers)


def _waves(angles: Expr, is_cosine: np.ndarray, amplitude: Any, dtype: Any) -> Expr:
    """Return `amplitude * cos(angles)` in the columns that are cosines, and the sine elsewhere."""
    if is_cosine.all() or not is_cosine.any():
        wave = call("Cos" if is_cosine.all() else "Sin", angles)
    else:
        wave = call("Where", const(is_cosine), call("Cos", angles), call("Sin", angles))
    return wave if np.all(amplitude == 1) else call("Mul", wave, const(amplitude, dtype))
