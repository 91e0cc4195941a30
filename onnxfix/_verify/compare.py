"""Decide whether two results are the same."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

SINGLE, HALF = 1e-3, 3e-2  # relative, for an output that is computed in 32 and in 16 bits
ROUNDED = 5e-2  # of the norm, where quantization can turn a rounding error into a whole step
FLOOR = 1e-6
HUGE = 1e30  # masks are filled with such numbers, which say nothing about scale
NOISE = 1e-6  # of the largest value: a column below this holds nothing but rounding errors
FEW, NARROW = 4, 16  # entries that give a column no spread; columns that may each be a quantity
SLAB = 1 << 20  # elements

Slab = tuple[Any, ...]  # an index


@dataclass(frozen=True)
class Difference:
    """How two results differ. One that is not `certain` is no evidence either way."""

    why: str
    certain: bool = True


@dataclass(frozen=True)
class Tolerance:
    """Elements may differ by `rtol * |want| + atol`.

    By default `atol` is `rtol` times the standard deviation of the element's column, since boxes
    in pixels and scores below 1 often share a tensor. Any axis may be the one of the columns.
    """

    rtol: float = SINGLE
    atol: float | None = None
    norm: float = 0.0  # a difference that is this small beside the spread passes as a whole
    by_column: bool = True
    # For the outputs that are computed more exactly than the model's loosest value: by which
    # factors `rtol` and `norm` shrink.
    tighter: Mapping[str, tuple[float, float]] = field(default_factory=dict)

    def of(self, output: str | None) -> Tolerance:
        """Return the tolerance for one output."""
        rtol, norm = self.tighter.get(output or "", (1, 1))
        return replace(self, rtol=self.rtol * rtol, norm=self.norm * norm, tighter={})

    def or_looser(self, other: Tolerance, outputs: Sequence[str]) -> Tolerance:
        """Return the tolerance that is, for each output, the looser of the two."""
        rtol, norm = max(self.rtol, other.rtol), max(self.norm, other.norm)
        tighter = {
            name: (max(a.rtol, b.rtol) / (rtol or 1), max(a.norm, b.norm) / (norm or 1))
            for name, a, b in zip(
                outputs, map(self.of, outputs), map(other.of, outputs), strict=True
            )
        }
        return replace(self, rtol=rtol, norm=norm, tighter=tighter)

    def difference(self, got: Any, want: Any) -> str | None:
        """Why `got` is certainly not `want`, or None."""
        found = self.compare(got, want)
        return found.why if found and found.certain else None

    def compare(self, got: Any, want: Any) -> Difference | None:
        """None if they agree. NaN equals NaN."""
        if isinstance(want, Mapping):
            if not isinstance(got, Mapping) or got.keys() != want.keys():
                return Difference("other keys")
            return self.compare(np.array([got[k] for k in want]), np.array([*want.values()]))
        if want is None or got is None:
            return None if want is got else Difference("one is absent")
        if isinstance(got, list):
            if len(got) != len(want):
                return Difference(f"{len(got)} items instead of {len(want)}")
            return worst(map(self.compare, got, want))
        got, want = np.asarray(got), np.asarray(want)
        if got.shape != want.shape:
            return Difference(f"shape {list(got.shape)} instead of {list(want.shape)}")
        quantized = self.norm and got.dtype.kind in "iu" and got.dtype.itemsize <= 2
        if got.dtype.kind in "OSUbiu" and not quantized:
            wrong = got != want
            return (
                Difference(f"{wrong.sum()} of {wrong.size} values differ") if wrong.any() else None
            )
        with np.errstate(all="ignore"):
            return self._numbers(got, want)

    def compare_all(
        self, names: Sequence[str], got: Sequence[Any], want: Sequence[Any]
    ) -> Difference | None:
        """The worst difference between two lists of outputs."""
        found = (
            (name, self.of(name).compare(a, b))
            for name, a, b in zip(names, got, want, strict=False)
        )
        return worst(d and replace(d, why=f"{name!r}: {d.why}") for name, d in found)

    def first(self, names: Sequence[str], got: Sequence[Any], want: Sequence[Any]) -> str | None:
        """The first certain difference between two lists of outputs."""
        found = self.compare_all(names, got, want)
        return found.why if found and found.certain else None

    def allowance(self, want: np.ndarray) -> np.ndarray:
        """How far each element may be off, on the scale of its column."""
        return next(self.allowances(want, [(...,)]))[1]

    def allowances(
        self, want: np.ndarray, slabs: Sequence[Slab] = ()
    ) -> Iterator[tuple[Slab, np.ndarray]]:
        """The same for one slab after the other, so that a large tensor needs no large copies."""
        spreads = [] if self.atol is not None else _spreads(want)
        for slab in slabs or _slabs(want):
            own = (np.broadcast_to(spread, want.shape)[slab] for spread in spreads)
            slack = self.atol
            if slack is None:
                slack = self.rtol * functools.reduce(np.minimum, own) + FLOOR
            yield slab, self.rtol * np.abs(as_floats(want[slab])) + slack

    def _is_close(self, got: np.ndarray, want: np.ndarray) -> bool:
        """Whether a large tensor agrees beyond doubt."""
        return all(
            (
                (got[s] == want[s]) | ((_gaps(got[s], want[s]) <= room) & (room < HUGE * self.rtol))
            ).all()
            for s, room in self.allowances(want)
        )

    def _numbers(self, got: np.ndarray, want: np.ndarray) -> Difference | None:
        if all(np.array_equal(got[s], want[s]) for s in _slabs(want)):
            return None
        if want.size > SLAB and self._is_close(got, want):
            return None
        same = (got == want) | ((got != got) & (want != want))
        if same.all():
            return None
        got, want = as_floats(got), as_floats(want)
        gaps, spread = np.where(same, 0, np.abs(got - want)), scale(want)
        atol = self.rtol * spread + FLOOR if self.atol is None else self.atol
        wrong = ~same & (~(gaps <= self.rtol * np.abs(want) + atol) | np.isinf(want))
        if wrong.any() and not _rms(gaps) < self.norm * spread:
            return Difference(_counted(wrong, gaps))
        if self.atol is not None or not self.by_column:
            return None
        return worst(self._columns(got, want, gaps, others) for others in _across_columns(want))

    def _columns(
        self, got: np.ndarray, want: np.ndarray, gaps: np.ndarray, others: tuple[int, ...]
    ) -> Difference | None:
        """Judge each column on its own scale, once the tensor has passed as a whole.

        A column of small values may also be the rounding errors of large ones, as where a Relu
        lets almost nothing through. So a difference is certain only if it is too large for that,
        or if it runs through most of the column.
        """
        whole, want = scale(want), _ordinary(want)
        spread = _column_spread(want, others)
        peak = np.maximum(np.abs(want), np.abs(_ordinary(got))).max(others, keepdims=True)
        wrong = gaps > self.rtol * (np.abs(want) + spread) + FLOOR
        wrong &= peak > NOISE * peak.max()
        if self.norm:
            wrong &= _rms(gaps, others) > self.norm * (spread + _rms(want, others))
        if not wrong.any():
            return None
        large = gaps > (max(self.rtol, 10 * self.norm) / 10) * whole
        throughout = (wrong.mean(others, keepdims=True) > 0.5) & (
            want.size >= 2 * FEW * spread.size
        )
        visible = _rms(gaps, others) > self.rtol / 100 * whole
        certain = (wrong & (large | (throughout & visible))).any()
        return Difference(f"on the scale of their columns, {_counted(wrong, gaps)}", bool(certain))


def worst(differences: Iterable[Difference | None]) -> Difference | None:
    """The first certain difference, or else the first of any."""
    found = None
    for difference in filter(None, differences):
        if difference.certain:
            return difference
        found = found or difference
    return found


def as_floats(array: np.ndarray) -> np.ndarray:
    narrow = array.dtype.itemsize <= 2 or array.dtype == np.float32
    return array.astype(np.float32 if narrow else np.float64, copy=False)


def _counted(wrong: np.ndarray, gaps: np.ndarray) -> str:
    return f"{wrong.sum()} of {wrong.size} values differ, by up to {np.max(gaps[wrong]):.3g}"


def _rms(array: np.ndarray, axes: tuple[int, ...] | None = None) -> np.ndarray:
    return np.sqrt(np.square(array).mean(axes, np.float64, keepdims=True))


def _ordinary(array: np.ndarray) -> np.ndarray:
    return np.where(np.abs(array) < HUGE, array, 0)


def _across_columns(array: np.ndarray) -> list[tuple[int, ...]]:
    """For each axis that may tell columns apart, the axes that run within one column."""
    axes = [axis for axis, size in enumerate(array.shape) if size > 1]
    return [tuple(other for other in range(array.ndim) if other != axis) for axis in axes]


def _slabs(array: np.ndarray) -> list[Slab]:
    """Cuts across the longest axis, each with about `SLAB` elements."""
    if array.size <= SLAB:
        return [(...,)]
    axis, length = int(np.argmax(array.shape)), max(array.shape)
    step = max(SLAB * length // array.size, 1)
    return [(*[slice(None)] * axis, slice(k, k + step)) for k in range(0, length, step)]


def _gaps(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.abs(as_floats(a) - as_floats(b))


def _spreads(want: np.ndarray) -> list[Any]:
    """That of the whole tensor, and for each axis that of its columns."""
    columns = _across_columns(want)
    if want.size <= SLAB:
        ordinary = _ordinary(as_floats(want))
        return [scale(want), *(_column_spread(ordinary, others) for others in columns)]
    sums = [np.zeros((2, *(1 if a in o else n for a, n in enumerate(want.shape)))) for o in columns]
    for slab in _slabs(want):
        part = _ordinary(as_floats(want[slab])).astype(np.float64)
        for power, values in enumerate((part, part * part)):
            for others, total in zip(columns, sums, strict=True):
                into = total[power] if len(slab) - 1 in others else total[power][slab]
                into += values.sum(others, keepdims=True) * (total[0].size / want.size)
    spreads = (np.sqrt(np.maximum(squares - mean**2, 0)) for mean, squares in sums)
    return [scale(want), *(_with_floor(spread, want) for spread in spreads)]


def _column_spread(want: np.ndarray, others: tuple[int, ...]) -> np.ndarray:
    return _with_floor(want.std(others, np.float64, keepdims=True), want)


def _with_floor(spread: np.ndarray, want: np.ndarray) -> np.ndarray:
    if want.size < FEW * spread.size and spread.size > NARROW:
        # One row of logits is no thousand columns, each with the scale of its only value.
        return np.maximum(spread, np.median(np.abs(_ordinary(want))))
    return spread


def varies(a: Any, b: Any, tolerance: Tolerance, error: float = math.inf) -> bool:
    """Whether two answers differ by enough that a comparison would tell one from the other.

    An output may hardly depend on the input. That still tells, if the comparison came out far
    closer than that, with `error` as its largest gap.
    """
    arrays = isinstance(a, np.ndarray) and isinstance(b, np.ndarray)
    if not arrays or a.shape != b.shape or a.dtype.kind in "biuOSU" or not a.size:
        return tolerance.difference(a, b) is not None
    with np.errstate(all="ignore"):
        for slab, allowance in tolerance.allowances(a):
            own = as_floats(a[slab])
            gaps = np.nan_to_num(_gaps(own, b[slab]), nan=0, posinf=0)
            # An error that is large beside the values themselves has passed only by the floor.
            finer = gaps > max(10 * error, min(1000 * error, 4 * FLOOR))
            finer &= gaps > 16 * np.finfo(own.dtype).eps * np.abs(own)
            if finer.any() or (gaps > 4 * allowance).any():
                return True
    return False


def largest_gap(got: Any, want: Any) -> float:
    want = np.asarray(want) if isinstance(got, np.ndarray) else None
    if want is None or got.shape != want.shape or got.dtype.kind in "OSU":
        return math.inf
    with np.errstate(all="ignore"):
        return max(float(np.nan_to_num(_gaps(got[s], want[s])).max(initial=0)) for s in _slabs(got))


def scale(array: np.ndarray) -> float:
    """How much the ordinary values of an array vary."""
    steps = itertools.count(max(array.size // SLAB, 1))
    step = next(n for n in steps if math.gcd(n, array.size) == 1)  # or it would miss columns
    values = array.flat[::step].astype(np.float64)
    values = values[np.abs(values) < HUGE]
    return float(values.std()) if values.size else 0.0
