"""Which axes a repair is about: those that the file declares, and those that were asked for."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from onnxfix._options import Multiple
from onnxfix._results import Dims
from onnxfix._sizes.algebra import Kind, Size, SizeSource, Symbol
from onnxfix._sizes.dims import Dim

Term = int | Multiple


@dataclass(frozen=True)
class FreeAxis:
    """An axis that is to take other sizes than the traced one."""

    declared: bool  # whether the file already calls it dynamic
    traced: int | None = None
    pin: int | None = None  # the size at which it is to be fixed again
    size_hint: int = 0  # a size at which the model should run, where `traced` is unknown
    follows: Size | None = None  # the other axes, where the graph ties it to them
    maybe_traced: frozenset[int] = frozenset()  # other sizes that fit the file as well
    baked: bool = False  # it is declared, and the graph holds its traced size

    @property
    def size(self) -> int:
        return self.traced or self.size_hint

    @property
    def needs_work(self) -> bool:
        return self.baked or not self.declared


@dataclass(frozen=True)
class Request:
    """The shape that each input is to accept."""

    inputs: Mapping[str, tuple[Term, ...] | None]
    axes: Mapping[str, FreeAxis] = field(default_factory=dict)
    batch: str | None = None
    # What the outputs are said to be. None, or a name that is no axis, stands for any size.
    outputs: Mapping[str, tuple[Term | None, ...]] = field(default_factory=dict)
    required: frozenset[str] = frozenset()  # the outputs for which the user said so, not the file

    def with_axes(self, **changes: Mapping[str, object]) -> Request:
        """`with_axes(traced={"seq": 16})` sets that field of those axes."""
        axes = dict(self.axes)
        for attribute, values in changes.items():
            axes |= {n: replace(axes[n], **{attribute: v}) for n, v in values.items()}  # type: ignore[arg-type]
        return replace(self, axes=axes)

    def fixing(self, sizes: Mapping[str, int]) -> Request:
        """The request with these axes as plain numbers."""

        def fix(term: Term) -> Term:
            fixed = isinstance(term, Multiple) and term.name in sizes
            return term.factor * sizes[term.name] if isinstance(term, Multiple) and fixed else term

        def fix_symbol(symbol: Symbol) -> Size | None:
            return Size.of(sizes[symbol.name]) if symbol.name in sizes else None

        inputs = {n: None if t is None else tuple(map(fix, t)) for n, t in self.inputs.items()}
        axes = {
            name: replace(axis, follows=axis.follows and axis.follows.substitute(fix_symbol))
            for name, axis in self.axes.items()
            if name not in sizes
        }
        outputs = {n: tuple(t and fix(t) for t in terms) for n, terms in self.outputs.items()}
        batch = None if self.batch in sizes else self.batch
        return Request(inputs, axes, batch, outputs, self.required)

    def as_declared(self) -> Request:
        """The request with only the axes that the file itself calls dynamic."""
        return self.fixing({n: axis.size for n, axis in self.axes.items() if not axis.declared})

    def at_traced_batch(self) -> Request:
        return self if self.batch is None else self.fixing({self.batch: self.axes[self.batch].size})

    @property
    def to_free(self) -> list[str]:
        """The independent axes that do not work as the graph stands."""
        return [name for name, axis in self.independent.items() if axis.needs_work]

    @functools.cached_property
    def independent(self) -> Mapping[str, FreeAxis]:
        return {name: axis for name, axis in self.axes.items() if axis.follows is None}

    @property
    def sizes(self) -> dict[str, int]:
        return {name: axis.size for name, axis in self.independent.items()}

    def places(self, name: str) -> Iterator[tuple[str, int, Multiple]]:
        """The input and the position of each dim that is this axis, or is tied to equal it."""
        for input_name, terms in self.inputs.items():
            for position, term in enumerate(terms or ()):
                if isinstance(term, Multiple):
                    follows = self.axes[term.name].follows
                    if name == (follows.symbol.name if follows and follows.symbol else term.name):
                        yield input_name, position, term

    @property
    def batch_axes(self) -> dict[str, int]:
        return {name: axis for name, axis, _ in self.places(self.batch or "")}

    def dims(self) -> dict[str, Dims | None]:
        return {
            name: None
            if terms is None
            else tuple(t if isinstance(t, int) else str(t) for t in terms)
            for name, terms in self.inputs.items()
        }

    def bind(self) -> Binding:
        symbols = {}
        for name, axis in self.independent.items():
            value, position, term = next(self.places(name))
            source = SizeSource(value, position, divisor=term.factor)
            symbols[name] = Symbol(name, Kind.FREE, axis.size, source, axis.traced is not None)

        def size_of(term: Term) -> Size:
            if isinstance(term, int):
                return Size.of(term)
            if (follows := self.axes[term.name].follows) is None:
                return Size.of(symbols[term.name]) * term.factor
            return follows.substitute(lambda s: size_of(Multiple(s.name))) * term.factor

        inputs = {
            name: None if terms is None else tuple(Dim(size_of(term)) for term in terms)
            for name, terms in self.inputs.items()
        }
        pinned = {axis.pin: Multiple(name) for name, axis in self.axes.items() if axis.pin}

        def demand(term: Term | None) -> Size | None:
            term = pinned.get(term, term) if isinstance(term, int) else term
            known = isinstance(term, int) or (term is not None and term.name in self.axes)
            return size_of(term) if known and term is not None else None

        outputs = {name: tuple(map(demand, terms)) for name, terms in self.outputs.items()}
        return Binding(symbols, inputs, symbols.get(self.batch or ""), outputs)


@dataclass(frozen=True)
class Binding:
    """A request in the terms of the analysis."""

    symbols: Mapping[str, Symbol]
    inputs: Mapping[str, tuple[Dim, ...] | None]
    batch: Symbol | None
    outputs: Mapping[str, tuple[Size | None, ...]]

    def at(self, sizes: Mapping[str, int]) -> dict[Symbol, int]:
        return {symbol: sizes.get(name, symbol.traced) for name, symbol in self.symbols.items()}

    def rebound(self, size: Size) -> Size:
        """A size from another binding of the same axes, in the symbols of this one."""
        own = self.symbols
        return size.substitute(lambda s: Size.of(own[s.name]) if s.name in own else None)

    def shapes(self, sizes: Mapping[str, int]) -> dict[str, tuple[int, ...] | None]:
        values = self.at(sizes)
        return {
            name: None if shape is None else tuple(int(d.size.evaluate(values)) for d in shape)
            for name, shape in self.inputs.items()
        }
