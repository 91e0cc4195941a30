"""New nodes, written as expressions so that they can be added to any copy of a model."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix._sizes.algebra import Size


@dataclass(frozen=True)
class Ref:
    """A value of the model."""

    name: str


@dataclass(frozen=True)
class OwnOutput:
    """An output of the edited node itself."""

    index: int = 0


@dataclass(frozen=True)
class SizeVector:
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


Expr = Ref | OwnOutput | SizeVector | Const | Call


def call(op_type: str, *args: Expr, **attributes: Any) -> Call:
    frozen = ((k, tuple(v) if isinstance(v, list) else v) for k, v in attributes.items())
    return Call(op_type, args, tuple(frozen))


def const(values: Any, dtype: Any = None) -> Const:
    array = np.asarray(values, dtype)
    return Const(array.tobytes(), array.dtype, array.shape)


def ref(value: ir.Value | None) -> Ref:
    assert value is not None and value.name
    return Ref(value.name)


def sizes(items: Iterable[Size | int]) -> SizeVector:
    return SizeVector(tuple(map(Size.of, items)))


def scalar(size: Size | int, dtype: Any = np.int64) -> Expr:
    return cast(SizeVector((Size.of(size),), scalar=True), np.int64, dtype)


def cast(expr: Expr, source: Any, target: Any) -> Expr:
    if np.dtype(source) == np.dtype(target):
        return expr
    return call("Cast", expr, to=int(ir.DataType.from_numpy(np.dtype(target))))


def reshape(expr: Expr, shape: Iterable[Size | int]) -> Expr:
    target = sizes(shape)
    return call("Reshape", expr, target, **taking_zeros(target.items))


def taking_zeros(target: Collection[Size]) -> dict[str, int]:
    """The attributes of a Reshape to this shape. Without them a 0 means "as in the input"."""
    return {"allowzero": 1} if 0 in target else {}


def arange(size: Size, axis: int = 0, rank: int = 1) -> Expr:
    """0, 1, ..., size - 1 along one axis of a tensor that has `rank` axes."""
    counted = call("Range", scalar(0), scalar(size), scalar(1))
    others = [a for a in range(rank) if a != axis]
    return call("Unsqueeze", counted, axes=others) if others else counted


def descend(expr: Expr) -> Iterator[Expr]:
    yield expr
    if isinstance(expr, Call):
        for arg in expr.args:
            yield from descend(arg)
