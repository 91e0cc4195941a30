"""Steps that broadcast, reduce, normalise and multiply, each row on its own."""

from onnx import TensorProto

from benchmarks.generated import ops
from benchmarks.generated.dims import ONE, Dim
from benchmarks.generated.graph import Graph, Tensor

from .registry import step

# Large, so that normalising two nearly equal values does not amplify rounding errors.
EPSILON = 0.1


def _wide_axis(g: Graph, x: Tensor) -> int:
    """An axis to normalise: over a fixed size of 1 that would erase the input."""
    return g.choose.pick([a for a in x.inner_axes + x.free_axes if x.dims[a] != ONE])


@step(3)
def activation(g: Graph, x: Tensor) -> Tensor:
    return ops.unary(g, g.choose.pick(["Tanh", "LeakyRelu", "Softsign", "Erf", "Elu", "Neg"]), x)


@step(3)
def bias(g: Graph, x: Tensor) -> Tensor:
    shape = ops.along(x, g.choose.pick(x.fixed_axes))
    if g.choose.one_in(2):
        shape = [ONE] * (x.rank - len(shape)) + shape
    return ops.apply(g, g.choose.pick(["Add", "Mul", "Sub"]), x, g.weight(*shape))


@step(5)
def residual(g: Graph, x: Tensor) -> Tensor:
    def fits(earlier: Tensor) -> bool:
        pairs = zip(earlier.dims, x.dims, strict=False)
        return earlier.rank == x.rank and all(a in (b, ONE) for a, b in pairs)

    earlier = g.choose.pick([t for t in g.history if t != x and fits(t)])
    return ops.apply(g, "Add", x, ops.unary(g, "Sin", earlier))


@step()
def second_input(g: Graph, x: Tensor) -> Tensor:
    dims = [ONE if not dim.batched and g.choose.one_in(3) else dim for dim in x.dims]
    return ops.apply(g, g.choose.pick(["Add", "Mul"]), x, g.new_input(dims))


@step(1)
def shared_input(g: Graph, x: Tensor) -> Tensor:
    """An input without the batch."""
    return ops.apply(g, "Add", x, g.new_input(ops.along(x, ops.inner_axis(g, x))))


@step()
def mask_input(g: Graph, x: Tensor) -> Tensor:
    axes = sorted([x.batch_axis, ops.inner_axis(g, x)])
    mask = g.new_input([x.dims[a] for a in axes], bound=2)
    mask = ops.view(g, mask, [d if a in axes else ONE for a, d in enumerate(x.dims)])
    return g.op("Where", [g.op("Cast", [mask], mask.dims, to=TensorProto.BOOL), x, -0.5], x.dims)


@step(1)
def outer_difference(g: Graph, x: Tensor) -> Tensor:
    axis = _wide_axis(g, x)
    a, b = ops.unsqueeze(g, x, axis + 1), ops.unsqueeze(g, ops.unary(g, "Sin", x), axis)
    return g.op("Sub", [a, b], x.resized(axis, x.dims[axis], x.dims[axis]))


@step(4)
def reduce(g: Graph, x: Tensor) -> Tensor:
    op = g.choose.pick(["ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL2"])
    axes = sorted({g.choose.pick(x.inner_axes) for _ in range(1 + g.choose.below(2))})
    return ops.reduce(g, op, x, axes, keep=g.choose.one_in(2))


@step(1)
def cumsum(g: Graph, x: Tensor) -> Tensor:
    g.since(11)
    return ops.apply(g, "Mul", g.op("CumSum", [x, ops.inner_axis(g, x)], x.dims), 0.3)


@step(3)
def softmax(g: Graph, x: Tensor) -> Tensor:
    if g.choose.one_in(4):
        return ops.softmax(g, x, _wide_axis(g, x), "LogSoftmax")
    return ops.apply(g, "Mul", x, ops.softmax(g, x, _wide_axis(g, x)))


@step()
def layer_norm(g: Graph, x: Tensor) -> Tensor:
    axis = _wide_axis(g, x)
    if g.opset >= 17 and x.dims[axis].fixed:
        x = ops.move(g, x, axis, -1)
        inputs = [x, g.weight(x.dims[-1]), g.weight(x.dims[-1])]
        return g.op("LayerNormalization", inputs, x.dims, axis=-1, epsilon=EPSILON)
    x = ops.apply(g, "Sub", x, ops.reduce(g, "ReduceMean", x, [axis], keep=True))
    variance = ops.reduce(g, "ReduceMean", ops.apply(g, "Pow", x, 2.0), [axis], keep=True)
    return ops.apply(g, "Div", x, ops.unary(g, "Sqrt", ops.apply(g, "Add", variance, EPSILON)))


@step(1)
def group_norm(g: Graph, x: Tensor) -> Tensor:
    channel = g.choose.pick(x.fixed_axes)
    x = ops.permute(g, x, [x.batch_axis, channel, *(a for a in x.inner_axes if a != channel)])
    channels = int(x.dims[1])
    groups = g.choose.pick([k for k in (1, 2, 3, 4) if channels % k == 0])
    members = Dim.of(channels // groups, *x.dims[2:])
    g.require(members, lambda n: n > 1)
    y = g.op("Reshape", [x, [0, groups, -1]], [x.dims[0], groups, members])
    inputs = [y, g.weight(groups), g.weight(groups)]
    return ops.view(g, g.op("InstanceNormalization", inputs, y.dims, epsilon=EPSILON), x.dims)


@step(1)
def batch_norm(g: Graph, x: Tensor) -> Tensor:
    x = ops.move(g, x, g.choose.pick(x.fixed_axes), 1)
    scale, shift, mean, spread = (g.weight(x.dims[1]) for _ in range(4))
    return g.op("BatchNormalization", [x, scale, shift, mean, 1 + spread**2], x.dims)


@step(4)
def linear(g: Graph, x: Tensor) -> Tensor:
    x = ops.move(g, x, g.choose.pick(x.fixed_axes[::-1]), -1)
    n, m = int(x.dims[-1]), g.size()
    return g.op("MatMul", [x, g.weight(n, m, fan_in=n)], [*x.dims[:-1], m])


@step(1)
def left_matmul(g: Graph, x: Tensor) -> Tensor:
    x = ops.move(g, x, g.choose.pick(x.fixed_axes), -2)
    n, m = int(x.dims[-2]), g.size()
    return g.op("MatMul", [g.weight(m, n, fan_in=n), x], x.resized(x.rank - 2, m))


@step(3)
def gemm(g: Graph, x: Tensor) -> Tensor:
    axis = g.choose.pick(x.fixed_axes[::-1])
    n, m, leading = int(x.dims[axis]), g.size(), x.resized(axis)
    flat = ops.regroup(g, x, [[a for a in range(x.rank) if a != axis], [axis]])
    y = g.op("Gemm", [flat, g.weight(m, n, fan_in=n), g.weight(m)], [flat.dims[0], m], transB=1)
    return y if len(leading) == 1 or g.choose.one_in(3) else ops.view(g, y, [*leading, m])


@step()
def einsum(g: Graph, x: Tensor) -> Tensor:
    g.since(12)
    axis, m = g.choose.pick(x.fixed_axes), g.size()
    letters, n = "abcdef"[: x.rank], int(x.dims[axis])
    order = g.choose.shuffled(range(x.rank))
    result = "".join("z" if a == axis else letters[a] for a in order)
    dims = [m if a == axis else x.dims[a] for a in order]
    equation = f"{letters},{letters[axis]}z->{result}"
    return g.op("Einsum", [x, g.weight(n, m, fan_in=n)], dims, equation=equation)


@step()
def gram(g: Graph, x: Tensor) -> Tensor:
    row = ops.inner_axis(g, x)
    column = g.choose.pick([a for a in x.inner_axes if a != row])
    x = ops.permute(g, x, [*(a for a in range(x.rank) if a not in (row, column)), row, column])
    other = ops.move(g, ops.unary(g, "Tanh", x), x.rank - 1, -2)
    return ops.apply(g, "Mul", g.op("MatMul", [x, other], [*x.dims[:-1], x.dims[-2]]), 0.3)
