"""The contents of small tensors, since sizes travel in them from Shape to their consumers.

A tensor gets a `value`, as it is at the traced sizes, and `sizes` too where it varies.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix._families import VIEWS
from onnxfix._shapes.analysis import Origin, Tensor
from onnxfix._shapes.site import MAX_ENTRIES, Site, UnderivableError
from onnxfix._sizes.algebra import Kind, Size, ceil_div, maximum, minimum
from onnxfix._sizes.dims import Dim

MAX_INTEGERS = 1 << 20  # index tables are checked by value
MAX_FLOATS = 256
HUGE = 2**31 - 1  # exporters write this, or more, for "to the end"
OnSizes = Callable[..., Size | None] | None


def stored(tensor: ir.TensorProtocol) -> Tensor:
    """A constant that the file holds."""
    result = Tensor(tuple(map(Dim.of, tensor.shape.numpy())), Origin.CONSTANT, tensor)
    indices = tensor.dtype in (ir.DataType.INT64, ir.DataType.INT32)
    if tensor.size <= (MAX_INTEGERS if indices else MAX_FLOATS):
        array = np.asarray(tensor.numpy())
        result.value = array if array.dtype.kind in "biuf" else None
    return result


def set_sizes(result: Tensor, sizes: np.ndarray) -> None:
    if not any(size.has(Kind.DATA) or not -(2**63) <= size.traced < 2**63 for size in sizes.flat):
        result.value = np.array([s.traced for s in sizes.flat], np.int64).reshape(sizes.shape)
    if result.value is None or any(size.number is None for size in sizes.flat):
        result.sizes = sizes


def backward_end(end: int) -> int:
    """The runtime reads the largest int32 or int64 as "all the way" for a negative step too."""
    return -end if end in (2**31 - 1, 2**63 - 1) else end


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / b if a.dtype.kind == "f" else np.sign(a) * np.sign(b) * (abs(a) // abs(b))


def _compare(test: Callable[[int, int], bool]) -> Callable[[Size, Size], Size | None]:
    def compare(a: Size, b: Size) -> Size | None:
        # A size is never negative, though its formula can be where the model does not run.
        if (a - b).number is not None or any((s.number or 0) < 0 for s in (a, b)):
            return Size.of(test(a.traced, b.traced))
        signs = {0, 1} if (a - b).never_below(0) else {-1, 0, 1}
        signs = {1} if (a - b).never_below(1) else {-1} if (b - a).never_below(1) else signs
        answers = {test(sign, 0) for sign in signs}
        return Size.of(answers.pop()) if len(answers) == 1 else None

    return compare


def _same(size: Size) -> Size:
    return size


def _clip_operators(op: Site) -> tuple[Callable[..., Any], Callable[..., Size]]:
    """Clip on arrays and on sizes. Either of its bounds may be absent."""
    if op.attr("min") is not None or op.attr("max") is not None:
        raise UnderivableError

    def clip(low: Callable[..., Any], high: Callable[..., Any]) -> Callable[..., Any]:
        steps = [step for index, step in ((1, low), (2, high)) if op.has(index)]

        def apply(value: Any, *bounds: Any) -> Any:
            for step, bound in zip(steps, bounds, strict=True):
                value = step(value, bound)
            return value

        return apply

    return clip(np.maximum, np.minimum), clip(maximum, minimum)


# operator: (on arrays, on sizes)
_ELEMENTWISE: dict[str, tuple[Callable[..., Any], OnSizes]] = {
    "Add": (np.add, operator.add),
    "Sub": (np.subtract, operator.sub),
    "Mul": (np.multiply, operator.mul),
    "Div": (_divide, operator.floordiv),
    "Mod": (np.mod, operator.mod),
    "Neg": (np.negative, operator.neg),
    "Abs": (np.abs, lambda a: maximum(a, -a)),
    "Min": (lambda *a: functools.reduce(np.minimum, a), lambda *a: functools.reduce(minimum, a)),
    "Max": (lambda *a: functools.reduce(np.maximum, a), lambda *a: functools.reduce(maximum, a)),
    "Floor": (np.floor, _same),
    "Ceil": (np.ceil, _same),
    "Round": (np.round, _same),
    "Relu": (lambda a: np.maximum(a, 0), lambda a: maximum(a, 0)),
    "Sign": (np.sign, None),
    "Sqrt": (np.sqrt, None),
    "Reciprocal": (np.reciprocal, None),
    "Pow": (lambda a, b: np.float_power(a, b).astype(a.dtype), None),
    "Not": (np.logical_not, None),
    "And": (np.logical_and, None),
    "Or": (np.logical_or, None),
    "Xor": (np.logical_xor, None),
    "Equal": (np.equal, _compare(operator.eq)),
    "Less": (np.less, _compare(operator.lt)),
    "Greater": (np.greater, _compare(operator.gt)),
    "LessOrEqual": (np.less_equal, _compare(operator.le)),
    "GreaterOrEqual": (np.greater_equal, _compare(operator.ge)),
    "Where": (np.where, lambda c, a, b: None if c.number is None else a if c.number else b),
}
_VIEWS = ("Identity", *VIEWS)


def fold(op: Site) -> None:
    """Fill in the contents of the first output, where the inputs' contents are known."""
    if op.node.domain or not op.has(0) or (result := op.results[0]).shape is None:
        return
    _follow_ranges(op, result)
    if result.value is not None or result.sizes is not None or len(op.results) > 1:
        return
    tensors = [op.tensor(index) for index in op.present()]
    if all(t.value is None and t.sizes is None for t in tensors):
        return
    sizes = [op.solver.size(dim.size) for dim in result.shape]
    shape = tuple(size.traced for size in sizes)
    if any(size.has(Kind.FREE, Kind.OPAQUE, Kind.DATA) for size in sizes):
        return
    if math.prod(shape) <= MAX_INTEGERS:
        try:
            with np.errstate(all="ignore"):
                computes = op.node.op_type in (*_ELEMENTWISE, "Cast", "Clip")
                (_compute if computes else _move)(op, shape)
        except (UnderivableError, IndexError, ValueError, TypeError, OverflowError):
            # NumPy raises these on constants that the runtime rejects too.
            result.value = result.sizes = None


def _follow_ranges(op: Site, result: Tensor) -> None:
    kind, first = op.node.op_type, op.tensor(0)
    if kind in (*_VIEWS, "Cast", "Expand", "Tile", "Transpose"):
        result.peak, result.counts, result.among = first.peak, first.counts, first.among
    elif kind == "Add" and any(op.tensor(index).peak is not None for index in (0, 1)):
        ranged = int(first.peak is None)
        peak, other = op.tensor(ranged).peak, op.tensor(1 - ranged)
        if peak is not None and other.value is not None and other.value.size == 1:
            result.peak = peak + op.entries(1 - ranged)[0]


def _as_sizes(op: Site, index: int) -> np.ndarray:
    tensor = op.tensor(index)
    if tensor.shape is None or math.prod(d.traced for d in tensor.shape) > MAX_ENTRIES:
        raise UnderivableError
    if tensor.sizes is None and tensor.value is not None and np.any(tensor.value % 1):
        return np.array([op.unknown(0).size] * tensor.value.size).reshape(tensor.value.shape)
    return np.array(op.entries(index), object).reshape([dim.traced for dim in tensor.shape])


def _compute(op: Site, shape: tuple[int, ...]) -> None:
    """Apply an elementwise operator to its operands' traced values, and to their sizes."""
    result, tensors = op.results[0], [op.tensor(index) for index in op.present()]
    on_arrays, on_sizes = _operators(op)
    traced = None
    if all(t.value is not None for t in tensors):
        value = np.asarray(on_arrays(*(t.value for t in tensors)))
        traced = value if value.dtype.kind in "biuf" else None
    is_known = all(t.value is not None or t.sizes is not None for t in tensors)
    if is_known and any(t.sizes is not None for t in tensors):
        operands, on_sizes = _with_quotients(op, traced, on_sizes)
        sizes = np.empty(shape, object)
        for at in np.ndindex(shape):
            elements: list[Any] = [operand[at] for operand in operands]
            sizes[at] = _element(op, on_sizes, elements, None if traced is None else traced[at])
        set_sizes(result, sizes)
    result.value = traced


def _operators(op: Site) -> tuple[Callable[..., Any], OnSizes]:
    """Return the node's function on arrays, and the one on sizes if it has one."""
    if op.node.op_type == "Cast":
        dtype = ir.DataType(op.attr("to")).numpy()
        return (lambda a: a.astype(dtype)), None if dtype.kind == "b" else _same
    return _clip_operators(op) if op.node.op_type == "Clip" else _ELEMENTWISE[op.node.op_type]


def _with_quotients(
    op: Site, traced: np.ndarray | None, on_sizes: OnSizes
) -> tuple[Sequence[np.ndarray], OnSizes]:
    """Return the operands as sizes, and the function to apply to them.

    A division of floats is kept as a ratio, so that `Ceil(seq / 4.0)` can become `(seq+3)//4`.
    """
    result, kind, ratios = op.results[0], op.node.op_type, op.tensor(0).ratios
    operands = np.broadcast_arrays(*(_as_sizes(op, index) for index in op.present()))
    if kind == "Div" and (traced is None or traced.dtype.kind == "f"):
        plain = (t.value for t in map(op.tensor, (0, 1)) if t.sizes is None and t.value is not None)
        if not any(np.any(value % 1) for value in plain):
            result.ratios = operands[0], operands[1]
        return operands, Size.divide
    if ratios is None or kind not in ("Floor", "Ceil", "Cast") or on_sizes is None:
        return operands, on_sizes
    if kind == "Cast" and ir.DataType(op.attr("to")).numpy().kind == "f":
        result.ratios = ratios
        return operands, on_sizes
    return ratios, ceil_div if kind == "Ceil" else operator.floordiv


def _element(op: Site, on_sizes: OnSizes, elements: list[Size], traced: Any) -> Size:
    """Return one element of the result. It is unknown unless its formula gives the traced value."""
    if traced is not None and traced % 1 == 0 and all(e.number is not None for e in elements):
        return Size.of(traced)
    size = on_sizes(*elements) if on_sizes else None
    if size is None or (traced is not None and size.traced != traced):
        return op.unknown(None if traced is None else int(traced)).size
    return size


def _move(op: Site, shape: tuple[int, ...]) -> None:
    """Operators that pick or rearrange elements, and so work on numbers and on sizes alike."""
    kind, result = op.node.op_type, op.results[0]
    moved = op.present() if kind == "Concat" else [0]
    if any(op.tensor(i).sizes is not None for i in op.present() if i not in moved):
        if kind == "Gather" and (table := op.tensor(0).value) is not None and not table.any():
            result.value = np.zeros(shape, table.dtype)
        if kind not in (*_VIEWS, "Expand", "Tile"):
            return

    def apply(arrays: list[Any]) -> np.ndarray:
        first = arrays[0]
        if kind in _VIEWS:
            return first.reshape(shape)
        if kind == "Concat":
            return np.concatenate(arrays, op.attr("axis"))
        if kind == "Expand":
            return np.broadcast_to(first, shape)
        if kind == "Tile":
            return np.tile(first, [a // b for a, b in zip(shape, first.shape, strict=True)])
        if kind == "Transpose":
            return first.transpose(op.attr("perm"))
        if kind == "Gather" and (indices := op.tensor(1).value) is not None:
            return np.asarray(np.take(first, indices, op.attr("axis", 0)), first.dtype)
        if kind == "Slice":
            starts, ends = op.ints(1, "starts") or [], op.ints(2, "ends") or []
            axes, steps = op.ints(3, "axes") or range(len(ends)), op.ints(4) or [1] * len(ends)
            window = [slice(None)] * first.ndim
            for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
                window[axis] = slice(start, end if step > 0 else backward_end(end), step)
            return first[tuple(window)]
        if kind == "Pad" and op.attr("mode", "constant") == "constant" and op.present() == [0, 1]:
            before, after = np.reshape(op.ints(1) or [], (2, -1))
            zero = Size.of(0) if first.dtype == object else 0
            padded = np.full(shape, zero, first.dtype)
            if min(*before, *after) >= 0:
                padded[tuple(map(slice, before, before + first.shape))] = first
                return padded
        if kind in ("ReduceProd", "ReduceSum") and math.prod(shape) == 1 and first.ndim == 1:
            total = math.prod(first.flat) if kind == "ReduceProd" else sum(first.flat)
            return np.full(shape, total, first.dtype)
        raise UnderivableError

    tensors = [op.tensor(index) for index in moved]
    numbers = all(t.value is not None for t in tensors)
    floats = any(t.value is not None and t.value.dtype.kind == "f" for t in tensors)
    if any(t.sizes is not None for t in tensors) or (kind == "Concat" and not (numbers or floats)):
        set_sizes(result, apply([_as_sizes(op, index) for index in moved]))
    if numbers:
        result.value = apply([t.value for t in tensors])
