"""The checks let a right repair through: near ties, valid made-up inputs, and real examples."""

import numpy as np
import pytest

import onnxfix
from tests.helpers import (
    assert_answers,
    assert_repaired,
    codes,
    evidence,
    feed,
    graph,
    refusal,
    run,
    weights,
)

BATCH = {"shapes": {"x": {0: "batch"}}}


def best(op, batch=1):
    """The entries with the highest first column."""
    choice = {
        "TopK": "v, i = TopK<axis=1>(s, k)",
        "ArgMax": "i = ArgMax<axis=1>(s)",
    }[op]
    body = f"""r = Reshape(x, rows)  s = Slice(r, zero, one, two)  {choice}
        e = Expand(i, wide)  y = GatherElements<axis=1>(r, e)"""
    constants = {"zero": [0], "one": [1], "two": [2], "k": [3], "wide": [1, 1, 2]}
    return graph([batch, 16], body, rows=[batch, 8, 2], **constants)


@pytest.mark.parametrize("op", ["TopK", "ArgMax"])
@pytest.mark.parametrize("gap", [2e-7, 0.1])
def test_a_near_tie_may_swap_and_nothing_else(op, gap):
    def entries(second):
        x = weights(3, 8, 2).clip(-2, 2)
        x[0, :2, 0] = 3, 3 * second
        return {"x": x.reshape(3, 16)}

    swapped = run(best(op, 3), entries(1 + gap))[0]
    swapped[0, 0, 0] = 3 - 3 * gap
    options = {"inputs": entries(1 - gap), "expect": {"y": swapped}, **BATCH}
    if gap < 1e-6:
        assert evidence(onnxfix.repair_with_report(best(op), **options)[1]) == {"batch": "verified"}
    else:
        assert refusal(best(op), **options)[0].code == "check-failed"


@pytest.mark.parametrize("gap", [2e-7, 0.1])
def test_a_near_tie_may_keep_the_other_of_two_boxes(gap):
    body = "s = Sigmoid(x)  b = Reshape(boxes, rows)  y = NonMaxSuppression(b, s, most, overlap)"
    inputs = "float[1,1,n] x, float[n,4] boxes"
    model = graph(inputs, body, "int64[k,3] y", rows=[1, -1, 4], most=[9], overlap=[0.5])
    boxes = np.float32([[0, 0, 1, 1], [0, 0, 1, 1], [5, 5, 6, 6]])
    given, other = ({"x": np.float32([[[1, 1 + d, 0]]]), "boxes": boxes} for d in (-gap, 0.5))
    options = {"inputs": given, "expect": {"y": run(model, other)[0]}, "batch": "none"}
    if gap < 1e-6:
        assert onnxfix.repair_with_report(model, **options)[1].axes[0].tried
    else:
        assert refusal(model, **options)[0].code == "check-failed"


def test_made_up_indices_stay_below_a_free_axis():
    def build(nodes):
        body = "r = Reshape(x, rows)  y = Gather(r, edges)"
        return graph(f"float[{nodes},6] x, int64[9] edges", body, rows=[nodes, 2, 3])

    options = {"shapes": {"x": {0: "nodes"}}, "ranges": {"nodes": (2, 90)}, "batch": "none"}
    fixed, report = onnxfix.repair_with_report(build(40), **options)
    arrays = {"x": weights(70, 6), "edges": np.arange(9) * 8}
    assert 2 in report.axes[0].tried
    assert_answers(fixed, arrays, run(build(70), arrays))


def test_made_up_lengths_fit_the_frames():
    def build(seq):
        body = """r = Reshape(x, frames)  all, y = GRU<hidden_size=2>(r, w, u, "", lengths)"""
        constants = {"frames": [seq, 2, 3], "w": weights(1, 6, 3), "u": weights(1, 6, 2)}
        return graph(f"float[{seq},6] x, int32[2] lengths", body, **constants)

    options = {"shapes": {"x": {0: "seq"}}, "ranges": {"seq": (1, 50)}, "batch": "none"}
    fixed, report = onnxfix.repair_with_report(build(12), **options)
    arrays = {"x": weights(20, 6), "lengths": np.int32([20, 7])}
    assert 1 in report.axes[0].tried
    assert_answers(fixed, arrays, run(build(20), arrays))


def test_a_made_up_mask_is_as_long_as_its_cache():
    body = """all = Concat<axis=1>(k, x)  f = Cast<to=1>(mask)  y = Mul(all, f)"""
    inputs = "float[batch,seq] x, float[batch,past] k, int64[batch,total] mask"
    model = graph(inputs, body, "float[batch,total] y")
    fixed, report = onnxfix.repair_with_report(model)
    arrays = feed(model, batch=2, seq=3, past=4, total=7)
    assert report.outcome == "unchanged"
    assert_answers(fixed, arrays, run(model, arrays))


@pytest.mark.parametrize("shape", [(1, 6), (7, 6)])
def test_a_real_example_of_any_size_costs_no_success(shape):
    model = graph([1, 6], "y = Reshape(x, rows)", rows=[1, 2, 3])
    report = onnxfix.repair_with_report(model, inputs={"x": weights(*shape)}, **BATCH)[1]
    assert evidence(report) == {"batch": "verified"}


def test_an_example_that_the_model_cannot_run_is_noted():
    model = graph(
        "int64[batch,3] x", "y = Gather(table, x)", "float[batch,3,2] y", table=weights(9, 2)
    )
    good, bad = {"x": np.ones((2, 3), np.int64)}, {"x": np.full((4, 3), 99)}
    report = onnxfix.repair_with_report(model, inputs=[good, bad])[1]
    assert "unused-example" in codes(report, "note")
    assert evidence(report) == {"batch": "verified"}


def test_each_example_needs_its_own_expected_outputs():
    model, arrays = graph([1, 6], "y = Relu(x)"), {"x": weights(1, 6)}
    with pytest.raises(onnxfix.InputError, match="once for each example"):
        onnxfix.repair(model, inputs=[arrays, arrays], expect={"y": arrays["x"]})


def test_positions_that_count_from_the_end_are_not_held_against_a_padded_input():
    def build(seq=13):
        return graph([1, seq], "y = Add(x, left)", left=np.arange(seq)[::-1] * 1.0)

    assert evidence(assert_repaired(build)[1]) == {"seq": "inferred"}


@pytest.mark.parametrize(
    "body",
    [
        "a = Slice(x, zero, back, one)  y = Pad(a, pads)",
        "first = Gather<axis=1>(x, zero)  y = ScatterElements<axis=1>(x, last, first)",
        "s = Shape(x)  most = ReduceMax(s)  f = Cast<to=1>(most)  y = Mul(x, f)",
    ],
    ids=["cut and padded", "replaced", "scaled by a reduced shape"],
)
def test_a_model_that_knows_where_its_input_ends_is_not_held_against_a_padded_one(body):
    def model(seq=12):
        stored = {"zero": [0], "back": [-1], "one": [1], "pads": [0, 0, 0, 1], "last": [[-1]]}
        return graph([1, seq], body, **stored)

    assert evidence(assert_repaired(model)[1]) == {"seq": "inferred"}


def test_the_size_of_a_fixed_axis_does_not_keep_the_original_from_answering():
    def model(batch=2):
        body = "s = Shape(x)  width = Gather(s, one)  f = Cast<to=1>(width)  y = Mul(x, f)"
        return graph([batch, 6], body, one=1)

    assert evidence(assert_repaired(model)[1]) == {"batch": "verified"}


def test_a_fixed_size_is_not_refused_over_another():
    def source(arrays):
        return np.tanh(arrays["x"]) if arrays["x"].shape[1] > 11 else arrays["x"]

    options = {"shapes": {"x": {1: 20}}, "batch": "none", "reference": source}
    report = onnxfix.repair_with_report(graph([1, 13], "y = Tanh(x)"), **options)[1]
    assert (report.axes[0].evidence, report.axes[0].compared) == ("verified", (13, 20))


def test_rounding_errors_do_not_refuse_a_healthy_model():
    body = "s = Mul(x, k)  m = ReduceMean(s, one)  c = Sub(s, m)  y = ReduceSum(c, one)"
    model = graph([1, "seq", 9], body, "float[1,1,9] y", one=[1], k=30.0)
    options = {"batch": "none", "reference": lambda arrays: np.zeros((1, 1, 9), np.float32)}
    report = onnxfix.repair_with_report(model, **options)[1]
    assert (report.outcome, evidence(report)) == ("unchanged", {"seq": "inferred"})


@pytest.mark.parametrize(("last", "kind"), [("Floor", "float"), ("Cast<to=2>", "uint8")])
@pytest.mark.parametrize("place", [0, 1])
def test_rounding_may_fall_either_way_only_beside_a_whole_number(last, kind, place):
    model = graph([1, "seq"], f"m = Mul(x, k)  y = {last}(m)", f"{kind}[1,seq] y", k=10.0)
    x = np.array([[10.000001, 2.55, 7.77, 1.23]], np.float32)
    (want,) = run(model, {"x": x})
    want[0, place] -= 1
    options = {"inputs": {"x": x}, "expect": {"y": want}}
    if place:
        assert refusal(model, **options)[0].code == "check-failed"
    else:
        assert onnxfix.repair_with_report(model, **options)[1].axes[0].compared


@pytest.mark.parametrize("is_tied", [True, False])
def test_any_of_many_tied_classes_may_be_the_label(is_tied):
    body = "c = Clip(x, low, high)  y = ArgMax<axis=-1, keepdims=0>(c)"
    model = graph([1, "seq", 16], body, "int64[1,seq] y", low=0.0, high=0.5)

    def last_best(arrays):
        scores = np.clip(arrays["x"], 0, 0.5 if is_tied else 0.4)
        return 15 - scores[..., ::-1].argmax(-1)

    if is_tied:
        report = onnxfix.repair_with_report(model, reference=last_best)[1]
        assert evidence(report) == {"seq": "verified"}
    else:
        assert refusal(model, reference=last_best)[0].code == "check-failed"


def test_bytes_that_index_a_table_of_256_are_taken_as_they_are():
    body = "i = Cast<to=7>(x)  y = Gather(table, i)"
    model = graph("uint8[1,6] x", body, "float[1,6,4] y", table=weights(256, 4))
    example = {"x": np.array([[0, 7, 255, 3, 128, 9]], np.uint8)}
    assert onnxfix.repair_with_report(model, inputs=example)[1].axes[0].evidence == "verified"
