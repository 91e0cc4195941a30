"""Operators of PyTorch and TensorFlow, written in standard ones.

Each function takes the operands and attributes as the framework does. A node with any other
argument matches none of them, and is refused.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix._families import family
from onnxfix._rewrite.emit import FIRST_OPSET
from onnxfix._rewrite.expr import Call, Expr, const, ref
from onnxfix._rewrite.expr import call as _call
from onnxfix._schemas import history

# These mean the same in every framework, under ONNX's name or one of `ALIASES`.
SAME_UNARY = family("""Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Identity
    IsInf IsNaN Log Neg Not Reciprocal Relu Round Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Tan
    Tanh Selu Mish HardSwish BitwiseNot Det""")
SAME_BINARY = family("""Mul Pow Equal Less Greater LessOrEqual GreaterOrEqual And Or Xor
    BitwiseAnd BitwiseOr BitwiseXor""")
ALIASES = {
    "Identity": "stopgradient snapshot detach alias contiguous clone preventgradient",
    "Round": "rint",
    "Neg": "negative",
    "Sigmoid": "expit",
    "Not": "logicalnot",
    "And": "logicaland",
    "Or": "logicalor",
    "Xor": "logicalxor",
    "BitwiseNot": "invert",
    "BitwiseAnd": "bitand",
    "BitwiseOr": "bitor",
    "BitwiseXor": "bitxor",
    "Det": "matrixdeterminant linalgdet",
    "Equal": "eq",
    "Less": "lt",
    "Greater": "gt",
    "LessOrEqual": "le lessequal",
    "GreaterOrEqual": "ge greaterequal",
}
# Before these opsets, an operator had another meaning, or took no operand that is used here.
SINCE = FIRST_OPSET | {"Softmax": 13, "LogSoftmax": 13, "Equal": 11, "Clip": 11, "Greater": 9}


class NoEquivalentError(Exception):
    """With these arguments, the operator has no equivalent here."""


@dataclass(frozen=True)
class Argument:
    """An operand of the node that is replaced, with its element type if that is known."""

    value: ir.Value
    dtype: ir.DataType | None
    is_cast: bool = False  # from the type that `value` has

    @property
    def expr(self) -> Expr:
        plain = ref(self.value)
        return _call("Cast", plain, to=int(self.dtype or 0)) if self.is_cast else plain

    @property
    def is_whole(self) -> bool:
        return self.dtype is not None and not self.dtype.is_floating_point()

    def number(self, number: float) -> Expr:
        """Return a scalar of this operand's type. That of an integer operand stays a float."""
        if self.dtype is None:
            return _call("CastLike", const(number, np.float32), ref(self.value))
        is_float = self.dtype.is_floating_point() or number == int(number)
        return const(number, self.dtype.numpy() if is_float else np.float32)


def call(op_type: str, *args: Argument | Expr | None, **attributes: Any) -> Call:
    given = [arg.expr if isinstance(arg, Argument) else arg for arg in args]
    if any(arg is None for arg in given):
        raise NoEquivalentError
    return _call(op_type, *filter(None, given), **attributes)


def _real(build: Callable[..., Call]) -> Callable[..., Call]:
    """Return `build` for a function whose result is a float even for integers."""

    @functools.wraps(build)
    def on_floats(*operands: Argument, **attributes: Any) -> Call:
        if attributes or None in operands:
            raise NoEquivalentError
        cast = (Argument(x.value, ir.DataType.FLOAT, True) if x.is_whole else x for x in operands)
        return build(*cast)

    return on_floats


def _stored(argument: Any) -> Any:
    """Return an argument's number or list, whether it is an attribute or a constant operand."""
    if not isinstance(argument, Argument):
        return argument
    if (tensor := ir.convenience.get_const_tensor(argument.value)) is None:
        raise NoEquivalentError
    return tensor.numpy().tolist()


def _axis(argument: Any) -> int:
    if not isinstance(axis := _stored(argument), int):
        raise NoEquivalentError
    return axis


def _log1p(x: Argument) -> Call:
    """Scaling by `x / (u - 1)` takes back the rounding of `u = 1 + x`, which ruins a small x."""
    one = x.number(1)
    u = call("Add", x, one)
    exact = call("Mul", call("Log", u), call("Div", x, call("Sub", u, one)))
    is_small = call("Less", call("Abs", x), x.number(0.5))
    return call("Where", call("Equal", u, one), x, call("Where", is_small, exact, call("Log", u)))


def _expm1(x: Argument) -> Call:
    """`tanh(x/2) * (exp(x) + 1)` keeps the digits that `exp(x) - 1` loses near 0."""
    half = call("Tanh", call("Mul", x, x.number(0.5)))
    return call("Mul", half, call("Add", call("Exp", x), x.number(1)))


def _atan2(y: Argument, x: Argument) -> Call:
    zero = y.number(0)
    sign = call("Where", _is_negative(y), y.number(-1), y.number(1))
    angle = call("Where", call("Equal", y, zero), zero, call("Atan", call("Div", y, x)))
    half_turn = call("Mul", sign, y.number(math.pi))
    return call("Add", angle, call("Where", _is_negative(x), half_turn, zero))


def _is_negative(x: Argument) -> Call:
    """The reciprocal shows the sign of a zero too."""
    below = call("Less", x, x.number(0))
    return call("Or", below, call("Less", call("Reciprocal", x), x.number(0)))


def _log_sigmoid(x: Argument) -> Call:
    return call("Neg", call("Softplus", call("Neg", x)))


def _log_add_exp(a: Argument, b: Argument) -> Call:
    gap = call("Softplus", call("Neg", call("Abs", call("Sub", a, b))))
    return call(
        "Add", call("Max", a, b), call("Where", call("Equal", a, b), a.number(math.log(2)), gap)
    )


def _remainder(a: Argument, b: Argument) -> Call:
    """The result has the divisor's sign."""
    if a.is_whole and b.is_whole:
        return call("Mod", a, b)
    rest = call("Mod", a, b, fmod=1)
    is_opposed = call("Less", call("Mul", rest, call("Sign", b)), a.number(0))
    return call("Where", is_opposed, call("Add", rest, b), rest)


def _floor_divide(a: Argument, b: Argument) -> Call:
    if a.is_whole and b.is_whole:
        return call("Div", call("Sub", a, call("Mod", a, b)), b)
    return call("Floor", call("Div", a, b))


def _floor_divide_exactly(a: Argument, b: Argument) -> Call:
    """PyTorch takes the remainder off first, so that 1.0 // 0.1 is 9. TensorFlow gives 10."""
    quotient = call("Div", call("Sub", a, _remainder(a, b)), b)
    return quotient if a.is_whole and b.is_whole else call("Round", quotient)


def _erfc(x: Argument) -> Call:
    """From 2 on, `1 - erf(x)` has lost its digits, and a continued fraction takes over."""
    fraction = x.expr
    for k in range(16, 0, -1):
        fraction = call("Add", x, call("Div", x.number(k / 2), fraction))
    bell = call("Mul", call("Exp", call("Neg", _square(x))), x.number(math.pi**-0.5))
    near = call("Sub", x.number(1), call("Erf", x))
    return call("Where", call("Less", x, x.number(2)), near, call("Div", bell, fraction))


def _hypot(a: Argument, b: Argument) -> Call:
    """The larger operand is divided out, or its square might overflow."""
    larger = call("Max", call("Abs", a), call("Abs", b))
    squares = call("Add", _square(call("Div", a, larger)), _square(call("Div", b, larger)))
    length = call("Mul", larger, call("Sqrt", squares))
    return call("Where", call("Equal", larger, a.number(0)), larger, length)


def _scaled_sum(op_type: str) -> Callable[..., Call]:
    def build(a: Argument, b: Argument, alpha: Any = 1) -> Call:
        if not isinstance(factor := _stored(alpha), int | float):
            raise NoEquivalentError
        return call(op_type, a, b if factor == 1 else call("Mul", b, b.number(factor)))

    return build


def _product(a: Argument, b: Argument, adj_x: int = 0, adj_y: int = 0) -> Call:
    if not (adj_x or adj_y):
        return call("MatMul", a, b)
    equation = f"...{'ki' if adj_x else 'ik'},...{'jk' if adj_y else 'kj'}->...ij"
    return call("Einsum", a, b, equation=equation)


def _linear(x: Argument, weight: Argument, bias: Argument | None = None) -> Call:
    product = call("MatMul", x, call("Transpose", weight))
    return product if bias is None else call("Add", product, bias)


def _layer_norm(
    x: Argument,
    normalized_shape: Any = None,
    weight: Argument | None = None,
    bias: Argument | None = None,
    eps: Any = 1e-5,
    cudnn_enable: Any = None,
) -> Call:
    shape, epsilon = _stored(normalized_shape), _stored(eps)
    if not isinstance(shape, list) or not isinstance(epsilon, float):
        raise NoEquivalentError
    scale = weight or call("Expand", x.number(1), const(shape, np.int64))
    biases = [bias] if bias else []
    return call("LayerNormalization", x, scale, *biases, axis=-len(shape), epsilon=epsilon)


def _triangle(upper: int) -> Callable[..., Call]:
    def build(x: Argument, diagonal: Any = 0) -> Call:
        offset = diagonal if isinstance(diagonal, Argument) else const(_axis(diagonal), np.int64)
        return call("Trilu", x, offset, upper=upper)

    return build


def _square(x: Argument | Expr) -> Call:
    return call("Mul", x, x)


COMPOSED: dict[str, Callable[..., Call]] = {
    "rsqrt": lambda x: call("Reciprocal", call("Sqrt", x)),
    "square": _square,
    "squareddifference": lambda a, b: _square(call("Sub", a, b)),
    "add": _scaled_sum("Add"),
    "sub": _scaled_sum("Sub"),
    "erfc": _erfc,
    "log1p": _log1p,
    "expm1": _expm1,
    "exp2": lambda x: call("Pow", x.number(2), x),
    "log2": lambda x: call("Div", call("Log", x), x.number(math.log(2))),
    "log10": lambda x: call("Div", call("Log", x), x.number(math.log(10))),
    "logsigmoid": _log_sigmoid,
    "logaddexp": _log_add_exp,
    "atan2": _atan2,
    "hypot": _hypot,
    "deg2rad": lambda x: call("Mul", x, x.number(math.pi / 180)),
    "rad2deg": lambda x: call("Mul", x, x.number(180 / math.pi)),
    "trunc": lambda x: call("Mul", call("Sign", x), call("Floor", call("Abs", x))),
    "frac": lambda x: call("Mod", x, x.number(1), fmod=1),
    "signbit": _is_negative,
    "copysign": lambda a, b: call(
        "Where", _is_negative(b), call("Neg", call("Abs", a)), call("Abs", a)
    ),
    "relu6": lambda x: call("Clip", x, x.number(0), x.number(6)),
    "silu swish": lambda x: call("Mul", x, call("Sigmoid", x)),
    "isfinite": lambda x: call("Not", call("Or", call("IsNaN", x), call("IsInf", x))),
    "notequal ne": lambda a, b: call("Not", call("Equal", a, b)),
    "maximum": lambda a, b: call("Max", a, b),
    "minimum": lambda a, b: call("Min", a, b),
    "realdiv truedivide": lambda a, b: call("Div", a, b),
    "divnonan": lambda a, b: call(
        "Where", call("Equal", b, b.number(0)), b.number(0), call("Div", a, b)
    ),
    "floordiv": _floor_divide,
    "floordivide": _floor_divide_exactly,
    "floormod remainder": _remainder,
    "fmod truncatemod": lambda a, b: call("Mod", a, b, fmod=1),
    "addn": lambda *terms: call("Sum", *terms),
    "zeroslike": lambda x: call("Expand", x.number(0), call("Shape", x)),
    "oneslike": lambda x: call("Expand", x.number(1), call("Shape", x)),
    "broadcastto": lambda x, shape: call("Expand", x, shape),
    "selectv2 where": lambda test, a, b: call("Where", test, a, b),
    "matmul mm bmm batchmatmul": _product,
    "linear": _linear,
    "layernorm": _layer_norm,
    "triu": _triangle(upper=1),
    "tril": _triangle(upper=0),
    "softmax": lambda x, dim=-1: call("Softmax", x, axis=_axis(dim)),
    "logsoftmax": lambda x, dim=-1: call("LogSoftmax", x, axis=_axis(dim)),
}

REAL = ["rsqrt", "erfc", "log1p", "expm1", "exp2", "log2", "log10", "logsigmoid", "logaddexp"]
REAL += ["atan2", "hypot", "deg2rad", "rad2deg", "copysign", "realdiv truedivide"]
COMPOSED |= {name: _real(COMPOSED[name]) for name in REAL}


def _same(op_type: str) -> Callable[..., Call]:
    if op_type in SAME_UNARY:
        return lambda x: call(op_type, x)
    return lambda a, b: call(op_type, a, b)


_BY_NAME = {name: build for names, build in COMPOSED.items() for name in names.split()} | {
    name: _same(op_type)
    for op_type in (*SAME_UNARY, *SAME_BINARY)
    for name in (op_type.lower(), *ALIASES.get(op_type, "").split())
}


def find(name: str) -> Callable[..., Call] | None:
    """Return the equivalent of a name such as "aten::log_sigmoid", "arcsinh" or "AddV2"."""
    name = re.sub(r"__(and|or|xor)_", r"bit\1", name)  # Python's `&`, `|` and `^`
    plain = re.sub(r"^(aten::|special_)+|_", "", name.lower()).replace("arc", "a", 1)
    return _BY_NAME.get(plain) or _BY_NAME.get(re.sub(r"v\d$", "", plain))


def first_opset(op_type: str) -> int:
    return max(SINCE.get(op_type, 0), history("", op_type)[0].since)
