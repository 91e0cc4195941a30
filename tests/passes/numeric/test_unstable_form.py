"""Forms that give NaN or infinity, and their twins."""

import numpy as np
import pytest

import onnxfix
from tests.helpers import codes, evidence, graph, refusal, run, weights
from tests.passes.validity.loading import assert_left_alone

CODE = "unstable-form"
X = np.float32([[-300, -2, 0.5, 200], [1, 2, -1, 0]])
WIDE = np.float64(X)
TOTAL = np.logaddexp.reduce(WIDE, 1, keepdims=True)


def formula(body, shape="batch,4"):
    return graph(["batch", 4], body, f"float[{shape}] y", one=1.0, axis=[1])


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("s = Sigmoid(x)  y = Log(s)", -np.logaddexp(0, -WIDE)),
        ("s = Sigmoid(x)  d = Sub(one, s)  y = Log(d)", -np.logaddexp(0, WIDE)),
        ("s = Softmax<axis=1>(x)  y = Log(s)", WIDE - TOTAL),
        ("e = Exp(x)  a = Add(one, e)  y = Log(a)", np.logaddexp(0, WIDE)),
        ("e = Exp(x)  a = Add(e, one)  y = Div(e, a)", 1 / (1 + np.exp(-WIDE))),
        (
            "e = Exp(x)  n = Neg(x)  f = Exp(n)  a = Sub(e, f)  b = Add(e, f)  y = Div(a, b)",
            np.tanh(WIDE),
        ),
        ("e = Exp(x)  s = ReduceSum(e, axis)  y = Div(e, s)", np.exp(WIDE - TOTAL)),
        ("e = Exp(x)  s = ReduceSum(e, axis)  y = Log(s)", TOTAL),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_formula_gets_its_twin(body, expected):
    model = formula(body, f"batch,{expected.shape[1]}")
    assert not np.isfinite(run(model, {"x": X})[0]).all()
    fixed, report = onnxfix.repair_with_report(model)
    assert codes(report) == {CODE} and "not-compared" not in codes(report, "note")
    np.testing.assert_allclose(run(fixed, {"x": X})[0], expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "body",
    [
        "t = Tanh(x)  s = Sigmoid(t)  y = Log(s)",  # it cannot underflow
        "s = Sigmoid(x)  l = Log(s)  y = Exp(l)",  # the infinity reaches no output
        "n = ReduceL2(x, axis)  y = Div(x, n)",  # its source is NaN at zero too
    ],
)
def test_a_form_that_shows_no_fault_is_left_alone(body):
    assert_left_alone(formula(body))


def test_the_twin_of_a_log_sum_exp_keeps_a_row_that_is_all_masked():
    fixed = onnxfix.repair(formula("e = Exp(x)  s = ReduceSum(e, axis)  y = Log(s)", "batch,1"))
    assert run(fixed, {"x": np.full((1, 4), -np.inf, np.float32)})[0] == -np.inf


def attention(batch):
    body = """m = Cast<to=10>(mask)  h = Sub(one, m)  b = Mul(h, low)  s = Add(x, b)
        p = Softmax(s)  y = Reshape(p, to)"""
    constants = {"one": np.half(1), "low": np.half(-np.inf), "to": [1, 2, 2]}
    return graph(
        f"float16[{batch},4] x, int64[{batch},4] mask", body, f"float16[{batch},2,2] y", **constants
    )


def test_an_infinite_mask_becomes_finite_and_the_batch_is_freed_too():
    fixed, report = onnxfix.repair_with_report(attention(1))
    assert {CODE, "baked-reshape"} <= codes(report) and evidence(report) == {"batch": "verified"}
    got = run(fixed, {"x": np.zeros((2, 4), np.half), "mask": np.int64([[1] * 4, [1, 1, 0, 0]])})
    assert got[0].reshape(2, 4).tolist() == [[0.25] * 4, [0.5, 0.5, 0, 0]]


@pytest.mark.parametrize(
    "body",
    [
        """f = Cast<to=1>(x)  n = ReduceL2(f, axis)  c = Add(n, zero)  d = Div(f, c)
        y = Cast<to=10>(d)""",
        """n = ReduceL2(x, axis)  c = Max(n, zero)  q = Mul(c, c)  p = Mul(x, n)  y = Div(p, q)""",
        "n = ReduceL2(x, axis)  c = Max(n, zero)  y = Div(x, c)",
        "q = ReduceSumSquare(x, axis)  a = Add(q, zero)  r = Sqrt(a)  y = Div(x, r)",
        "n = ReduceL2(x, axis)  c = Clip(n, zero)  i = Reciprocal(c)  y = Mul(x, i)",
    ],
)
def test_an_epsilon_that_float16_lost(body):
    model = graph("float16[batch,2] x", body, "float16[batch,2] y", zero=np.half(0), axis=[1])
    got = run(onnxfix.repair(model), {"x": np.half([[0, 0], [3, 4]])})[0]
    np.testing.assert_allclose(got, [[0, 0], [0.6, 0.8]], atol=1e-3)


def test_nan_is_never_verified_and_its_first_node_is_named():
    body = "a = Abs(x)  n = Neg(a)  [root] r = Sqrt(n)  s = Sum(x, r)  y = Concat<axis=1>(x, s)"
    _, report = onnxfix.repair_with_report(graph([1, 4], body))
    assert evidence(report) == {"batch": "inferred"}
    assert [f.node for f in report.findings if f.code == "not-finite"] == ["root"]
    assert "No faults found" not in str(
        onnxfix.diagnose(graph(["batch", 4], body, "float[batch,8] y"))
    )
    assert refusal(graph([1, 4], body), require="verified")[0].node == "root"


def test_an_infinity_that_masks_logits_is_meant():
    model = graph([1, 4], "y = Where(hidden, low, x)", hidden=weights(4) > 0, low=-np.inf)
    assert evidence(onnxfix.repair_with_report(model)[1]) == {"batch": "verified"}
