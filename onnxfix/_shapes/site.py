"""What an operator rule sees of its node."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix._shapes.analysis import (
    Across,
    How,
    Indexing,
    Lane,
    Origin,
    Shape,
    ShapeAnalysis,
    SizeOperand,
    Tensor,
)
from onnxfix._shapes.from_exports import Observation
from onnxfix._shapes.guesses import Choices
from onnxfix._sizes.algebra import Kind, Size, SizeSource, Symbol
from onnxfix._sizes.dims import Dim
from onnxfix._sizes.fitting import Series

MAX_ENTRIES = 64  # a longer tensor is not a list of sizes


@dataclass(frozen=True)
class Setting:
    """An operand whose values decide the result's shape, as the scales of a Resize do."""

    operand: int
    untouched: Collection[int] = ()  # the axes of the result that no such values change


class UnderivableError(Exception):
    """The rule lacks something that it needs, so the outputs' shapes stay unknown."""

    def __init__(self, setting: Setting | None = None) -> None:
        self.setting = setting  # if it is the values of that operand that it lacks


class Turn(enum.IntEnum):
    """The order in which sizes that no consumer settled take their defaults."""

    TARGETS = 0  # what a Resize, a Pad or a sampling grid is to reach
    SPLITS = 1  # the pieces into which a Reshape cuts an axis
    CUTS = 2  # the points of a Slice or a Split
    COPIES = 3  # the counts of an Expand or a Tile


Place = tuple[ir.Node, int, int]  # of a maybe-baked size: its node, its rank there, its number


@dataclass
class Unknowns:
    """The maybe-baked sizes of one walk through a model."""

    prior_solutions: dict[Place, Dim] = field(default_factory=dict)  # from an earlier walk
    places: dict[Symbol, Place] = field(default_factory=dict)
    defaults: list[tuple[Turn, Callable[[], None], Dim | None]] = field(default_factory=list)
    decided_early: list[Symbol] = field(default_factory=list)  # see `Site.hinges_on`
    observations: list[Observation] = field(default_factory=list)


class Site:
    """One node under analysis."""

    def __init__(
        self,
        analysis: ShapeAnalysis,
        unknowns: Unknowns,
        node: ir.Node,
        walk: Callable[[ir.Graph], None],
    ) -> None:
        self.analysis, self.unknowns, self.node, self.walk = analysis, unknowns, node, walk
        self.assumed_attributes: dict[str, Any] = {}  # as a pass is going to write them
        self.solver = analysis.solver
        self.opset: int = analysis.model.opset_imports.get(node.domain, 1)
        self.repairing = analysis.reading.choices is not None
        self.lanes: list[Lane] = []
        self._opened = 0
        origins = (analysis.tensors[v].origin for v in node.inputs if v is not None)
        self.origin = max(origins, default=Origin.CONSTANT)
        self.results = [Tensor(origin=self.origin) for _ in node.outputs]

    @property
    def choices(self) -> Choices:
        assert self.analysis.reading.choices is not None
        return self.analysis.reading.choices

    def has(self, index: int) -> bool:
        return index < len(self.node.inputs) and self.node.inputs[index] is not None

    def present(self) -> list[int]:
        return [index for index in range(len(self.node.inputs)) if self.has(index)]

    def tensor(self, index: int) -> Tensor:
        value = self.node.inputs[index] if self.has(index) else None
        if value is None:
            raise UnderivableError
        return self.analysis.tensors[value]

    def attr(self, name: str, default: Any = None) -> Any:
        if name in self.assumed_attributes:
            return self.assumed_attributes[name]
        attribute = self.node.attributes.get(name)
        return default if attribute is None else attribute.value

    def shape(self, index: int) -> Shape:
        """The shape of an input. In a repair, each use of a constant may grow by itself.

        A mask stored as `[12, 12]` has two maybe-baked axes, which an Add then ties to `seq`.
        """
        tensor, use = self.tensor(index), (self.node, index)
        if tensor.shape is None:
            raise UnderivableError
        shape = tensor.shape
        if self.repairing and tensor.stored is not None and shape:
            if use not in self.analysis.constants:
                self.analysis.constants[use] = tuple(self.maybe_baked(dim.traced) for dim in shape)
                traced = [dim.traced for dim in shape]
                elsewhere = self.analysis.others.constant_axes(*use, traced)
                for dim, series in zip(self.analysis.constants[use], elsewhere, strict=False):
                    if 1 not in series.values:  # an exporter may leave that to broadcasting
                        self.observe(dim.size, series)
            shape = self.analysis.constants[use]
        return tuple(map(self.solver.resolve, shape))

    def weights(self, index: int) -> Shape:
        """The shape of an input that cannot grow if it is a constant, such as a Conv's kernel."""
        if self.tensor(index).origin is not Origin.CONSTANT:
            return self.shape(index)
        return tuple(
            self.fix(dim) if dim.size.has(Kind.MAYBE_BAKED) else dim for dim in self.shape(index)
        )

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
            raise UnderivableError(Setting(index))
        return [n for n in numbers if n is not None]

    def entries(self, index: int, attribute: str = "") -> list[Size]:
        """The elements of an input that lists sizes, or of the attribute that it replaced.

        For `Concat(Shape(x)[:1], [-1])` these are `[batch, -1]`. An element that depends on the
        data becomes a symbol of its own.
        """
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
            if (
                (symbol := size.symbol)
                and symbol.kind is not Kind.MAYBE_BAKED
                and not symbol.source
            ):
                symbol.source = SizeSource(value.name, position, of_shape=False)
        return [self.solver.size(size) for size in tensor.sizes.flat]

    def maybe_baked(self, traced: int, *, unit: bool = False) -> Dim:
        """A number that may be a baked size. A 1 counts only with `unit`, for it broadcasts.

        `Resize(x, sizes=[1, 3, 64])` gives `maybe_baked(64)` as its last axis. If a later Add
        equates that with `width`, the 64 was baked; if nothing does, it stays 64. In a literal
        reading it is 64 from the start.
        """
        if not self.repairing or traced < (1 if unit else 2):
            return Dim.of(traced)
        place = (self.node, self._opened, traced)
        self._opened += 1
        if place in self.unknowns.prior_solutions:
            return self.unknowns.prior_solutions[place]
        symbol = Symbol(str(traced), Kind.MAYBE_BAKED, traced)
        self.unknowns.places[symbol] = place
        return Dim.of(symbol)

    def elsewhere(self, index: int, attribute: str = "") -> list[Series]:
        """Each entry of a constant list of sizes in the other exports, if there are any."""
        if not (self.repairing and self.analysis.others):
            return []
        numbers = [size.number for size in self.entries(index, attribute)]
        known = [number for number in numbers if number is not None]
        found = self.analysis.others.entries(self.node, index, attribute, known)
        return found if known == numbers else []

    def lengths_elsewhere(self, axis: int, like: Series) -> Series | None:
        """The length of an axis of input 0, in the exports that `like` is from."""
        traced = [dim.traced for dim in self.shape(0)]
        found = self.analysis.others.axes(self.node.inputs[0], traced)
        return found[axis] if found and found[axis].points == like.points else None

    def observe(self, size: Size, series: Series, near: Size | None = None) -> None:
        """Record the values that a size has in the other exports."""
        if size.has(Kind.MAYBE_BAKED):
            self.unknowns.observations.append(Observation(self.node, size, series, near))

    def moving(self, series: Series, near: Size | None) -> Size:
        """A number that is known to be baked, since it differs among the exports."""
        traced = series.values[0]
        size = self.maybe_baked(max(traced, 1), unit=True).size + min(traced - 1, 0)
        self.observe(size, series, near)
        return size

    def hinges_on(self, dim: Dim) -> None:
        """The rule decides by whether `dim` is free, which may only turn out further on.

        A pool with a kernel of 12 is global if its input of 12 is `seq`. Where that input is a
        maybe-baked 12 that a later node ties to `seq`, the model is walked again, knowing it.
        """
        if dim.size.has(Kind.MAYBE_BAKED):
            self.unknowns.decided_early += [
                s for s in dim.size.symbols if s.kind is Kind.MAYBE_BAKED
            ]

    def unknown(self, traced: int | None = None) -> Dim:
        """A size that cannot be derived."""
        kind = Kind.DATA if traced is None else Kind.OPAQUE
        return Dim.of(Symbol("?", kind, 2 if traced is None else traced))

    def later(self, turn: Turn, default: Callable[[], None], after: Dim | None = None) -> None:
        """Settle something once every consumer has had its say, and `after` is settled.

        `op.later(Turn.TARGETS, lambda: op.fix(length), after=dim)` keeps `length` at its number,
        and does so only after the walk, when whatever else could tie it to an axis has been seen.
        """
        if self.repairing:
            self.unknowns.defaults.append((turn, default, after))

    def equal(self, a: Dim, b: Dim | Size | int) -> Dim:
        return self.solver.unify(a, Dim.of(b), self.node)

    def fix(self, dim: Dim) -> Dim:
        """Keep an axis at its traced size.

        A maybe-baked 64 becomes 64. A free `width` gives the condition `width == 64`, which ends
        in a refusal at this node.
        """
        return self.equal(dim, dim.traced) if self.repairing else dim

    def fitting(self, unknown: Dim, options: dict[str, Size]) -> dict[str, Size]:
        """The options for `unknown` that solve the equations waiting for it, or else all.

        A cut at 6 of 12 may be `{"start": 6, "share": seq//2}`. If the solver holds that the cut,
        halved, must be `seq//4`, only "share" is left, and there is nothing to ask.
        """
        size = self.solver.size(unknown.size)
        symbols = [symbol for symbol in size.symbols if symbol.kind is Kind.MAYBE_BAKED]
        line = size.linear_in(symbols[0]) if len(symbols) == 1 else None
        if line is None:
            return options

        def fits(option: Size) -> bool:
            value = {symbols[0]: (option - line[1]) // line[0]}
            gaps = (gap.substitute(value.get) for gap in self.solver.pending(symbols[0]))
            return all(gap == 0 or gap.has(Kind.MAYBE_BAKED) for gap in gaps)

        return {name: option for name, option in options.items() if fits(option)} or options

    def at_least(self, size: Size, bound: Size | int) -> None:
        self.solver.require(size, Size.of(bound), False, self.node)

    def note(self, fact: object) -> None:
        self.analysis.note(self.node, fact)

    def across(self, dims: Iterable[Dim], how: How = How.OTHER) -> None:
        self.analysis.across += [Across(self.node, dim, how) for dim in dims if not dim.static]

    def indexes(self, index: int, dim: Dim, component: int | None = None) -> None:
        self.analysis.indexings.append(Indexing(self.node, index, dim, component))

    def operand(
        self,
        index: int,
        stored: Sequence[Size],
        required: Sequence[Size],
        resolved: Sequence[Size] | None = None,
        attribute: tuple[str, int] | None = None,
    ) -> None:
        """Record what an input that lists sizes holds, and what it should hold.

        For `Reshape(x[batch,2,3], [1, -1])`, `stored` is `[1, -1]`, `required` is `[batch, 6]` and
        `resolved` is `[1, 6*batch]`. `attribute=("pads", 11)` says that before opset 11 the list
        is the attribute `pads`.
        """
        self.analysis.operands[self.node, index] = SizeOperand(
            self.node,
            index,
            list(stored),
            list(required),
            list(stored if resolved is None else resolved),
            None if self.has(index) else attribute,
        )

    def lane(self, *members: tuple[int, int], broadcasts: Iterable[int] = ()) -> Lane:
        """Declare that these (input, axis) pairs are one axis, and that its indices never mix.

        `op.lane((0, 0), (1, 0), broadcasts=[1])` equates the first axes of inputs 0 and 1, unless
        that of input 1 has size 1. Given to `op.output`, the lane is where a batch can run.
        """
        shapes = [self.shape(index) for index, _ in members]
        inputs = {i: self.axis(a, len(s)) for (i, a), s in zip(members, shapes, strict=True)}
        dims = [shape[axis] for shape, axis in zip(shapes, inputs.values(), strict=True)]
        may_be_one = frozenset(broadcasts)
        if may_be_one and max(dim.traced for dim in dims) > 1:  # a 1 that is broadcast stays one
            loose = (d.traced == 1 and d.size.has(Kind.MAYBE_BAKED) for d in dims)
            dims = [self.fix(d) if fixes else d for d, fixes in zip(dims, loose, strict=True)]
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
