"""Tensor operations, spelled as an exporter spells them in the graph's opset."""

from collections.abc import Sequence

import numpy as np
from onnx import numpy_helper

from .dims import ONE, Dim, shape_at
from .graph import Constant, Graph, Operand, Tensor

END = 2**63 - 1


def unary(g: Graph, op: str, x: Tensor) -> Tensor:
    return g.op(op, [x], x.dims)


def apply(g: Graph, op: str, x: Tensor, other: Operand) -> Tensor:
    """An elementwise operation whose second operand broadcasts to the first."""
    swap = op in ("Add", "Mul") and g.choose.one_in(4)
    return g.op(op, [other, x] if swap else [x, other], x.dims)


def view(g: Graph, x: Tensor, dims: Sequence[int | Dim]) -> Tensor:
    target = list(dims)
    if g.choose.one_in(3):
        target[g.choose.below(len(target))] = -1
    return g.op("Reshape", [x, target], dims)


def permute(g: Graph, x: Tensor, order: Sequence[int]) -> Tensor:
    if list(order) == list(range(x.rank)):
        return x
    return g.op("Transpose", [x], [x.dims[axis] for axis in order], perm=list(order))


def move(g: Graph, x: Tensor, source: int, destination: int) -> Tensor:
    order = [axis for axis in range(x.rank) if axis != source]
    order.insert(destination % x.rank, source)
    return permute(g, x, order)


def regroup(g: Graph, x: Tensor, groups: Sequence[Sequence[int]]) -> Tensor:
    """One axis for each group of axes; an empty group gives an axis of size 1."""
    dims = tuple(Dim.of(*(x.dims[axis] for axis in group)) for group in groups)
    x = permute(g, x, [axis for group in groups for axis in group])
    return x if x.dims == dims else view(g, x, dims)


def spelled(g: Graph, x: Tensor, axis: int) -> int:
    """An axis number, sometimes counted from the end."""
    return axis - x.rank if g.opset >= 11 and g.choose.one_in(3) else axis


def unsqueeze(g: Graph, x: Tensor, axis: int) -> Tensor:
    dims = [*x.dims[:axis], ONE, *x.dims[axis:]]
    if g.opset < 13:
        return g.op("Unsqueeze", [x], dims, axes=[axis])
    return g.op("Unsqueeze", [x, [axis]], dims)


def squeeze(g: Graph, x: Tensor, axis: int) -> Tensor:
    axes = [spelled(g, x, axis)]
    if g.opset < 13:
        return g.op("Squeeze", [x], x.resized(axis), axes=axes)
    return g.op("Squeeze", [x, axes], x.resized(axis))


def narrow(
    g: Graph, x: Tensor, axis: int, start: int | Dim, end: int | Dim, size: int | Dim, step: int = 1
) -> Tensor:
    dims = x.resized(axis, size)
    if g.opset < 10 and step == 1:
        return g.op("Slice", [x], dims, starts=[start], ends=[end], axes=[axis])
    g.since(10)
    return g.op("Slice", [x, [start], [end], [spelled(g, x, axis)], [step]], dims)


def select(g: Graph, x: Tensor, axis: int, index: int | Dim) -> Tensor:
    if index == -1:
        g.since(11)
    return g.op("Gather", [x, index], x.resized(axis), axis=axis)


def split(g: Graph, x: Tensor, axis: int, parts: Sequence[int | Dim]) -> tuple[Tensor, ...]:
    shapes = [x.resized(axis, part) for part in parts]
    if g.opset < 13:
        return g.multi_op("Split", [x], shapes, axis=axis, split=list(parts))
    if g.opset >= 18 and len(set(parts)) == 1 and g.choose.one_in(2):
        return g.multi_op("Split", [x], shapes, axis=axis, num_outputs=len(parts))
    return g.multi_op("Split", [x, parts], shapes, axis=spelled(g, x, axis))


def concat(g: Graph, a: Tensor, b: Tensor, axis: int) -> Tensor:
    first, second = a.dims[axis], b.dims[axis]
    size = Dim.of(2, first) if first == second else first + second
    return g.op("Concat", [a, b], a.resized(axis, size), axis=spelled(g, a, axis))


def pad(
    g: Graph, x: Tensor, axis: int, before: int, after: int | Dim, size: Dim, mode: str = "constant"
) -> Tensor:
    pads: list[int | Dim] = [0] * (2 * x.rank)
    pads[axis], pads[x.rank + axis] = before, after
    if g.opset < 11:
        return g.op("Pad", [x], x.resized(axis, size), pads=pads, mode=mode)
    return g.op("Pad", [x, pads], x.resized(axis, size), mode=mode)


def reduce(g: Graph, op: str, x: Tensor, axes: Sequence[int], keep: bool) -> Tensor:
    dims = [ONE if a in axes else d for a, d in enumerate(x.dims) if keep or a not in axes]
    numbers = [spelled(g, x, axis) for axis in axes]
    if g.opset < (13 if op == "ReduceSum" else 18):
        return g.op(op, [x], dims, axes=numbers, keepdims=int(keep))
    return g.op(op, [x, numbers], dims, keepdims=int(keep))


def softmax(g: Graph, x: Tensor, axis: int, op: str = "Softmax") -> Tensor:
    if g.opset >= 13 or axis == x.rank - 1:
        return g.op(op, [x], x.dims, axis=spelled(g, x, axis))
    x = move(g, x, axis, -1)
    return move(g, g.op(op, [x], x.dims, axis=x.rank - 1), x.rank - 1, axis)


def expand(g: Graph, x: Operand, dims: Sequence[int | Dim]) -> Tensor:
    return g.op("Expand", [x, dims], dims)


def stored(g: Graph, constant: Constant, dims: Sequence[int | Dim]) -> Tensor:
    """A constant as a tensor that other operations can take."""
    return g.op("Constant", [], dims, value=constant)


def broadcast(g: Graph, values: np.ndarray, dims: Sequence[int | Dim]) -> Tensor:
    """`values.expand(dims)`, left in the graph or folded."""
    if not g.choose.one_in(2):
        return expand(g, values, dims)
    copies = Constant("copies", lambda sizes: np.broadcast_to(values, shape_at(dims, sizes)))
    return stored(g, copies, dims)


def full(g: Graph, dims: Sequence[int | Dim], value: float) -> Tensor:
    fill = np.array([value], np.float32)
    if g.choose.one_in(2):
        return broadcast(g, fill, dims)
    return g.op("ConstantOfShape", [dims], dims, value=numpy_helper.from_array(fill))


def arange(g: Graph, dim: Dim) -> Tensor:
    if g.opset >= 11 and not g.choose.one_in(2):
        return g.op("Range", [0, dim, 1], [dim])
    return stored(g, Constant("arange", lambda s: np.arange(dim.at(s), dtype=np.int64)), [dim])


def inner_axis(g: Graph, x: Tensor) -> int:
    """An axis without the batch, more often a free one."""
    return g.choose.pick(x.inner_axes + x.free_axes)


def along(x: Tensor, *axes: int) -> list[Dim]:
    """The shortest shape that broadcasts to `x` and varies along these axes."""
    return [x.dims[a] if a in axes else ONE for a in range(min(axes), x.rank)]
