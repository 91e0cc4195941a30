"""An axis: its size, and the ordered factors or parts that it was made from."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from onnxfix._sizes.algebra import Size, Symbol, product, total


@dataclass(frozen=True)
class Dim:
    """`factors` lists what a Reshape merged, outermost first; `parts` what a Concat joined."""

    size: Size
    factors: tuple[Dim, ...] = ()
    parts: tuple[Dim, ...] = ()

    @staticmethod
    def of(size: Dim | Size | Symbol | int) -> Dim:
        return size if isinstance(size, Dim) else Dim(Size.of(size))

    @property
    def traced(self) -> int:
        return self.size.traced

    @property
    def static(self) -> bool:
        return self.size.number is not None

    def leaves(self) -> tuple[Dim, ...]:
        """The factors, with equal parts read as `count * part`."""
        if len(set(self.parts)) == 1:
            return (Dim.of(len(self.parts)), *self.parts[0].leaves())
        return tuple(leaf for factor in self.factors for leaf in factor.leaves()) or (self,)


def merged(dims: Iterable[Dim]) -> Dim:
    """The axis that results from flattening `dims`."""
    factors: list[Dim] = []
    for leaf in (leaf for dim in dims for leaf in dim.factors or (dim,) if leaf.size != 1):
        if leaf.static and factors and factors[-1].static:
            factors[-1] = Dim(factors[-1].size * leaf.size)
        else:
            factors.append(leaf)
    if len(factors) < 2:
        return factors[0] if factors else Dim.of(1)
    return Dim(product(f.size for f in factors), factors=tuple(factors))


def joined(dims: Iterable[Dim]) -> Dim:
    """The axis that results from concatenating `dims`."""
    filled = [dim for dim in dims if dim.size != 0]
    if len(filled) == 1:
        return filled[0]
    parts = tuple(itertools.chain.from_iterable(dim.parts or (dim,) for dim in filled))
    size = total(dim.size for dim in filled)
    return Dim(size, parts=parts if size.number is None else ())


def pair_up(a: Sequence[Dim], b: Sequence[Dim], *, factors: bool) -> list[tuple[Dim, Dim]]:
    """Cut two lists of factors (or of parts) wherever their traced boundaries agree."""
    combine = merged if factors else joined
    pairs, i, j = [], 0, 0
    while i < len(a) and j < len(b):
        m, n = i + 1, j + 1
        while (left := combine(a[i:m])).traced != (right := combine(b[j:n])).traced:
            if left.traced < right.traced and m < len(a):
                m += 1
            elif left.traced > right.traced and n < len(b):
                n += 1
            else:
                return []
        pairs.append((left, right))
        i, j = m, n
    return pairs if (i, j) == (len(a), len(b)) else []
