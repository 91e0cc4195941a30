"""Models that hold a traced size in an attribute, a scale, a bound or a stored table."""

import numpy as np
import pytest

from tests.helpers import END, graph, weights


def deconvolution(batch=1, height=8, width=8, *, padding=""):
    body = f"""d = AveragePool<kernel_shape=[2,2], strides=[2,2]>(x)
        y = ConvTranspose<strides=[2,2], output_shape=[{height},{width}]{padding}>(d, w)"""
    return graph([batch, 2, height, width], body, w=weights(2, 2, 3, 3))


def upper_deconvolution(height=8, width=8):
    return deconvolution(1, height, width, padding=', auto_pad="SAME_UPPER"')


def deconvolution_of_a_point(batch=1, seq=12):
    body = "m = ReduceMean(x, last)  y = ConvTranspose<output_shape=[4]>(m, w)"
    return graph([batch, 2, seq], body, last=[2], w=weights(2, 2, 4))


def resized_grid(height=7, width=9, *, spare=0.1):
    scales = np.float32([1, 1, (height + spare) / 4, (width + spare) / 4])
    body = 'p = Resize<mode="cubic">(grid, "", scales)  y = Add(x, p)'
    return graph([1, 3, height, width], body, grid=weights(1, 3, 4, 4), scales=scales)


def doubled_grid(height=8, width=8):
    return resized_grid(height, width, spare=0)


def resized_kernel(height=7, width=9):
    body = 'k = Resize<mode="cubic">(w, "", scales)  y = Conv(x, k)'
    return graph([1, 3, height, width], body, w=weights(1, 3, 2, 2), scales=[1, 1, 1.55, 1.55])


def unpooling(batch=1, height=4, width=6):
    body = """p, at = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)  q = Tanh(p)
        y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(q, at, size)"""
    return graph([batch, 2, height, width], body, size=[batch, 2, height, width])


def deformable(batch=1, height=5, width=5):
    pytest.importorskip("onnxruntime", "1.32")
    body = "shift = Conv(x, v)  y = DeformConv(x, w, shift)  z = Reshape(y, flat)"
    shape, flat = [batch, 2, height, width], [batch, 2, (height - 1) * (width - 1)]
    return graph(
        shape, body, "float z", 19, v=weights(8, 2, 2, 2), w=weights(2, 2, 2, 2), flat=flat
    )


def overlap_add(batch=1, seq=9, *, folded=True):
    window, length = np.hanning(9)[:8], 2 * seq + 6
    total = sum(np.pad(window**2, (2 * k, length - 8 - 2 * k)) for k in range(seq))
    steps = "{0} = Col2Im<strides=[1,2]>({1}, image, frame)  {2} = Slice({0}, a, b, last)"
    envelope = "w = Expand(squares, frames) " + steps.format("t", "w", "e")
    body = steps.format("s", "x", "cut") + ("" if folded else envelope) + " y = Div(cut, e)"
    stored = {"e": total[3:-3]} if folded else {"squares": window[:, None] ** 2}
    sizes = {"image": [1, length], "frame": [1, 8], "frames": [1, 8, seq]}
    return graph([batch, 8, seq], body, a=[3], b=[-3], last=[3], **sizes, **stored)


def overlap_add_of_windows(batch=1, seq=9):
    return overlap_add(batch, seq, folded=False)


def relative_shift(batch=1, seq=24):
    body = """s = MatMul(x, table)  p = Pad(s, front)  v = Reshape(p, skewed)
        c = Slice(v, one, end, one)  r = Reshape(c, back)  y = Slice(r, zero, keys, two)"""
    shapes = {"skewed": [batch, 2 * seq, seq], "back": [batch, seq, 2 * seq - 1], "keys": [seq]}
    numbers = {"zero": [0], "one": [1], "two": [2], "end": [END], "front": [0, 0, 1, 0, 0, 0]}
    table = weights(4, 95)[:, 48 - seq : 47 + seq]
    return graph([batch, seq, 4], body, table=table, **shapes, **numbers)


def warp(height=9, width=11, *, apart=True):
    body = "u, v = Split<axis=3, num_outputs=2>(f)  a = Div(u, across)  b = Div(v, down)"
    body = body + " g = Concat<axis=3>(a, b)" if apart else "g = Mul(f, both)"
    spans = {"across": (width - 1) / 2, "down": (height - 1) / 2, "both": [2 / width, 2 / height]}
    body = f"f = Transpose<perm=[0,2,3,1]>(x)  {body}  y = GridSample(x, g)"
    return graph([1, 2, height, width], body, **spans)


def warp_by_a_vector(height=9, width=11):
    return warp(height, width, apart=False)


def warp_with_a_gain(height=9, width=11):
    body = "f = Transpose<perm=[0,2,3,1]>(x)  g = Mul(f, gain)  y = GridSample(x, g)"
    return graph([1, 2, height, width], body, gain=0.3)


def bounded_positions(seq=12, *, bound=None):
    body = "seen = Less(at, bound)  y = Where(seen, x, zero)"
    return graph([1, seq], body, at=np.arange(seq), bound=bound or seq - 1, zero=0.0)


def first_positions(seq=12):
    return bounded_positions(seq, bound=5)


def running_offset(seq=37, *, step=None):
    inputs, outputs = f"float[1,{seq}] x, int64[1] offset", "float y, int64 next"
    return graph(inputs, "y = Tanh(x)  next = Add(offset, step)", outputs, step=step or seq)


def fixed_offset(seq=37):
    return running_offset(seq, step=20)


def averaged_scores(seq=13, *, scale=None):
    body = """t = Transpose(x)  s = MatMul(x, t)  r = Relu(s)  d = Div(r, n)  e = Relu(d)
        y = MatMul(e, x)"""
    return graph([seq, 4], body, n=float(scale or seq))


def scaled_scores(seq=13):
    return averaged_scores(seq, scale=2)


def subsampled_mask(seq=40):
    body = """c = Conv<strides=[2]>(x, w)  on = Less(at, lengths)
        s = Slice(on, two, end, zero, two)  f = Cast<to=1>(s)  y = Mul(c, f)"""
    numbers = {"zero": [0], "two": [2], "end": [END], "at": np.arange(seq)}
    return graph(f"float[1,2,{seq}] x, int64[1] lengths", body, w=weights(2, 2, 3), **numbers)


def grouped_attention(batch=1, seq=5):
    body = """y, k, v = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=2>(
        x, x, x, "", "", last, total)"""
    lengths = {"last": np.full(batch, seq - 1, np.int32), "total": np.int32(seq)}
    return graph([batch, seq, 16], body, **lengths)


def grouped_attention_of_two_rows(batch=2, seq=5):
    return grouped_attention(batch, seq)


def fused_rotation(batch=1, seq=5):
    body = "y = com.microsoft.RotaryEmbedding(x, at, cos, sin)"
    tables = {"cos": weights(32, 2), "sin": weights(32, 2, seed=1)}
    return graph([batch, seq, 8], body, at=np.tile(np.arange(seq), (batch, 1)), **tables)


def rotation_after_a_cache(past=6):
    body = "r = com.microsoft.RotaryEmbedding(x, at, cos, sin)  y = Concat<axis=1>(k, r)"
    tables = {"cos": weights(32, 2), "sin": weights(32, 2, seed=1)}
    return graph(f"float[1,2,8] x, float[1,{past},8] k", body, at=[past], **tables)


def square_shift(seq=12):
    body = """t = Transpose(x)  s = MatMul(x, t)  p = Pad(s, front)  v = Reshape(p, skewed)
        y = Slice(v, one, end)"""
    return graph([seq, 4], body, front=[0, 1, 0, 0], skewed=[seq + 1, seq], one=[1], end=[END])


def tiled_grid(height=16, width=16):
    body = 'p = Resize(grid, "", twice)  t = Tile(p, counts)  y = Add(x, t)'
    stored = {"twice": np.float32([1, 1, 2, 2]), "counts": [1, 1, height // 4, width // 4]}
    return graph([1, 3, height, width], body, grid=weights(1, 3, 2, 2), **stored)


def attention_by_length(batch=1, seq=12):
    body = "y = com.microsoft.Attention<num_heads=2>(x, w, b, n)"
    return graph([batch, seq, 8], body, w=weights(8, 24), b=weights(24), n=np.int32([seq] * batch))


def gain_after_attention(seq=10):
    body = "t = Transpose(x)  s = MatMul(x, t)  a = Softmax(s)  m = MatMul(a, x)  y = Mul(m, gain)"
    return graph([seq, 4], body, gain=0.1)


def mean_with_a_gain(seq=10):
    body = "s = ReduceSum(x, zero)  m = Mul(s, share)  y = Mul(m, gain)"
    return graph([seq, 4], body, zero=[0], share=1 / seq, gain=0.1)


def sinusoids(rows):
    angles = np.arange(rows)[:, None] / 50.0 ** (np.arange(2) / 2)
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=1)


def looked_up(seq=12, *, table=None, cut=False):
    body = (
        "p = Slice(table, zero, end, zero)" if cut else "p = Gather(table, at)"
    ) + " y = Add(x, p)"
    table = sinusoids(max(16, seq)) if table is None else table
    return graph([1, seq, 4], body, table=table, at=np.arange(seq), zero=[0], end=[seq])


FIRES = [
    (deconvolution, "baked-output-shape"),
    (upper_deconvolution, "baked-output-shape"),
    (resized_grid, "frozen-scale"),
    (doubled_grid, "frozen-scale"),
    (unpooling, "baked-size"),
    (deformable, "baked-reshape"),
    (overlap_add, "folded-constant"),
    (overlap_add_of_windows, "baked-size"),
    (relative_shift, "folded-constant"),
    (warp, "size-in-scalar"),
    (warp_by_a_vector, "size-in-scalar"),
    (bounded_positions, "size-in-scalar"),
    (running_offset, "size-in-scalar"),
    (averaged_scores, "size-in-scalar"),
    (subsampled_mask, "folded-constant"),
    (grouped_attention, "baked-size"),
    (grouped_attention_of_two_rows, "baked-size"),
    (square_shift, "baked-reshape"),
    (attention_by_length, "baked-size"),
    (fused_rotation, "folded-constant"),
    (rotation_after_a_cache, "baked-index"),
]
STAYS = [
    (deconvolution_of_a_point, "baked-output-shape"),
    (resized_kernel, "frozen-scale"),
    (warp_with_a_gain, "size-in-scalar"),
    (first_positions, "size-in-scalar"),
    (fixed_offset, "size-in-scalar"),
    (scaled_scores, "size-in-scalar"),
]
