"""Relative positions, inverse STFTs, routed tokens, operand types and fused operators."""

import numpy as np
import pytest

import onnxfix
from tests.helpers import (
    END,
    assert_answers,
    assert_repaired,
    codes,
    evidence,
    feed,
    free_shapes,
    graph,
    needs_recent,
    refusal,
    run,
    weights,
)

SIZES = [{"batch": 3, "seq": 20, "past": 9}, {"batch": 2, "seq": 2, "past": 3}]


def by_distance(window, seq):
    """The rows for the distances from -window to window, and zeros beyond."""
    rows = np.pad(weights(2 * window + 1, 4), [(seq, seq), (0, 0)])
    return rows[window + 1 : window + 2 * seq]


def windowed_attention(batch=1, seq=9, *, window=3, folded=True):
    body = """d = MatMul(x, keys)  p = Pad(d, column)  f = Reshape(p, flat)  g = Pad(f, behind)
        v = Reshape(g, skewed)  s = Slice(v, starts, ends, axes)  w = Softmax(s)
        p2 = Pad(w, columns)  f2 = Reshape(p2, flat2)  g2 = Pad(f2, front)
        v2 = Reshape(g2, skewed2)  s2 = Slice(v2, one, end, two)  y = MatMul(s2, items)"""
    table = by_distance(window, seq)
    stored = {"keys": table.T[None], "items": table[None], "one": [1], "two": [2], "end": [END]}
    stored |= {
        "column": [0] * 5 + [1],
        "behind": [0, 0, 0, seq - 1],
        "flat": [batch, 2 * seq * seq],
    }
    stored |= {"skewed": [batch, seq + 1, 2 * seq - 1], "skewed2": [batch, seq, 2 * seq]}
    stored |= {"starts": [0, seq - 1], "ends": [seq, END], "axes": [1, 2], "front": [0, seq, 0, 0]}
    stored |= {"columns": [0] * 5 + [seq - 1], "flat2": [batch, seq * (2 * seq - 1)]}
    if not folded:
        del stored["keys"], stored["items"]
        zeros = seq - window - 1
        stored |= {"rows": weights(2 * window + 1, 4)[None], "around": [0, zeros, 0] * 2}
        stored |= {"zero": [0], "count": [2 * seq - 1]}
        body = f"""padded = Pad(rows, around)  items = Slice(padded, zero, count, one)
            keys = Transpose<perm=[0,2,1]>(items)  {body}"""
    return graph([batch, seq, 4], body, **stored)


def test_a_window_whose_padding_was_not_folded_serves_any_length():
    fixed = onnxfix.repair(windowed_attention(folded=False), shapes={"x": {1: "seq"}})
    for truth in (windowed_attention(1, seq) for seq in (2, 6, 20)):
        assert_answers(fixed, feed(truth), run(truth, feed(truth)))


@pytest.mark.parametrize("rows", [1, 2])
def test_a_window_of_distances_serves_any_length(rows):
    assert_repaired(lambda batch=rows, seq=9: windowed_attention(batch, seq), SIZES)


def test_a_window_that_the_trace_did_not_pass_is_a_limit():
    def build(seq=9):
        return windowed_attention(1, seq, window=12)

    report = assert_repaired(build, [{"seq": 4}])[1]
    assert report.axes[0].limits.max == 9


def overlap_add(seq=64, *, as_input=True, dtype=np.int32):
    """Frames of 16 every 8, added up again as torch writes it."""
    frames = seq // 8 + 1
    total, at = 8 * frames + 8, (np.arange(frames)[:, None] * 8 + np.arange(16)).reshape(-1, 1)
    body = """p = Pad(x, both)  f = Conv<strides=[8]>(p, w)  t = Transpose<perm=[0,2,1]>(f)
        flat = Reshape(t, to)  zeros = ConstantOfShape(size)
        sum = ScatterND<reduction="add">(zeros, at, flat)  y = Slice(sum, start, end)"""
    stored = {"both": [0, 0, 8, 0, 0, 8], "w": weights(16, 1, 16), "to": [16 * frames]}
    stored |= {"size": [total], "start": [8], "end": [8 + seq if as_input else total - 8]}
    length = seq if as_input else total - 16
    return graph([1, 1, seq], body, f"float[{length}] y", at=at.astype(dtype), **stored)


def assert_adds_up(fixed, seq, as_input):
    truth = overlap_add(seq, as_input=as_input, dtype=np.int64)
    assert_answers(fixed, feed(truth), run(truth, feed(truth)))


def test_an_overlap_add_of_whole_hops_takes_only_those_unless_told_where_it_ends():
    shapes = {"x": {2: "seq"}}
    fixed, report = onnxfix.repair_with_report(overlap_add(), shapes=shapes)
    assert "operand-type" in codes(report) and report.axes[0].limits.multiple_of == 8
    assert_adds_up(fixed, 104, True)
    with pytest.raises(Exception, match="onnxfix requires"):
        assert_adds_up(fixed, 101, True)
    for choice in ("input", "frames"):
        fixed = onnxfix.repair(overlap_add(), shapes=shapes, assume={"overlap-add-length": choice})
        assert_adds_up(fixed, 101, choice == "input")


@pytest.mark.parametrize("as_input", [True, False])
def test_an_overlap_add_with_a_part_of_a_hop_shows_where_it_ends(as_input):
    fixed = onnxfix.repair(overlap_add(69, as_input=as_input), shapes={"x": {2: "seq"}})
    assert_adds_up(fixed, 99, as_input)


def test_integers_of_two_widths_are_widened_and_nothing_is_narrowed():
    mixed = graph("int32[2] a, int64[2] b", "y = Concat<axis=0>(a, b)", "int64[4] y")
    arrays = {"a": np.int32([1, -2]), "b": np.int64([2**40, 3])}
    assert_answers(onnxfix.repair(mixed, keep_static=True), arrays, [np.int64([1, -2, 2**40, 3])])
    body = "y = GatherND(x, at)"
    lossy = graph("float[3] x, uint64[2,1] at", body, "float[2] y")
    assert refusal(lossy)[0].code == "cannot-run"
    healthy = graph("float[4] x, int32[2] at", "y = Gather(x, at)")
    assert not onnxfix.diagnose(healthy, keep_static=True).findings


def routed(batch=1, seq=12, *, capacity=False):
    body = """t = Reshape(x, tokens)  g = MatMul(t, gate)  on = Greater(g, zero)  at = NonZero(on)
        row = Squeeze(at, first)  rows = Slice(row, first, most)  chosen = Gather(t, rows)
        e = MatMul(chosen, w)  column = Unsqueeze(rows, one)
        sum = ScatterND<reduction="add">(zeros, column, e)  y = Reshape(sum, back)"""
    body = body if capacity else body.replace("Slice(row, first, most)", "Identity(row)")
    stored = {"tokens": [-1, 4], "gate": weights(4), "w": weights(4, 4), "zero": 0.0, "one": [1]}
    stored |= {"first": [0], "most": [5], "zeros": np.zeros((batch * seq, 4))}
    return graph([batch, seq, 4], body, back=[batch, seq, 4], **stored)


@pytest.mark.parametrize("rows", [1, 2])
def test_tokens_that_are_routed_keep_their_rows(rows):
    report = assert_repaired(lambda batch=rows, seq=12: routed(batch, seq), SIZES)[1]
    assert evidence(report)["batch"] == "verified" and "coupled-rows" not in codes(report, "note")


def test_an_expert_with_a_capacity_gets_no_batch():
    assert refusal(routed(capacity=True), shapes={"x": {0: "batch"}})[0].code == "no-batch-rule"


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


def test_a_capacity_is_suspect_when_the_tokens_are_freed():
    for capacity in (False, True):
        report = onnxfix.diagnose(routed(capacity=capacity), shapes={"x": {1: "seq"}})
        assert ("capacity" in codes(report, "suspect")) == capacity


def test_an_overlap_add_is_filled_up_to_the_length_of_the_input():
    def build(seq=43):
        body = """f = Conv<strides=[8]>(x, w)  s = ConvTranspose<strides=[8]>(f, w)
            y = Pad(s, rest)"""
        return graph([1, 1, seq], body, w=weights(2, 1, 16), rest=[0] * 5 + [seq % 8])

    assert_repaired(build, [{"seq": 64}, {"seq": 29}])


@pytest.mark.parametrize(("seq", "level"), [(101, "inferred"), (99, "verified")])
def test_an_answer_with_the_traced_part_of_a_hop_does_not_show_where_it_ends(seq, level):
    truth = overlap_add(seq, dtype=np.int64)
    answer = {"inputs": feed(truth), "expect": {"y": run(truth, feed(truth))[0]}}
    report = onnxfix.repair_with_report(overlap_add(69), shapes={"x": {2: "seq"}}, **answer)[1]
    assert report.axes[0].evidence == level
