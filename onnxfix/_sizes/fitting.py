"""Find the formula for a whole number, given its value at the sizes of several exports.

The simplest formulas come first. Among many roundings one will fit two or three numbers by chance,
so an unusual formula needs a third export, and is given together with all others that fit.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnxfix._sizes.algebra import Size, Symbol, maximum, minimum
from onnxfix._sizes.limits import holds
from onnxfix._sizes.solver import Condition

At = Mapping[Symbol, int]  # the sizes of one export. Those of the first are the traced ones.
MOST_TERMS, LARGEST_DIVISOR, LARGEST_DENOMINATOR = 48, 64, 10
USUAL_DIVISORS = (2, 3, 4, 8, 16, 32, 64)


@dataclass(frozen=True)
class Series:
    """A number in each of several exports."""

    points: Sequence[At]
    values: tuple[int, ...]

    @property
    def moves(self) -> bool:
        return len(set(self.values)) > 1

    def of(self, size: Size) -> Series:
        return Series(self.points, tuple(int(size.evaluate(at)) for at in self.points))

    def is_given_by(self, size: Size) -> bool:
        return self.of(size).values == self.values


@dataclass(frozen=True)
class Clues:
    """What a formula may be made of."""

    near: Size | None  # the axis that the number cuts, pads or indexes
    sizes: Sequence[Size]  # of the inputs, and then of the graph
    steps: Collection[int] = ()  # that the number is divided by further on
    block: int = 1  # that the graph needs it to be a multiple of


def formulas(series: Series, clues: Clues) -> tuple[list[Size], bool]:
    """The simplest formulas that give the series, and whether an export confirms them."""
    fitter = _Fitter(series, clues)
    ranks = (fitter.plain, fitter.divided, fitter.combined)
    for block, rank in itertools.product(dict.fromkeys([clues.block, 1]), ranks):
        if found := [size for size in dict.fromkeys(rank()) if size.divide(block) is not None]:
            return found, True
    for rank, exports in ((fitter.affine, 3), (fitter.unusual, 3), (fitter.shifted, 4)):
        if found := list(dict.fromkeys(rank())):
            return found, len(set(series.values)) >= exports
    return [], False


def differing(sizes: Sequence[Size], conditions: Sequence[Condition]) -> list[Size]:
    """One of each set of formulas that agree at every possible size."""
    symbols = {symbol: None for size in sizes for symbol in size.symbols}
    grids = [{symbol: np.arange(1, 4 * symbol.traced + 200)} for symbol in symbols]
    masks = [holds(conditions, grid) & (sum(grid.values()) > 0) for grid in grids]
    found: dict[bytes, Size] = {}
    for size in sizes:
        values = ((size.evaluate(g) * mask).tobytes() for g, mask in zip(grids, masks, strict=True))
        found.setdefault(b"".join(values), size)
    return list(found.values())


class _Fitter:
    def __init__(self, series: Series, clues: Clues) -> None:
        self.series, self.steps, self.wanted = series, clues.steps, np.array(series.values)
        self.block = clues.block
        self.near = [clues.near] if clues.near is not None and clues.near.symbols else []
        self.all = list(dict.fromkeys([*self.near, *clues.sizes]))
        self.terms = [size for size in self.all if series.of(size).moves][:MOST_TERMS]
        self.inputs = [size for size in self.terms if size.symbol]

    def _values(self, size: Size) -> np.ndarray:
        return np.array(self.series.of(size).values)

    def _shifted(self, size: Size, values: np.ndarray | None = None) -> Iterator[Size]:
        gaps = self.wanted - (self._values(size) if values is None else values)
        if not np.ptp(gaps):
            yield size + int(gaps[0])

    def plain(self) -> Iterator[Size]:
        """The axis less a number, or a size that the graph has."""
        if found := [shifted for size in self.near for shifted in self._shifted(size)]:
            yield from found
        else:
            yield from filter(self.series.is_given_by, self.all)

    def divided(self) -> Iterator[Size]:
        """A multiple, a usual quotient or a difference, with nothing added."""
        for sizes in (self.near, self.inputs):
            simple = (f for size in sizes for f in self._simple(size))
            found = [size for size in simple if size.divide(self.block) is not None]
            for divisors in (self.steps, USUAL_DIVISORS):
                found = found or [f for size in sizes for f in self._roundings(size, divisors)]
            if found:
                yield from found
                return

    def _multiple(self, size: Size) -> Iterator[Size]:
        values = self._values(size)
        factor = self.wanted[0] // values[0] if values[0] else 0
        if np.array_equal(values * factor, self.wanted):
            yield size * int(factor)

    def _simple(self, size: Size) -> Iterator[Size]:
        yield from self._shifted(size)
        yield from self._multiple(size)
        if np.array_equal(np.minimum(self._values(size), self.wanted.max()), self.wanted):
            yield minimum(size, int(self.wanted.max()))
        if size in self.near:
            for other in self.terms:
                yield from filter(self.series.is_given_by, (size - other, size + other))

    def _roundings(
        self, size: Size, divisors: Collection[int], shifted: bool = False
    ) -> Iterator[Size]:
        """The quotient and the multiple, rounded down and up."""
        x = self._values(size)
        for k in divisors:
            for up, factor in itertools.product((0, k - 1), (1, k)):
                gaps = self.wanted - (x + up) // k * factor
                if not np.ptp(gaps) and (shifted or not gaps[0]):
                    yield (size + up) // k * factor + int(gaps[0])

    def combined(self) -> Iterator[Size]:
        """A multiple of another size; or that, a product, a sum or an extreme, plus a number."""
        if found := [multiple for size in self.terms for multiple in self._multiple(size)]:
            yield from found
            return
        pairs = list(itertools.combinations_with_replacement(self.inputs, 2))
        groups = (
            self.terms,
            [a * b for a, b in pairs],
            [near + size * sign for near in self.near for size in self.inputs for sign in (1, -1)],
            [extreme(a, b) for a, b in pairs for extreme in (minimum, maximum)],
        )
        for group in groups:
            if found := [shifted for size in group for shifted in self._shifted(size)]:
                yield from found
                return
        for size in self.near or self.inputs:
            yield from self._roundings(size, self.steps, shifted=True)

    def affine(self) -> Iterator[Size]:
        """`a*size + b`, for the simplest size that has one."""
        for size in self.terms:
            values = self._values(size)
            low, high = values.argmin(), values.argmax()
            slope = (self.wanted[high] - self.wanted[low]) // (values[high] - values[low])
            if found := list(self._shifted(size * int(slope), values * slope)):
                yield from found
                return

    def unusual(self) -> Iterator[Size]:
        """Any other rounding, and any share."""
        pairs = itertools.combinations(range(2, LARGEST_DENOMINATOR + 1), 2)
        shares = [(p, q) for p, q in pairs if math.gcd(p, q) == 1]
        for size in self.near or self.inputs:
            yield from self._roundings(size, range(2, LARGEST_DIVISOR + 1))
            x = self._values(size)
            for p, q in shares:
                ups = (up for up in (0, q - 1) if np.array_equal((p * x + up) // q, self.wanted))
                yield from ((size * p + up) // q for up in ups)

    def shifted(self) -> Iterator[Size]:
        for size in self.near or self.inputs:
            yield from self._roundings(size, USUAL_DIVISORS, shifted=True)
