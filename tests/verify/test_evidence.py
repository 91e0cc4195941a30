"""An axis is verified only by a comparison that could have failed, at a size that counts."""

import json

import numpy as np
import pytest

import onnxfix
from tests.helpers import assert_answers, codes, evidence, feed, graph, refusal, run, weights
from tests.passes.sizes.length_models import scores
from tests.verify.answers import BATCH, SEQ, axis_of, example, source


def windowed(seq=12, window=16):
    back = np.arange(seq)[:, None] - np.arange(seq)
    return scores(seq, "m = Where(mask, s, low)", mask=(back >= 0) & (back < window), low=-1e4)


def causal(seq=12):
    return windowed(seq, seq)


def test_a_size_that_was_only_run_is_not_verified():
    fixed_at = {"shapes": {"x": {1: 64}}, "batch": "none"}
    assert refusal(windowed(), require="verified", **fixed_at)[0].code == "not-verified"
    axis = axis_of(causal(), reference=source(causal), **fixed_at)
    assert (axis.evidence, 64 in axis.compared) == ("verified", True)


def test_a_padded_input_verifies_no_longer_one():
    axis = axis_of(windowed(), **SEQ)
    assert axis.evidence == "inferred"
    assert max(axis.compared) < 12 < max(axis.tried)
    assert axis.reason == "it was not compared beyond the traced size, 12"
    assert axis_of(windowed(), ranges={"seq": (1, 12)}, **SEQ).evidence == "verified"


def test_a_length_is_verified_as_far_as_the_true_outputs_go():
    near = example(windowed(14))
    fixed, report = onnxfix.repair_with_report(windowed(), **near, **SEQ)
    assert (report.axes[0].evidence, report.axes[0].verified_up_to) == ("verified", 14)
    assert "seq: up to 14;" in str(report) and "any size" not in str(report)
    assert json.loads(fixed.metadata_props[0].value)["axes"][0]["verified_up_to"] == 14


@pytest.mark.parametrize("high", [15, None])
def test_a_range_beyond_the_true_outputs_cannot_be_required(high):
    options = {"require": "verified", **example(windowed(14)), **SEQ}
    assert axis_of(windowed(), ranges={"seq": (1, 14)}, **options).verified_up_to == 14
    assert "up to 14" in refusal(windowed(), ranges={"seq": (1, high)}, **options)[0].message


def test_a_batch_and_an_inferred_axis_have_no_bound():
    report = onnxfix.repair_with_report(windowed(), shapes={"x": ["batch", "seq", 4]})[1]
    assert [(a.evidence, a.verified_up_to) for a in report.axes] == [
        ("verified", None),
        ("inferred", None),
    ]


def test_a_dynamic_model_verifies_its_own_fixing():
    model = graph(["batch", "seq", 3], "y = Softmax<axis=1>(x)", "float[batch,seq,3] y")
    report = onnxfix.repair_with_report(model, shapes={"x": [1, 128, 3]}, require="verified")[1]
    assert [axis.checked_against for axis in report.axes][1] == ("the original",)


def test_a_model_that_onnxfix_wrote_is_no_witness_beyond_what_was_verified():
    inferred = onnxfix.repair(windowed(), **SEQ)
    verified = onnxfix.repair(windowed(), **example(windowed(14)), **SEQ)
    for model, length, level in [
        (inferred, 13, "inferred"),
        (verified, 13, "verified"),
        (verified, 40, "inferred"),
    ]:
        assert axis_of(model, shapes={"x": {1: length}}, batch="none").evidence == level
    assert "verified up to 14" in axis_of(verified, batch="none").reason
    at_40 = onnxfix.repair(inferred, shapes={"x": {1: 40}}, batch="none")
    assert axis_of(at_40, ranges={"seq": (1, 40)}, **SEQ).evidence == "inferred"
    with pytest.raises(onnxfix.InputError, match="did not verify"):
        onnxfix.repair(windowed(), also=[at_40])


def halved(seq=8):
    return graph([1, 2, seq], "y = AveragePool<kernel_shape=[2], strides=[2]>(x)")


@pytest.mark.parametrize(("seq", "level"), [(2, "inferred"), (8, "inferred"), (10, "verified")])
def test_from_one_file_a_true_output_must_be_longer_than_the_trace(seq, level):
    options = {"shapes": {"x": {2: "seq"}}, "batch": "none", **example(halved(seq))}
    assert axis_of(halved(), **options).evidence == level


def test_the_ends_of_a_range_are_compared():
    options = {"ranges": {"seq": (1, 300)}, **SEQ}
    assert {1, 300} <= set(axis_of(causal(), reference=source(causal), **options).compared)
    wide = source(lambda seq: windowed(seq, 280))
    assert refusal(windowed(), reference=wide, **options)[0].code == "check-failed"


def test_an_end_beyond_the_budget_is_reported_as_not_tried():
    report = onnxfix.repair_with_report(causal(), ranges={"seq": (1, 10**7)}, **SEQ)[1]
    assert report.axes[0].untried == (10**7,)
    assert 10**7 not in report.axes[0].tried
    assert "not tried" in str(report)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_scores_are_not_judged_on_the_scale_of_boxes(dtype):
    kind = "float" if dtype is np.float32 else "float16"
    body = "r = Reshape(x, rows)  s = Sigmoid(r)  y = Mul(s, pixels)"
    pixels = np.array([6400, 6400, 6400, 6400, 1], dtype)
    model = graph(f"{kind}[1,40] x", body, f"{kind} y", rows=[1, 8, 5], pixels=pixels)
    x = weights(3, 40).astype(dtype)
    y = (pixels / (1 + np.exp(-x.reshape(3, 8, 5).astype(np.float32)))).astype(dtype)
    assert axis_of(model, inputs={"x": x}, expect={"y": y}, **BATCH).evidence == "verified"
    y[..., 4] = 0
    assert refusal(model, inputs={"x": x}, expect={"y": y}, **BATCH)[0].code == "check-failed"


def summed(seq):
    body = "s = ReduceSum<keepdims=0>(x, one)  t = Tanh(s)  y = Div(t, n)"
    return graph([1, seq, 3], body, "float[1,3] y", one=[1], n=12.0)


def test_one_answer_may_be_at_the_traced_size_and_two_cannot_both_be():
    at_12, at_20 = example(summed(12)), example(summed(20))
    axis = axis_of(summed("seq"), batch="none", **at_12)
    assert (axis.evidence, axis.compared) == ("inferred", (12,))
    both = {key: [at_12[key], at_20[key]] for key in at_12}
    axis = axis_of(summed("seq"), batch="none", **both)
    assert (axis.evidence, axis.compared) == ("verified", (12, 20))


def test_every_example_is_compared():
    right, wrong = example(summed(12)), example(summed(20))
    wrong["expect"]["y"] *= 12 / 20
    both = {key: [right[key], wrong[key]] for key in right}
    assert refusal(summed("seq"), batch="none", **both)[0].code == "check-failed"


def detections(seq=12):
    body = "r = Reshape(x, flat)  hit = Greater(r, level)  y = Compress<axis=0>(r, hit)"
    return graph([1, seq], body, "float[n] y", flat=[seq], level=50.0)


@pytest.mark.parametrize(("gain", "level"), [(1, "inferred"), (100, "verified")])
def test_an_empty_answer_verifies_nothing(gain, level):
    x = weights(1, 20) * gain
    assert axis_of(detections(), inputs={"x": x}, expect={"y": x[x > 50]}, **SEQ).evidence == level


def test_a_model_that_reads_only_its_first_row_is_not_verified():
    body = "r = Gather(x, first)  hit = Greater(r, level)  y = Compress<axis=0>(r, hit)"
    model = graph(["batch", 6], body, "float[n] y", first=0, level=50.0)
    axis = axis_of(model, assume={"hidden-trace": "as-written"})
    assert axis.evidence == "inferred"
    assert "picks samples by number" in axis.reason


def test_rows_that_meet_only_above_a_threshold_are_not_taken_apart():
    def build(batch):
        body = """f = Reshape(x, flat)  top = ReduceMax(f)  peak = Max(top, ten)
            y = Div(f, peak)"""
        return graph([batch, 2, 3], body, flat=[batch, 6], ten=10.0)

    fixed, report = onnxfix.repair_with_report(build(2), **BATCH)
    x = weights(5, 2, 3) * np.float32([1, 90, 1, 30, 1])[:, None, None]
    assert_answers(fixed, {"x": x}, run(build(5), {"x": x}))
    assert "coupled-rows" in codes(report, "note")
    assert report.axes[0].checked_against == ("the original, on repeated samples",)


@pytest.mark.parametrize(("reduce", "level"), [("Mean", "verified"), ("Sum", "inferred")])
def test_repeated_rows_answer_for_a_mean_and_not_for_a_sum(reduce, level):
    body = f"f = Reshape(x, flat)  m = Reduce{reduce}(f, zero)  y = Sub(f, m)"
    assert axis_of(graph([2, 2, 3], body, flat=[2, 6], zero=[0]), **BATCH).evidence == level


@pytest.mark.parametrize(("divisor", "level"), [(37.0, "inferred"), (5.0, "verified")])
def test_a_number_that_may_be_the_length_voids_the_padded_answer(divisor, level):
    body = """k = Transpose<perm=[0,2,1]>(x)  s = MatMul(x, k)  r = Relu(s)  m = Mul(r, mask)
        d = Div(m, n)  y = MatMul(d, x)"""
    model = graph([1, 37, 4], body, mask=np.tri(37), n=divisor)
    assert axis_of(model, ranges={"seq": (1, 37)}, **SEQ).evidence == level


def same_convolution(seq=8):
    body = "p = Pad(x, pads)  c = Conv<strides=[2]>(p, w)  y = Reshape(c, flat)"
    pads, flat = [0, 0, seq % 2, 0, 0, 1], [1, 2, (seq + 1) // 2]
    return graph([1, 2, seq], body, pads=pads, flat=flat, w=weights(2, 2, 3))


def test_the_sizes_cover_the_remainders_of_a_stride():
    options = {"shapes": {"x": {2: "seq"}}, "batch": "none", **example(same_convolution(18))}
    report = onnxfix.repair_with_report(same_convolution(), **options)[1]
    assert (evidence(report), report.axes[0].limits.multiple_of) == ({"seq": "verified"}, 2)
    options["assume"] = {next(f.id for f in report.findings if f.id): "explicit"}
    axis = axis_of(same_convolution(), **options)
    assert (axis.evidence, axis.limits.multiple_of) == ("inferred", 1)
    options["reference"] = lambda arrays: run(same_convolution(arrays["x"].shape[2]), arrays)
    assert refusal(same_convolution(), **options)[0].code == "check-failed"


@pytest.mark.parametrize(("divisor", "level"), [(7.0, "inferred"), (5.0, "verified")])
def test_a_number_that_may_be_the_batch_size_voids_the_answer_by_rows(divisor, level):
    model = graph([7, 6], "r = Reshape(x, rows)  y = Div(r, n)", rows=[7, 2, 3], n=divisor)
    assert axis_of(model, **BATCH).evidence == level


@pytest.mark.parametrize(("error", "level"), [(1.5, "inferred"), (1, "verified")])
def test_outputs_below_the_floor_of_the_tolerance_must_agree_all_the_same(error, level):
    model = graph([1, 12], "r = Reshape(x, flat)  y = Mul(r, tiny)", flat=[12], tiny=1e-8)
    x = weights(1, 20)
    answers = {"inputs": {"x": x}, "expect": {"y": x[0] * np.float32(1e-8 * error)}}
    assert axis_of(model, **answers, **SEQ).evidence == level


@pytest.mark.parametrize(("width", "level"), [(12, "inferred"), (10, "verified")])
def test_a_square_example_does_not_tell_height_from_width(width, level):
    def build(height, width):
        body = "f = Reshape(x, flat)  t = Softmax(f)  y = Reshape(t, back)"
        return graph([1, height, width], body, flat=[1, height * width], back=[1, height, width])

    options = {"shapes": {"x": [1, "height", "width"]}, "batch": "none"}
    report = onnxfix.repair_with_report(build(8, 8), **options, **example(build(12, width)))[1]
    assert evidence(report) == {"height": level, "width": level}


def test_a_reference_is_asked_beyond_a_threshold_in_an_output_that_varies_anyway():
    def build(seq=12):
        return graph([1, seq, 3], "y = Min(x, top)", top=10.0 * seq + 1)

    assert refusal(build(), reference=source(build), **SEQ)[0].code == "check-failed"


@pytest.mark.parametrize(("level", "evidence"), [(0.0, "verified"), (1e6, "inferred")])
def test_answers_must_depend_on_a_number_that_equals_the_length(level, evidence):
    def build(seq):
        body = "over = Sub(x, level)  r = Relu(over)  d = Div(r, six)  y = Add(x, d)"
        return graph([1, seq], body, level=level, six=6.0)

    def reference(arrays):
        return run(build(arrays["x"].shape[1]), arrays)

    assert axis_of(build(6), shapes={"x": [1, "seq"]}, reference=reference).evidence == evidence


@pytest.mark.parametrize(("declared", "rows"), [(2, 2), (1, 1), ("batch", 1)])
def test_a_model_whose_outputs_were_folded_to_constants_is_not_verified(declared, rows):
    model = graph([declared, 3], "y = Identity(c)", f"float[{rows},3] y", c=weights(rows, 3))
    axis = axis_of(model, **BATCH)
    assert axis.evidence == "inferred"
    assert "no output depends on the inputs' values" in axis.reason


def test_a_true_answer_verifies_outputs_that_ignore_the_data():
    model = graph([1, 3], "y = Identity(c)", c=weights(1, 3))

    def repeated(arrays):
        return np.tile(weights(1, 3), (len(arrays["x"]), 1))

    fixed, report = onnxfix.repair_with_report(model, reference=repeated, **BATCH)
    assert report.axes[0].evidence == "verified"
    arrays = {"x": weights(11, 3)}
    np.testing.assert_array_equal(run(fixed, arrays)[0], repeated(arrays))


def test_a_constant_output_beside_another_leaves_the_batch_verified():
    outputs = "float[batch,3] y, float[1,3] z"
    model = graph(["batch", 3], "y = Relu(x)  z = Identity(c)", outputs, c=weights(1, 3))
    assert axis_of(model).evidence == "verified"


def test_a_hidden_division_by_a_length_of_one_is_not_verified():
    body = "over = Sub(x, level)  r = Relu(over)  d = Div(r, one)  y = Add(x, d)"
    model = graph([3, 1], body, level=1e6, one=1.0)
    options = {"shapes": {"x": [3, "seq"]}, "reference": lambda arrays: arrays["x"]}
    assert "Div" in axis_of(model, **options).reason


@pytest.mark.parametrize(("traced", "level"), [(2, "inferred"), (12, "verified")])
def test_a_length_of_two_is_too_short_for_the_padded_original(traced, level):
    model = graph([3, traced], "y = Tanh(x)")
    assert axis_of(model, shapes={"x": [3, 1]}, batch="none").evidence == level


def test_an_axis_that_is_padded_to_a_fixed_length_stops_there():
    body = "p = Pad(x, pads)  y = MatMul(p, w)"
    model = graph([2, 5], body, pads=[0, 0, 0, 3], w=weights(8, 3))
    fixed, report = onnxfix.repair_with_report(model, assume={"pad-target": "to-length"}, **SEQ)
    assert report.axes[0].limits.max == 8
    with pytest.raises(Exception, match="onnxfix requires"):
        run(fixed, {"x": weights(2, 9)})


def test_an_answer_at_sizes_that_the_baked_original_takes_verifies_nothing():
    body = """s = Slice(x, zero, four, one)  t = Transpose<perm=[2,1,0]>(s)  f = Reshape(t, flat)
        u = Transpose(f)  y = Reshape(u, rows)"""
    stored = {"zero": [0], "one": [1], "four": [4], "flat": [2, 4], "rows": [4, 1, 2]}
    model = graph(["batch", "seq", 2], body, "float[?,?,?] y", **stored)
    inputs = {"x": weights(1, 8, 2)}
    report = onnxfix.repair_with_report(model, inputs=inputs, expect={"y": run(model, inputs)[0]})[
        1
    ]
    assert evidence(report)["seq"] == "inferred"


def padded_to_even(seq=5):
    return graph([1, seq], "y = Pad(x, pads)", pads=[0, 0, 0, seq % 2])


def test_a_reference_is_asked_at_another_remainder_than_the_traced_one():
    assert refusal(padded_to_even(), reference=source(padded_to_even), **SEQ)[0].node


@pytest.mark.parametrize(("seq", "level"), [(9, "inferred"), (10, "verified")])
def test_padding_that_may_fill_a_multiple_needs_an_answer_at_another_remainder(seq, level):
    inputs = {"x": weights(1, seq)}
    expect = {"y": np.pad(inputs["x"], [(0, 0), (0, 1)])}
    assert axis_of(padded_to_even(), inputs=inputs, expect=expect, **SEQ).evidence == level


@pytest.mark.parametrize(("seq", "level"), [(2, "inferred"), (6, "verified")])
def test_padding_to_what_may_be_one_block_needs_an_answer_beyond_that_block(seq, level):
    def build(seq=3):
        body = "p = Pad(x, pads)  y = Reshape(p, blocks)"
        return graph([2, seq], body, pads=[0, 0, 0, 1], blocks=[2, 1, seq + 1])

    inputs = feed(build(seq))
    expect = {"y": run(build(seq), inputs)[0]}
    assert axis_of(build(), inputs=inputs, expect=expect, **SEQ).evidence == level


def test_a_far_answer_counts_only_if_its_own_input_passed_the_threshold():
    def build(seq=4):
        model = windowed(seq, window=8)
        gate = graph(
            [1, seq, 4],
            "a = Sub(x, five)  g = Relu(a)  b = Mul(x, g)  z = Add(b, c)",
            "float z",
            five=5.0,
            c=weights(4),
        )
        gate.graph.node[2].input[0] = "y"
        model.graph.node.extend(gate.graph.node)
        model.graph.initializer.extend(gate.graph.initializer)
        model.graph.output[0].name = "z"
        return model

    assert refusal(build(), reference=source(build), **SEQ)[0].code == "check-failed"


def test_rows_are_found_in_an_axis_that_was_joined_and_then_tiled():
    def build(batch=2):
        body = """f = Reshape(x, flat)  g = Sin(f)  c = Concat<axis=0>(f, g)  t = Tile(c, two)
            y = Reshape(t, apart)"""
        return graph([batch, 6], body, flat=[-1], two=[2], apart=[4, batch, 6])

    truth = build(3)
    assert_answers(onnxfix.repair(build(), **BATCH), feed(truth), run(truth, feed(truth)))


def test_neither_a_new_name_nor_a_new_batch_hides_that_an_axis_was_inferred():
    inferred = onnxfix.repair(windowed(), **SEQ)
    renamed = onnxfix.repair(inferred, shapes={"x": {1: "length"}}, batch="none")
    assert axis_of(renamed, shapes={"x": {1: 40}}, batch="none").evidence == "inferred"
    batched = onnxfix.repair(onnxfix.repair(inferred, shapes={"x": {1: 40}}, batch="none"))
    with pytest.raises(onnxfix.InputError, match="did not verify"):
        onnxfix.repair(windowed(), also=[onnxfix.repair(batched, shapes={"x": {0: 1}})])


def cut(seq, start, end):
    return graph([2, seq, 3], "y = Slice(x, start, end, one)", start=[start], end=[end], one=[1])


@pytest.mark.parametrize(
    ("lengths", "level"), [((13, 23, 37), "inferred"), ((13, 24, 37), "verified")]
)
def test_exports_at_odd_lengths_alone_do_not_tell_one_less_from_an_even_length(lengths, level):
    first, *others = (cut(seq, 0, seq - 1) for seq in lengths)
    assert axis_of(first, also=others, **SEQ).evidence == level


def test_a_start_that_counts_back_from_the_end_is_a_limit():
    first, *others = (cut(seq, seq - 5, 2**62) for seq in (12, 23, 37))
    assert axis_of(first, also=others, **SEQ).limits.min == 5


def test_an_open_range_needs_a_reference_that_answers_far_out():
    def short(arrays):
        if arrays["x"].shape[1] > 20:
            raise ValueError("too long")
        return source(causal)(arrays)

    options = {"ranges": {"seq": (1, None)}, "require": "verified", **SEQ}
    assert axis_of(causal(), reference=source(causal), **options).evidence == "verified"
    assert "short of its range" in refusal(causal(), reference=short, **options)[0].message


def test_examples_that_differ_in_the_sign_of_a_zero_get_answers_of_their_own():
    model = graph(["batch", 4], "r = Reciprocal(x)  y = Tanh(r)", "float[batch,4] y")
    plus, minus = (np.array([[zero, 1, 2, 3], [4, 5, 6, 7]], np.float32) for zero in (0.0, -0.0))
    true = [{"y": run(model, {"x": x})[0]} for x in (plus, minus)]
    assert not onnxfix.diagnose(model, inputs=[plus, minus], expect=true).faults
    assert onnxfix.diagnose(model, inputs=[plus, minus], expect=[true[0], true[0]]).faults
