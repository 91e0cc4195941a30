"""What a number may stand for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfix._rewrite.expr import Expr, call, cast, const, reshape, scalar
from onnxfix._shapes.analysis import Origin, ShapeAnalysis
from onnxfix._sizes.algebra import Size
from onnxfix._sizes.fitting import At

ONE = Size.of(1)


@dataclass(frozen=True)
class Form:
    """`factor * (top / bottom) ** power`, and whether a match is taken without asking."""

    top: Size
    bottom: Size
    sure: bool
    power: float = 1
    factor: float = 1

    @property
    def traced(self) -> float:
        return self.value({})

    def value(self, at: At) -> float:
        bottom = self.bottom.evaluate(at)
        return float(self.factor * (self.top.evaluate(at) / bottom if bottom else 0) ** self.power)

    def inverse(self) -> Form:
        return Form(self.bottom, self.top, self.sure, self.power, 1 / self.factor)

    def __str__(self) -> str:
        text = str(self.top) if self.bottom == 1 else f"({self.top})/({self.bottom})"
        text = text if self.power == 1 else f"sqrt({text})"
        return text if self.factor == 1 else f"{self.factor:g}*({text})"

    def expr(self, dtype: np.dtype) -> Expr:
        if self.bottom == 1 and self.power == self.factor == 1:
            return scalar(self.top, dtype)
        work = np.promote_types(dtype, np.float32)
        value = call("Div", scalar(self.top, work), scalar(self.bottom, work))
        value = value if self.power == 1 else call("Sqrt", value)
        value = value if self.factor == 1 else call("Mul", value, const(self.factor, work))
        return cast(value, work, dtype)

    def fits(self, number: np.generic) -> bool:
        return bool(number != 1) and self.gives(number, {})

    def gives(self, number: np.generic, at: At) -> bool:
        slack = 2e-3 if number.dtype == np.float16 else 1e-6
        return math.isclose(self.value(at), float(number), rel_tol=slack)


# One form for a constant whose elements are equal, or else one for each. None keeps the element.
Forms = Sequence[Form | None]


@dataclass(frozen=True)
class Match:
    """Operand `index` of `node` equals each of `readings` at the traced size.

    Where it is `common` for healthy models to look the same, an open question is no refusal.
    """

    node: ir.Node
    index: int
    array: np.ndarray
    readings: Sequence[Forms]
    common: bool = False
    needs_answer: bool = False  # though common, it is a refusal in this model
    certain: bool = False  # other exports have shown the one reading

    def name(self, reading: Forms) -> str:
        pairs = zip(reading, self.array.flat, strict=False)
        return ";".join(f"{number:g}" if form is None else str(form) for form, number in pairs)

    def expr(self, reading: Forms) -> Expr:
        array = self.array
        pairs = zip(reading, array.flat, strict=False)
        items = [
            const(number) if form is None else form.expr(array.dtype) for form, number in pairs
        ]
        if len(items) > 1:
            joined = call("Concat", *(call("Unsqueeze", item, axes=[0]) for item in items), axis=0)
            return joined if array.ndim == 1 else reshape(joined, array.shape)
        return call("Unsqueeze", items[0], axes=list(range(array.ndim))) if array.ndim else items[0]


def constant(analysis: ShapeAnalysis, node: ir.Node, index: int) -> np.ndarray | None:
    """The operand, if it is a known constant of numbers."""
    value = node.inputs[index]
    tensor = analysis.tensors[value] if value is not None else None
    array = tensor.value if tensor and tensor.origin is Origin.CONSTANT else None
    return array if array is not None and array.size and array.dtype.kind != "b" else None


def is_uniform(array: np.ndarray) -> bool:
    return bool((array == array.flat[0]).all())
