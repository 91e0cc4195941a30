"""The runtime's fused operators, and axes beside one whose size the data decides."""

import numpy as np
import onnx_ir as ir
import pytest

import onnxfix
from onnxfix._driver.request import read_request
from onnxfix._options import Options
from onnxfix._results import listed
from onnxfix._shapes.analysis import Reading
from onnxfix._shapes.walk import analyse
from tests.helpers import (
    assert_answers,
    assert_repaired,
    evidence,
    feed,
    free_shapes,
    graph,
    needs_recent,
    run,
    weights,
)


def multi_head(batch=1, seq=5, past=6):
    body = """a, k, v = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>(
        x, x, x, "", "", bias, keys, keys)  y = Reshape(a, to)"""
    inputs = f"float[{batch},{seq},8] x, float[{batch},2,{past},4] keys"
    bias = np.zeros((1, 1, seq, past + seq))
    return graph(inputs, body, "float y, float k", bias=bias, to=[batch, seq, 2, 4])


def multi_head_by_length(batch=1, seq=5):
    body = 'y = com.microsoft.MultiHeadAttention<num_heads=2>(x, x, x, "", n)'
    return graph([batch, seq, 8], body, n=np.int32([seq] * batch))


def ends_then_starts(batch=1, seq=6):
    body = """ends = Add(n, two)  starts = Min(n, one)  both = Concat<axis=0>(ends, starts)
        a = com.microsoft.Attention<num_heads=2>(x, w, b, both)  y = Reshape(a, to)"""
    stored = {"w": weights(8, 24), "b": weights(24), "one": np.int32(1), "two": np.int32(2)}
    return graph(f"float[{batch},{seq},8] x, int32[{batch}] n", body, to=[batch, -1], **stored)


def embedded(batch=1, seq=5):
    body = """e, n = com.microsoft.EmbedLayerNormalization(ids, "", words, places, "", g, b)
        y = Reshape(e, to)"""
    stored = {"words": weights(9, 4), "places": weights(32, 4), "g": weights(4), "b": weights(4)}
    return graph(f"int32[{batch},{seq}] ids", body, to=[batch, seq, 2, 2], **stored)


def scattered(batch=1, seq=5):
    body = "c = TensorScatter(cache, x, at)  y = Reshape(c, to)"
    inputs = f"float[{batch},2,32,4] cache, float[{batch},2,{seq},4] x, int64[{batch}] at"
    return graph(inputs, body, opset=24, to=[batch, -1])


def scores(batch=1, seq=5):
    body = 'a, "", "", s = Attention(x, x, x)  y = Reshape(s, to)'
    return graph([batch, 2, seq, 4], body, opset=23, to=[2 * batch, seq, seq])


@pytest.mark.parametrize(
    "build", [multi_head, multi_head_by_length, ends_then_starts, embedded, scattered, scores]
)
@needs_recent
def test_axes_are_followed_through_a_fused_operator(build):
    sizes = [{"batch": 3, "seq": 20, "past": 9}, {"batch": 2, "seq": 7, "past": 3}]
    assert evidence(assert_repaired(build, sizes)[1])["batch"] == "verified"


def test_the_table_of_a_fused_embedding_is_a_limit():
    report = onnxfix.repair_with_report(embedded(), shapes=free_shapes(embedded))[1]
    assert [axis.limits.max for axis in report.axes] == [None, 32]


def test_a_mask_of_ends_and_then_starts_keeps_that_order():
    def build(batch):
        body = "a = com.microsoft.Attention<num_heads=2>(x, w, b, n)  y = Reshape(a, to)"
        inputs = f"float[{batch},6,8] x, int32[{2 * batch}] n"
        return graph(inputs, body, w=weights(8, 24), b=weights(24), to=[batch, 48])

    fixed = onnxfix.repair(build(1), shapes={"x": {0: "batch"}, "n": ["2*batch"]})
    arrays = feed(build(3)) | {"n": np.int32([6, 4, 5, 0, 1, 2])}
    assert_answers(fixed, arrays, run(build(3), arrays))


def durations(seq=6):
    """Each token lasts as long as the data says, as in a voice."""
    body = """c = Cast<to=7>(x)  a = Abs(c)  ends = CumSum(a, zero)  n = ReduceMax<keepdims=0>(ends)
        m = Add(n, one)  frames = Range(zero, m, one)  column = Reshape(ends, tall)
        on = Less(frames, column)  f = Cast<to=1>(on)  y = Reshape(f, to)"""
    return graph([seq], body, f"float[1,{seq},?] y", zero=0, one=1, tall=[-1, 1], to=[1, seq, -1])


def test_a_length_is_followed_past_an_axis_that_the_data_decides():
    assert_repaired(durations, [{"seq": 12}, {"seq": 5}])


def quantized(operator, shape, **stored):
    """The operator on the quantized input `q`, with `s` and `z` for every scale and zero point."""
    body = f"""q = QuantizeLinear(x, s, z)  k = Greater(x, s)  r = com.microsoft.{operator}
        d = DequantizeLinear(r, s, z)  y = Reshape(d, to)"""
    return graph(shape, body, s=0.05, z=np.uint8(128), to=[shape[0], -1], **stored)


def quantized_conv(batch=1, height=8, width=12):
    conv = "QLinearConv<channels_last=1, strides=[2,2]>(q, s, z, w, s, z, s, z)"
    kernel = (128 + 3 * weights(4, 3, 3, 3)).astype(np.uint8)
    return quantized(conv, [batch, height, width, 3], w=kernel)


def quantized_pool(batch=1, height=8, width=12):
    return quantized("NhwcMaxPool<kernel_shape=[2,3]>(q)", [batch, height, width, 3])


def quantized_where(batch=1, seq=5):
    return quantized("QLinearWhere(k, q, s, z, z, s, z, s, z)", [batch, seq])


def quantized_embedding(batch=1, seq=5):
    body = """e, n = com.microsoft.QEmbedLayerNormalization(ids, "", words, places, "", g, g, "",
        s, s, "", s, s, z, z, "", z, z)  y = Reshape(e, to)"""
    shapes = {"words": (9, 4), "places": (32, 4), "g": (4,)}
    stored = {name: (128 + 30 * weights(*dims)).astype(np.uint8) for name, dims in shapes.items()}
    inputs, to = f"int32[{batch},{seq}] ids", [batch, seq, 2, 2]
    return graph(inputs, body, s=0.05, z=np.uint8(128), to=to, **stored)


@pytest.mark.parametrize(
    "build", [quantized_conv, quantized_pool, quantized_where, quantized_embedding]
)
@needs_recent
def test_axes_are_followed_through_a_quantized_operator(build):
    assert evidence(assert_repaired(build)[1])["batch"] == "verified"


@pytest.mark.parametrize(
    ("node", "shape", "result"),
    [
        ("com.microsoft.BiasAdd(x, four, x)", "n,t,4", "n, t, 4"),
        ("com.microsoft.BiasSplitGelu(x, four)", "n,t,4", "n, t, 2"),
        ("com.microsoft.SkipGroupNorm(x, four, four, x)", "n,t,t,4", "n, t, t, 4"),
        ("com.microsoft.NhwcConv(x, kernel)", "n,t,t,4", "n, t-1, t-2, 6"),
        ("SwiGLU(x, x)", "n,t", "n, t"),
        ("LogCumSumExp<axis=1>(x)", "n,t", "n, t"),
        ("CausalConvWithState(x, taps)", "n,4,t", "n, 4, t"),
        ("GroupedMatMul(x, taps, picks)", "n,1", "n, 2, 3"),
        ("LinearAttention<q_num_heads=2, kv_num_heads=2>(x, x, x)", "n,t,4", "n, t, 4"),
    ],
)
def test_operators_that_the_runtime_does_not_run_on_a_cpu_have_rules(node, shape, result):
    stored = {"four": weights(4), "kernel": weights(6, 2, 3, 4), "taps": weights(4, 1, 3)}
    inputs = f"float[{shape}] x, int64[n,2] picks"
    model = ir.from_proto(graph(inputs, f"y = {node}", "float[?] y", **stored))
    request = read_request(model, Options()).with_axes(size_hint={"n": 5})
    request = request.with_axes(size_hint={name: 9 for name in request.axes if name != "n"})
    analysis = analyse(model, Reading(request.bind()))
    assert listed(analysis.sizes(model.graph.outputs[0])) == f"[{result}]"
    assert any(lane.outputs.get(0) == 0 for lane in analysis.lanes[model.graph.node(0)])
