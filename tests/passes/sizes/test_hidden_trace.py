"""Models that are declared dynamic and run at any size: the wrong ones, and the healthy ones."""

import numpy as np
import pytest

import onnxfix
from tests.helpers import (
    assert_answers,
    codes,
    dims,
    feed,
    graph,
    refusal,
    run,
    suspects,
    weights,
    wiring,
)
from tests.passes.sizes.length_models import framing


def by_rows(model, x):
    return np.concatenate([run(model, {"x": row[None]})[0] for row in x])


def window_merge(target):
    body = """w = Reshape(x, windows)  t = Tanh(w)  g = Reshape(t, grid)
        m = Transpose<perm=[0,2,1,3]>(g)  y = Reshape(m, back)"""
    shapes = {"windows": [-1, 3, 4], "grid": target, "back": [-1, 6, 4]}
    return graph(["batch", 6, 4], body, "float[batch,6,4] y", **shapes)


def lost_offset():
    body = """s = ReduceSum<keepdims=0>(x, two)  at = ArgMax<axis=1, keepdims=0>(s)
        i = Add(at, zero)  f = Reshape(x, flat)  y = Gather(f, i)"""
    return graph(["batch", 5, 3], body, "float[batch,3] y", two=[2], zero=[0], flat=[-1, 3])


@pytest.mark.parametrize("model", [window_merge([1, 2, 3, -1]), lost_offset()])
def test_a_batch_that_was_traced_at_one_is_repaired(model):
    fixed, report = onnxfix.repair_with_report(model)
    x = weights(4, *dims(model.graph.input[0])[1:])
    assert not np.allclose(run(model, {"x": x})[0], by_rows(model, x))
    assert_answers(fixed, {"x": x}, [by_rows(model, x)])
    assert "hidden-trace" in codes(report, "assumed")
    assert onnxfix.diagnose(model).outcome == "faulty"


def test_a_row_that_is_picked_by_number_is_a_fault_that_a_loop_repairs():
    body = "r = Gather(x, first)  hit = Greater(r, level)  y = Compress<axis=0>(r, hit)"
    model = graph(["batch", 6], body, "float[n] y", first=0, level=0.0)
    assert onnxfix.diagnose(model).outcome == "faulty"
    assert "--loop-batch" in refusal(model)[1].suggestion
    x = weights(3, 6)
    assert_answers(
        onnxfix.repair(model, loop_batch=True), {"x": x}, [x[x > 0], (x > 0).nonzero()[0]]
    )


def softmax_of_one_row():
    body = "f = Reshape(x, row)  s = Softmax(f)  y = Reshape(s, back)"
    return graph(["batch", 6], body, "float[batch,6] y", row=[1, -1], back=[-1, 6])


def test_a_suspect_is_a_question():
    for options in ({}, {"verify": False}):
        assert [f.code for f in suspects(softmax_of_one_row(), **options)] == ["hidden-trace"]
    report = onnxfix.diagnose(softmax_of_one_row())
    assert report.outcome == "faulty" and "suspect" in str(report).splitlines()[0]
    assert onnxfix.Report.from_json(report.to_json()) == report
    fixed = onnxfix.repair(softmax_of_one_row(), assume={"hidden-trace": "as-written"})
    assert list(map(wiring, fixed.graph.node)) == list(map(wiring, softmax_of_one_row().graph.node))


def test_true_outputs_for_one_sample_settle_no_suspect_of_the_batch():
    model, x = softmax_of_one_row(), weights(1, 6)
    assert suspects(model, inputs={"x": x}, expect={"y": run(model, {"x": x})[0]})


def test_a_number_for_a_declared_axis_ends_its_suspects():
    model, x = softmax_of_one_row(), weights(3, 6)
    assert_answers(onnxfix.repair(model, shapes={"x": [3, 6]}), {"x": x}, run(model, {"x": x}))


def test_a_suspect_is_settled_either_way_by_a_flag_or_by_true_answers():
    model, x = softmax_of_one_row(), weights(3, 6)
    for choice, truth in (("traced", by_rows(model, x)), ("as-written", run(model, {"x": x})[0])):
        examples = {"inputs": [{"x": x}], "expect": [{"y": truth}]}
        for options in ({"assume": {"hidden-trace": choice}}, examples):
            assert_answers(onnxfix.repair(model, **options), {"x": x}, [truth])


def test_framing_that_stops_at_the_traced_length_goes_on():
    model, truth = framing(), framing(30)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "seq"
    assert_answers(onnxfix.repair(model, batch="none"), feed(truth), run(truth, feed(truth)))


def test_an_output_that_is_declared_as_long_as_the_input_is_not_cut():
    body = "p = Pad(x, tail)  c = Conv(p, w)  y = Slice(c, zero, end, two)"
    numbers = {"tail": [0, 0, 0, 0, 0, 4], "zero": [0], "end": [23], "two": [2]}
    model = graph([1, 1, "seq"], body, "float[1,1,seq] y", w=np.ones((1, 1, 1)), **numbers)
    fixed, x = onnxfix.repair(model), weights(1, 1, 40)
    assert_answers(fixed, {"x": x}, [x])
    assert dims(fixed.graph.output[0]) == [1, 1, "seq"]


def cropped(seq=22):
    body = (
        "d = Conv<strides=[2]>(x, w)  u = ConvTranspose<strides=[2]>(d, v)  y = Slice(u, a, b, two)"
    )
    kernels = {"w": weights(1, 1, 2), "v": weights(1, 1, 12)}
    return graph([1, 1, seq], body, a=[4], b=[4 + seq], two=[2], **kernels)


def test_the_shape_of_an_output_settles_a_cut_or_is_refused():
    shapes, truth = {"x": {2: "seq"}, "y": {2: "seq"}}, cropped(31)
    fixed = onnxfix.repair(cropped(), shapes=shapes)
    assert_answers(fixed, feed(truth), run(truth, feed(truth)))
    halved = graph([1, 1, 8], "y = MaxPool<kernel_shape=[2], strides=[2]>(x)")
    assert refusal(halved, shapes=shapes)[0].code == "output-shape"


def test_flattened_siblings_get_one_layout():
    body = "a, b = Split<axis=2>(x, parts)  y = Reshape(a, one)  box = Reshape(b, four)"
    shapes = {"parts": [1, 4], "one": [-1, 1], "four": [-1, 4]}
    model, x = graph([1, 6, 5], body, "float y, float box", **shapes), weights(3, 6, 5)
    assert_answers(onnxfix.repair(model), {"x": x}, np.split(x.reshape(18, 5), [1], axis=1))


def test_a_model_that_stays_static_says_so_first():
    body = "k = Greater(x, zero)  f = Reshape(k, flat)  y = Compress(x, f)"
    report = onnxfix.repair_with_report(graph([1, 6], body, "float[n] y", zero=0.0, flat=[-1]))[1]
    assert "static" in str(report).splitlines()[0]


def test_one_name_for_two_lengths_takes_a_flag():
    body = "t = Transpose<perm=[0,2,1]>(memory)  y = MatMul(x, t)"
    model = graph("float[batch,seq,6] x, float[batch,seq,6] memory", body, "float[batch,seq,seq] y")
    fixed = onnxfix.repair(model, shapes={"memory": ["batch", "source", 6]})
    x, memory = weights(2, 3, 6), weights(2, 9, 6)
    assert dims(fixed.graph.output[0]) == ["batch", "seq", "source"]
    assert_answers(fixed, {"x": x, "memory": memory}, [x @ memory.transpose(0, 2, 1)])


HEALTHY = {
    "a -1 for the rows": lambda: window_merge([-1, 2, 3, 4]),
    "a fixed output_shape": lambda: graph(
        ["batch", 2, 1],
        "y = ConvTranspose<output_shape=[4]>(x, w)",
        "float[batch,2,4] y",
        w=weights(2, 2, 4),
    ),
    "a Resize by 0.7": lambda: graph(
        ["batch", 1, 10], 'y = Resize(x, "", by)', "float[batch,1,7] y", by=[1, 1, 0.7]
    ),
    "fewer indices than data": lambda: graph(
        "float[10,4] x, int64[batch,3] at", "y = GatherElements<axis=1>(x, at)", "float[batch,3] y"
    ),
    "the first token": lambda: graph(
        ["batch", "seq", 3], "y = Gather<axis=1>(x, first)", "float[batch,3] y", first=0
    ),
    "a sum over a fixed axis": lambda: graph(
        ["batch", 12], "s = ReduceSum(x, one)  y = Div(s, n)", "float[batch,1] y", one=[1], n=12.0
    ),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_model_is_left_alone_and_is_no_suspect(name):
    model = HEALTHY[name]()
    fixed, report = onnxfix.repair_with_report(model)
    assert (report.outcome, codes(report, "suspect", "assumed")) == ("unchanged", set())
    arrays = feed(model, batch=3, seq=9)
    assert_answers(fixed, arrays, run(model, arrays))
