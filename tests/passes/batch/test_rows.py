"""A freed batch answers as the model would have, had it been exported at that batch."""

import numpy as np
import onnx
import pytest

import onnxfix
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
from tests.passes.batch.models import MODELS, class_token, heads


@pytest.mark.parametrize("traced", [1, 2])
@pytest.mark.parametrize("make", MODELS)
def test_any_batch(make, traced):
    fixed, report = assert_repaired(lambda batch=traced: make(batch), [{"batch": 5}, {"batch": 1}])
    assert evidence(report) == {"batch": "verified"}
    assert dims(fixed.graph.output[0])[0] == "batch"
    assert operators(fixed).count("Loop") == operators(make(traced)).count("Loop")


@pytest.mark.parametrize(
    "step",
    [
        "r = ReduceMax<keepdims=0>(v)  o = Sub(v, r)",
        "o = CumSum(v, zero)",
        "o, i = TopK<axis=0>(v, two)",
        "o = Concat<axis=0>(v, ramp)",
        "o = Pad(v, pads)",
        "o = Tile(v, two)",
        "i = ArgMax(v)  o = Gather(v, i)",
        "i = ArgMax(v)  o = Gather(ramp, i)",
        "m = MatMul(v, v)  o = Mul(v, m)",
        'e = Einsum<equation="i,i">(v, v)  o = Mul(v, e)',
        "m = ReduceMean<keepdims=0>(v)  o = Clip(v, m)",
        "s = Size(v)  n = Cast<to=1>(s)  o = Div(v, n)",
    ],
)
def test_operators_that_were_written_for_one_row(step):
    body = f"v = Squeeze(x, front)  {step}  y = Unsqueeze(o, front)"
    model = graph([1, 5], body, front=[0], zero=0, two=[2], pads=[1, 2], ramp=weights(5))
    assert_rows(onnxfix.repair(model), model)


@pytest.mark.parametrize("opset", [7, 9, 11, 13, 21, pytest.param(25, marks=needs_recent)])
def test_the_opset_is_kept(opset):
    def build(batch=1):
        return graph([batch, 2, 3], "y = Reshape(x, flat)", opset=opset, flat=[batch, 6])

    assert assert_repaired(build)[0].opset_import[0].version == opset


def test_the_opset_is_raised_and_reported_where_the_repair_needs_it():
    model = graph([1, 3, 4], "y = Concat<axis=1>(token, x)", opset=7, token=weights(1, 1, 4))
    fixed, report = onnxfix.repair_with_report(model)
    assert "opset-raised" in codes(report, "note")
    assert_rows(fixed, model)


def test_ir_3_lists_its_weights_as_inputs():
    model = graph([1, 2, 3], "y = Reshape(x, flat)", opset=8, flat=[1, 6])
    model.ir_version = 3
    model.graph.input.append(onnx.helper.make_tensor_value_info("flat", 7, [2]))
    fixed = onnxfix.repair(model)
    onnx.checker.check_model(fixed, full_check=True)
    assert fixed.ir_version == 3
    assert_rows(fixed, model)


def test_a_number_that_equals_the_batch_by_chance_stays():
    def build(batch=2):
        return graph([batch, 4], "y = Reshape(x, pairs)", pairs=[batch, 2, 2])

    assert dims(assert_repaired(build)[0].graph.output[0]) == ["batch", 2, 2]


def test_a_mean_over_a_fixed_axis_is_not_taken_for_one_over_the_batch():
    body = "c = ReduceSum(x, zero)  d = Sub(x, c)  s = ReduceSum(d, one)  y = Mul(s, k)"
    model = graph([4, 4], body, zero=[0], one=[1], k=0.25)
    assert refusal(model, shapes={"x": {0: "batch"}})[0].code == "size-in-scalar"


def test_rows_that_differ_are_refused():
    def build(batch=2):
        return graph([batch, 4], "y = Add(x, rows)", rows=weights(batch, 4))

    assert refusal(build)[0].code == "folded-constant"


def test_coupled_rows_stay_coupled():
    def build(batch=2):
        body = "f = Reshape(x, flat)  top = ReduceMax(f)  y = Sub(f, top)"
        return graph([batch, 2, 3], body, flat=[batch, 6])

    assert evidence(assert_repaired(build)[1]) == {"batch": "verified"}


def test_a_relabelled_input_over_a_static_interior():
    model = heads(1)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    assert_rows(onnxfix.repair(model), heads(1))


def test_the_batch_is_axis_1_where_rows_along_axis_0_mix():
    body = "h = RNN<hidden_size=2>(x, w, r)  y = Reshape(h, back)"
    model = graph([5, 1, 3], body, w=weights(1, 2, 3), r=weights(1, 2, 2), back=[5, 1, 2])
    fixed = onnxfix.repair(model)
    assert dims(fixed.graph.input[0]) == [5, "batch", 3]
    assert_rows(fixed, model, axis=1)


@pytest.mark.parametrize("source", [heads(1), heads(2), class_token(1)], ids=["1", "2", "token"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_refixing_gives_plain_constant_shapes(source, dynamic):
    free = onnxfix.repair(source)
    fixed = onnxfix.repair(free if dynamic else source, shapes={"x": [8, 3, 4]})
    assert dims(fixed.graph.input[0])[0] == dims(fixed.graph.output[0])[0] == 8
    assert not {"Shape", "Gather"} & set(operators(fixed))
    assert_answers(fixed, feed(fixed), run(free, feed(fixed)))


def positives():
    body = "v = Squeeze(x, front)  keep = Greater(v, zero)  y = Compress(v, keep)"
    return graph([1, 6], body, outputs="float[n] y", front=[0], zero=0.0)


def test_a_refusal_suggests_the_loop_that_solves_it():
    report = refusal(positives(), shapes={"x": ["batch", 6]})[1]
    assert "--loop-batch" in report.suggestion


def test_a_batch_that_nobody_asked_for_stays_fixed_with_a_reason():
    fixed, report = onnxfix.repair_with_report(positives())
    assert dims(fixed.graph.input[0]) == [1, 6]
    assert "fixed-batch" in codes(report, "note")


def test_looped_rows_come_with_a_row_index():
    fixed, report = onnxfix.repair_with_report(positives(), loop_batch=True)
    x = weights(4, 6)
    assert evidence(report) == {"batch": "verified"}
    assert [value.name for value in fixed.graph.output] == ["y", "y_row"]
    assert_answers(fixed, {"x": x}, [x[x > 0], np.nonzero(x > 0)[0]])


@pytest.mark.parametrize("opset", [9, 12])
def test_the_opset_is_raised_for_ragged_rows(opset):
    model = graph([1, 6], "r = Relu(x)  y = NonZero(r)", "int64[2,n] y", opset=opset)
    rows, columns = np.nonzero((x := weights(4, 6)) > 0)
    found = np.stack([0 * rows, columns])
    assert_answers(onnxfix.repair(model, loop_batch=True), {"x": x}, [found, rows])


def test_rows_with_two_ragged_axes_are_not_joined():
    body = """f = Squeeze(x)  above = Greater(f, zero)  usual = Less(f, far)  a = Compress(f, above)
        b = Compress(f, usual)  column = Unsqueeze(a, one)  y = Add(column, b)"""
    model = graph([1, 6], body, "float[n,k] y", zero=0.0, far=1e9, one=[1])
    assert "two axes" in str(refusal(model, shapes=["batch", 6], loop_batch=True)[1])


def test_a_range_asks_for_the_batch():
    report = refusal(positives(), ranges={"batch": (1, 8)})[1]
    assert "--loop-batch" in report.suggestion


def test_a_branch_that_each_row_takes_by_itself_is_looped():
    body = """total = ReduceSum<keepdims=0>(x)  flag = Greater(total, zero)  y = If(flag) <
        then_branch = t () => (float[1,3] p) { p = Sin(x) },
        else_branch = e () => (float[1,3] q) { q = Cos(x) }>"""
    model = graph([1, 3], body, zero=0.0)
    assert refusal(model, shapes={"x": ["batch", 3]})[0].code == "no-batch-rule"
    assert_rows(onnxfix.repair(model, loop_batch=True), model)


def test_a_loop_unrolled_over_rows_is_batched():
    body = "p, q = Split<num_outputs=2>(x)  a = Sin(p)  b = Sin(q)  y = Concat<axis=0>(a, b)"
    fixed = onnxfix.repair(graph([2, 3], body), shapes={"x": ["batch", 3]}, loop_batch=True)
    assert_answers(fixed, {"x": weights(5, 3)}, [np.sin(weights(5, 3))])


def test_no_loop_is_added_where_none_is_needed():
    assert "Loop" not in operators(onnxfix.repair(heads(1), loop_batch=True))


def test_an_unknown_custom_operator_is_named():
    model = graph([1, 3], "y = local.Mystery(x)", outputs="float[1,3] y")
    finding = refusal(model)[0]
    assert "local.Mystery" in finding.message
    assert "--custom-ops" in finding.advice
