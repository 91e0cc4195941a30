"""Steps after which a row depends on the other rows."""

from benchmarks.generated import ops
from benchmarks.generated.graph import Graph, Tensor, folded

from .registry import step


@step(couples_rows=True)
def batch_statistic(g: Graph, x: Tensor) -> Tensor:
    axes = list(range(x.rank)) if g.choose.one_in(2) else [x.batch_axis]
    statistic = ops.reduce(g, g.choose.pick(["ReduceMean", "ReduceMax"]), x, axes, keep=True)
    return ops.unary(g, "Sin", ops.apply(g, "Sub", x, statistic))


@step(couples_rows=True)
def batch_softmax(g: Graph, x: Tensor) -> Tensor:
    return ops.apply(g, "Add", x, ops.softmax(g, x, x.batch_axis))


@step(1, couples_rows=True)
def batch_cumsum(g: Graph, x: Tensor) -> Tensor:
    g.since(11)
    return ops.apply(g, "Mul", g.op("CumSum", [x, x.batch_axis], x.dims), 0.3)


@step(1, couples_rows=True)
def batch_similarity(g: Graph, x: Tensor) -> Tensor:
    x = ops.regroup(g, x, [[x.batch_axis], x.inner_axes])
    keys = ops.permute(g, ops.unary(g, "Tanh", x), [1, 0])
    scores = ops.unary(g, "Softsign", g.op("MatMul", [x, keys], [x.dims[0]] * 2))
    return g.op("MatMul", [ops.softmax(g, scores, 1), x], x.dims)


@step(1, couples_rows=True)
def sum_over_batch(g: Graph, x: Tensor) -> Tensor:
    """`x - x.sum(0) / B`."""
    total = ops.reduce(g, "ReduceSum", x, [x.batch_axis], keep=True)
    mean = ops.apply(g, "Div", total, folded("float", [x.dims[x.batch_axis]], float))
    return ops.unary(g, "Sin", ops.apply(g, "Sub", x, mean))
