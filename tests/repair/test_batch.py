"""A freed batch answers as the model would have, had it been exported at that batch."""

import numpy as np
import onnx
import pytest

import onnxfix
from tests.helpers import (
    END,
    assert_answers,
    assert_repaired,
    codes,
    dims,
    evidence,
    feed,
    graph,
    operators,
    refusal,
    run,
    weights,
)


def heads(b):
    body = """q = Reshape(x, split)  t = Transpose<perm=[0,2,1,3]>(q)  m = Reshape(t, merge)
        k = Transpose<perm=[0,2,1]>(m)  s = MatMul(m, k)  p = Softmax(s)  y = Reshape(p, back)"""
    return graph([b, 3, 4], body, split=[b, 3, 2, 2], merge=[b * 2, 3, 2], back=[b, 2, 3, 3])


def swallowed_by_minus_one(b):
    return graph([b, 2, 3], "f = Reshape(x, flat)  y = Softmax(f)", flat=[b, -1])


def reshape_that_was_a_transpose(b):
    swap = "Reshape(x, swapped)" if b == 1 else "Transpose<perm=[1,0,2]>(x)"
    body = f"t = {swap}  h = GRU<hidden_size=2>(t, w, r)  y = Transpose<perm=[2,0,1,3]>(h)"
    return graph([b, 5, 3], body, swapped=[5, 1, 3], w=weights(1, 6, 3), r=weights(1, 6, 2))


def squeezed_away(b):
    if b > 1:
        return graph([b, 4, 3], "y = Softmax<axis=1>(x)")
    body = "s = Squeeze(x)  p = Softmax<axis=0>(s)  y = Unsqueeze(p, front)"
    return graph([1, 4, 3], body, front=[0])


def gathered_away(b):
    if b > 1:
        return graph([b, 4, 3], "y = MatMul(x, w)", w=weights(3, 2))
    body = "s = Gather(x, zero)  p = Gemm(s, w)  y = Unsqueeze(p, front)"
    return graph([1, 4, 3], body, zero=0, w=weights(3, 2), front=[0])


def flattened(b):
    body = "f = Flatten<axis=2>(x)  g = Gemm(f, w)  y = Reshape(g, back)"
    return graph([b, 3, 4], body, w=weights(4, 2), back=[b, 6])


def class_token(b):
    token = np.tile(weights(1, 1, 4), (b, 1, 1))
    return graph([b, 3, 4], "y = Concat<axis=1>(token, x)", token=token)


def expanded_queries(b):
    body = "e = Expand(q, shape)  y = Concat<axis=1>(e, x)"
    return graph([b, 3, 4], body, q=weights(1, 2, 4), shape=[b, 2, 4])


def tiled_queries(b):
    body = "e = Tile(q, repeats)  y = Concat<axis=1>(e, x)"
    return graph([b, 3, 4], body, q=weights(1, 2, 4), repeats=[b, 1, 1])


def zero_state(b):
    body = """t = Transpose<perm=[1,0,2]>(x)  h0 = ConstantOfShape(shape)
        all, h = RNN<hidden_size=2>(t, w, r, "", "", h0)  y = Squeeze(h, front)"""
    return graph(
        [b, 5, 3], body, shape=[1, b, 2], w=weights(1, 2, 3), r=weights(1, 2, 2), front=[0]
    )


def resized(b):
    return graph([b, 2, 3, 3], 'y = Resize(x, "", "", sizes)', sizes=[b, 2, 6, 6])


def sliced_up_to_the_batch(b):
    return graph([b, 6], "y = Slice(x, starts, ends)", starts=[0, 1], ends=[b, 4])


def last_of_a_unit_axis(b):
    body = "m = Reshape(x, flat)  s = Slice(m, last, end)  y = Reshape(s, back)"
    return graph([b, 6], body, flat=[1, b * 6], last=[-1], end=[END], back=[b, 6])


def halves_of_a_doubled_batch(b):
    body = "n = Sin(x)  c = Concat<axis=0>(x, n)  p, q = Split(c, halves)  y = Mul(p, q)"
    return graph([b, 4], body, halves=[b, b])


def padded(b):
    body = "f = Reshape(x, flat)  y = Pad(f, pads)"
    return graph([b, 2, 3], body, flat=[b, 6], pads=[0, 1, 0, 2])


def picked_per_row(b):
    body = "f = Reshape(x, flat)  i = Add(at, offsets)  y = Gather(f, i)"
    inputs = f"float[{b},5,2] x, int64[{b}] at"
    return graph(inputs, body, flat=[b * 5, 2], offsets=np.arange(b) * 5)


def picked_by_range(b):
    body = """r = Range(zero, rows, one)  u = Unsqueeze(r, last)  i = Concat<axis=1>(u, at)
        y = GatherND(x, i)"""
    return graph(f"float[{b},5,2] x, int64[{b},1] at", body, zero=0, rows=b, one=1, last=[1])


def assigned(b):
    where = np.stack([np.arange(b), np.ones(b, np.int64)], axis=1)
    body = "s = ReduceSum<keepdims=0>(x, last)  y = ScatterND(x, where, s)"
    return graph([b, 4], body, last=[1], where=where)


def gathered_elements(b):
    return graph([b, 4], "y = GatherElements<axis=1>(x, at)", at=np.tile([3, 0], (b, 1)))


def einsum(b):
    body = 'r = Reshape(x, split)  y = Einsum<equation="bij,bkj->bik">(r, r)'
    return graph([b, 6], body, split=[b, 2, 3])


def shared_input(b):
    body = "f = Reshape(x, flat)  y = Mul(f, gain)"
    return graph(f"float[{b},2,3] x, float[6] gain", body, flat=[b, 6])


def branch(b):
    body = f"""y = If(flag) <
        then_branch = t () => (float[{b},6] p) {{ p = Reshape(x, flat) }},
        else_branch = e () => (float[{b},6] q) {{ n = Neg(x)  q = Reshape(n, flat) }}>"""
    return graph(f"float[{b},2,3] x, bool flag", body, flat=[b, 6])


def loop(b):
    body = f"""y = Loop(trips, "", start) <body = step (int64 i, bool go, float[{b},6] h)
        => (bool again, float[{b},6] next) {{
            again = Identity(go)  f = Reshape(x, flat)  s = Add(h, f)  next = Tanh(s) }}>"""
    return graph([b, 2, 3], body, trips=3, start=np.zeros((b, 6)), flat=[b, 6])


def scan(b):
    body = f"""t = Transpose<perm=[1,0,2]>(x)
        y = Scan(start, t) <num_scan_inputs=1, body = step (float[{b},3] h, float[{b},3] item)
        => (float[{b},3] next) {{ s = Add(h, item)  next = Tanh(s) }}>"""
    return graph([b, 4, 3], body, start=np.zeros((b, 3)))


def pieces_in_a_sequence(b):
    body = """s = SplitToSequence<axis=1>(x, widths)  p = SequenceAt(s, zero)
        q = SequenceAt(s, last)  y = Concat<axis=1>(q, p)"""
    return graph([b, 5], body, widths=[2, 3], zero=0, last=-1)


def stretched_by_einsum(b):
    return graph(
        [b, 3], 'y = Einsum<equation="bd,jbd->bj">(x, w)', w=np.tile(weights(4, 1, 3), (1, b, 1))
    )


def function(b):
    source = """<domain: "local", opset_import: ["": 18]>
        flatten (v, shape) => (out) { c = Cast<to=7>(shape)  out = Reshape(v, c) }"""
    return graph([b, 2, 3], "y = local.flatten(x, flat)", functions=source, flat=np.int32([b, 6]))


def without_a_rule(b):
    body = "m = Reshape(x, square)  y = com.microsoft.Inverse(m)"
    return graph([b, 4], body, square=[b, 2, 2])


def determinants(b):
    return graph([b, 8], "m = Reshape(x, square)  y = Det(m)", square=[b, 2, 2, 2])


def classical(b):
    body = """f = Reshape(x, flat)
        y = ai.onnx.ml.LinearRegressor<coefficients=[1.0,2.0,3.0,4.0], intercepts=[0.5]>(f)"""
    return graph([b, 2, 2], body, flat=[b, 4])


def fused(b):
    body = """f = Reshape(x, flat)  g = com.microsoft.FusedGemm<activation="Relu">(f, w)
        y = com.microsoft.BiasGelu(g, bias)"""
    return graph([b, 2, 2], body, flat=[b, 4], w=weights(4, 3), bias=weights(3))


def fused_transposes(b):
    body = """t = Transpose<perm=[1,0,2]>(x)  s = Reshape(t, heads)
        m = com.microsoft.FusedMatMul<transBatchA=1, transBatchB=1, transB=1>(s, s)
        y = Reshape(m, back)"""
    return graph([b, 3, 4], body, heads=[3, b * 2, 2], back=[b, 2, 3, 3])


def four_bit(b):
    packed = np.random.default_rng(0).integers(0, 256, (4, 2, 8), np.uint8)
    body = """f = Reshape(x, flat)
        y = com.microsoft.MatMulNBits<K=32, N=4, bits=4, block_size=16>(f, w, scales)"""
    return graph([b, 4, 8], body, flat=[b, 32], w=packed, scales=weights(8))


def quantized(b):
    body = """q = QuantizeLinear(x, scale, zero)  f = Reshape(q, flat)
        y = DequantizeLinear(f, scale, zero)"""
    return graph([b, 2, 3], body, scale=0.05, zero=np.uint8(128), flat=[b, 6])


MODELS = [
    heads,
    swallowed_by_minus_one,
    reshape_that_was_a_transpose,
    squeezed_away,
    gathered_away,
    flattened,
    class_token,
    expanded_queries,
    tiled_queries,
    zero_state,
    resized,
    sliced_up_to_the_batch,
    last_of_a_unit_axis,
    halves_of_a_doubled_batch,
    padded,
    picked_per_row,
    picked_by_range,
    assigned,
    gathered_elements,
    einsum,
    shared_input,
    branch,
    loop,
    scan,
    pieces_in_a_sequence,
    stretched_by_einsum,
    function,
    without_a_rule,
    determinants,
    classical,
    fused,
    fused_transposes,
    four_bit,
    quantized,
]


@pytest.mark.parametrize("traced", [1, 2])
@pytest.mark.parametrize("make", MODELS)
def test_any_batch(make, traced):
    fixed, report = assert_repaired(lambda batch=traced: make(batch), [{"batch": 5}, {"batch": 1}])
    assert evidence(report) == {"batch": "verified"}
    assert dims(fixed.graph.output[0])[0] == "batch"
    assert operators(fixed).count("Loop") == operators(make(traced)).count("Loop")


def assert_rows(fixed, original, axis=0):
    arrays = feed(fixed, batch=3)
    rows = [run(original, {n: a.take([k], axis) for n, a in arrays.items()}) for k in range(3)]
    assert_answers(
        fixed, arrays, [np.concatenate(parts, axis) for parts in zip(*rows, strict=True)]
    )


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


@pytest.mark.parametrize("opset", [7, 9, 11, 13, 21, 25])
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

    assert evidence(assert_repaired(build)[1]) == {"batch": "inferred"}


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


def test_dynamic_quantization_may_shift_rows():
    body = """f = Reshape(x, flat)  q, scale, zero = DynamicQuantizeLinear(f)
        y = DequantizeLinear(q, scale, zero)"""
    fixed, report = onnxfix.repair_with_report(graph([1, 4, 8], body, flat=[1, 32]))
    arrays = feed(fixed, batch=3)
    assert evidence(report) == {"batch": "verified"}
    assert_answers(fixed, arrays, run(graph([3, 4, 8], body, flat=[3, 32]), arrays))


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
