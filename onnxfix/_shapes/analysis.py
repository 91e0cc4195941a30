"""What the analysis knows about a graph."""

from __future__ import annotations

import enum
import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from onnxfix._shapes.guesses import Choices, axes_of
from onnxfix._shapes.others import Counterpart, Others
from onnxfix._shapes.request import Binding
from onnxfix._sizes.algebra import Kind, Size, Symbol
from onnxfix._sizes.dims import Dim
from onnxfix._sizes.solver import Solver

Shape = tuple[Dim, ...]
Fact = TypeVar("Fact")


class Origin(enum.IntEnum):
    """What a tensor's values depend on, least first."""

    CONSTANT = 0
    SHAPES = 1
    DATA = 2


@dataclass
class Tensor:
    """One value of the graph."""

    shape: Shape | None = None
    origin: Origin = Origin.DATA
    stored: ir.TensorProtocol | None = None  # set for a constant that the file holds as such
    value: np.ndarray | None = None  # at the traced sizes, where it is small and known
    sizes: np.ndarray | None = None  # the elements as Size objects, where they vary
    ratios: tuple[np.ndarray, np.ndarray] | None = None  # Sizes, if it is their quotient as floats
    peak: Size | None = None  # the largest element of a range
    counts: Dim | None = None  # set for a loop counter: one more than its last count
    element: Shape | None = None  # of a sequence
    among: Dim | None = None  # set for the positions that ArgMax or TopK found along an axis


@dataclass
class Lane:
    """An axis along which an operator treats each index alone, so it can carry a batch."""

    dim: Dim
    inputs: dict[int, int]
    broadcasts: frozenset[int] = frozenset()  # the inputs that may have size 1 along it
    entry: tuple[int, int] | None = None  # the (input, element) that spells out its size
    outputs: dict[int, int] = field(default_factory=dict)


@dataclass
class SizeOperand:
    """An input that lists sizes: what it holds, and what it should hold."""

    node: ir.Node
    index: int
    stored: list[Size]
    required: list[Size]
    resolved: list[Size]  # `stored` with 0, -1 and clamping spelt out
    attribute: tuple[str, int] | None = None  # its name, and the opset that made it an input


@dataclass
class Indexing:
    """Input `index` of `node` holds positions along `dim`."""

    node: ir.Node
    index: int
    dim: Dim
    component: int | None = None  # of the last axis, for GatherND and ScatterND


class How(enum.Enum):
    """What an operator does across an axis."""

    SUM = enum.auto()
    MEAN = enum.auto()
    EXTREME = enum.auto()  # a maximum or a minimum
    DOT = enum.auto()  # a matrix product contracts it
    POSITION = enum.auto()  # the result counts or picks along it, as CumSum and ArgMax do
    WINDOW = enum.auto()  # neighbours meet, as in a convolution
    CUT = enum.auto()  # some elements are taken, and none meet
    CHANNELS = enum.auto()  # each index has weights of its own, and none meet
    OTHER = enum.auto()


@dataclass
class Across:
    """`node` works across the elements along `dim`."""

    node: ir.Node
    dim: Dim
    how: How


@dataclass(frozen=True)
class Reading:
    """How to read a model."""

    binding: Binding
    # None takes every number in the file literally. With choices, each number that could be a
    # baked size is an unknown, and the analysis says what it should be.
    choices: Choices | None = None
    observed: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # in the runtime
    overruled: Collection[str] = ()  # the nodes at which the runtime has proved a rule wrong
    exports: Sequence[Counterpart] = ()

    @property
    def inputs(self) -> Mapping[str, Shape | None]:
        return self.binding.inputs

    @property
    def batch(self) -> Size | None:
        return None if self.binding.batch is None else Size.of(self.binding.batch)

    def holds_batch(self, size: Size) -> bool:
        return self.batch is not None and bool(size.atoms & self.batch.atoms)


@dataclass
class ShapeAnalysis:
    """The result of following sizes through a model."""

    model: ir.Model
    reading: Reading
    solver: Solver = field(default_factory=Solver)
    nodes: list[ir.Node] = field(default_factory=list)  # bodies come before the node they are in
    tensors: dict[ir.Value, Tensor] = field(default_factory=dict)
    lanes: dict[ir.Node, list[Lane]] = field(default_factory=dict)
    operands: dict[tuple[ir.Node, int], SizeOperand] = field(default_factory=dict)
    constants: dict[tuple[ir.Node, int], Shape] = field(default_factory=dict)
    indexings: list[Indexing] = field(default_factory=list)
    across: list[Across] = field(default_factory=list)
    _facts: dict[type, dict[ir.Node, Any]] = field(default_factory=dict)
    _shared: dict[type, Any] = field(default_factory=dict)
    _seen: dict[int, dict[Size, None]] = field(default_factory=dict)

    @functools.cached_property
    def others(self) -> Others:
        return Others(self.reading.binding, self.reading.exports)

    def shape(self, value: ir.Value | None) -> Shape | None:
        shape = self.tensors[value].shape if value in self.tensors else None
        return None if shape is None else tuple(map(self.solver.resolve, shape))

    def sizes(self, value: ir.Value | None) -> tuple[Size, ...] | None:
        shape = self.shape(value)
        return None if shape is None else tuple(dim.size for dim in shape)

    def used_shape(self, node: ir.Node, index: int) -> Shape | None:
        """The shape of an operand, which for a constant may differ from use to use."""
        if (shape := self.constants.get((node, index))) is not None:
            return tuple(map(self.solver.resolve, shape))
        return self.shape(node.inputs[index])

    def operand(self, node: ir.Node, index: int) -> Tensor:
        value = node.inputs[index]
        assert value is not None
        return self.tensors[value]

    def axes_at(self, node: ir.Node) -> frozenset[str]:
        """Return the input axes that the shapes around a node depend on."""
        shapes = [self.used_shape(node, index) for index in range(len(node.inputs))]
        shapes += map(self.shape, node.outputs)
        return axes_of(dim.size for shape in shapes if shape for dim in shape)

    def facts(self, kind: type[Fact]) -> dict[ir.Node, Fact]:
        """The facts of one class, by the node that they are about."""
        return self._facts.setdefault(kind, {})

    def shared(self, kind: type[Fact]) -> Fact:
        """The one object of a class that the rules of several nodes fill together."""
        if kind not in self._shared:
            self._shared[kind] = kind()
        return self._shared[kind]

    def note(self, node: ir.Node, fact: object) -> None:
        self.facts(type(fact))[node] = fact

    def ints(self, node: ir.Node, index: int, attribute: str) -> list[int]:
        """Return a list that is an operand in newer opsets and an attribute in older ones."""
        found = self.operand(node, index).value if any(node.inputs[index : index + 1]) else None
        stated = node.attributes[attribute].value if attribute in node.attributes else []
        return np.ravel(stated if found is None else found).tolist()

    def output_demands(self) -> Iterator[tuple[ir.Value, int, Size]]:
        """Each axis of an output that the file or the user gives in terms of the inputs' axes."""
        for value in self.model.graph.outputs:
            wanted = self.reading.binding.outputs.get(value.name or "", ())
            if len(wanted) == len(self.shape(value) or ()):
                yield from ((value, a, size) for a, size in enumerate(wanted) if size is not None)

    def is_fixed(self, number: int) -> bool:
        """Whether data has a fixed axis of this size, which may be where such a number is from."""
        data = (v for v, tensor in self.tensors.items() if tensor.origin is Origin.DATA)
        return any(number in (self.sizes(value) or ()) for value in data)

    def is_lone_block(self, node: ir.Node, symbol: Symbol) -> bool:
        """Whether a Reshape puts a 1 before an axis, as cutting it into a single block would."""

        def follows_one(value: ir.Value | None) -> bool:
            shape = self.sizes(value) or ()
            is_mask = len(shape) == 4 and shape[1] == shape[2] == 1
            pairs = itertools.pairwise(shape)
            return not is_mask and any(a == 1 and symbol in b.atoms for a, b in pairs)

        return (
            node.op_type == "Reshape"
            and follows_one(node.outputs[0])
            and not follows_one(node.inputs[0])
        )

    def see(self, dim: Dim) -> None:
        """Remember a size that depends on the inputs, as a candidate for baked numbers."""
        if dim.static or not all(s.kind is Kind.FREE and s.recorded for s in dim.size.symbols):
            return
        self._seen.setdefault(dim.traced, {})[dim.size] = None
        self.solver.remember(dim)

    def sizes_seen(self) -> list[Size]:
        """The sizes in the graph that depend on the inputs, the simplest first."""
        sizes = (size for group in self._seen.values() for size in group)
        return sorted(sizes, key=lambda size: (not size.symbol, len(size.atoms), len(size.terms)))

    def candidates(self, traced: int) -> list[Size]:
        """The sizes in the graph, the batch aside, that were `traced` at export."""
        batch = self.reading.batch.symbols if self.reading.batch is not None else ()
        return [s for s in self._seen.get(traced, ()) if not s.atoms.intersection(batch)]
