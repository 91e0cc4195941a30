"""Unusual but valid graphs are repaired, and answer rightly at a new batch size."""

from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnxfix
from tests.helpers import assert_answers, dims, evidence, graph, run, weights
from tests.interface.models import W, assert_dense, dense

X = weights(5, 3, 4)
FLAT = X.reshape(5, 12)


def batched(model, **options):
    fixed, report = onnxfix.repair_with_report(model, **options)
    assert evidence(report) == {"batch": "verified"}, report
    onnx.checker.check_model(fixed, full_check=True)
    return fixed


def after_reshape(body, outputs="float[1,12] y", inputs="", **constants):
    body = f"f = Reshape(x, flat)  {body}"
    return graph(f"float[1,3,4] x{inputs}", body, outputs, flat=[1, 12], **constants)


def test_unsorted_nodes():
    model = dense()
    model.graph.node.reverse()
    assert_dense(batched(model))


def test_an_input_that_is_also_an_output():
    model = after_reshape("y = Neg(f)", "float[1,12] y, int64[1,2] ids", ", int64[1,2] ids")
    ids = np.arange(10).reshape(5, 2)
    assert_answers(batched(model), {"x": X, "ids": ids}, [-FLAT, ids])


def test_a_sparse_initializer_stays_sparse():
    model = after_reshape("y = Add(f, bias)")
    values = onnx.numpy_helper.from_array(np.float32([10, 20]), "bias")
    indices = onnx.numpy_helper.from_array(np.int64([1, 7]))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [12]))
    fixed, report = onnxfix.repair_with_report(model)
    assert evidence(report) == {"batch": "verified"}
    assert fixed.graph.sparse_initializer == model.graph.sparse_initializer
    assert_answers(fixed, {"x": X}, [FLAT + np.bincount([1, 7], [10, 20], 12)])


@pytest.mark.parametrize(
    ("kind", "attribute", "labels"),
    [
        ("int64", "classlabels_int64s=[4, 7]", [4, 7]),
        ("string", 'classlabels_strings=["a", "b"]', "ab"),
    ],
)
def test_a_zipmap_output(kind, attribute, labels):
    body = f"p = MatMul(f, w)  y = ai.onnx.ml.ZipMap<{attribute}>(p)"
    model = after_reshape(body, f"float[1,2] p, seq(map({kind}, float)) y", w=W[:, :2])
    fixed = batched(model)
    assert fixed.graph.output[1].type == model.graph.output[1].type
    maps = run(fixed, {"x": X})[1]
    np.testing.assert_allclose([[m[k] for k in labels] for m in maps], FLAT @ W[:, :2], atol=1e-4)


def test_a_string_input():
    model = graph("string[1,2,2] x", "y = Reshape(x, flat)", "string[1,4] y", flat=[1, 4])
    words = np.array([f"größe {k}" for k in range(20)], object).reshape(5, 2, 2)
    assert run(batched(model), {"x": words})[0].tolist() == words.reshape(5, 4).tolist()


def test_a_sequence_input_beside_the_batch():
    body = "bias = SequenceAt(biases, first)  y = Add(f, bias)"
    model = after_reshape(body, inputs=", seq(float[12]) biases", first=0)
    fixed = batched(model)
    assert fixed.graph.input[1] == model.graph.input[1]
    assert_answers(fixed, {"x": X, "biases": [weights(12)]}, [FLAT + weights(12)])


def test_a_sequence_of_tensors_of_any_length_is_left_alone():
    body = "y = ConcatFromSequence<axis=0>(parts)"
    model = graph("seq(float[n,2]) parts", body, "float[total,2] y")
    parts = [weights(3, 2), weights(1, 2), weights(4, 2)]
    fixed = onnxfix.repair(model)
    assert fixed.graph.input == model.graph.input
    assert_answers(fixed, {"parts": parts}, [np.concatenate(parts)])


def test_an_optional_input_works_present_and_absent():
    body = """given = OptionalHasElement(bias)  y = If(given) <
        then_branch = t () => (float[1,12] p) { b = OptionalGetElement(bias)  p = Add(f, b) },
        else_branch = e () => (float[1,12] q) { q = Neg(f) }>"""
    model = after_reshape(body, inputs=", optional(float[12]) bias")
    fixed = batched(model)
    assert fixed.graph.input[1] == model.graph.input[1]
    assert_answers(fixed, {"x": X, "bias": weights(12)}, [FLAT + weights(12)])
    assert_answers(fixed, {"x": X}, [-FLAT])


def test_bool_inputs():
    body = "n = Neg(f)  k = Xor(keep, flip)  y = Where(k, f, n)"
    fixed = batched(after_reshape(body, inputs=", bool[1,12] keep, bool flip"))
    keep = weights(5, 12) > 0
    arrays = {"x": X, "keep": keep, "flip": np.array(True)}
    assert_answers(fixed, arrays, [np.where(keep, -FLAT, FLAT)])


@pytest.mark.parametrize(("kind", "rows"), [("int64", 2), ("int32", 1), ("int64", 500)])
def test_integers_that_index_a_table(kind, rows):
    body, table = "e = Gather(table, ids)  y = Reshape(e, flat)", weights(rows, 2)
    model = graph(f"{kind}[1,6] ids", body, "float[1,12] y", table=table, flat=[1, 12])
    ids = np.random.default_rng(0).integers(0, rows, (5, 6)).astype(kind)
    assert_answers(batched(model), {"ids": ids}, [table[ids].reshape(5, 12)])


@pytest.mark.parametrize("dim", [-1, None, "?", "None", "batch size", "9**9**9", "批"])
def test_any_spelling_of_a_free_dim(dim):
    model = dense()
    for value in (*model.graph.input, *model.graph.output):
        first = value.type.tensor_type.shape.dim[0]
        first.Clear()
        if dim is not None:
            setattr(first, "dim_value" if dim == -1 else "dim_param", dim)
    fixed, report = onnxfix.repair_with_report(model)
    assert list(evidence(report).values()) == ["verified"]
    assert_dense(fixed)
    assert dims(fixed.graph.output[0])[0] == dims(fixed.graph.input[0])[0]
    if dim in ("batch size", "9**9**9", "批"):
        assert dims(fixed.graph.input[0])[0] == dim


def test_two_question_marks_are_two_axes():
    model = graph("float[a,b] x", "y = Transpose(x)", "float[b,a] y")
    for value in (*model.graph.input, *model.graph.output):
        for dim in value.type.tensor_type.shape.dim:
            dim.dim_param = "?"
    fixed, report = onnxfix.repair_with_report(model)
    assert len(report.axes) == 2
    assert_answers(fixed, {"x": FLAT}, [FLAT.T])


def test_a_dim_that_reads_like_code_is_not_run():
    model = dense("n")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "open('ran', 'w').write('1')"
    assert_dense(onnxfix.repair(model))
    assert not Path("ran").exists()


def test_names_that_are_not_ascii(command):
    model = dense()
    model.graph.input[0].name = model.graph.node[0].input[0] = "画像:0"
    model.graph.node[0].name = "größe/🙂"
    onnx.save(model, "modèle 一.onnx")
    result = command("modèle 一.onnx", "réparé 二.onnx", "--shape", "画像:0:批,3,4")
    assert result.status == 0
    assert "größe/🙂" in result.out
    assert "画像:0[批, 3, 4]" in result.out
    assert_dense(onnx.load("réparé 二.onnx"), name="画像:0")


@pytest.mark.parametrize(
    "noise", ["RandomUniformLike(f)", "RandomUniform<shape=[1,12]>()", "Bernoulli(half)"]
)
def test_each_row_gets_its_own_noise(noise):
    body = f"z = Mul(f, zero)  half = Sigmoid(z)  r = {noise}  y = Add(f, r)"
    fixed = onnxfix.repair(after_reshape(body, zero=0.0), shapes={"x": {0: "batch"}})
    added = run(fixed, {"x": X})[0] - FLAT
    assert added.shape == (5, 12)
    assert added.min() > -1e-5 and added.max() < 1 + 1e-5
    assert added.std(axis=0).max() > 0.05


@pytest.mark.parametrize(
    ("body", "answer"),
    [
        ("y = Log(f)", np.log),
        ("y = Div(f, zero)", lambda f: f * np.inf),
        ("z = Mul(f, zero)  y = Div(z, zero)", lambda f: f * np.nan),
    ],
    ids=["some NaN", "infinite", "all NaN"],
)
def test_outputs_that_are_not_finite(body, answer):
    fixed = onnxfix.repair(after_reshape(body, zero=0.0))
    with np.errstate(invalid="ignore"):
        assert_answers(fixed, {"x": X}, [answer(FLAT)])


def test_bfloat16_is_computed_in_floats(command):
    body = "h = Cast<to=16>(f)  [double] s = Add(h, h)  y = Cast<to=1>(s)"
    done = command(after_reshape(body), "out.onnx")
    assert done.status == 0 and "missing-kernel at double" in done.out
    rounded = FLAT.astype(ir.DataType.BFLOAT16.numpy())
    assert_answers(onnx.load("out.onnx"), {"x": X}, [2 * rounded.astype(np.float32)])
