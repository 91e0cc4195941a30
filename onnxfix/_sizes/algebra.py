"""Symbolic sizes: integer polynomials over symbols, floor divisions and minima.

Every size is kept in a normal form, so `==` means "equal whatever the symbols are". The converse
is not promised: an identity that the normal form misses becomes a condition, which `limits`
then tests with numbers.
"""

from __future__ import annotations

import enum
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

ENDLESS = 1 << 62  # no size reaches it


class Kind(enum.Enum):
    """Where a symbol's value comes from."""

    FREE = enum.auto()  # an axis of an input
    MAYBE_BAKED = enum.auto()  # a number in the file that may stand for a size; consumers settle it
    OPAQUE = enum.auto()  # follows from the input shapes in a way that no rule derives
    DATA = enum.auto()  # depends on the data, so it has no traced value


@dataclass(frozen=True)
class SizeSource:
    """Where a running model can read a symbol: an axis of a value, or one of its elements."""

    value: str
    index: int
    of_shape: bool = True
    divisor: int = 1


_serial = itertools.count()


@dataclass(eq=False)
class Symbol:
    """An unknown size. Its name is only ever shown, never parsed."""

    name: str
    kind: Kind
    traced: int
    source: SizeSource | None = None
    recorded: bool = True  # False when `traced` is a stand-in for a size that the file lacks
    key: tuple[Any, ...] = field(default_factory=lambda: (0, next(_serial)))


@dataclass(frozen=True)
class Pair:
    """`left // right` or `min(left, right)`."""

    is_floor: bool
    left: Size
    right: Size

    @functools.cached_property
    def key(self) -> tuple[Any, ...]:
        return (1, self.is_floor, self.left.key, self.right.key)

    @property
    def stride(self) -> int | None:
        """The divisor, if this is a division by a number."""
        return self.right.number if self.is_floor else None

    def apply(self, left: Any, right: Any) -> Any:
        """The operation on integers or arrays of them."""
        if self.is_floor:
            return left // (right + (right == 0))
        return min(left, right) if type(left) is type(right) is int else np.minimum(left, right)


Atom = Symbol | Pair
Monomial = tuple[Atom, ...]


def _order(monomial: Monomial) -> tuple[Any, ...]:
    return (len(monomial), [atom.key for atom in monomial])


class Size:
    """An immutable sum of `coefficient * monomial` terms, the constant term last."""

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        kept = [(monomial, c) for monomial, c in terms.items() if c]
        if len(kept) > 1:
            kept.sort(key=lambda term: _order(term[0]), reverse=True)
        self.terms = tuple(kept)
        self._hash = hash(self.terms)
        self.number: int | None = None if kept and kept[0][0] else sum(c for _, c in kept)

    @staticmethod
    def of(value: Size | Atom | int) -> Size:
        if isinstance(value, Size):
            return value
        return Size({(value,): 1}) if isinstance(value, Symbol | Pair) else _number(int(value))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Size):
            return self is other or self.terms == other.terms
        return self.number is not None and self.number == other

    @functools.cached_property
    def key(self) -> tuple[Any, ...]:
        return tuple((_order(monomial), c) for monomial, c in self.terms)

    @functools.cached_property
    def atoms(self) -> frozenset[Atom]:
        """Every atom, nested ones included."""
        found = {atom for monomial, _ in self.terms for atom in monomial}
        pairs = [atom for atom in found if isinstance(atom, Pair)]
        return frozenset(found.union(*(p.left.atoms | p.right.atoms for p in pairs)))

    @functools.cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        return tuple(sorted((a for a in self.atoms if isinstance(a, Symbol)), key=lambda s: s.key))

    @property
    def symbol(self) -> Symbol | None:
        """The symbol, when the size is nothing else."""
        return self.symbols[0] if self.symbols and self.terms == ((self.symbols[:1], 1),) else None

    def has(self, *kinds: Kind) -> bool:
        return any(symbol.kind in kinds for symbol in self.symbols)

    @functools.cached_property
    def traced(self) -> int:
        return int(self.evaluate({}))

    def evaluate(self, values: Mapping[Symbol, Any]) -> Any:
        """The value at integers or arrays of them. Symbols left out take their traced value."""
        known: dict[Atom, Any] = {s: values.get(s, s.traced) for s in self.symbols}
        if arrays := {s: value for s, value in known.items() if isinstance(value, np.ndarray)}:
            tops = {s: int(np.abs(value).max(initial=1)) for s, value in known.items()}
            if self._bound(tops) >= ENDLESS:  # int64 may overflow, and Python's integers do not
                known |= {s: array.astype(object) for s, array in arrays.items()}
        return self._at(known)

    # Each stage of a model uses the size before it several times, so an atom that is worked out
    # anew for each use takes exponential time. These two add what they find to `known`.

    def _bound(self, known: dict[Atom, int]) -> int:
        """No step of an evaluation exceeds this, if no symbol exceeds what is known for it."""

        def of(atom: Atom) -> int:
            if isinstance(atom, Pair) and atom not in known:
                known[atom] = max(atom.left._bound(known), atom.right._bound(known))
            return known[atom]

        return sum(abs(c) * math.prod(map(of, monomial)) for monomial, c in self.terms)

    def _at(self, known: dict[Atom, Any]) -> Any:
        def of(atom: Atom) -> Any:
            if isinstance(atom, Pair) and atom not in known:
                known[atom] = atom.apply(atom.left._at(known), atom.right._at(known))
            return known[atom]

        return sum(c * math.prod(map(of, monomial)) for monomial, c in self.terms)

    def substitute(self, replace: Callable[[Symbol], Size | None]) -> Size:
        def atom_size(atom: Atom) -> Size:
            if isinstance(atom, Symbol):
                found = replace(atom)
                return Size.of(atom) if found is None else found
            left, right = atom.left.substitute(replace), atom.right.substitute(replace)
            return left // right if atom.is_floor else minimum(left, right)

        return total(product(map(atom_size, m)) * c for m, c in self.terms)

    def __add__(self, other: Size | int) -> Size:
        other = Size.of(other)
        if self.number is not None and other.number is not None:
            return _number(self.number + other.number)
        terms = dict(self.terms)
        for monomial, c in other.terms:
            terms[monomial] = terms.get(monomial, 0) + c
        return Size(terms)

    def __mul__(self, other: Size | int) -> Size:
        other = Size.of(other)
        if self.number is not None and other.number is not None:
            return _number(self.number * other.number)
        if other.number == 1 or self.number == 1:
            return self if other.number == 1 else other
        terms: dict[Monomial, int] = {}
        for (a, c), (b, d) in itertools.product(self.terms, other.terms):
            monomial = tuple(sorted(a + b, key=lambda atom: atom.key))
            terms[monomial] = terms.get(monomial, 0) + c * d
        return Size(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size | int) -> Size:
        return self + -Size.of(other)

    def __rsub__(self, other: int) -> Size:
        return -self + other

    def __mod__(self, other: Size | int) -> Size:
        return self - self // other * other

    def __floordiv__(self, other: Size | int) -> Size:
        other = Size.of(other)
        if (quotient := self.divide(other)) is not None:
            return quotient
        if not other.number:
            if other.terms:
                for atom in other.terms[0][0]:
                    top, bottom = self.divide(Size.of(atom)), other.divide(Size.of(atom))
                    if top is not None and bottom is not None:
                        return top // bottom
            return Size.of(Pair(True, self, other))
        if other.number < 0:
            return -self // -other
        # Coefficients are reduced into 0..divisor-1. The numerator is then never negative, so
        # ONNX's truncating Div computes the floor.
        divisor = other.number
        whole = Size({monomial: c // divisor for monomial, c in self.terms})
        rest = self - whole * divisor
        if rest.number is not None:
            return whole
        common = math.gcd(divisor, *(c for monomial, c in rest.terms if monomial))
        rest, divisor = Size({m: c // common for m, c in rest.terms}), divisor // common
        for monomial, c in rest.terms:
            inner = monomial[0] if len(monomial) == 1 and c == 1 else None
            if isinstance(inner, Pair) and inner.stride:
                others = rest - Size.of(inner)
                return whole + (inner.left + others * inner.right) // (inner.right * divisor)
        return whole + Size.of(Pair(True, rest, Size.of(divisor)))

    def divide(self, other: Size | int) -> Size | None:
        """The quotient when the division is exact at every size."""
        other = Size.of(other)
        if other.number == 0:
            return None
        if self.number is not None and other.number is not None:
            return None if self.number % other.number else _number(self.number // other.number)
        (lead, lead_c), rest, quotient = other.terms[0], self, Size.of(0)
        while rest.terms:
            atoms, c = list(rest.terms[0][0]), rest.terms[0][1]
            if c % lead_c or any(atoms.count(atom) < lead.count(atom) for atom in lead):
                return None
            for atom in lead:
                atoms.remove(atom)
            step = Size({tuple(atoms): c // lead_c})
            quotient, rest = quotient + step, rest - step * other
        return quotient

    def linear_in(self, symbol: Symbol) -> tuple[Size, Size] | None:
        """`(slope, rest)` such that the size is `slope * symbol + rest`."""
        rest = Size({monomial: c for monomial, c in self.terms if symbol not in monomial})
        slope = (self - rest).divide(Size.of(symbol))
        if slope is None or slope == 0 or symbol in slope.atoms | rest.atoms:
            return None
        return slope, rest

    def never_below(self, bound: int) -> bool:
        """Whether `self >= bound` can be shown for all sizes."""
        return self._least >= bound

    @functools.cached_property
    def _least(self) -> float:
        """A number that the size never falls below, which may be minus infinity."""

        def least(atom: Atom) -> float:
            if isinstance(atom, Symbol):
                return atom.kind in (Kind.FREE, Kind.MAYBE_BAKED)
            left, right = atom.left._least, atom.right._least
            if not atom.is_floor:
                return min(left, right)
            if min(left, right) < 0:
                return -math.inf
            return left // atom.right.number if atom.right.number else 0

        total: float = 0
        for monomial, c in self.terms:
            factors = list(map(least, monomial))
            if factors and (c < 0 or (len(factors) > 1 and min(factors) < 0)):
                return -math.inf
            total += c * math.prod(factors)
        return total

    def __str__(self) -> str:
        def show(atom: Atom, alone: bool) -> str:
            if isinstance(atom, Symbol):
                return atom.name
            if not atom.is_floor:
                return f"min({atom.left}, {atom.right})"
            left, right = (
                str(s) if s.symbol or s.number is not None else f"({s})"
                for s in (atom.left, atom.right)
            )
            return f"{left}//{right}" if alone else f"({left}//{right})"

        text = ""
        for monomial, c in self.terms:
            parts = [str(abs(c))] if abs(c) != 1 or not monomial else []
            parts += [show(atom, len(monomial) == 1 and c == 1) for atom in monomial]
            text += ("-" if c < 0 else "+") + "*".join(parts)
        return text.removeprefix("+") or "0"

    __repr__ = __str__


@functools.lru_cache(maxsize=4096)
def _number(value: int) -> Size:
    return Size({(): value})


def total(sizes: Iterable[Size]) -> Size:
    terms: dict[Monomial, int] = {}
    for monomial, c in (term for size in sizes for term in size.terms):
        terms[monomial] = terms.get(monomial, 0) + c
    return Size(terms)


def product(sizes: Iterable[Size | int]) -> Size:
    return functools.reduce(Size.__mul__, sizes, Size.of(1))


def ceil_div(size: Size, divisor: Size | int) -> Size:
    return (size + divisor - 1) // divisor


def minimum(a: Size | int, b: Size | int) -> Size:
    a, b = Size.of(a), Size.of(b)
    if (b - a).never_below(0) or (a.number is None and (b.number or 0) >= ENDLESS):
        return a
    if (a - b).never_below(0) or (b.number is None and (a.number or 0) >= ENDLESS):
        return b
    return Size.of(Pair(False, *sorted((a, b), key=lambda size: size.key)))


def maximum(a: Size | int, b: Size | int) -> Size:
    return Size.of(a) + b - minimum(a, b)
