"""`--const`: an input becomes a constant, and the Ifs that it decides go."""

import numpy as np
import onnx
import pytest

import onnxfix
from onnxfix._cli import main
from tests.helpers import assert_answers, graph, operators, weights

X = {"x": weights(3, 4)}


def by_rate():
    body = """fast = Equal(rate, high)  s = Mul(x, gain)  y = If(fast) <
        then_branch = a () => (float[?,4] p) { p = Relu(s) },
        else_branch = b () => (float[?,4] q) { q = Neg(s) }>"""
    inputs = "float[batch,4] x, int32 rate, float[4] gain"
    return graph(inputs, body, "float[batch,4] y", high=np.int32(16000))


def test_a_number_decides_an_if_and_fills_a_tensor():
    fixed, report = onnxfix.repair_with_report(by_rate(), constants={"rate": 8000, "gain": 2})
    assert list(report.inputs) == ["x"] and "If" not in operators(fixed)
    assert_answers(fixed, X, [-2 * X["x"]])
    assert onnxfix.diagnose(by_rate(), constants={"rate": 8000}).outcome == "unchanged"


def test_a_file_gives_a_tensor_and_is_not_overwritten(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(by_rate(), "in.onnx")
    np.save("gain.npy", weights(4))
    flags = ["--const", "rate=16000", "--const", "gain=gain.npy"]
    assert main(["in.onnx", "gain.npy", *flags]) == 2
    assert main(["in.onnx", "out.onnx", *flags]) == 0
    assert_answers("out.onnx", X, [np.maximum(X["x"] * weights(4), 0)])


def test_examples_and_a_reference_may_still_have_the_input():
    def source(feed):
        return -feed["x"] * feed["gain"] * (feed["rate"] == 8000)

    example = X | {"rate": 8000, "gain": weights(4)}
    onnxfix.repair(by_rate(), constants={"rate": 8000}, inputs=example, reference=source)
    with pytest.raises(onnxfix.InputError, match="another value for 'rate'"):
        onnxfix.repair(by_rate(), constants={"rate": 16000}, inputs=example)


@pytest.mark.parametrize(
    ("constants", "why"),
    [
        ({"rate": "8000.5"}, "cannot hold"),
        ({"rate": 2**40}, "cannot hold"),
        ({"rate": "fast"}, "no number"),
        ({"rat": 1}, "did you mean 'rate'"),
        ({"gain": [1, 2]}, "the input's shape"),
        ({"x": 0}, "the input's shape"),
    ],
)
def test_a_value_that_does_not_fit_is_an_error(constants, why):
    with pytest.raises(onnxfix.InputError, match=why):
        onnxfix.repair(by_rate(), constants=constants)


@pytest.mark.parametrize(
    ("constant", "body", "source"),
    [
        ("float k", "s = ReduceSum(x, one)  y = Div(s, k)", lambda x: x.sum(1, keepdims=True) / 8),
        ("int64[1] k", "y, at = TopK(x, k)", lambda x: -np.sort(-x)[:, :8]),
        ("int64[1] k", "y = Slice(x, zero, k, one)", lambda x: x[:, :8]),
    ],
)
def test_a_stated_number_is_no_traced_size(constant, body, source):
    model = graph(f"float[1,8] x, {constant}", body, "float[1,n] y", zero=[0], one=[1])
    fixed, x = (
        onnxfix.repair(model, constants={"k": 8}, shapes={"x": ["batch", "seq"]}),
        weights(4, 12),
    )
    assert_answers(fixed, {"x": x}, [source(x)])


def test_a_repair_that_would_change_a_stated_number_is_refused():
    model = graph("float[1,8] x, int64[2] k", "y = Reshape(x, k)", "float[a,b] y")
    with pytest.raises(onnxfix.RepairError, match="stated-constant at Reshape"):
        onnxfix.repair(model, constants={"k": [-1, 8]}, shapes={"x": [1, "seq"]})


def test_a_stated_tensor_grows_with_a_freed_axis():
    model = graph("float[1,12] x, float[1,12] mask", "y = Mul(x, mask)", "float[1,12] y")
    fixed, x = (
        onnxfix.repair(model, constants={"mask": 2}, shapes={"x": [1, "seq"]}),
        weights(1, 20),
    )
    assert_answers(fixed, {"x": x}, [2 * x])
