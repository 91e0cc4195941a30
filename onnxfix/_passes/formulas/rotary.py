"""Rows of a rotary or sinusoidal table that start where a cache ends, or are in 16 bits.

A few rows do not give the frequencies well enough. But they are nearly always powers of a round
number, which one row is enough to find, and all the others then confirm.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from onnxfix._passes.formulas.waves import row_rates
from onnxfix._rewrite.expr import Expr, arange, call, cast, const, scalar
from onnxfix._sizes.algebra import Size

FEWEST_RATES = 3  # one gives the base, and the first is 1 whatever that is
MOST_DIGITS = 3  # of the base
MOST_SCALE = 100


def rows(
    table: np.ndarray, twins: Iterable[np.ndarray], first: Size, count: Size, axis: int
) -> Expr | None:
    """The rows for `count` positions from `first` on, which lie along `axis` of `table`."""
    if table.dtype.kind != "f" or table.size != count.traced * table.shape[-1]:
        return None
    flat, positions = table.reshape(count.traced, -1), first.traced + np.arange(count.traced)
    if axis == table.ndim - 1 or not positions[-1] or not np.isfinite(table).all():
        return None
    for partner, is_cosine in _partners(flat, twins):
        if not np.isfinite(partner).all():
            continue
        cosines, sines = np.where(is_cosine, flat, partner), np.where(is_cosine, partner, flat)
        turned = cosines + 1j * sines.astype(np.float64)
        amplitude = float(np.abs(turned).mean())
        slack = _slack(table.dtype, positions[-1])
        if not 0 <= np.ptp(np.abs(turned)) < 2 * slack * amplitude:
            continue
        amplitude = 1.0 if abs(amplitude - 1) < slack else amplitude
        rates = _powers(turned / amplitude, positions, table.dtype)
        if rates is None and table.dtype.itemsize > 2:
            several = len(positions) > 2
            rates = row_rates(cosines, sines, positions) if several else _scaled(turned, positions)
        if rates is not None:
            at = call("Add", arange(count, axis, table.ndim), scalar(first))
            angles = call("Mul", cast(at, np.int64, np.float32), const(rates, np.float32))
            return cast(_waves(angles, is_cosine, amplitude), np.float32, table.dtype)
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


def _waves(angles: Expr, is_cosine: np.ndarray, amplitude: float) -> Expr:
    if is_cosine.all() or not is_cosine.any():
        wave = call("Cos" if is_cosine.all() else "Sin", angles)
    else:
        wave = call("Where", const(is_cosine), call("Cos", angles), call("Sin", angles))
    return wave if amplitude == 1 else call("Mul", wave, const(amplitude, np.float32))
