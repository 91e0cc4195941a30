"""Ranks, biases, branches and names that keep a model from loading."""

import numpy as np
import pytest
from onnx import TensorProto

import onnxfix
from tests.helpers import graph, operators, refusal, weights
from tests.passes.validity.loading import assert_left_alone, mended, saved

X, W, BIAS = weights(2, 3, 4), weights(5, 4), weights(5)


def model_of(body, expected, opset=18, **constants):
    return graph([2, 3, 4], body, f"float{list(expected.shape)} y", opset, **constants)


@pytest.mark.parametrize(
    ("body", "constants", "expected"),
    [
        ("y = Gemm<transB=1, beta=2.0>(x, w, b)", {"w": W, "b": BIAS}, X @ W.T + 2 * BIAS),
        ("h = Gemm<transB=1>(x, w)  y = Gemm(h, w)", {"w": W}, X @ W.T @ W),
        ("y = Gemm(x, w)", {"w": weights(12, 5)}, X.reshape(2, 12) @ weights(12, 5)),
        ("y = Gemm<transB=1>(x, w)", {"w": W[0]}, X @ W[0]),
        ("y, i = TopK(x, k)", {"k": 1}, X.max(2, keepdims=True)),
        ("y = Clip(x, low)", {"low": W[0]}, np.maximum(X, W[0])),
        ("y = Slice(x, a, b)", {"a": 0, "b": 1}, X[:1]),
        ("to = Concat<axis=0>(a, b)  y = Reshape(x, to)", {"a": 6, "b": [4]}, X.reshape(6, 4)),
        ("y = Conv(x, w, b)", {"w": np.eye(3)[..., None], "b": np.ones((1, 3, 1))}, X + 1),
    ],
)
def test_an_operand_of_the_wrong_rank(body, constants, expected):
    mended(model_of(body, expected, **constants), {"x": X}, expected, "operand-rank")


def test_a_rank_that_the_runtime_takes_is_left_alone():
    assert_left_alone(model_of("y = Unsqueeze(x, axis)", X[None], axis=0))


def test_a_bias_of_the_wrong_length_goes_only_if_it_is_zero():
    identity = np.eye(3)[..., None]
    mended(model_of("y = Conv(x, w, b)", X, w=identity, b=np.zeros(7)), {"x": X}, X, "zero-bias")
    assert refusal(model_of("y = Conv(x, w, b)", X, w=identity, b=np.ones(7)))
    assert_left_alone(model_of("y = Conv(x, w, b)", X, w=identity, b=np.zeros(3)))


def squeezing(then):
    body = f"""s = Shape(x)  d = Gather(s, one)  c = Equal(d, one)
        y = If(c) <then_branch = t () => (float[] p) {{ p = {then} }},
                   else_branch = e () => (float[] q) {{ q = Neg(x) }}>"""
    return graph(["batch", 3, 4], body, "float[batch,3,4] y", one=[1])


def test_a_branch_that_is_never_taken_goes_only_if_it_does_not_load():
    fixed, _ = mended(squeezing("Squeeze(x, one)"), {"x": X}, -X, "dead-branch")
    assert "If" not in operators(fixed)
    assert "If" in operators(onnxfix.repair(squeezing("Abs(x)")))


def test_names_that_are_used_twice():
    model = model_of("[one] h = Neg(x)  [one] y = Abs(h)", X)
    mended(model, {"x": X}, abs(X), "duplicate-name")
    model = model_of("y = Neg(x)  y = Exp(y)  x = Abs(x)  y = Add(y, x)", X)
    mended(model, {"x": X}, np.exp(-X) + abs(X), "redefined-value")


def test_a_branch_that_takes_an_outer_name():
    body = """h = Neg(x)  z = If(c) <then_branch = t () => (float[] h) { h = Exp(h) },
        else_branch = e () => (float[] q) { q = Neg(h) }>  y = Add(z, h)"""
    mended(model_of(body, X, c=True), {"x": X}, np.exp(-X) - X, "redefined-value")


@pytest.mark.parametrize(
    "body", ["h = Neg(x)  h = Abs(x)  y = Add(h, h)", "y = Add(h, x)  h = Neg(x)  h = Abs(h)"]
)
def test_a_name_that_may_mean_either_value_is_bad_input(body):
    with pytest.raises(onnxfix.InputError, match="'h' is defined twice"):
        onnxfix.repair(model_of(body, X))


def test_an_attribute_without_a_type():
    model = model_of("y = ReduceMax<axes=[1], keepdims=0>(x)", X.max(1), opset=13)
    for attribute in model.graph.node[0].attribute:
        attribute.ClearField("type")
    model.graph.node[0].attribute[1].ClearField("i")
    mended(model, {"x": X}, X.max(1), "untyped-attribute")


def test_a_lost_target_comes_from_the_saved_shape_if_that_tells():
    def model(shape):
        built = graph(["n", "t", 4], "r = Reshape(x, gone)  y = Neg(r)", "float[n,t,2,2] y")
        return saved(built, r=(TensorProto.FLOAT, shape))

    mended(model(["n", "t", 2, 2]), {"x": X}, -X.reshape(2, 3, 2, 2), "lost-target")
    with pytest.raises(onnxfix.InputError, match="undefined value 'gone'"):
        onnxfix.repair(model([None, None, 2, 2]))


def without_imports(model):
    model.ClearField("opset_import")
    return model


def test_a_missing_opset_is_the_one_that_the_nodes_fit():
    model = without_imports(model_of("u = Unsqueeze<axes=[0]>(x)  y = Softmax<axis=1>(u)", X[None]))
    expected = (np.exp(X) / np.exp(X).sum())[None]
    assert mended(model, {"x": X}, expected, "missing-opset")[0].opset_import[0].version == 12


def test_a_missing_opset_that_would_change_the_meaning_is_bad_input():
    last = without_imports(model_of("y = Softmax<axis=2>(x)", X))
    mended(last, {"x": X}, np.exp(X) / np.exp(X).sum(2, keepdims=True), "missing-opset")
    with pytest.raises(onnxfix.InputError, match="means something else before opset 13"):
        onnxfix.repair(without_imports(model_of("y = Softmax<axis=1>(x)", X)))
