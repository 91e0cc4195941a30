"""Operands that broadcast along the wrong axis."""

import numpy as np
import pytest

import onnxfix
from tests.helpers import assert_answers, codes, graph, refusal, weights

X, BIAS = weights(2, 3, 4, 5), weights(3)
PLACED = BIAS[:, None, None]


def image_model(body, opset=18, **constants):
    shape = ["batch", 3, "height", "width"]
    return graph(shape, body, "float[batch,3,height,width] y", opset, **constants)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Sub(b, x)", PLACED - X),
        ("y = Mul(x, b)", X * PLACED),
        ("y = Div(x, b)", X / PLACED),
        ("y = Max(x, b)", np.maximum(X, PLACED)),
        ("y = PRelu(x, b)", np.where(X < 0, X * PLACED, X)),
        ("n = Neg(x)  c = Less(x, n)  y = Where(c, b, x)", np.where(X < 0, PLACED, X)),
        ("e = Exp(b)  y = Add(x, e)", X + np.exp(PLACED)),
        ("s = Sub(x, b)  y = Div(s, b)", (X - PLACED) / PLACED),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_broadcasting_operator_is_realigned(body, expected):
    assert_answers(onnxfix.repair(image_model(body, b=BIAS)), {"x": X}, [expected])


def test_a_computed_gate():
    model = image_model("g = ReduceMean<keepdims=0>(x, map)  y = Mul(x, g)", map=[2, 3])
    assert_answers(onnxfix.repair(model), {"x": X}, [X * X.mean((2, 3), keepdims=True)])


def test_the_axis_attribute_of_opset_6():
    model = image_model("y = Add<broadcast=1, axis=1>(x, b)", opset=6, b=BIAS)
    fixed, report = onnxfix.repair_with_report(model)
    assert "opset-raised" in codes(report, "note")
    assert_answers(fixed, {"x": X}, [X + PLACED])


def test_a_shared_constant_stays_as_it_is_for_its_other_user():
    body = "y = Add(x, b)  m = ReduceMean<keepdims=0>(x, map)  z = Add(m, b)"
    outputs = "float[batch,3,height,width] y, float[batch,3] z"
    model = graph(["batch", 3, "height", "width"], body, outputs, b=BIAS, map=[2, 3])
    assert_answers(onnxfix.repair(model), {"x": X}, [X + PLACED, X.mean((2, 3)) + BIAS])


def test_a_bias_on_the_last_axis_is_left_alone():
    model = graph(["batch", 3, "height", 3], "y = Add(x, b)", "float[batch,3,height,3] y", b=BIAS)
    fixed, report = onnxfix.repair_with_report(model)
    x = weights(2, 3, 4, 3)
    assert report.outcome == "unchanged"
    assert_answers(fixed, {"x": x}, [x + BIAS])


def test_two_axes_that_fit_are_a_question():
    model, x = graph([1, 3, 3, 5], "y = Add(x, b)", "float[1,3,3,5] y", b=BIAS), weights(1, 3, 3, 5)
    finding = refusal(model)[0]
    assert finding.choices == ("axis1", "axis2")
    fixed = onnxfix.repair(model, assume={finding.id: "axis2"})
    assert_answers(fixed, {"x": x}, [x + BIAS[:, None]])


def test_an_operand_that_fits_nowhere_is_refused():
    model = graph([1, 4, 5], "y = Add(x, b)", "float[1,4,5] y", b=BIAS)
    assert refusal(model)[0].code == "shape-mismatch"
