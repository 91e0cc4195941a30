"""Which axes a repair is about: those that the file declares, and those that were asked for."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from onnxfix._analysis.dims import Dim
from onnxfix._analysis.sizes import Kind, Size, Source, Symbol
from onnxfix._analysis.trace import Shape
from onnxfix._errors import InputError
from onnxfix._findings import listed
from onnxfix._options import Multiple, Options, ShapeSpec, parse_dim, unknown
from onnxfix._passes.annotate import dims_of
from onnxfix._report import Dims

Term = int | Multiple
ANONYMOUS = (None, "", "?", "None", "-1", "*")


@dataclass(frozen=True)
class FreeAxis:
    """An axis that is to take other sizes than the traced one."""

    declared: bool  # whether the file already calls it dynamic
    traced: int | None = None
    pin: int | None = None  # the size at which it is to be fixed again
    stand_in: int = 0  # a size at which the model should run, where `traced` is unknown
    follows: Size | None = None  # the other axes, where the graph ties it to them

    @property
    def size(self) -> int:
        return self.traced or self.stand_in


@dataclass(frozen=True)
class Request:
    """The shape that each input is to accept."""

    inputs: Mapping[str, tuple[Term, ...] | None]
    axes: Mapping[str, FreeAxis] = field(default_factory=dict)
    batch: str | None = None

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
        return Request(inputs, axes, None if self.batch in sizes else self.batch)

    @property
    def independent(self) -> dict[str, FreeAxis]:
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
            source = Source(value, position, divisor=term.factor)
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
        return Binding(symbols, inputs, symbols.get(self.batch or ""))


@dataclass(frozen=True)
class Binding:
    """A request in the terms of the analysis."""

    symbols: Mapping[str, Symbol]
    inputs: Mapping[str, Shape | None]
    batch: Symbol | None

    def at(self, sizes: Mapping[str, int]) -> dict[Symbol, int]:
        return {symbol: sizes.get(name, symbol.traced) for name, symbol in self.symbols.items()}

    def shapes(self, sizes: Mapping[str, int]) -> dict[str, tuple[int, ...] | None]:
        values = self.at(sizes)
        return {
            name: None if shape is None else tuple(int(d.size.evaluate(values)) for d in shape)
            for name, shape in self.inputs.items()
        }


def real_inputs(model: ir.Model) -> list[ir.Value]:
    return [value for value in model.graph.inputs if not value.is_initializer()]


def read_request(model: ir.Model, options: Options) -> Request:
    values = {value.name or "": value for value in real_inputs(model)}
    for name in options.shapes:
        if name not in values:
            raise InputError(unknown("input", name, values))
    axes: dict[str, FreeAxis] = {}
    inputs: dict[str, tuple[Term, ...] | None] = {}
    for name, value in values.items():
        have = dims_of(value)
        wanted = _wanted(name, have, options.shapes.get(name, {}))
        if have is None and name in options.shapes:
            have = tuple(None if isinstance(t, Multiple) else t for t in wanted.values())
        terms: list[Term] = []
        for position, dim in enumerate(have or ()):
            terms.append(_term(axes, terms, name, dim, wanted.get(position)))
        inputs[name] = None if have is None else tuple(terms)
    request = Request(inputs, axes)
    request = _with_traced(request, options)
    return replace(request, batch=_batch(request, options.batch))


def _wanted(name: str, have: Dims | None, spec: ShapeSpec) -> dict[int, Term]:
    if isinstance(spec, Mapping):
        rank = len(have or ())
        for position in spec:
            if not isinstance(position, int) or not -rank <= position < rank:
                raise InputError(f"input {name!r} has {rank} axes, so it has no axis {position!r}")
        return {position % rank: parse_dim(dim) for position, dim in spec.items()}
    if isinstance(spec, str) or not isinstance(spec, Collection):
        raise InputError(f"the shape of {name!r} must be a list of dims, or a dict by axis")
    if have is not None and len(spec) != len(have):
        shown = listed("?" if dim is None else dim for dim in have)
        raise InputError(f"input {name!r} is {shown}: it takes {len(have)} dims, not {len(spec)}")
    return dict(enumerate(map(parse_dim, spec)))


def _declared(dim: str | None, fallback: str) -> Multiple:
    if dim is None or dim in ANONYMOUS:
        return Multiple(fallback)
    try:
        parsed = parse_dim(dim)
    except InputError:
        return Multiple(dim)
    return parsed if isinstance(parsed, Multiple) and str(parsed) == dim else Multiple(dim)


def _term(
    axes: dict[str, FreeAxis],
    earlier: list[Term],
    name: str,
    have: int | str | None,
    want: Term | None,
) -> Term:
    """One dim of the request, from what the file says and what was asked. It adds to `axes`."""
    spot, place = f"{name}[{len(earlier)}]", f"{name}_{len(earlier)}"
    if isinstance(have, int):
        if want is None or want == have:
            return have
        if isinstance(want, int):  # inputs that are re-fixed alike share an axis
            new = FreeAxis(False, have, want)
            alike = (n for n, axis in axes.items() if axis == new and Multiple(n) not in earlier)
            term = Multiple(next(alike, spot))
        elif have % want.factor or not have:
            raise InputError(f"{want} cannot stand for a size of {have}, which {spot} has")
        else:
            term, new = want, FreeAxis(False, have // want.factor)
    else:
        term = want if isinstance(want, Multiple) else _declared(have, place)
        if isinstance(want, int) and want % term.factor:
            raise InputError(f"{spot} is declared as {term}, so it cannot be {want}")
        new = FreeAxis(True, pin=want // term.factor if isinstance(want, int) else None)
    old = axes.get(term.name, new)
    for a, b in ((old.traced, new.traced), (old.pin, new.pin)):
        if a and b and a != b:
            raise InputError(f"{term.name!r} stands for two sizes, {a} and {b}; use two names")
    axes[term.name] = FreeAxis(
        old.declared and new.declared, old.traced or new.traced, old.pin or new.pin
    )
    return term


def _with_traced(request: Request, options: Options) -> Request:
    for name in (*options.traced, *options.ranges):
        if name not in request.axes and (name != "batch" or request.axes or name in options.traced):
            raise InputError(unknown("free axis", name, request.axes))
    for name, size in options.traced.items():
        if request.axes[name].traced not in (None, size):
            raise InputError(
                f"the file shows that {name!r} was traced at {request.axes[name].traced}"
            )
    return request.with_axes(traced=options.traced)


def _batch(request: Request, given: str | None) -> str | None:
    if given is not None:
        if given != "none" and given not in request.axes and (given != "batch" or request.axes):
            raise InputError(unknown("free axis", given, request.axes))
        return given if given in request.axes else None
    leading = [terms[0] for terms in request.inputs.values() if terms]
    names = [name for name in request.axes if "batch" in name.lower()]
    names += [term.name for term in leading if isinstance(term, Multiple) and term.factor == 1]
    names += [name for name, axis in request.axes.items() if axis.pin and axis.traced == 1]
    return next(iter(names), None)
