"""Models as an exporter would write them at a batch of `b`."""

import numpy as np

from tests.helpers import (
    END,
    graph,
    weights,
)


def heads(b):
    body = """q = Reshape(x, split)  t = Transpose<perm=[0,2,1,3]>(q)  m = Reshape(t, merge)
        k = Transpose<perm=[0,2,1]>(m)  s = MatMul(m, k)  p = Softmax(s)  y = Reshape(p, back)"""
    return graph([b, 3, 4], body, split=[b, 3, 2, 2], merge=[b * 2, 3, 2], back=[b, 2, 3, 3])


def swallowed_by_minus_one(b):
    return graph([b, 2, 3], "f = Reshape(x, flat)  y = Softmax(f)", flat=[b, -1])


def reshape_that_was_a_transpose(b):
    swap = "Reshape(x, swapped)" if b == 1 else "Transpose<perm=[1,0,2]>(x)"
    body = f"t = {swap}  h = GRU<hidden_size=2>(t, w, r)  y = Transpose<perm=[2,0,1,3]>(h)"
    return graph([b, 5, 3], body, swapped=[5, 1, 3], w=weights(1, 6, 3), r=weights(1, 6, 2))


def squeezed_away(b):
    if b > 1:
        return graph([b, 4, 3], "y = Softmax<axis=1>(x)")
    body = "s = Squeeze(x)  p = Softmax<axis=0>(s)  y = Unsqueeze(p, front)"
    return graph([1, 4, 3], body, front=[0])


def gathered_away(b):
    if b > 1:
        return graph([b, 4, 3], "y = MatMul(x, w)", w=weights(3, 2))
    body = "s = Gather(x, zero)  p = Gemm(s, w)  y = Unsqueeze(p, front)"
    return graph([1, 4, 3], body, zero=0, w=weights(3, 2), front=[0])


def flattened(b):
    body = "f = Flatten<axis=2>(x)  g = Gemm(f, w)  y = Reshape(g, back)"
    return graph([b, 3, 4], body, w=weights(4, 2), back=[b, 6])


def class_token(b):
    token = np.tile(weights(1, 1, 4), (b, 1, 1))
    return graph([b, 3, 4], "y = Concat<axis=1>(token, x)", token=token)


def expanded_queries(b):
    body = "e = Expand(q, shape)  y = Concat<axis=1>(e, x)"
    return graph([b, 3, 4], body, q=weights(1, 2, 4), shape=[b, 2, 4])


def tiled_queries(b):
    body = "e = Tile(q, repeats)  y = Concat<axis=1>(e, x)"
    return graph([b, 3, 4], body, q=weights(1, 2, 4), repeats=[b, 1, 1])


def zero_state(b):
    body = """t = Transpose<perm=[1,0,2]>(x)  h0 = ConstantOfShape(shape)
        all, h = RNN<hidden_size=2>(t, w, r, "", "", h0)  y = Squeeze(h, front)"""
    return graph(
        [b, 5, 3], body, shape=[1, b, 2], w=weights(1, 2, 3), r=weights(1, 2, 2), front=[0]
    )


def resized(b):
    return graph([b, 2, 3, 3], 'y = Resize(x, "", "", sizes)', sizes=[b, 2, 6, 6])


def sliced_up_to_the_batch(b):
    return graph([b, 6], "y = Slice(x, starts, ends)", starts=[0, 1], ends=[b, 4])


def last_of_a_unit_axis(b):
    body = "m = Reshape(x, flat)  s = Slice(m, last, end)  y = Reshape(s, back)"
    return graph([b, 6], body, flat=[1, b * 6], last=[-1], end=[END], back=[b, 6])


def halves_of_a_doubled_batch(b):
    body = "n = Sin(x)  c = Concat<axis=0>(x, n)  p, q = Split(c, halves)  y = Mul(p, q)"
    return graph([b, 4], body, halves=[b, b])


def padded(b):
    body = "f = Reshape(x, flat)  y = Pad(f, pads)"
    return graph([b, 2, 3], body, flat=[b, 6], pads=[0, 1, 0, 2])


def picked_per_row(b):
    body = "f = Reshape(x, flat)  i = Add(at, offsets)  y = Gather(f, i)"
    inputs = f"float[{b},5,2] x, int64[{b}] at"
    return graph(inputs, body, flat=[b * 5, 2], offsets=np.arange(b) * 5)


def picked_by_range(b):
    body = """r = Range(zero, rows, one)  u = Unsqueeze(r, last)  i = Concat<axis=1>(u, at)
        y = GatherND(x, i)"""
    return graph(f"float[{b},5,2] x, int64[{b},1] at", body, zero=0, rows=b, one=1, last=[1])


def assigned(b):
    where = np.stack([np.arange(b), np.ones(b, np.int64)], axis=1)
    body = "s = ReduceSum<keepdims=0>(x, last)  y = ScatterND(x, where, s)"
    return graph([b, 4], body, last=[1], where=where)


def gathered_elements(b):
    return graph([b, 4], "y = GatherElements<axis=1>(x, at)", at=np.tile([3, 0], (b, 1)))


def einsum(b):
    body = 'r = Reshape(x, split)  y = Einsum<equation="bij,bkj->bik">(r, r)'
    return graph([b, 6], body, split=[b, 2, 3])


def shared_input(b):
    body = "f = Reshape(x, flat)  y = Mul(f, gain)"
    return graph(f"float[{b},2,3] x, float[6] gain", body, flat=[b, 6])


def branch(b):
    body = f"""y = If(flag) <
        then_branch = t () => (float[{b},6] p) {{ p = Reshape(x, flat) }},
        else_branch = e () => (float[{b},6] q) {{ n = Neg(x)  q = Reshape(n, flat) }}>"""
    return graph(f"float[{b},2,3] x, bool flag", body, flat=[b, 6])


def loop(b):
    body = f"""y = Loop(trips, "", start) <body = step (int64 i, bool go, float[{b},6] h)
        => (bool again, float[{b},6] next) {{
            again = Identity(go)  f = Reshape(x, flat)  s = Add(h, f)  next = Tanh(s) }}>"""
    return graph([b, 2, 3], body, trips=3, start=np.zeros((b, 6)), flat=[b, 6])


def scan(b):
    body = f"""t = Transpose<perm=[1,0,2]>(x)
        y = Scan(start, t) <num_scan_inputs=1, body = step (float[{b},3] h, float[{b},3] item)
        => (float[{b},3] next) {{ s = Add(h, item)  next = Tanh(s) }}>"""
    return graph([b, 4, 3], body, start=np.zeros((b, 3)))


def pieces_in_a_sequence(b):
    body = """s = SplitToSequence<axis=1>(x, widths)  p = SequenceAt(s, zero)
        q = SequenceAt(s, last)  y = Concat<axis=1>(q, p)"""
    return graph([b, 5], body, widths=[2, 3], zero=0, last=-1)


def stretched_by_einsum(b):
    return graph(
        [b, 3], 'y = Einsum<equation="bd,jbd->bj">(x, w)', w=np.tile(weights(4, 1, 3), (1, b, 1))
    )


def function(b):
    source = """<domain: "local", opset_import: ["": 18]>
        flatten (v, shape) => (out) { c = Cast<to=7>(shape)  out = Reshape(v, c) }"""
    return graph([b, 2, 3], "y = local.flatten(x, flat)", functions=source, flat=np.int32([b, 6]))


def without_a_rule(b):
    body = "m = Reshape(x, square)  y = com.microsoft.Inverse(m)"
    return graph([b, 4], body, square=[b, 2, 2])


def determinants(b):
    return graph([b, 8], "m = Reshape(x, square)  y = Det(m)", square=[b, 2, 2, 2])


def classical(b):
    body = """f = Reshape(x, flat)
        y = ai.onnx.ml.LinearRegressor<coefficients=[1.0,2.0,3.0,4.0], intercepts=[0.5]>(f)"""
    return graph([b, 2, 2], body, flat=[b, 4])


def fused(b):
    body = """f = Reshape(x, flat)  g = com.microsoft.FusedGemm<activation="Relu">(f, w)
        y = com.microsoft.BiasGelu(g, bias)"""
    return graph([b, 2, 2], body, flat=[b, 4], w=weights(4, 3), bias=weights(3))


def fused_transposes(b):
    body = """t = Transpose<perm=[1,0,2]>(x)  s = Reshape(t, heads)
        m = com.microsoft.FusedMatMul<transBatchA=1, transBatchB=1, transB=1>(s, s)
        y = Reshape(m, back)"""
    return graph([b, 3, 4], body, heads=[3, b * 2, 2], back=[b, 2, 3, 3])


def four_bit(b):
    packed = np.random.default_rng(0).integers(0, 256, (4, 2, 8), np.uint8)
    body = """f = Reshape(x, flat)
        y = com.microsoft.MatMulNBits<K=32, N=4, bits=4, block_size=16>(f, w, scales)"""
    return graph([b, 4, 8], body, flat=[b, 32], w=packed, scales=weights(8))


def quantized(b):
    body = """q = QuantizeLinear(x, scale, zero)  f = Reshape(q, flat)
        y = DequantizeLinear(f, scale, zero)"""
    return graph([b, 2, 3], body, scale=0.05, zero=np.uint8(128), flat=[b, 6])


MODELS = [
    heads,
    swallowed_by_minus_one,
    reshape_that_was_a_transpose,
    squeezed_away,
    gathered_away,
    flattened,
    class_token,
    expanded_queries,
    tiled_queries,
    zero_state,
    resized,
    sliced_up_to_the_batch,
    last_of_a_unit_axis,
    halves_of_a_doubled_batch,
    padded,
    picked_per_row,
    picked_by_range,
    assigned,
    gathered_elements,
    einsum,
    shared_input,
    branch,
    loop,
    scan,
    pieces_in_a_sequence,
    stretched_by_einsum,
    function,
    without_a_rule,
    determinants,
    classical,
    fused,
    fused_transposes,
    four_bit,
    quantized,
]
