"""The runtime's fused operators, and axes beside one whose size the data decides."""

import numpy as np
import pytest

import onnxfix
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
