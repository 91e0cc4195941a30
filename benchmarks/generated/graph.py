"""An ONNX graph whose constants and attributes are functions of the sizes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .choices import Choices, Unfit
from .dims import BATCH, Dim, Sizes, shape_at

MAX_ELEMENTS = 100_000
MAX_RANK = 6
SMALL_SIZES = (2, 4, 3, 1, 6, 8, 4, 2)
LENGTHS = (4, 6, 8, 3, 2, 5, 12, 4, 8, 7, 16, 1)


def largest(name: str, traced: int) -> int:
    """The largest size at which an axis is ever tried."""
    return 7 if name == BATCH else traced + 9


@dataclass(frozen=True)
class Tensor:
    name: str
    dims: tuple[Dim, ...]

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def batch_axis(self) -> int:
        """The axis that has the batch among its factors."""
        return next(axis for axis, dim in enumerate(self.dims) if dim.batched)

    @property
    def inner_axes(self) -> list[int]:
        """The axes along which an operation keeps the rows apart."""
        return [axis for axis, dim in enumerate(self.dims) if not dim.batched]

    @property
    def free_axes(self) -> list[int]:
        return [axis for axis in self.inner_axes if not self.dims[axis].fixed]

    @property
    def fixed_axes(self) -> list[int]:
        return [axis for axis, dim in enumerate(self.dims) if dim.fixed]

    def resized(self, axis: int, *dims: int | Dim) -> list[int | Dim]:
        """The shape with one axis replaced by none, one or several."""
        return [*self.dims[:axis], *dims, *self.dims[axis + 1 :]]


@dataclass(frozen=True)
class Constant:
    label: str
    value: Callable[[Sizes], np.ndarray]


@dataclass(frozen=True)
class Input:
    tensor: Tensor
    # Integer inputs take values in range(bound); the others are float32.
    bound: int | None = None
    # Its real values are far larger than unit noise, and only they get past a threshold.
    loud: bool = False


@dataclass(frozen=True)
class Node:
    op: str
    inputs: tuple[Tensor | Constant | None, ...]
    outputs: tuple[Tensor, ...]
    attributes: dict[str, Any]

    def __str__(self) -> str:
        arguments = [
            x.name if isinstance(x, Tensor) else x.label if x else "_" for x in self.inputs
        ]
        arguments += [f"{k}={v}" for k, v in self.attributes.items() if k != "value"]
        results = ", ".join(f"{x.name}{list(x.dims)}" for x in self.outputs)
        return f"{results} = {self.op}({', '.join(arguments)})"


Operand = Tensor | Constant | np.ndarray | Sequence[int | Dim] | Dim | int | float | None


def _operand(x: Operand) -> Tensor | Constant | None:
    if x is None or isinstance(x, Tensor | Constant):
        return x
    if isinstance(x, np.ndarray):
        small = x.size <= 8 and x.dtype != np.float32
        return Constant(str(x.tolist()) if small else f"stored{list(x.shape)}", lambda _: x)
    if isinstance(x, float):
        return Constant(f"{x:g}", lambda _: np.array(x, np.float32))
    if isinstance(x, int | Dim):
        return Constant(str(x), lambda sizes: np.array(Dim.of(x).at(sizes), np.int64))
    return Constant(str(list(x)), lambda sizes: np.array(shape_at(x, sizes), np.int64))


def folded(
    label: str, dims: Sequence[int | Dim], formula: Callable[..., Any], dtype: type = np.float32
) -> Constant:
    """A constant that the exporter computed as `formula(*dims)`."""
    return Constant(
        f"{label}{list(dims)}", lambda sizes: np.array(formula(*shape_at(dims, sizes)), dtype)
    )


class Graph:
    """A program being drawn."""

    def __init__(self, choose: Choices, opset: int, batch: int) -> None:
        self.choose = choose
        self.opset = opset
        self.traced = {BATCH: batch}
        self.inputs: list[Input] = []
        self.nodes: list[Node] = []
        self.conditions: list[Callable[[Sizes], bool]] = []
        # The result of each step so far, for skip connections and further outputs.
        self.history: list[Tensor] = []
        self.random = np.random.default_rng(choose.below(1000))

    def attempt(self, step: Callable[[Graph, Tensor], Tensor]) -> Tensor | None:
        """Apply a step to the latest tensor, or leave no trace of it."""
        marks = [(log, len(log)) for log in (self.inputs, self.nodes, self.conditions)]
        traced = dict(self.traced)
        try:
            return step(self, self.history[-1])
        except Unfit:
            for log, length in marks:
                del log[length:]
            self.traced = traced
            return None

    def require(self, dim: Dim, holds: Callable[[int], bool]) -> None:
        """Limit the program to the sizes at which `holds(dim)`."""
        if not holds(dim.at(self.traced)):
            raise Unfit
        if not dim.fixed:
            self.conditions.append(lambda sizes: holds(dim.at(sizes)))

    def since(self, opset: int) -> None:
        if self.opset < opset:
            raise Unfit

    def size(self, usual: Sequence[int] = SMALL_SIZES) -> int:
        """A number that is often equal, by chance, to a traced size."""
        if self.choose.one_in(4):
            return self.choose.pick([n for n in self.traced.values() if n > 1] or usual)
        return self.choose.pick(usual)

    def new_axis(self, name: str) -> Dim:
        if name in self.traced or len(self.traced) == 3:
            raise Unfit
        self.traced[name] = self.size(LENGTHS)
        return Dim.named(name)

    def new_input(
        self, dims: Sequence[int | Dim], bound: int | None = None, loud: bool = False
    ) -> Tensor:
        tensor = self._tensor(f"x{len(self.inputs) or ''}", dims)
        if len(self.inputs) == 4 or not all(d.fixed or str(d) in self.traced for d in tensor.dims):
            raise Unfit
        self.inputs.append(Input(tensor, bound, loud))
        return tensor

    def weight(self, *shape: int | Dim, fan_in: int = 1) -> np.ndarray:
        values = self.random.standard_normal([int(n) for n in shape]) / math.sqrt(fan_in)
        return np.asarray(values, np.float32)

    def op(
        self, op: str, inputs: Sequence[Operand], dims: Sequence[int | Dim], **attributes: Any
    ) -> Tensor:
        return self.multi_op(op, inputs, [dims], **attributes)[0]

    def multi_op(
        self,
        op: str,
        inputs: Sequence[Operand],
        shapes: Sequence[Sequence[int | Dim]],
        **attributes: Any,
    ) -> tuple[Tensor, ...]:
        stem = f"t{len(self.nodes)}"
        outputs = tuple(
            self._tensor(f"{stem}_{i}" if i else stem, dims) for i, dims in enumerate(shapes)
        )
        self.nodes.append(Node(op, tuple(map(_operand, inputs)), outputs, attributes))
        return outputs

    def _tensor(self, name: str, shape: Sequence[int | Dim]) -> Tensor:
        dims = tuple(Dim.of(dim) for dim in shape)
        for dim in dims:
            self.require(dim, lambda n: n >= 1)
        top = {axis: largest(axis, n) for axis, n in self.traced.items()}
        if len(dims) > MAX_RANK or math.prod(shape_at(dims, top)) > MAX_ELEMENTS:
            raise Unfit
        return Tensor(name, dims)
