"""For each rule about lengths, a model on which it fires and a look-alike that must stay."""

import numpy as np
import pytest

from tests.helpers import (
    END,
    graph,
    weights,
)

FIRES, STAYS = [], []


def fires(code):
    return lambda build: FIRES.append(pytest.param(build, code, id=build.__name__)) or build


def stays(code):
    """The model looks like one with that fault, and is not."""
    return lambda build: STAYS.append(pytest.param(build, code, id=build.__name__)) or build


def scores(seq, step, **constants):
    body = f"""k = Transpose<perm=[0,2,1]>(x)  s = MatMul(x, k)  {step}
        p = Softmax(m)  y = MatMul(p, x)"""
    return graph([1, seq, 4], body, **constants)


@fires("baked-reshape")
def tokens_and_back(batch=1, height=8, width=8):
    body = "t = Reshape(x, flat)  p = Softmax(t)  y = Reshape(p, back)"
    shape = [batch, 2, height, width]
    return graph(shape, body, flat=[batch, 2, height * width], back=shape)


@fires("baked-reshape")
def strided(seq=12):
    body = """c = Conv<strides=[2], pads=[1,1]>(x, w)
        p = MaxPool<kernel_shape=[2], strides=[2], ceil_mode=1>(c)
        u = ConvTranspose<strides=[3]>(p, w)  s = Slice(u, one, end, two, two)
        y = Reshape(s, flat)"""
    count = 3 * (((seq + 1) // 2 + 1) // 2) // 2
    return graph(
        [1, 2, seq], body, w=weights(2, 2, 3), one=[1], end=[END], two=[2], flat=[2 * count]
    )


@fires("baked-reshape")
def lengths_that_were_equal(seq=6, past=6):
    body = "t = Transpose(k)  s = MatMul(x, t)  f = Reshape(s, flat)  y = Reshape(f, back)"
    inputs = f"float[{seq},4] x, float[{past},4] k"
    return graph(inputs, body, flat=[seq * past], back=[1, seq, past])


@fires("folded-constant")
def cache(seq=4, past=8):
    mask = np.triu(np.full((seq, past + seq), -1e4), past + 1)
    body = """all = Concat<axis=0>(k, x)  t = Transpose(all)  s = MatMul(x, t)  m = Add(s, mask)
        p = Softmax(m)  y = MatMul(p, all)"""
    return graph(f"float[{seq},4] x, float[{past},4] k", body, "float y, float all", mask=mask)


@fires("baked-size")
def resize_to_skip(height=8, width=8):
    body = """p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)  u = Resize(p, "", "", sizes)
        y = Add(u, x)"""
    return graph([1, 2, height, width], body, sizes=[1, 2, height, width])


@stays("baked-size")
def resize_into_a_fixed_layer(height=8, width=8):
    body = 'u = Resize(x, "", "", sizes)  f = Flatten(u)  y = Gemm(f, w)'
    return graph([1, 2, height, width], body, sizes=[1, 2, 4, 4], w=weights(32, 3))


@fires("baked-size")
def split_where_it_was_joined(seq=6, past=6):
    body = "c = Concat<axis=0>(k, x)  s = Softmax<axis=0>(c)  old, y = Split(s, parts)"
    return graph(f"float[{seq},4] x, float[{past},4] k", body, parts=[past, seq])


@fires("baked-size")
def causal_convolution(seq=12):
    body = "c = Conv<pads=[2,2]>(x, w)  s = Slice(c, zero, end, two)  y = Add(s, x)"
    return graph([1, 2, seq], body, w=weights(2, 2, 3), zero=[0], end=[seq], two=[2])


@stays("baked-size")
def first_steps(seq=12):
    return graph([1, seq], "y = Slice(x, zero, two, one)", zero=[0], two=[2], one=[1])


@fires("baked-size")
def tiled_to_the_length(seq=12):
    body = "m = ReduceMax(x, one)  t = Tile(m, repeats)  y = Concat<axis=2>(x, t)"
    return graph([1, seq, 3], body, one=[1], repeats=[1, seq, 1])


@fires("baked-size")
def padded_to_a_multiple(seq=13):
    body = "p = Pad(x, pads)  r = Reshape(p, blocks)  y = Softmax(r)"
    return graph([1, seq], body, pads=[0, 0, 0, -seq % 5], blocks=[1, -(-seq // 5), 5])


@fires("whole-map-pool")
def pool_over_the_map(height=8, width=8):
    return graph([1, 2, height, width], f"y = AveragePool<kernel_shape=[{height},{width}]>(x)")


@fires("whole-map-pool")
def pool_over_an_axis_that_is_settled_later(seq=12):
    body = f"r = Gather<axis=2>(x, backward)  y = MaxPool<kernel_shape=[{seq}]>(r)"
    return graph([1, 2, seq], body, backward=np.arange(seq)[::-1].copy())


@stays("whole-map-pool")
def pool_with_a_window(height=8, width=8):
    return graph([1, 2, height, width], "y = AveragePool<kernel_shape=[2,2], strides=[2,2]>(x)")


@fires("folded-constant")
def position_ids(seq=12):
    body = "p = Gather(table, ids)  y = Add(x, p)"
    return graph([1, seq, 4], body, table=weights(64, 4), ids=np.arange(seq)[None] + 2)


@fires("folded-constant")
def causal_mask(seq=12):
    return scores(seq, "m = Where(mask, s, low)", mask=np.tri(seq, dtype=bool), low=-1e4)


@fires("folded-constant")
def band_mask(seq=12):
    far = abs(np.arange(seq)[:, None] - np.arange(seq)) > 2
    return scores(seq, "m = Add(s, mask)", mask=far * -1e4)


@fires("folded-constant")
def bias_by_distance(seq=12):
    return scores(seq, "m = Add(s, b)", b=abs(np.arange(seq)[:, None] - np.arange(seq)) * -0.25)


@fires("folded-constant")
def sinusoids(seq=12):
    angles = np.arange(seq)[:, None] / 100 ** (np.arange(4) / 4)
    return graph([1, seq, 8], "y = Add(x, t)", t=np.hstack([np.sin(angles), np.cos(angles)]))


@fires("folded-constant")
def rotary(seq=12):
    angles = np.tile(np.arange(seq)[:, None] / 10000 ** (np.arange(4) / 4), 2)
    body = "a = Mul(x, cos)  n = Tanh(x)  b = Mul(n, sin)  y = Add(a, b)"
    return graph([1, seq, 8], body, cos=np.cos(angles), sin=np.sin(angles))


@fires("folded-constant")
def grids_of_two_levels(height=8, width=8):
    levels = [(height // k, width // k, k) for k in (1, 2)]
    grid = np.hstack([np.mgrid[:h, :w].reshape(2, -1) + 0.5 for h, w, _ in levels])
    steps = np.hstack([np.full(h * w, 8.0 * k) for h, w, k in levels])
    body = """p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)  a = Reshape(x, flat)
        b = Reshape(p, flat)  c = Concat<axis=2>(a, b)  g = Add(c, grid)  y = Mul(g, steps)"""
    return graph([1, 2, height, width], body, flat=[1, 2, -1], grid=grid, steps=steps)


@fires("folded-constant")
def mask_of_ones_read_by_position(height=4, width=4):
    count = height * width
    where = np.stack([np.zeros(count, np.int64), np.arange(count)], axis=1)
    body = """f = Reshape(x, flat)  k = Neg(ones)  m = Mul(f, k)  g = GatherND(k, where)
        y = Add(m, g)"""
    return graph([height, width], body, flat=[1, -1], ones=np.ones((1, count)), where=where)


@fires("folded-constant")
def scatter_table(seq=12):
    where = np.stack([np.arange(seq), np.ones(seq, np.int64)], axis=1)
    body = "s = ReduceSum<keepdims=0>(x, one)  y = ScatterND(x, where, s)"
    return graph([seq, 3], body, one=[1], where=where)


@fires("folded-constant")
def indices_through_a_merged_axis(seq=12):
    body = "f = Reshape(x, flat)  g = Gather(f, backward)  y = Mul(g, f)"
    return graph([3, seq], body, flat=[-1], backward=np.arange(3 * seq)[::-1].copy())


@fires("folded-constant")
def linspace(seq=12):
    return graph([1, seq], "y = Add(x, ramp)", ramp=np.linspace(-1, 1, seq)[None])


@fires("folded-constant")
def linspace_through_a_merged_axis(seq=12):
    body = "f = Reshape(x, flat)  y = Add(f, ramp)"
    return graph([3, seq], body, flat=[-1], ramp=np.linspace(-1, 1, 3 * seq))


@fires("folded-constant")
def normalised_cell_centres(seq=16):
    return graph([1, seq], "y = Add(x, ramp)", ramp=(np.arange(seq)[None] + 0.5) / seq * 2 - 1)


@stays("folded-constant")
def bias_as_wide_as_the_length(seq=12):
    return graph([1, seq, 12], "y = Add(x, bias)", bias=weights(12))


@fires("baked-index")
def last_step(seq=12):
    return graph([1, seq, 3], "y = Gather<axis=1>(x, last)", last=seq - 1)


@stays("baked-index")
def first_step(seq=12):
    return graph([1, seq, 3], "y = Gather<axis=1>(x, first)", first=0)


@fires("baked-index")
def offsets_into_flattened_channels(seq=12):
    body = "f = Reshape(x, flat)  i = Add(at, offsets)  y = Gather(f, i)"
    return graph(f"float[3,{seq}] x, int64[3] at", body, flat=[-1], offsets=np.arange(3) * seq)


@fires("folded-constant")
def rows_scaled_by_a_derived_length(batch=2, seq=12):
    body = """n = Shape<start=1>(x)  start = Mul(rows, n)  i = Add(start, columns)
        f = Reshape(x, flat)  g = Gather(f, i)  y = Mul(g, x)"""
    rows, columns = np.arange(batch)[:, None], np.arange(seq)[None]
    return graph([batch, seq], body, rows=rows, columns=columns, flat=[-1])


@fires("size-in-scalar")
def mean_by_division(seq=12):
    return graph([1, seq, 3], "s = ReduceSum(x, one)  y = Mul(s, k)", one=[1], k=1 / seq)


def mean_and_then_a_fixed_divisor(seq=12):
    body = "s = ReduceSum(x, one)  m = Div(s, n)  y = Div(m, k)"
    return graph([1, seq, 3], body, one=[1], n=float(seq), k=12.0)


def scalar_that_equals_the_length(seq=12):
    return graph([1, seq, 3], "y = Mul(x, k)", k=12.0)


@fires("size-in-scalar")
def unbiased_variance(seq=12):
    body = "q = Mul(x, x)  m = ReduceMean(q, one)  t = Mul(m, n)  y = Div(t, less)"
    return graph([1, seq, 3], body, one=[1], n=float(seq), less=seq - 1.0)


@fires("baked-size")
def padded_to_blocks_and_cut_back(seq=13):
    body = """p = Pad(x, pads)  r = Reshape(p, blocks)  s = Softmax(r)  f = Reshape(s, flat)
        y = Slice(f, zero, end)"""
    return graph([seq], body, pads=[0, -seq % 5], blocks=[-1, 5], flat=[-1], zero=[0], end=[seq])


@fires("baked-reshape")
def attention_in_windows(width=16):
    body = "w = Reshape(x, windows)  k = Transpose<perm=[0,2,1]>(w)  y = MatMul(k, w)"
    return graph([width, 3], body, windows=[width // 4, 4, 3])


@fires("folded-constant")
def shifted_into_zeros(seq=12):
    body = "s = Slice(x, zero, end)  y = ScatterND(zeros, where, s)"
    where = np.arange(1, seq)[:, None]
    return graph([seq, 3], body, zero=[0], end=[-1], zeros=np.zeros((seq, 3)), where=where)


@fires("folded-constant")
def sliding_windows_by_gather(seq=12):
    return graph(
        [1, seq], "y = Gather<axis=1>(x, at)", at=np.arange(3)[:, None] + np.arange(seq - 2)
    )


@fires("baked-size")
def sampling_grid(height=8, width=8):
    body = "g = AffineGrid(theta, size)  y = GridSample(x, g)"
    shape = [1, 2, height, width]
    return graph(shape, body, opset=20, theta=weights(1, 2, 3), size=shape)


@fires("baked-size")
def blocks_folded_into_an_image(height=8, width=8):
    body = """s = SpaceToDepth<blocksize=2>(x)  f = Reshape(s, flat)
        y = Col2Im<strides=[2,2]>(f, size, k)"""
    return graph([1, 1, height, width], body, flat=[1, 4, -1], size=[height, width], k=[2, 2])


@fires("unrolled-frames")
def framing(seq=16):
    starts = range(0, seq - 3, 2)
    cuts = "".join(
        f"s{k} = Slice(x, a{k}, b{k}, one)  u{k} = Unsqueeze(s{k}, one) " for k in starts
    )
    bounds = {f"{end}{k}": [k + 4 * (end == "b")] for k in starts for end in "ab"}
    body = f"{cuts} y = Concat<axis=1>({', '.join(f'u{k}' for k in starts)})"
    return graph([1, seq], body, one=[1], **bounds)


@fires("unrolled-frames")
def upsampling_by_repeats(seq=4):
    steps = [f"s{k}" for k in range(seq)]
    body = f"""{", ".join(steps)} = Split<axis=1, num_outputs={seq}>(x)
        y = Concat<axis=1>({", ".join(f"{step}, {step}" for step in steps)})"""
    return graph([1, seq, 3], body)


@stays("whole-map-pool")
def dilated_pool_that_spans_its_axis(seq=7):
    return graph([1, 2, seq], "y = MaxPool<kernel_shape=[3], dilations=[3]>(x)")


@fires("same-padding")
def same_padding(seq=12):
    model = graph(
        [1, 2, seq], f"y = Conv<strides=[2], pads=[{seq % 2},1]>(x, w)", w=weights(2, 2, 3)
    )
    model.producer_name = "tf2onnx"
    return model


@stays("same-padding")
def even_padding(seq=12):
    return graph([1, 2, seq], "y = Conv<strides=[2], pads=[1,1]>(x, w)", w=weights(2, 2, 3))


# Models that other tests name.


def learned_positions(batch=1, seq=12):
    return graph([batch, seq, 4], "y = Add(x, table)", table=weights(64, 4)[None, :seq])


def flatten_into_gemm(batch=1, height=4, width=4):
    body = "f = Reshape(x, flat)  y = Gemm(f, w)"
    count = 2 * height * width
    return graph([batch, 2, height, width], body, flat=[-1, count], w=weights(count, 3))


def pyramid_pool(seq=12):
    body = f"""p = AveragePool<kernel_shape=[{seq // 3}], strides=[{seq // 3}]>(x)
        u = Resize(p, "", "", sizes)  y = Add(u, x)"""
    return graph([1, 2, seq], body, sizes=[1, 2, seq])


def attention_traced_at_one(seq=1):
    return causal_mask(seq)


@fires("folded-constant")
def empty_prefix(batch=2, seq=12):
    return graph([batch, seq, 6], "y = Concat<axis=1>(none, x)", none=np.zeros((batch, 0, 6)))
