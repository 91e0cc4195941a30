"""The original cannot vouch for what it shares with the repair: a shape, an order, a rounding."""

import numpy as np
import pytest

import onnxfix
from tests.helpers import graph, run, weights

BATCH = {"shapes": {"x": {0: "batch"}}}
SEQ = {"shapes": {"x": {1: "seq"}}, "batch": "none"}
SHORTER = {"shapes": {"x": ["batch", "seq"]}, "ranges": {"seq": (2, 12)}}


def beside_a_constant(dims, shape, said):
    outputs = f"float[?,?] y, float[{said}] z"
    return graph(dims, "y = Neg(x)  z = Identity(c)", outputs, c=np.ones(shape, np.float32))


@pytest.mark.parametrize(
    ("dims", "shape", "said", "options", "level"),
    [
        ([4, 12], (4, 12), "4,12", BATCH, "inferred"),
        ([4, 12], (5, 12), "5,12", BATCH, "verified"),
        ([1, 12], (2, 1, 8), "2,1,8", BATCH, "inferred"),
        (["batch", 12], (4, 12), "batch,12", {}, "inferred"),
        (["batch", 12], (4, 12), "4,12", {}, "verified"),
        ([1, 12], (1, 12), "1,12", SHORTER, "inferred"),
        ([1, 12], (1, 7), "1,7", SHORTER, "verified"),
    ],
)
def test_an_output_without_data_may_have_followed_the_axis(dims, shape, said, options, level):
    _, report = onnxfix.repair_with_report(beside_a_constant(dims, shape, said), **options)
    assert report.axes[-1].evidence == level
    assert ("'z' rests on no data" in (report.axes[-1].reason or "")) == (level == "inferred")


def test_a_true_answer_shows_that_a_constant_output_is_meant():
    def reference(arrays):
        return [-arrays["x"], np.ones((4, 12), np.float32)]

    model = beside_a_constant([4, 12], (4, 12), "4,12")
    fixed, report = onnxfix.repair_with_report(model, reference=reference, **BATCH)
    assert report.axes[0].evidence == "verified"
    assert run(fixed, {"x": weights(7, 12)})[1].shape == (4, 12)


def test_a_constant_output_gets_the_batch_where_it_is_declared():
    fixed = onnxfix.repair(beside_a_constant([1, 12], (2, 1, 8), "2,batch,8"), **BATCH)
    np.testing.assert_array_equal(run(fixed, {"x": weights(5, 12)})[1], np.ones((2, 5, 8)))


@pytest.mark.parametrize(
    ("rows", "said", "shape"),
    [
        (1, "1,batch,8", (1, 5, 8)),
        (1, "1,seq,8", (5, 1, 8)),
        ("batch", "1,N,8", (1, 5, 8)),
        ("batch", "1,unk__3,8", (5, 1, 8)),
    ],
)
def test_a_name_on_an_axis_of_size_one_may_place_the_batch(rows, said, shape):
    model = graph([rows, 8], "n = Neg(x)  y = Reshape(n, to)", f"float[{said}] y", to=[1, 1, 8])
    x = weights(5, 8)
    fixed = onnxfix.repair(model, **BATCH)
    np.testing.assert_array_equal(run(fixed, {"x": x})[0], -x.reshape(shape))


@pytest.mark.parametrize(("axis", "level"), [(0, "verified"), (1, "inferred")])
def test_flattened_rows_may_take_turns_if_the_batch_was_not_first(axis, level):
    dims = [[1, 5, 6], [5, 1, 6]][axis]
    model = graph(dims, "f = Reshape(x, to)  y = Neg(f)", "float[5,6] y", to=[5, 6])
    fixed, report = onnxfix.repair_with_report(model, shapes={"x": {axis: "batch"}})
    assert report.axes[0].evidence == level
    rows = weights(3, 5, 6)
    x = np.ascontiguousarray(np.moveaxis(rows, 0, axis))
    np.testing.assert_array_equal(run(fixed, {"x": x})[0], -rows.reshape(15, 6))


def halved(seq):
    body = 'y = Resize<mode="linear">(x, , , to)'
    return graph([2, seq], body, "float[2,?] y", to=[2, seq // 2])


def averaged(seq):
    body = "p = Slice(x, zero, end, one, two)  s = ReduceSum(p, one)  y = Div(s, n)"
    numbers = {"zero": [0], "end": [2**63 - 1], "one": [1], "two": [2]}
    return graph([2, seq], body, "float[2,1] y", n=float((seq + 1) // 2), **numbers)


@pytest.mark.parametrize("build", [halved, averaged])
@pytest.mark.parametrize(("length", "level"), [(34, "inferred"), (35, "verified")])
def test_a_guessed_quotient_takes_an_answer_at_another_remainder(build, length, level):
    inputs = {"x": weights(2, length)}
    expect = {"y": run(build(length), inputs)[0]}
    fixed, report = onnxfix.repair_with_report(build(22), inputs=inputs, expect=expect, **SEQ)
    assert report.axes[0].evidence == level
    new = {"x": weights(2, 13)}
    np.testing.assert_allclose(run(fixed, new)[0], run(build(13), new)[0], rtol=1e-5, atol=1e-6)
