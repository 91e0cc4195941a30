"""Steps that slice, pad, gather and scatter."""

import numpy as np

from benchmarks.generated import ops
from benchmarks.generated.dims import Dim, shape_at
from benchmarks.generated.graph import Constant, Graph, Tensor, folded

from .registry import step


@step(3)
def slice_relative(g: Graph, x: Tensor) -> Tensor:
    """`x[1:]`, `x[:-1]`, `x[1:-1]`."""
    axis = ops.inner_axis(g, x)
    start, trim = g.choose.pick([(1, 0), (0, 1), (1, 1), (2, 0)])
    return ops.narrow(g, x, axis, start, -trim or ops.END, x.dims[axis] - (start + trim))


@step(1)
def slice_fixed(g: Graph, x: Tensor) -> Tensor:
    """`x[:k]`, `x[-k:]`."""
    axis, k = ops.inner_axis(g, x), g.choose.pick([1, 2, 3])
    g.require(x.dims[axis], lambda n: n >= k)
    start, end = g.choose.pick([(0, k), (-k, ops.END)])
    return ops.narrow(g, x, axis, start, end, k)


@step(1)
def slice_baked(g: Graph, x: Tensor) -> Tensor:
    """`x[:T-1]`, `x[1:T]`, `x[:T//2]`."""
    axis = g.choose.pick(x.free_axes)
    n = x.dims[axis]
    start, end = g.choose.pick([(0, n - 1), (1, n), (0, n.map("({}//2)", lambda n: n // 2))])
    return ops.narrow(g, x, axis, start, end, end - start)


@step(1)
def slice_whole(g: Graph, x: Tensor) -> Tensor:
    """`x[:B]`, `x[:, :T]`."""
    axis = g.choose.below(x.rank)
    return ops.narrow(g, x, axis, 0, x.dims[axis], x.dims[axis])


@step()
def slice_strided(g: Graph, x: Tensor) -> Tensor:
    axis, start = ops.inner_axis(g, x), g.choose.below(2)
    size = (x.dims[axis] + (1 - start)).map("({}//2)", lambda n: n // 2)
    return ops.narrow(g, x, axis, start, ops.END, size, step=2)


@step(1)
def flip(g: Graph, x: Tensor) -> Tensor:
    axis = ops.inner_axis(g, x)
    return ops.narrow(g, x, axis, -1, -ops.END, x.dims[axis], step=-1)


@step()
def difference(g: Graph, x: Tensor) -> Tensor:
    """`x[1:] - x[:T-1]`."""
    axis = ops.inner_axis(g, x)
    n = x.dims[axis] - 1
    later = ops.narrow(g, x, axis, 1, ops.END, n)
    return ops.apply(g, "Sub", later, ops.narrow(g, x, axis, 0, n, n))


@step()
def select(g: Graph, x: Tensor) -> Tensor:
    """`x[0]`, `x[-1]`."""
    return ops.select(g, x, ops.inner_axis(g, x), g.choose.pick([0, -1]))


@step(1)
def select_baked(g: Graph, x: Tensor) -> Tensor:
    """`x[T-1]`."""
    axis = g.choose.pick(x.free_axes)
    return ops.select(g, x, axis, x.dims[axis] - 1)


@step(3)
def pad(g: Graph, x: Tensor) -> Tensor:
    axis = ops.inner_axis(g, x)
    before, after = g.choose.pick([(1, 1), (1, 0), (0, 1), (2, 0), (0, 2)])
    mode = g.choose.pick(["constant", "constant", "edge", "reflect"])
    if mode == "reflect":
        g.require(x.dims[axis], lambda n: n > max(before, after))
    return ops.pad(g, x, axis, before, after, x.dims[axis] + (before + after), mode)


@step(1)
def pad_to_multiple(g: Graph, x: Tensor) -> Tensor:
    axis, k = g.choose.pick(x.free_axes), g.choose.pick([2, 4])
    count = x.dims[axis].map(f"ceil({{}}/{k})", lambda n: -(-n // k))
    missing = x.dims[axis].map(f"(-{{}}%{k})", lambda n: -n % k)
    x = ops.pad(g, x, axis, 0, missing, Dim.of(count, k))
    return ops.view(g, x, x.resized(axis, count, k))


@step()
def index_select(g: Graph, x: Tensor) -> Tensor:
    axis = g.choose.pick(x.fixed_axes)
    indices = g.random.integers(int(x.dims[axis]), size=g.size())
    return g.op("Gather", [x, indices], x.resized(axis, len(indices)), axis=axis)


@step(1)
def gather_reversed(g: Graph, x: Tensor) -> Tensor:
    axis = g.choose.pick(x.free_axes)
    indices = folded("reversed", [x.dims[axis]], lambda n: np.arange(n)[::-1], np.int64)
    return g.op("Gather", [x, indices], x.dims, axis=axis)


def _permutation(g: Graph, x: Tensor, axis: int) -> Tensor:
    order = g.random.permutation(int(x.dims[axis]))
    return ops.broadcast(g, order.reshape([int(d) for d in ops.along(x, axis)]), x.dims)


@step()
def gather_elements(g: Graph, x: Tensor) -> Tensor:
    g.since(11)
    axis = g.choose.pick(x.fixed_axes)
    return g.op("GatherElements", [x, _permutation(g, x, axis)], x.dims, axis=axis)


@step()
def scatter_elements(g: Graph, x: Tensor) -> Tensor:
    axis = g.choose.pick(x.fixed_axes)
    inputs = [ops.full(g, x.dims, 0.0), _permutation(g, x, axis), x]
    return g.op("ScatterElements" if g.opset >= 11 else "Scatter", inputs, x.dims, axis=axis)


@step()
def assign_slice(g: Graph, x: Tensor) -> Tensor:
    """`x[..., :1] = x[..., :1].cos()`, which is exported with a table of every index."""
    g.since(11)
    axis = ops.inner_axis(g, x)
    update = ops.unary(g, "Cos", ops.narrow(g, x, axis, 0, 1, 1))
    leading = update.dims[: axis + 1]
    table = Constant(
        f"indices{list(leading)}",
        lambda sizes: np.moveaxis(np.indices(shape_at(leading, sizes), np.int64), 0, -1),
    )
    return g.op("ScatterND", [x, table, update], x.dims)


@step(3)
def pick_per_row(g: Graph, x: Tensor) -> Tensor:
    """`x[arange(B), index]`, as GatherND or as an offset into the flattened tensor."""
    axis = ops.inner_axis(g, x)
    rest = [a for a in x.inner_axes if a != axis]
    x = ops.permute(g, x, [x.batch_axis, axis, *rest])
    rows, length, *tail = x.dims
    bound = min(length.at(g.traced), 2)
    g.require(length, lambda n: n >= bound)
    index = g.new_input([rows], bound)
    if g.opset >= 11 and g.choose.one_in(2):
        columns = [ops.unsqueeze(g, t, 1) for t in (ops.arange(g, rows), index)]
        return g.op("GatherND", [x, ops.concat(g, *columns, 1)], [rows, *tail])
    offsets = folded("offsets", [rows, length], lambda b, n: np.arange(b) * n, np.int64)
    flat = ops.view(g, x, [Dim.of(rows, length), *tail])
    return g.op("Gather", [flat, ops.apply(g, "Add", index, offsets)], [rows, *tail], axis=0)


@step(1)
def top_k(g: Graph, x: Tensor) -> Tensor:
    g.since(11)
    axis, k = ops.inner_axis(g, x), g.choose.pick([1, 2])
    g.require(x.dims[axis], lambda n: n >= k)
    return g.multi_op("TopK", [x, [k]], [x.resized(axis, k)] * 2, axis=axis)[0]
