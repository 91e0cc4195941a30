"""Steps that use a constant computed from the sizes."""

import numpy as np
from onnx import TensorProto

from benchmarks.generated import ops
from benchmarks.generated.dims import ONE, Dim
from benchmarks.generated.graph import Graph, Tensor, folded

from .registry import step

TABLE_ROWS = 64


def _tokens_last(g: Graph, x: Tensor) -> Tensor:
    """`x` as [..., free length, fixed width]."""
    last = [g.choose.pick(x.free_axes), g.choose.pick(x.fixed_axes[::-1])]
    return ops.permute(g, x, [*(a for a in range(x.rank) if a not in last), *last])


def _angles(length: int, width: int) -> np.ndarray:
    return np.arange(length)[:, None] / 100.0 ** (np.arange(width) // 2 * 2 / width)


@step()
def add_full(g: Graph, x: Tensor) -> Tensor:
    return ops.apply(g, "Add", x, ops.full(g, x.dims, g.choose.pick([1.0, 0.0, 0.5])))


@step()
def concat_zeros(g: Graph, x: Tensor) -> Tensor:
    axis = ops.inner_axis(g, x)
    return ops.concat(g, ops.full(g, x.resized(axis, g.choose.pick([1, 2])), 0.0), x, axis)


@step(3)
def class_token(g: Graph, x: Tensor) -> Tensor:
    axis = ops.inner_axis(g, x)
    dims = [Dim.of(dim) for dim in x.resized(axis, g.choose.pick([1, 1, 2]))]
    token = g.weight(*(dim if dim.fixed else ONE for dim in dims))
    return ops.concat(g, ops.broadcast(g, token, dims), x, axis)


@step()
def add_arange(g: Graph, x: Tensor) -> Tensor:
    axis = ops.inner_axis(g, x)
    ramp = g.op("Cast", [ops.arange(g, x.dims[axis])], [x.dims[axis]], to=TensorProto.FLOAT)
    if axis < x.rank - 1:
        ramp = ops.view(g, ramp, ops.along(x, axis))
    return ops.apply(g, "Add", x, ops.apply(g, "Mul", ramp, 0.125))


@step(1)
def add_linspace(g: Graph, x: Tensor) -> Tensor:
    shape = ops.along(x, g.choose.pick(x.free_axes))
    line = folded("linspace", shape, lambda *s: np.linspace(-1, 1, s[0]).reshape(s))
    return ops.apply(g, "Add", x, line)


@step()
def grid(g: Graph, x: Tensor) -> Tensor:
    """Cell centres of a detection head, added to two channels of a flattened map."""
    first = g.choose.pick(x.free_axes)
    plane = [first, g.choose.pick([a for a in x.inner_axes if a != first])]
    height, width = (x.dims[a] for a in plane)
    x = ops.regroup(g, x, [[a for a in range(x.rank) if a not in plane], plane, []])
    centres = folded(
        "grid",
        [height, width],
        lambda h, w: (np.indices((h, w))[::-1].reshape(2, -1).T[None] + 0.5) / 4,
    )
    return g.op("Add", [x, centres], x.resized(2, 2))


@step()
def position_table(g: Graph, x: Tensor) -> Tensor:
    x = _tokens_last(g, x)
    length, width = x.dims[-2:]
    g.require(length, lambda n: n <= TABLE_ROWS)
    table = g.weight(TABLE_ROWS, width)
    match g.choose.below(3):
        case 0:
            rows = folded("table", [length], lambda n: table[:n])
            return ops.apply(g, "Add", x, rows)
        case 1:
            looked_up = g.op("Gather", [table, ops.arange(g, length)], [length, width])
            return ops.apply(g, "Add", x, looked_up)
    whole = ops.stored(g, folded("table", [], lambda: table), table.shape)
    return ops.apply(g, "Add", x, ops.narrow(g, whole, 0, 0, length, length))


@step(1)
def sinusoids(g: Graph, x: Tensor) -> Tensor:
    x = _tokens_last(g, x)
    table = folded(
        "sinusoids", x.dims[-2:], lambda n, c: np.sin(_angles(n, c) + np.arange(c) % 2 * np.pi / 2)
    )
    return ops.apply(g, "Add", x, table)


@step(1)
def rotary(g: Graph, x: Tensor) -> Tensor:
    x = _tokens_last(g, x)
    g.require(x.dims[-1], lambda n: n % 2 == 0)
    last, half = x.rank - 1, int(x.dims[-1]) // 2
    a, b = ops.narrow(g, x, last, 0, half, half), ops.narrow(g, x, last, half, ops.END, half)
    turned = ops.concat(g, ops.unary(g, "Neg", b), a, last)
    cos = folded("cos", x.dims[-2:], lambda n, c: np.tile(np.cos(_angles(n, c)[:, ::2]), 2))
    sin = folded("sin", x.dims[-2:], lambda n, c: np.tile(np.sin(_angles(n, c)[:, ::2]), 2))
    return ops.apply(g, "Add", ops.apply(g, "Mul", x, cos), ops.apply(g, "Mul", turned, sin))


@step()
def sum_over_length(g: Graph, x: Tensor) -> Tensor:
    axis = g.choose.pick(x.free_axes)
    total = ops.reduce(g, "ReduceSum", x, [axis], keep=g.choose.one_in(2))
    if g.choose.one_in(2):
        return ops.apply(g, "Mul", total, folded("inverse", [x.dims[axis]], lambda n: 1 / n))
    return ops.apply(g, "Div", total, folded("float", [x.dims[axis]], float))


@step(1)
def scale_by_chance(g: Graph, x: Tensor) -> Tensor:
    """A divisor that equals a traced size and has nothing to do with it."""
    return ops.apply(g, "Div", x, float(g.choose.pick(list(g.traced.values()))))
