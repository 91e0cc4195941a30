"""Every operator gets a batch: by a lane, a lift, its definition, or a Loop of its own."""

import random

import numpy as np
import onnx
import pytest

import onnxfix
from benchmarks.operators.cases import collect
from benchmarks.operators.trial import LEFT_OUT, trial
from tests.helpers import (
    assert_answers,
    assert_repaired,
    assert_rows,
    codes,
    dims,
    evidence,
    feed,
    graph,
    needs_recent,
    operators,
    refusal,
    run,
    weights,
)

SAMPLE = 40
NAMED = """center_crop_pad_crop_and_pad compress_default_axis compress_1 cumprod_1d_reverse det_2d
    deform_conv_with_mask_bias dynamicquantizelinear eyelike_populate_off_main_diagonal
    lstm_bidirectional maxpool_with_argmax_2d_precomputed_strides maxunpool_export_with_output_shape
    nllloss_NCd1d2_with_weight_reduction_mean sce_mean_weight_ii_3d sce_none_log_prob size
    reduce_sum_empty_set split_zero_size_splits_opset18 bitcast_scalar_float32_to_int32
    averagepool_1d_dilations_same_upper tfidfvectorizer_tf_onlybigrams_skip5
    quantizelinear_blocked_asymmetric dequantizelinear_blocked"""


def passes(report):
    return {one.name for one in report.passes}


@needs_recent
def test_the_standard_tests_of_operators():
    cases = {case.name.removeprefix("test_"): case for case in collect()}
    named = [trial(cases[name], "first") for name in NAMED.split()]
    assert [result for result in named if result.verdict != "right"] == []
    assert trial(cases["attention_4d_with_qk_matmul_bias"], "floats").verdict == "looped"
    drawn = [cases[name] for name in random.Random(0).sample(sorted(cases), SAMPLE)]
    results = [trial(case, "floats") for case in drawn]
    assert sum(result.verdict == "right" for result in results) > SAMPLE // 2
    assert [r for r in results if r.verdict not in ("right", "looped", *LEFT_OUT)] == []


@pytest.mark.parametrize(
    "step",
    [
        "o = ReduceSumSquare<noop_with_empty_axes=1>(s)",
        "o = ReduceL1<noop_with_empty_axes=1>(s)",
        "a = Abs(s)  q = QuantizeLinear(v, a)  o = DequantizeLinear(q, a)",
        "a = Abs(v)  q = QuantizeLinear<axis=0>(v, a)  o = DequantizeLinear<axis=0>(q, a)",
    ],
)
def test_lifts_keep_what_the_operator_computes(step):
    body = f"v = Squeeze(x, front)  s = ReduceMax<keepdims=0>(v)  {step}  y = Unsqueeze(o, front)"
    model = graph([1, 5], body, front=[0])
    assert_rows(onnxfix.repair(model, shapes={"x": ["batch", 5]}), model)


def test_a_definition_serves_only_where_no_lane_does():
    def loss(reduction):
        body = f'y = SoftmaxCrossEntropyLoss<reduction="{reduction}">(x, t)'
        return graph("float[1,4] x, int64[1] t", body)

    for reduction, is_needed in (("mean", True), ("none", False)):
        fixed, report = onnxfix.repair_with_report(loss(reduction), inputs=feed(loss(reduction)))
        assert ("function-bodies" in passes(report)) == is_needed
        assert ("function-body" in codes(report, "note")) == is_needed
        assert_answers(fixed, feed(fixed, batch=5), run_unreduced(fixed))


def run_unreduced(model):
    arrays = feed(model, batch=5)
    logs = arrays["x"] - np.log(np.exp(arrays["x"]).sum(1, keepdims=True))
    return [-logs[range(5), arrays["t"]]]


def detector():
    body = """h = MatMul(x, w)  boxes = Sigmoid(h)  p = MatMul(x, v)  q = Sigmoid(p)
        scores = Transpose<perm=[0,2,1]>(q)  k = NonMaxSuppression(boxes, scores, most, iou, half)
        at = Gather<axis=1>(k, two)  row = Squeeze(boxes, front)  y = Gather(row, at)
        peak = ReduceMax<keepdims=0>(q, one)"""
    numbers = {"most": [5], "iou": [0.3], "half": [0.5], "two": 2, "front": [0], "one": [1]}
    outputs = "float[n,4] y, float[1,1] peak"
    return graph([1, 9, 6], body, outputs, w=weights(6, 4), v=weights(6, 1), **numbers)


def test_only_the_suppression_runs_in_a_loop():
    fixed, report = onnxfix.repair_with_report(detector(), loop_batch=True)
    onnx.checker.check_model(fixed, full_check=True)
    assert evidence(report) == {"batch": "verified"}
    assert operators(fixed).count("MatMul") == 2
    assert "NonMaxSuppression" not in operators(fixed)
    x = weights(4, 9, 6)
    boxes, peaks = zip(*(run(detector(), {"x": row[None]}) for row in x), strict=True)
    rows = np.repeat(range(4), list(map(len, boxes)))
    assert_answers(fixed, {"x": x}, [np.concatenate(boxes), np.concatenate(peaks), rows])


@pytest.mark.parametrize("batch", [1, 255, 256, 257, 600])
def test_ragged_rows_are_joined_across_blocks(batch):
    body = """above = Greater(x, zero)  at = NonZero(above)  places = Cast<to=1>(at)
        kept = Neg(places)  total = ReduceSum(places)  y = Mul(x, total)"""
    model = graph([1, 6], body, "float[2,n] kept, float[1,6] y", zero=0.0)
    fixed, x = onnxfix.repair(model, loop_batch=True), weights(batch, 6)
    rows, columns = np.nonzero(x > 0)
    totals = ((x > 0) * np.arange(6, dtype=np.float32)).sum(1, keepdims=True)
    kept = -np.stack([0 * rows, columns]).astype(np.float32)
    assert_answers(fixed, {"x": x}, [kept, x * totals, rows])


def test_the_batch_goes_on_after_a_looped_node():
    body = """k = Tanh(x)  kernel = Reshape(k, square)  c = Conv(image, kernel)  r = Relu(c)
        n = NonZero(r)  s = Shape(n)  f = Cast<to=1>(s)  t = ReduceSum(f)  y = Mul(r, t)"""
    model = graph([1, 4], body, square=[1, 1, 2, 2], image=weights(1, 1, 4, 4))
    fixed, report = onnxfix.repair_with_report(model, loop_batch=True)
    assert operators(fixed).count("Loop") == 2
    assert {"Tanh", "Relu", "ReduceSum"} <= set(operators(fixed))
    assert "looped-batch" not in passes(report)
    assert_rows(fixed, model)


def test_a_model_that_was_traced_at_several_rows_is_looped_whole():
    def kernel(name):
        return f"{name}k = Reshape({name}, square)  {name}c = Conv(image, {name}k)"

    body = (
        f"p, q = Split<num_outputs=2>(x)  {kernel('p')}  {kernel('q')}  y = Concat<axis=0>(pc, qc)"
    )
    model = graph([2, 4], body, square=[1, 1, 2, 2], image=weights(1, 1, 4, 4))
    fixed, report = onnxfix.repair_with_report(model, shapes={"x": ["batch", 4]}, loop_batch=True)
    assert "looped-batch" in passes(report)
    x = weights(3, 4)
    rows = [run(model, {"x": np.stack([row, row])})[0][:1] for row in x]
    assert_answers(fixed, {"x": x}, [np.concatenate(rows)])


def test_an_output_gets_the_batch_where_a_squeezed_input_had_it():
    def model(last):
        body = f"v = Squeeze(x, front)  , h = RNN<hidden_size=2>(v, w, r)  y = {last}"
        return graph(
            [1, 5, 1, 3],
            body.replace("  , h", '  "", h'),
            front=[0],
            w=weights(1, 2, 3),
            r=weights(1, 2, 2),
        )

    assert dims(onnxfix.repair(model("Unsqueeze(h, front)")).graph.output[0]) == ["batch", 1, 1, 2]
    assert dims(onnxfix.repair(model("Neg(h)")).graph.output[0]) == [1, "batch", 2]


@pytest.mark.parametrize(("reduction", "level"), [("sum", "inferred"), ("none", "verified")])
def test_one_number_from_an_operator_with_no_rule_couples_the_rows(reduction, level):
    def loss(batch):
        body = f'y = NegativeLogLikelihoodLoss<reduction="{reduction}">(x, t)'
        return graph(f"float[{batch},4] x, int64[{batch}] t", body)

    shapes = {"x": {0: "batch"}, "t": {0: "batch"}}
    fixed, report = onnxfix.repair_with_report(loss(3), shapes=shapes)
    arrays = {"x": weights(5, 4), "t": np.array([0, 3, 1, 2, 1])}
    assert_answers(fixed, arrays, run(loss(5), arrays))
    assert report.axes[0].evidence == level


BODIES = {
    "If": """y = If(flag) <then_branch = t () => (float[?,?] a) {{ {} }},
        else_branch = e () => (float[?,?] b) {{ b = Neg(x) }}>""",
    "Loop": """y = Loop(two, "", x) <body = b (int64 i, bool go, float[?,?] s) =>
        (bool on, float[?,?] c) {{ on = Identity(go)  {}  c = Add(a, s) }}>""",
}


@pytest.mark.parametrize("kind", BODIES)
def test_an_operator_with_no_rule_is_observed_inside_a_body(kind):
    inner = 'n = ai.onnx.ml.Normalizer<norm="L2">(x)  a = Reshape(n, flat)'
    test = "p = Size(x)  flag = Less(zero, p)  " * (kind == "If")

    def model(batch=1):
        body = test + BODIES[kind].format(inner)
        return graph([batch, 4], body, f"float[{batch},4] y", flat=[batch, 4], two=2, zero=0)

    assert evidence(assert_repaired(model)[1]) == {"batch": "verified"}


@pytest.mark.parametrize("operator", ["Attention", "MultiHeadAttention"])
def test_an_attention_bias_for_all_rows_is_no_fault(operator):
    operands = "x, w, b, , , bias" if operator == "Attention" else "x, x, x, , , bias"
    body = f"y = com.microsoft.{operator}<num_heads=2>({operands})"
    numbers = {"w": weights(8, 24), "b": weights(24), "bias": weights(1, 2, 5, 5)}
    report = onnxfix.diagnose(graph(["batch", 5, 8], body, "float[batch,5,8] y", **numbers))
    assert (report.outcome, evidence(report)) == ("unchanged", {"batch": "verified"})


@pytest.mark.parametrize("transposed", [0, 1])
def test_four_bit_weights_either_way_round(transposed):
    inner, width = (16, 32) if transposed else (32, 16)
    attributes = f"K=16, N=32, block_size=16, quant_type=1, transB={transposed}"
    packed = np.random.default_rng(0).integers(0, 256, 256).astype(np.uint8)

    def model(batch=2, seq=3):
        body = f"h = com.microsoft.MatMulBnb4<{attributes}>(x, w, peaks)  y = Reshape(h, flat)"
        numbers = {"w": packed, "peaks": np.abs(weights(32)), "flat": [batch, seq * width]}
        return graph([batch, seq, inner], body, **numbers)

    assert "baked-reshape" in codes(assert_repaired(model)[1])


def test_a_centre_crop_keeps_its_size_and_follows_the_batch():
    def model(batch=2, seq=9):
        return graph([batch, seq], "y = CenterCropPad(x, shape)", shape=[batch, 5])

    assert_repaired(model)


COUNTED = "row = Gather(x, zero)  n = NonZero(row)  t = Transpose(n)  i = Squeeze(t)"


def test_a_count_that_made_up_data_never_moves_stays_in_the_loop():
    body = f"{COUNTED}  c = Size(i)  f = Cast<to=1>(c)  s = ReduceSum(x)  y = Div(s, f)"
    fixed = onnxfix.repair(graph([1, 6], body, zero=0), shapes=["batch", 6], loop_batch=True)
    x = np.array([[2, 4, 0, 0, 0, 0], [0, 0, 1, 2, 3, 0]], np.float32)
    assert_answers(fixed, {"x": x}, [np.array([[3], [2]])])


def test_an_output_with_its_count_on_two_axes_is_not_looped():
    body = "n = NonZero(x)  f = Cast<to=1>(n)  t = Transpose(f)  y = MatMul(t, f)"
    finding, _ = refusal(graph([1, 6], body), shapes=["batch", 6], loop_batch=True)
    assert finding.code == "no-batch-rule"


POOL = "kernel_shape=[2], strides=[2]"


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        (f"p, i = MaxPool<{POOL}>(x)", "float p, int64 i"),
        (
            f"p, i = MaxPool<{POOL}>(x)  f = Cast<to=1>(i)  y = MaxUnpool<{POOL}>(p, i)",
            "float y, float f",
        ),
        (f"p, i = MaxPool<{POOL}>(stored)  y = MaxUnpool<{POOL}>(x, i)", "float y"),
        (
            f"""y = If(yes) <
                then_branch = a () => (int64[1,1,2] u) {{ p, u = MaxPool<{POOL}>(x) }},
                else_branch = b () => (int64[1,1,2] v) {{ q, v = MaxPool<{POOL}>(x) }}>""",
            "int64 y",
        ),
    ],
)
def test_the_indices_of_a_pool_count_within_each_row(body, outputs):
    model = graph([1, 1, 4], body, outputs, stored=weights(1, 1, 8), yes=True)
    assert_rows(onnxfix.repair(model), model)


def test_indices_count_within_each_row_in_a_branch_that_no_check_takes():
    body = f"""c = Equal(mode, seven)  y = If(c) <
        then_branch = a () => (int64[1,1,2] u) {{ p, u = MaxPool<{POOL}>(x) }},
        else_branch = b () => (int64[1,1,2] v) {{ q = MaxPool<{POOL}>(x)  v = Cast<to=7>(q) }}>"""
    model = graph("float[1,1,4] x, int64 mode", body, "int64 y", seven=7)
    fixed = onnxfix.repair(model, shapes={"x": {0: "batch"}})
    x = np.array([[[0, 1, 2, 3]], [[0, 1, 3, 2]]], np.float32)
    assert_answers(fixed, {"x": x, "mode": np.array(7)}, [np.array([[[1, 3]], [[1, 2]]])])


def test_unpooled_rows_may_lie_along_the_channels():
    body = f"""t = Transpose<perm=[1,0,2]>(x)  p, i = MaxPool<{POOL}>(t)
        u = MaxUnpool<{POOL}>(p, i, size)  y = Transpose<perm=[1,0,2]>(u)"""
    model = graph([1, 2, 4], body, size=[2, 1, 4])
    assert_rows(onnxfix.repair(model, shapes=["batch", 2, 4]), model)


def test_a_source_may_unpool_to_another_length():
    model = graph([1, 1, 5], f"p, i = MaxPool<{POOL}>(x)  y = MaxUnpool<{POOL}>(p, i)")
    assert not onnxfix.diagnose(model, keep_static=True).findings
    assert_rows(onnxfix.repair(model, shapes=["batch", 1, 5], loop_batch=True), model)


BLOCKS = """q = QuantizeLinear<axis={0}, block_size=2, output_dtype=3>(x, s)
    {1} = DequantizeLinear<axis={0}, block_size=2>(q, s)"""


@needs_recent
def test_the_scale_of_a_lone_block_is_repeated():
    model = graph([1, 1], BLOCKS.format(0, "y"), opset=21, s=[[0.03]])
    assert_rows(onnxfix.repair(model, shapes=["batch", 1]), model)


@needs_recent
def test_a_definition_is_found_after_a_quantizer_that_names_its_type():
    body = BLOCKS.format(1, "d") + '  y = NegativeLogLikelihoodLoss<reduction="none">(d, t)'
    model = graph([1, 4], body, opset=23, s=[[0.03, 0.05]], t=[2])
    assert_rows(onnxfix.repair(model, shapes=["batch", 4]), model)


def test_the_rows_of_a_ragged_output_take_a_name_that_is_free():
    body = "on = Greater(x, zero)  at = NonZero(on)  at_row = Relu(x)"
    model = graph([1, 3], body, "int64[2,n] at, float[1,3] at_row", zero=0.0)
    fixed, report = onnxfix.repair_with_report(model, loop_batch=True)
    assert [value.name for value in fixed.graph.output] == ["at", "at_row", "at_row1"]
    assert "'at_row1' gives the sample of each entry of 'at'" in str(report)
    x = np.float32([[1, -1, 2], [-1, 3, -2]])
    assert_answers(fixed, {"x": x}, [np.array([[0, 0, 0], [0, 2, 1]]), x.clip(0), np.r_[0, 0, 1]])


@pytest.mark.parametrize("end", [2**31 - 1, 2**63 - 1])
def test_a_backward_slice_to_the_largest_integer_reverses_as_in_the_runtime(end):
    def reversal(batch=1, seq=6):
        body = "y = Slice(x, back, end, one, back)"
        return graph([batch, seq], body, back=[-1], end=[end], one=[1])

    assert_repaired(reversal)


@pytest.mark.parametrize("choice", ["fixed", "whole"])
def test_a_centred_crop_to_the_traced_length_is_a_question(choice):
    def crop(seq=8):
        size = seq if choice == "whole" else 8
        return graph([1, seq, 3], "y = CenterCropPad<axes=[1]>(x, size)", size=[size])

    assume = {"whole-slice": choice} if choice == "whole" else {}
    assert codes(assert_repaired(crop, assume=assume)[1], "assumed") == {"whole-slice"}


def test_a_centred_crop_to_another_length_is_no_question():
    def crop(seq=8):
        return graph([1, seq, 3], "y = CenterCropPad<axes=[1]>(x, size)", size=[6])

    assert not codes(assert_repaired(crop)[1], "assumed")
