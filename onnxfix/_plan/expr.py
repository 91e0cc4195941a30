"""Edits, written as expressions so that they can be applied to any copy of a model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix._analysis.sizes import Size
from onnxfix._findings import Finding, key, label


@dataclass(frozen=True)
class Ref:
    """A value of the model."""

    name: str


@dataclass(frozen=True)
class Result:
    """An output of the edited node itself."""

    index: int = 0


@dataclass(frozen=True)
class Sizes:
    """An int64 vector of sizes, or a single one as a scalar."""

    items: tuple[Size, ...]
    scalar: bool = False


@dataclass(frozen=True)
class Const:
    """A constant. It is held as bytes so that equal ones are shared."""

    data: bytes = field(repr=False)
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def array(self) -> np.ndarray:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


@dataclass(frozen=True)
class Call:
    """An operator of the default domain. `axes` is an attribute here, whatever the opset."""

    op_type: str
    args: tuple[Expr, ...]
    attributes: tuple[tuple[str, Any], ...] = ()
    name: str = ""


Expr = Ref | Result | Sizes | Const | Call


def call(op_type: str, *args: Expr, **attributes: Any) -> Call:
    frozen = ((k, tuple(v) if isinstance(v, list) else v) for k, v in attributes.items())
    return Call(op_type, args, tuple(frozen))


def const(values: Any, dtype: Any = None) -> Const:
    array = np.asarray(values, dtype)
    return Const(array.tobytes(), array.dtype, array.shape)


def ref(value: ir.Value | None) -> Ref:
    assert value is not None and value.name
    return Ref(value.name)


def sizes(items: Iterable[Size | int]) -> Sizes:
    return Sizes(tuple(map(Size.of, items)))


def scalar(size: Size | int, dtype: Any = np.int64) -> Expr:
    return cast(Sizes((Size.of(size),), scalar=True), np.int64, dtype)


def cast(expr: Expr, source: Any, target: Any) -> Expr:
    if np.dtype(source) == np.dtype(target):
        return expr
    return call("Cast", expr, to=int(ir.DataType.from_numpy(np.dtype(target))))


def reshape(expr: Expr, shape: Iterable[Size | int]) -> Expr:
    return call("Reshape", expr, sizes(shape))


def arange(size: Size, axis: int = 0, rank: int = 1) -> Expr:
    """0, 1, ..., size - 1 along one axis of a tensor that has `rank` axes."""
    counted = call("Range", scalar(0), scalar(size), scalar(1))
    others = [a for a in range(rank) if a != axis]
    return call("Unsqueeze", counted, axes=others) if others else counted


def descend(expr: Expr) -> Iterator[Expr]:
    yield expr
    for arg in expr.args if isinstance(expr, Call) else ():
        yield from descend(arg)


@dataclass
class Edit:
    """Changes to one node. An operand or attribute that is set to None is removed."""

    operands: dict[int, Expr | None] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)
    op_type: str | None = None
    results: dict[int, Expr] = field(default_factory=dict)


# A graph output: the node and attribute that hold the graph ("" for the main one), and a position.
Port = tuple[str, str, int]


@dataclass
class Repair:
    """The edits of one pass, by node key, and the findings that they mend."""

    name: str
    edits: dict[str, Edit] = field(default_factory=dict)
    outputs: dict[Port, Expr] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    opset: int = 0  # the least in which the edited nodes can be written

    def __bool__(self) -> bool:
        return bool(self.edits or self.outputs)

    def edit(self, node: ir.Node) -> Edit:
        return self.edits.setdefault(key(node), Edit())

    def found(
        self, code: str, node: ir.Node, message: str, before: object = None, after: object = None
    ) -> None:
        shown = [None if text is None else str(text) for text in (before, after)]
        self.findings.append(Finding(code, label(node), "fixed", message, shown[0], shown[1]))

    def expressions(self) -> Iterator[Expr]:
        roots = list(self.outputs.values())
        for edit in self.edits.values():
            roots += [e for e in (*edit.operands.values(), *edit.results.values()) if e is not None]
        for root in roots:
            yield from descend(root)
