"""What a shape rule notes about its node besides the shapes.

A pass keeps the facts that it notes for itself in its own module.
"""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from onnxfix._sizes.algebra import Size
from onnxfix._sizes.dims import Dim


@dataclass(frozen=True)
class Unruled:
    """No rule derived the node's shapes. `error` is what its rule raised by mistake, if it did."""

    error: Exception | None = None


@dataclass(frozen=True)
class Unenforced:
    """The runtime runs the node where the equations of its rule fail, and it answers wrongly."""


@dataclass(frozen=True)
class Stepped:
    """A Loop with a fixed count reads an axis whose traced size is unknown, up to `end`."""

    length: Size
    end: int


@dataclass(frozen=True)
class TakenBranch:
    """The branch that an If takes at every size."""

    graph: ir.Graph


@dataclass(frozen=True)
class TripCount:
    """A Loop runs a constant number of times, which each of the operands `bounds` holds."""

    trips: Dim
    bounds: list[tuple[ir.Node, int]]


@dataclass(frozen=True)
class Lengths:
    """Input `index` holds the length of each row along `dim`."""

    index: int
    dim: Dim


@dataclass(frozen=True)
class TableCut:
    """A Slice takes `length` of the `rows` of a stored table, at export from row `first` on."""

    length: Size
    rows: int
    axis: int
    first: int


@dataclass(frozen=True)
class EvenSplit:
    """A Split into equal pieces undoes a Concat of `parts` that were equal at export."""

    parts: tuple[Dim, ...]


@dataclass(frozen=True)
class SqueezedAxes:
    """The axes that a Squeeze which names none drops at the traced size."""

    axes: list[int]


@dataclass(frozen=True)
class FullLengths:
    """Constant operands of a fused attention say that each of its `rows` is `total` long."""

    total: Dim
    rows: Dim
    offsets: dict[int, int]  # by operand, what it holds less `total`
    by_row: list[int]  # the operands with an element for each row


@dataclass(frozen=True)
class EndsThenStarts:
    """Input `index` of a fused attention has a number for each row, and then another for each."""

    index: int


@dataclass(frozen=True)
class ByDistance:
    """The constant that a product takes is a table by distance, and no layer's weights."""


@dataclass(frozen=True)
class Shifted:
    """A node moves scores that have `distances` for each of its `queries`."""

    queries: Dim
    distances: Dim


@dataclass(frozen=True)
class ZeroEnds:
    """A Pad puts zeros on both sides of a table by distance."""
