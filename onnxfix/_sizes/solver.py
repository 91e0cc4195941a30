"""Equations between axes. They settle maybe-baked sizes; those that remain are conditions."""

from __future__ import annotations

import functools
from collections import defaultdict
from dataclasses import dataclass

import onnx_ir as ir

from onnxfix._sizes.algebra import Kind, Size, Symbol
from onnxfix._sizes.dims import Dim, joined, merged, pair_up


@dataclass(frozen=True)
class Condition:
    """`left == right`, or `left >= right`, must hold for `node` to run."""

    left: Size
    right: Size
    equal: bool
    node: ir.Node

    @functools.cached_property
    def gap(self) -> Size:
        return self.left - self.right

    def __str__(self) -> str:
        if not self.equal and self.left.number is not None:
            return f"{self.right} <= {self.left}"
        return f"{self.left} {'==' if self.equal else '>='} {self.right}"


Equation = tuple[Dim, Dim, ir.Node]


class Solver:
    """Unifies axes as a type checker unifies types, so that sizes also flow backward."""

    def __init__(self) -> None:
        self._bound: dict[Symbol, Dim] = {}
        self._waiting: dict[Symbol, list[list[Equation]]] = defaultdict(list)
        self._queue: list[Equation] = []
        self._conditions: dict[tuple[Size, bool, ir.Node], Condition] = {}
        self._structures: dict[Size, dict[Dim, None]] = defaultdict(dict)

    def resolve(self, dim: Dim) -> Dim:
        """`dim` with every settled symbol replaced."""
        if self._bound.keys().isdisjoint(dim.size.symbols):
            return dim
        if dim.factors or dim.parts:
            return (merged if dim.factors else joined)(map(self.resolve, dim.factors or dim.parts))
        if (symbol := dim.size.symbol) is None:
            return Dim(self.size(dim.size))
        chain = []
        while symbol is not None and symbol in self._bound:
            chain.append(symbol)
            dim = self._bound[symbol]
            symbol = dim.size.symbol
        dim = self.resolve(dim)
        self._bound.update(dict.fromkeys(chain, dim))
        return dim

    def size(self, size: Size) -> Size:
        if self._bound.keys().isdisjoint(size.symbols):
            return size
        return size.substitute(lambda s: self.resolve(Dim.of(s)).size if s in self._bound else None)

    def remember(self, dim: Dim) -> None:
        if dim.factors and not dim.size.has(Kind.MAYBE_BAKED):
            self._structures[dim.size][dim] = None

    def structured(self, dim: Dim) -> Dim:
        """`dim` resolved, its factors restored if arithmetic lost them and one order was seen."""
        dim = self.resolve(dim)
        if dim.factors:
            return merged(map(self.structured, dim.factors))
        known = () if dim.parts or len(dim.size.symbols) < 2 else self._structures.get(dim.size, ())
        return next(iter(known)) if len(known) == 1 else dim

    def require(self, left: Size, right: Size, equal: bool, node: ir.Node) -> None:
        gap = left - right
        if gap != 0 and (equal or not gap.never_below(0)):
            self._conditions.setdefault((gap, equal, node), Condition(left, right, equal, node))

    def conditions(self) -> list[Condition]:
        """What must hold of the input axes alone."""
        resolved = (
            Condition(self.size(c.left), self.size(c.right), c.equal, c.node)
            for c in self._conditions.values()
        )
        return [
            c
            for c in resolved
            if (gap := c.gap) != 0
            and not gap.has(Kind.MAYBE_BAKED, Kind.OPAQUE, Kind.DATA)
            and (c.equal or not gap.never_below(0))
        ]

    def pending(self, symbol: Symbol) -> list[Size]:
        """The unsolved equations that mention `symbol`, each as a size that must be zero."""
        equations = (cell[0] for cell in self._waiting.get(symbol, ()) if cell)
        return [self.size(a.size - b.size) for a, b, _ in equations]

    def unify(self, a: Dim, b: Dim, node: ir.Node) -> Dim:
        """Require `a == b`, and return the more telling of the two."""
        if a is b or (a.static and a == b):
            return a
        self._queue.append((a, b, node))
        while self._queue:
            self._solve(*self._queue.pop())
        return min(self.resolve(a), self.resolve(b), key=_vagueness)

    def _solve(self, a: Dim, b: Dim, node: ir.Node) -> None:
        a, b = self.resolve(a), self.resolve(b)
        gap = a.size - b.size
        unknowns = [symbol for symbol in gap.symbols if symbol.kind is Kind.MAYBE_BAKED]
        if gap.has(Kind.DATA):
            return
        if not unknowns or gap.traced:
            self.require(a.size, b.size, True, node)
            return
        for one, other in ((b, a), (a, b)):
            if (symbol := one.size.symbol) in unknowns and symbol not in other.size.atoms:
                assert symbol is not None
                self._bind(symbol, other)
                return
        a, b = self.structured(a), self.structured(b)
        for pairs in (
            pair_up(a.leaves(), b.leaves(), factors=True),
            pair_up(a.parts, b.parts, factors=False),
        ):
            if len(pairs) > 1:
                self._queue += [(x, y, node) for x, y in pairs]
                return
        if len(unknowns) == 1 and (line := gap.linear_in(unknowns[0])) and line[0].traced:
            slope, rest = line if line[0].traced > 0 else (-line[0], -line[1])
            # In `(n//4) * x == n`, x is the 4, and n must be a multiple of it.
            is_divisor = slope.number is None and -rest // unknowns[0].traced == slope
            self._bind(unknowns[0], Dim.of(unknowns[0].traced if is_divisor else -rest // slope))
            self.require(a.size, b.size, True, node)
        elif any(x.static and _only_unknowns(y) for x, y in ((a, b), (b, a))):
            for symbol in unknowns:
                self._bind(symbol, Dim.of(symbol.traced))
        else:
            cell = [(a, b, node)]  # emptied by the first of its symbols to be settled
            for symbol in unknowns:
                self._waiting[symbol].append(cell)

    def _bind(self, symbol: Symbol, dim: Dim) -> None:
        self._bound[symbol] = dim
        woken = [cell.pop() for cell in self._waiting.pop(symbol, ()) if cell]
        # The last is solved first. Those with an input's axis go there, so that sizes flow from it.
        self._queue += sorted(woken, key=lambda e: self.size(e[0].size - e[1].size).has(Kind.FREE))


def _only_unknowns(dim: Dim) -> bool:
    """Whether `dim` grows with each of its symbols, all of them maybe baked."""
    return all(
        c > 0
        and all(isinstance(atom, Symbol) and atom.kind is Kind.MAYBE_BAKED for atom in monomial)
        for monomial, c in dim.size.terms
    )


def _vagueness(dim: Dim) -> tuple[int, ...]:
    size = dim.size
    return (
        size.has(Kind.DATA),
        size.has(Kind.OPAQUE),
        size.has(Kind.MAYBE_BAKED),
        dim.static,  # so that one baked number does not hide the faults after it
        len(size.atoms),
        not (dim.factors or dim.parts),
    )
