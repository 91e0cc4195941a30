"""Symbolic sizes. An axis is an ordered product of factors, outermost first."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

Sizes = Mapping[str, int]
BATCH = "batch"


@dataclass(frozen=True)
class Symbol:
    text: str
    value: Callable[[Sizes], int] = field(compare=False)
    # Kept for `base + offset`, so that padding a trimmed axis gives the same Dim again.
    shifted: tuple[Dim, int] | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Dim:
    factors: tuple[int | Symbol, ...] = ()

    @staticmethod
    def of(*parts: int | Symbol | Dim) -> Dim:
        factors: list[int | Symbol] = []
        for part in parts:
            for factor in part.factors if isinstance(part, Dim) else (part,):
                if isinstance(factor, int) and factors and isinstance(factors[-1], int):
                    factors[-1] *= factor
                elif factor != 1:
                    factors.append(factor)
        return Dim(tuple(factors))

    @staticmethod
    def named(name: str) -> Dim:
        return Dim.of(Symbol(name, lambda sizes: sizes[name]))

    @property
    def fixed(self) -> bool:
        return all(isinstance(factor, int) for factor in self.factors)

    @property
    def batched(self) -> bool:
        return any(isinstance(f, Symbol) and f.text == BATCH for f in self.factors)

    def at(self, sizes: Sizes) -> int:
        return math.prod(f if isinstance(f, int) else f.value(sizes) for f in self.factors)

    def map(self, template: str, function: Callable[[int], int]) -> Dim:
        if self.fixed:
            return Dim.of(function(int(self)))
        return Dim.of(Symbol(template.format(self), lambda sizes: function(self.at(sizes))))

    def __int__(self) -> int:
        return self.at({})

    def __add__(self, other: int | Dim) -> Dim:
        if isinstance(other, Dim) and not other.fixed:
            if self.fixed:
                return other + self
            return Dim.of(Symbol(f"({self}+{other})", lambda s: self.at(s) + other.at(s)))
        base, offset = self, int(other)
        if self.fixed:
            return Dim.of(int(self) + offset)
        match self.factors:
            case (Symbol(shifted=(inner, earlier)),):
                base, offset = inner, earlier + offset
        if offset == 0:
            return base
        return Dim.of(Symbol(f"({base}{offset:+})", lambda s: base.at(s) + offset, (base, offset)))

    def __sub__(self, other: int) -> Dim:
        return self + -other

    def __repr__(self) -> str:
        return "*".join(str(f) if isinstance(f, int) else f.text for f in self.factors) or "1"


ONE = Dim()


def shape_at(dims: Iterable[int | Dim], sizes: Sizes) -> list[int]:
    return [dim.at(sizes) if isinstance(dim, Dim) else dim for dim in dims]
