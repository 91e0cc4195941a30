"""What an operator rule sees of its node, and the table of rules."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix._analysis.dims import Dim
from onnxfix._analysis.sizes import Kind, Size, Source, Symbol
from onnxfix._analysis.trace import Across, Indexing, Lane, Operand, Origin, Shape, Tensor, Trace
from onnxfix._findings import Choices

MAX_ENTRIES = 64  # a longer tensor is not a list of sizes


class UnderivableError(Exception):
    """The rule lacks something that it needs, so the outputs' shapes stay unknown."""


class Site:
    """One node under analysis."""

    def __init__(self, trace: Trace, node: ir.Node, walk: Callable[[ir.Graph], None]) -> None:
        self.trace, self.node, self.walk = trace, node, walk
        self.solver = trace.solver
        self.opset: int = trace.model.opset_imports.get(node.domain, 1)
        self.repairing = trace.reading.choices is not None
        self.lanes: list[Lane] = []
        self._opened = 0
        origins = (trace.tensors[v].origin for v in node.inputs if v is not None)
        self.origin = max(origins, default=Origin.CONSTANT)
        self.results = [Tensor(origin=self.origin) for _ in node.outputs]

    @property
    def choices(self) -> Choices:
        assert self.trace.reading.choices is not None
        return self.trace.reading.choices

    def has(self, index: int) -> bool:
        return index < len(self.node.inputs) and self.node.inputs[index] is not None

    def present(self) -> list[int]:
        return [index for index in range(len(self.node.inputs)) if self.has(index)]

    def tensor(self, index: int) -> Tensor:
        value = self.node.inputs[index] if self.has(index) else None
        if value is None:
            raise UnderivableError
        return self.trace.tensors[value]

    def attr(self, name: str, default: Any = None) -> Any:
        attribute = self.node.attributes.get(name)
        return default if attribute is None else attribute.value

    def shape(self, index: int) -> Shape:
        """The shape of an input. In a repair, each use of a constant has open axes of its own."""
        tensor, use = self.tensor(index), (self.node, index)
        if tensor.shape is None:
            raise UnderivableError
        shape = tensor.shape
        if self.repairing and tensor.stored is not None and shape:
            if use not in self.trace.constants:
                self.trace.constants[use] = tuple(self.open(dim.traced) for dim in shape)
            shape = self.trace.constants[use]
        return tuple(map(self.solver.resolve, shape))

    def weights(self, index: int) -> Shape:
        """The shape of an input that cannot grow if it is a constant."""
        if self.tensor(index).origin is not Origin.CONSTANT:
            return self.shape(index)
        return tuple(self.fix(dim) if dim.size.has(Kind.OPEN) else dim for dim in self.shape(index))

    def axis(self, axis: int, rank: int) -> int:
        if not -rank <= axis < rank:
            raise UnderivableError
        return axis % rank

    def ints(self, index: int, attribute: str = "") -> list[int] | None:
        """A list of plain numbers, from an input or an attribute. None when both are absent."""
        if not self.has(index):
            found = self.attr(attribute)
            return None if found is None else np.ravel(found).tolist()
        numbers = [size.number for size in self.entries(index)]
        if None in numbers:
            raise UnderivableError
        return [n for n in numbers if n is not None]

    def entries(self, index: int, attribute: str = "") -> list[Size]:
        """The elements of an input that lists sizes, or of the attribute that it replaced."""
        if not self.has(index) and (found := self.attr(attribute)) is not None:
            return [Size.of(n) for n in np.ravel(found)]
        tensor, value = self.tensor(index), self.node.inputs[index]
        if tensor.sizes is None and tensor.value is not None:
            return [Size.of(n) for n in tensor.value.ravel()]
        if tensor.sizes is None:
            if tensor.shape is None or any(d.size.has(Kind.FREE, Kind.DATA) for d in tensor.shape):
                raise UnderivableError
            shape = [dim.traced for dim in tensor.shape]
            if np.prod(shape) > MAX_ENTRIES:
                raise UnderivableError
            unknowns = [self.unknown().size for _ in np.ndindex(*shape)]
            tensor.sizes = np.array(unknowns, object).reshape(shape)
        assert value is not None and value.name
        for position, size in enumerate(tensor.sizes.flat):
            if (symbol := size.symbol) and symbol.kind is not Kind.OPEN and not symbol.source:
                symbol.source = Source(value.name, position, of_shape=False)
        return [self.solver.size(size) for size in tensor.sizes.flat]

    def open(self, traced: int, *, unit: bool = False) -> Dim:
        """A number that may be a baked size. A 1 counts only with `unit`, for it broadcasts."""
        if not self.repairing or traced < (1 if unit else 2):
            return Dim.of(traced)
        place = (self.node, self._opened, traced)
        self._opened += 1
        if place in self.trace.foreseen:
            return self.trace.foreseen[place]
        symbol = Symbol(str(traced), Kind.OPEN, traced)
        self.trace.opens[symbol] = place
        return Dim.of(symbol)

    def hinges_on(self, dim: Dim) -> None:
        """The rule decides by whether `dim` is free, which may only turn out further on."""
        if dim.size.has(Kind.OPEN):
            self.trace.premature += [s for s in dim.size.symbols if s.kind is Kind.OPEN]

    def unknown(self, traced: int | None = None) -> Dim:
        """A size that cannot be derived."""
        kind = Kind.DATA if traced is None else Kind.OPAQUE
        return Dim.of(Symbol("?", kind, 2 if traced is None else traced))

    def later(self, rank: int, default: Callable[[], None], after: Dim | None = None) -> None:
        """Settle something once every consumer has had its say, and `after` is settled.

        Low ranks go first.
        """
        if self.repairing:
            self.trace.defaults.append((rank, default, after))

    def equal(self, a: Dim, b: Dim | Size | int) -> Dim:
        return self.solver.unify(a, Dim.of(b), self.node)

    def fix(self, dim: Dim) -> Dim:
        """Keep an open axis at its traced size. One that is not open becomes a condition."""
        return self.equal(dim, dim.traced) if self.repairing else dim

    def fitting(self, unknown: Dim, options: dict[str, Size]) -> dict[str, Size]:
        """The options for `unknown` that solve the equations waiting for it, or else all."""
        size = self.solver.size(unknown.size)
        symbols = [symbol for symbol in size.symbols if symbol.kind is Kind.OPEN]
        line = size.linear_in(symbols[0]) if len(symbols) == 1 else None
        if line is None:
            return options

        def fits(option: Size) -> bool:
            value = {symbols[0]: (option - line[1]) // line[0]}
            gaps = (gap.substitute(value.get) for gap in self.solver.pending(symbols[0]))
            return all(gap == 0 or gap.has(Kind.OPEN) for gap in gaps)

        return {name: option for name, option in options.items() if fits(option)} or options

    def at_least(self, size: Size, bound: Size | int) -> None:
        self.solver.require(size, Size.of(bound), False, self.node)

    def across(self, dims: Iterable[Dim], how: str = "other") -> None:
        self.trace.across += [Across(self.node, dim, how) for dim in dims if not dim.static]

    def indexes(self, index: int, dim: Dim, component: int | None = None) -> None:
        self.trace.indexings.append(Indexing(self.node, index, dim, component))

    def operand(
        self,
        index: int,
        held: Sequence[Size],
        wanted: Sequence[Size],
        means: Sequence[Size] | None = None,
        attribute: tuple[str, int] | None = None,
    ) -> None:
        """Record what an input that lists sizes should hold."""
        self.trace.operands[self.node, index] = Operand(
            self.node,
            index,
            list(held),
            list(wanted),
            list(held if means is None else means),
            None if self.has(index) else attribute,
        )

    def lane(self, *members: tuple[int, int], broadcasts: Iterable[int] = ()) -> Lane:
        """Declare that these (input, axis) pairs are one axis, and that its indices never mix."""
        shapes = [self.shape(index) for index, _ in members]
        inputs = {i: self.axis(a, len(s)) for (i, a), s in zip(members, shapes, strict=True)}
        dims = [shape[axis] for shape, axis in zip(shapes, inputs.values(), strict=True)]
        may_be_one = frozenset(broadcasts)
        full = {
            i: d for i, d in zip(inputs, dims, strict=True) if d.size != 1 or i not in may_be_one
        }
        dim, *others = full.values() or dims
        for other in others:
            dim = self.equal(dim, other)
        if dim.size != 1:
            inputs = {index: inputs[index] for index in full}
        self.lanes.append(Lane(dim, inputs, may_be_one))
        return self.lanes[-1]

    def along(self, index: int, skip: Iterable[int] = ()) -> list[Lane | Dim]:
        """A lane for each axis of an input, and the plain axis for those in `skip`."""
        shape, skipped = self.shape(index), set(skip)
        return [d if a in skipped else self.lane((index, a)) for a, d in enumerate(shape)]

    def output(self, axes: Iterable[Lane | Dim | Size | int], index: int = 0) -> Tensor:
        """Give an output its shape. Absent optional outputs are ignored."""
        dims = []
        for position, axis in enumerate(axes):
            if isinstance(axis, Lane):
                axis.outputs[index] = position
            dims.append(axis.dim if isinstance(axis, Lane) else Dim.of(axis))
        result = self.results[index] if index < len(self.results) else Tensor()
        result.shape = tuple(dims)
        return result


Rule = Callable[[Site], None]
RULES: dict[tuple[str, str], Rule] = {}


def rule(*op_types: str, domain: str = "") -> Callable[[Rule], Rule]:
    """Register the rule for some operators. Each argument may list several, with spaces."""

    def register(function: Rule) -> Rule:
        RULES.update({(domain, op): function for names in op_types for op in names.split()})
        return function

    return register
