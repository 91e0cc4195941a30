"""Forms that TensorFlow, TFLite, JAX and graph libraries export, and their look-alikes."""

import numpy as np
import pytest

import onnxfix
from tests.exports.learning import learn
from tests.helpers import (
    assert_answers,
    assert_repaired,
    assert_rows,
    codes,
    evidence,
    feed,
    graph,
    needs_recent,
    operators,
    refusal,
    run,
    weights,
)


def loop_after_a_first_step(batch=1, seq=12, *, short=0):
    body = """steps = Transpose<perm=[1,0,2]>(x)  start = Gather(steps, zero)  go = Less(one, n)
        k, y, all = Loop("", go, one, start)
        <body = step (int64 i, bool c, int64 t, float[?,?] h)
            => (bool more, int64 next, float[?,?] state, float[?,?] kept) {
                next = Add(t, one)  row = Gather(steps, t)  p = MatMul(h, w)  s = Add(p, row)
                state = Tanh(s)  kept = Identity(state)
                end = Identity(n)  more = Less(next, end) }>"""
    outputs = f"float[{batch},4] y, float[{seq - short - 1},{batch},4] all"
    return graph([batch, seq, 4], body, outputs, n=seq - short, zero=0, one=1, w=weights(4, 4))


def test_a_while_loop_that_counts_from_one():
    assert_repaired(loop_after_a_first_step)


def test_a_while_loop_that_stops_early_is_read_like_a_slice():
    def build(seq=12, *, short=1):
        return loop_after_a_first_step(seq=seq, short=short)

    assert codes(assert_repaired(build)[1], "assumed") == {"ambiguous-cut"}
    options = {"shapes": {"x": {1: "seq"}}, "batch": "none"}
    assert refusal(build(short=7), **options)[0].choices[:2] == ("start", "end")
    fixed, report = onnxfix.repair_with_report(
        build(short=7), assume={"ambiguous-cut": "start"}, **options
    )
    assert report.axes[0].limits.min == 5
    assert_answers(fixed, feed(longer := build(20, short=15)), run(longer, feed(longer)))


def test_a_fixed_count_along_a_declared_axis_is_a_guess():
    model, longer = loop_after_a_first_step(), loop_after_a_first_step(seq=20, short=8)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "seq"
    report = onnxfix.repair_with_report(model, batch="none")[1]
    assert codes(report) >= {"baked-size"} and codes(report, "assumed") == {"hidden-trace"}
    kept = onnxfix.repair(model, batch="none", assume={"hidden-trace": "as-written"})
    assert_answers(kept, feed(longer), run(longer, feed(longer)))


def while_loop(batch=1, seq=12, *, stop="Less(next, n)"):
    body = f"""steps = Transpose<perm=[1,0,2]>(x)  first = Less(nought, count)
        go = And(first, first)  k, last, all = Loop(n, go, zero, start)
        <body = step (int64 i, bool c, int64 t, float[?,?] h)
            => (bool more, int64 next, float[?,?] state, float[?,?] kept) {{
                next = Add(t, one)  row = Gather(steps, t)  p = MatMul(h, w)  s = Add(p, row)
                state = Tanh(s)  kept = Identity(state)  trips = Cast<to=1>(i)
                a = Less(trips, count)  b = {stop}  more = And(a, b) }}>
        y = Transpose<perm=[1,0,2]>(all)"""
    numbers = {"n": seq, "count": float(seq), "nought": 0.0, "zero": 0, "one": 1}
    stored = {"w": weights(4, 4), "start": np.zeros((batch, 4))}
    return graph([batch, seq, 4], body, f"float[{batch},{seq},4] y", **numbers, **stored)


def test_a_while_loop_that_counts_to_the_traced_length():
    fixed, report = assert_repaired(while_loop)
    assert evidence(report)["batch"] == "verified" and operators(fixed).count("Loop") == 1


def test_a_while_loop_that_the_data_ends_has_no_batch():
    model = while_loop(stop="Less(total, count)  total = ReduceSum<keepdims=0>(s)")
    assert refusal(model, shapes={"x": {0: "batch"}})[0].code == "no-batch-rule"


def test_pads_that_are_computed_by_padding_a_constant_are_no_data():
    body = """s = Shape(x)  rank = Size(s)  added = Sub(rank, one)  more = Mul(unit, added)
        table = Pad(own, more)
        t = Transpose(table)  pads = Reshape(t, flat)  y = Pad(x, pads)"""
    model = graph([1, 5], body, own=[[2, 0]], unit=[1, 0, 0, 0], one=1, flat=[-1])
    assert_rows(onnxfix.repair(model, shapes={"x": {0: "batch"}}), model)


def packed(batch=1, seq=12, declared=None):
    body = "t = Transpose<perm=[1,0,2]>(x)"
    body += '  y = GRU<hidden_size=2, direction="reverse">(t, w, r, "", lengths)'
    stored = {
        "w": weights(1, 6, 4),
        "r": weights(1, 6, 2),
        "lengths": np.full(batch, seq, np.int32),
    }
    return graph(
        [batch, declared or seq, 4], body, f"float[{declared or seq},1,{batch},2] y", **stored
    )


def test_constant_lengths_of_a_recurrence_are_baked():
    assert_repaired(lambda batch=1, seq=12: packed(batch, seq))
    x = {"x": weights(1, 20, 4)}
    assert_answers(onnxfix.repair(packed(declared="seq")), x, run(packed(seq=20), x))


def pooled_branch(height=12, width=20, joined=True):
    join = "Concat<axis=1>(u, x)" if joined else "Identity(u)"
    by = [1.0, 1.0, height, width] if joined else [1.0, 1.0, 12, 20]
    return graph(
        [1, 2, height, width], f'p = GlobalAveragePool(x)  u = Resize(p, "", by)  y = {join}', by=by
    )


def test_a_pooled_cell_is_spread_over_as_much_as_its_consumers_need():
    assert "frozen-scale" in codes(
        assert_repaired(lambda height=8, width=10: pooled_branch(height, width))[1]
    )
    alone = assert_repaired(lambda height=12, width=20: pooled_branch(height, width, False))[1]
    assert "frozen-scale" not in codes(alone)


def test_a_pool_is_adaptive_if_its_output_is_said_to_have_fixed_sizes():
    model, x = (
        graph([1, 2, 12], "y = AveragePool<kernel_shape=[6], strides=[6]>(x)"),
        weights(1, 2, 24),
    )
    for output, cells in (({"y": [1, 2, 2]}, 2), ({}, 4)):
        fixed = onnxfix.repair(model, shapes={"x": [1, 2, "seq"], **output}, batch="none")
        assert_answers(fixed, {"x": x}, [x.reshape(1, 2, cells, -1).mean(3)])


def test_a_step_for_each_sample_gets_its_axis_before_the_product():
    body = "p = Mul(t, rates)  s = Sin(p)  c = Cos(p)"
    body += "  j = Concat<axis=0>(s, c)  y = Unsqueeze(j, zero)"
    model = graph("float[batch] t", body, "float[batch,12] y", rates=weights(6), zero=[0])
    angles = weights(3)[:, None] * weights(6)
    want = np.hstack([np.sin(angles), np.cos(angles)])
    assert_answers(onnxfix.repair(model), {"t": weights(3)}, [want])


def test_a_vector_that_never_gets_an_axis_is_not_realigned():
    model = graph("float[batch] t", "y = Mul(t, rates)", "float[batch] y", rates=weights(6))
    assert "misaligned-operand" not in {f.code for f in onnxfix.diagnose(model).findings}


def test_an_axis_that_another_input_indexes_into_is_no_batch():
    model = graph("float[14,6] x, int64[40] edges", "y = Gather(x, edges)")
    _, report = onnxfix.repair_with_report(model, shapes={"x": ["nodes", 6], "edges": ["count"]})
    assert not any(axis.batch for axis in report.axes)


def test_a_cut_to_the_length_of_the_input_stops_where_there_is_too_little_to_cut():
    body = """c = Conv<strides=[8]>(x, w)  u = ConvTranspose<strides=[8]>(c, v)
        y = Slice(u, zero, end, two)"""
    stored = {"w": weights(1, 1, 8), "v": weights(1, 1, 11), "zero": [0], "end": [40], "two": [2]}
    fixed = onnxfix.repair(
        graph([1, 1, 40], body, **stored),
        shapes={"x": [1, 1, "seq"]},
        assume={"ambiguous-cut": "seq"},
    )
    assert run(fixed, {"x": weights(1, 1, 51)})[0].shape == (1, 1, 51)
    with pytest.raises(Exception, match="onnxfix requires"):
        run(fixed, {"x": weights(1, 1, 55)})


@needs_recent
@pytest.mark.parametrize("tokens", ["Identity(x)", "Reshape(x, flat)"])
def test_a_mixture_of_experts_gets_a_batch(tokens):
    body = f"""t = {tokens}  f = Reshape(x, flat)  r = MatMul(f, gate)
        m = com.microsoft.MoE<k=2, activation_type="relu">(t, r, up, "", down)
        y = Reshape(m, back)"""
    stored = {"gate": weights(8, 3), "up": weights(3, 8, 8), "down": weights(3, 8, 8, seed=1)}
    model = graph([1, 5, 8], body, "float[1,5,8] y", flat=[5, 8], back=[1, 5, 8], **stored)
    fixed = onnxfix.repair(model, shapes={"x": {0: "batch"}})
    assert "Loop" not in operators(fixed)
    assert_rows(fixed, model)


@pytest.mark.parametrize("times", [2, 3])
def test_a_gather_by_repeated_indices_is_an_upsampling(times):
    def build(batch=1, seq=12):
        return graph([batch, seq, 2], "y = Gather<axis=1>(x, at)", at=np.arange(seq).repeat(times))

    assert_repaired(build)


@pytest.mark.parametrize(("mode", "offset"), [("nearest", 0), ("nearest-exact", 0.5)])
def test_a_gather_that_upsamples_to_the_length_of_another_tensor(mode, offset):
    def build(seq=12):
        body = "p = MaxPool<kernel_shape=[2], strides=[2]>(x)  u = Gather<axis=2>(p, at)"
        at = ((np.arange(seq) + offset) * (seq // 2) // seq).astype(int)
        return graph([1, 2, seq], body + "  y = Add(x, u)", at=at)

    odd, even = [{"seq": 31}], [{"seq": 20}]
    assert_repaired(build, odd, assume={"nearest-mode": mode})
    assert_repaired(lambda seq=13: build(seq), odd + even)
    learn(build, exports=[{"seq": 32}, {"seq": 17}], new=odd)
    from_one = assert_repaired(build, even)[1]
    from_two = learn(build, exports=[{"seq": 12}, {"seq": 32}], new=even)[1]
    assert [report.axes[0].accepts(31) for report in (from_one, from_two)] == [False, False]


def nearest_table(seq=12, *, offset=0.0):
    rows = ((np.arange(seq, dtype="f") + offset) * np.float32(5 / seq)).astype(int)
    return graph([1, seq, 4], "y = Add(x, table)", table=weights(5, 4)[rows])


def test_a_table_whose_rows_repeat_may_have_been_resized_along_time():
    assert refusal(nearest_table, batch="none")[0].code == "position-grid"
    assert_repaired(nearest_table, assume={"position-grid": "nearest"})
    assert "folded-constant" in codes(learn(nearest_table)[1])
    learn(lambda seq: nearest_table(seq, offset=0.5), exports=[{"seq": 16}, {"seq": 37}])


@pytest.mark.parametrize(
    ("body", "stored"),
    [
        ('p = GlobalMaxPool(x)  y = Resize(p, "", "", to)', lambda seq: {"to": [1, 2, seq]}),
        ("p = GlobalMaxPool(x)  y = Expand(p, to)", lambda seq: {"to": [1, 2, seq]}),
        ("y = Gather<axis=2>(x, at)", lambda seq: {"at": np.arange(seq)}),
    ],
)
def test_an_output_that_is_declared_as_long_as_the_input_is_made_so(body, stored):
    fixed, x = (
        onnxfix.repair(graph([1, 2, "seq"], body, "float[1,2,seq] y", **stored(12))),
        {"x": weights(1, 2, 17)},
    )
    assert_answers(fixed, x, run(graph([1, 2, 17], body, **stored(17)), x))


def test_the_width_of_a_layer_is_not_the_length_that_an_output_is_declared_with():
    body = "p = ReduceMean<keepdims=0>(x, one)  y = MatMul(p, w)"
    model = graph([1, "seq", 4], body, "float[1,seq] y", one=[1], w=weights(4, 12))
    assert codes(onnxfix.repair_with_report(model)[1]) == {"stale-annotation"}


def test_learned_queries_are_not_the_length_that_an_output_is_declared_with():
    body = "p = ReduceMean(x, one)  e = Expand(p, to)  y = Add(e, queries)"
    stored = {"one": [1], "to": [1, 10, 1], "queries": weights(10, 4)}
    model = graph([1, "seq", 4], body, "float[1,seq,4] y", **stored)
    assert codes(onnxfix.repair_with_report(model)[1]) == {"stale-annotation"}
