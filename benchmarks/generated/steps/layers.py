"""Steps with a layout of their own: convolutions, pools, resizes, recurrences and attention."""

import numpy as np

from benchmarks.generated import ops
from benchmarks.generated.dims import Dim
from benchmarks.generated.graph import Graph, Tensor, folded

from .registry import step


def _channels_first(g: Graph, x: Tensor, spatial: int | None = None) -> Tensor:
    """`x` as [N, C, *spatial], with every other axis merged into N."""
    channel = [g.choose.pick(x.fixed_axes)] if x.fixed_axes else []
    candidates = x.free_axes + [a for a in x.fixed_axes if a not in channel]
    count = spatial or g.choose.pick([2, 2, 1])
    if not candidates:
        candidates, channel = channel, []
    plane = sorted(candidates[:count])
    groups = [[a] for a in plane] or [[]]
    rows = [a for a in range(x.rank) if a not in channel + plane]
    return ops.regroup(g, x, [rows, channel, *groups])


def _slide(g: Graph, dim: Dim, kernel: int, stride: int, padding: int, ceil: bool = False) -> Dim:
    g.require(dim, lambda n: n + padding >= kernel)
    if stride == 1:
        return dim + (padding - kernel + 1)
    span = dim + (padding - kernel + stride + (stride - 1 if ceil else 0))
    return span.map(f"({{}}//{stride})", lambda n: n // stride)


def _resize(g: Graph, x: Tensor, plane: list[Dim]) -> Tensor:
    g.since(11)
    dims = [*x.dims[:2], *plane]
    unused = np.zeros(0, np.float32) if g.opset < 13 else None
    mode = g.choose.pick(["nearest", "linear"])
    return g.op("Resize", [x, unused, unused, dims], dims, mode=mode)


@step(5)
def conv(g: Graph, x: Tensor) -> Tensor:
    x = _channels_first(g, x)
    kernel, stride, pad = g.choose.pick([(3, 1, 1), (1, 1, 0), (3, 2, 1), (2, 2, 0), (3, 1, 0)])
    n, channels = x.rank - 2, int(x.dims[1])
    group, out = (channels, channels) if g.choose.one_in(4) else (1, g.size())
    weight = g.weight(out, channels // group, *[kernel] * n, fan_in=channels // group * kernel**n)
    dims = [x.dims[0], out, *(_slide(g, dim, kernel, stride, 2 * pad) for dim in x.dims[2:])]
    window = {"kernel_shape": [kernel] * n, "strides": [stride] * n, "pads": [pad] * 2 * n}
    return g.op("Conv", [x, weight, g.weight(out)], dims, group=group, **window)


@step(1)
def conv_transpose(g: Graph, x: Tensor) -> Tensor:
    x = _channels_first(g, x)
    kernel, pad = g.choose.pick([(2, 0), (4, 1)])
    n, channels, out = x.rank - 2, int(x.dims[1]), g.size()
    weight = g.weight(channels, out, *[kernel] * n, fan_in=channels * (kernel // 2) ** n)
    dims = [x.dims[0], out, *(Dim.of(dim, 2) for dim in x.dims[2:])]
    window = {"kernel_shape": [kernel] * n, "strides": [2] * n, "pads": [pad] * 2 * n}
    return g.op("ConvTranspose", [x, weight], dims, **window)


@step(3)
def pool(g: Graph, x: Tensor) -> Tensor:
    x = _channels_first(g, x)
    kernel, stride, pad = g.choose.pick([(2, 2, 0), (3, 2, 1), (3, 1, 1)])
    n, ceil = x.rank - 2, g.opset >= 10 and pad == 0 and g.choose.one_in(3)
    dims = [*x.dims[:2], *(_slide(g, dim, kernel, stride, 2 * pad, ceil) for dim in x.dims[2:])]
    window = {"kernel_shape": [kernel] * n, "strides": [stride] * n, "pads": [pad] * 2 * n}
    rounding = {"ceil_mode": 1} if ceil else {}
    return g.op(g.choose.pick(["MaxPool", "AveragePool"]), [x], dims, **window, **rounding)


@step(1)
def global_pool(g: Graph, x: Tensor) -> Tensor:
    x = _channels_first(g, x)
    return g.op("GlobalAveragePool", [x], [*x.dims[:2], *[1] * (x.rank - 2)])


@step(1)
def pool_whole_map(g: Graph, x: Tensor) -> Tensor:
    """`avg_pool(x, x.shape[2:])`."""
    x = _channels_first(g, x)
    plane = list(x.dims[2:])
    dims = [*x.dims[:2], *[1] * len(plane)]
    return g.op("AveragePool", [x], dims, kernel_shape=plane, strides=plane)


@step()
def resize_by_scale(g: Graph, x: Tensor) -> Tensor:
    x = _channels_first(g, x)
    dims = [*x.dims[:2], *(Dim.of(dim, 2) for dim in x.dims[2:])]
    scales = np.array([1, 1, *[2] * (x.rank - 2)], np.float32)
    if g.opset < 11:
        return g.op("Upsample", [x, scales], dims, mode="nearest")
    region = np.zeros(0, np.float32) if g.opset < 13 else None
    return g.op("Resize", [x, region, scales], dims, mode=g.choose.pick(["nearest", "linear"]))


@step(1)
def resize_doubled(g: Graph, x: Tensor) -> Tensor:
    """`interpolate(x, size=(2 * H, 2 * W))`."""
    x = _channels_first(g, x)
    return _resize(g, x, [Dim.of(dim, 2) for dim in x.dims[2:]])


@step(1)
def resize_fixed(g: Graph, x: Tensor) -> Tensor:
    x = _channels_first(g, x)
    return _resize(g, x, [Dim.of(g.size())] * (x.rank - 2))


@step()
def resize_to_skip(g: Graph, x: Tensor) -> Tensor:
    x = _channels_first(g, x)
    n = x.rank - 2
    dims = [*x.dims[:2], *(_slide(g, dim, 3, 2, 2) for dim in x.dims[2:])]
    small = g.op("MaxPool", [x], dims, kernel_shape=[3] * n, strides=[2] * n, pads=[1] * 2 * n)
    restored = _resize(g, small, list(x.dims[2:]))
    return ops.concat(g, x, restored, 1) if g.choose.one_in(2) else ops.apply(g, "Add", x, restored)


@step(4)
def recurrent(g: Graph, x: Tensor) -> Tensor:
    time = ops.inner_axis(g, x)
    feature = [a for a in x.fixed_axes if a != time][-1:]
    x = ops.regroup(
        g, x, [[time], [a for a in range(x.rank) if a not in (time, *feature)], feature]
    )
    length, rows, width = x.dims
    op, gates = g.choose.pick([("GRU", 3), ("LSTM", 4), ("RNN", 1)])
    hidden, ways = g.size(), 2 if g.choose.one_in(3) else 1
    weights = [
        g.weight(ways, gates * hidden, width, fan_in=int(width)),
        g.weight(ways, gates * hidden, hidden, fan_in=8 * hidden),
        g.weight(ways, 2 * gates * hidden, fan_in=16),
    ]
    state = [ways, rows, hidden]
    if g.choose.one_in(3):
        initial = ops.broadcast(g, g.weight(ways, 1, hidden), state)
    else:
        initial = ops.full(g, state, 0.0)
    every, last = g.multi_op(
        op,
        [x, *weights, None, *[initial] * (2 if op == "LSTM" else 1)],
        [[length, *state], state],
        hidden_size=hidden,
        direction="bidirectional" if ways == 2 else "forward",
    )
    if g.choose.one_in(3):
        return last
    return ops.squeeze(g, every, 1) if ways == 1 else ops.regroup(g, every, [[0], [2], [1, 3]])


def _attention(
    g: Graph, x: Tensor, causal: bool = False, cross: bool = False, windowed: bool = False
) -> Tensor:
    time = ops.inner_axis(g, x)
    feature = [a for a in x.fixed_axes if a != time][-1:]
    x = ops.regroup(
        g, x, [[a for a in range(x.rank) if a not in (time, *feature)], [time], feature]
    )
    rows, length, width = x.dims
    memory = g.new_input([rows, g.new_axis("memory"), width]) if cross else x
    heads, depth, merged = g.choose.pick([2, 1, 3, 4]), g.choose.pick([2, 4, 1]), g.choose.one_in(2)

    def project(source: Tensor) -> Tensor:
        weight = g.weight(width, heads * depth, fan_in=int(width))
        y = g.op("MatMul", [source, weight], source.resized(2, heads * depth))
        y = ops.view(g, y, y.resized(2, heads, depth))
        return ops.regroup(g, y, [[0, 2], [1], [3]] if merged else [[0], [2], [1], [3]])

    query, key, value = project(ops.unary(g, "Tanh", x)), project(memory), project(memory)
    key = ops.move(g, key, key.rank - 1, -2)
    scores = g.op("MatMul", [query, key], [*query.dims[:-1], memory.dims[1]])
    scores = ops.apply(g, "Mul", scores, depth**-0.5)
    if causal:
        scores = _hide_future(g, scores)
    if windowed:
        scores = _hide_distant(g, scores)
    y = g.op("MatMul", [ops.softmax(g, scores, scores.rank - 1), value], query.dims)
    if merged:
        y = ops.view(g, y, [rows, heads, length, depth])
    return ops.regroup(g, y, [[0], [2], [1, 3]])


def _hide_future(g: Graph, scores: Tensor) -> Tensor:
    square = scores.dims[-2:]
    if g.opset >= 14 and g.choose.one_in(3):
        return ops.apply(g, "Add", scores, g.op("Trilu", [ops.full(g, square, -1e4), 1], square))
    if g.choose.one_in(2):
        return g.op("Where", [folded("tril", square, np.tri, np.bool_), scores, -1e4], scores.dims)
    future = folded("causal", square, lambda n, m: np.triu(np.full((n, m), -np.inf), 1))
    return ops.apply(g, "Add", scores, future)


def _hide_distant(g: Graph, scores: Tensor) -> Tensor:
    """A sliding window that is at least as wide as the trace, so the file shows a causal mask."""
    square = scores.dims[-2:]
    window = square[0].at(g.traced) + g.choose.below(6)
    seen = folded(
        f"window{window}", square, lambda n, m: np.tri(n, m) - np.tri(n, m, -window), np.bool_
    )
    return g.op("Where", [seen, scores, -1e4], scores.dims)


@step()
def attention(g: Graph, x: Tensor) -> Tensor:
    return _attention(g, x)


@step()
def causal_attention(g: Graph, x: Tensor) -> Tensor:
    return _attention(g, x, causal=True)


@step()
def cross_attention(g: Graph, x: Tensor) -> Tensor:
    return _attention(g, x, cross=True)


@step(1)
def wide_window_attention(g: Graph, x: Tensor) -> Tensor:
    return _attention(g, x, windowed=True)
