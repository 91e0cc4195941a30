"""An output's tolerance follows the types that it is computed in."""

import numpy as np
import pytest

import onnxfix
from tests.helpers import graph, run, weights

CONSTANTS = {"b": weights(8).astype(np.float16), "s": 0.01, "w": weights(8, 8).astype(np.float16)}
EXACT_ENOUGH = {
    "a stored half": "c = Cast<to=1>(b)  y = Add(x, c)  h = Neg(x)",
    "half constants": "d = Mul(b, b)  c = Cast<to=1>(d)  k = Mul(c, s)  y = Add(x, k)  h = Neg(x)",
    "one round trip": "c = Cast<to=10>(x)  y = Cast<to=1>(c)  h = Neg(x)",
    "another output": "c = Cast<to=10>(x)  m = MatMul(c, w)  h = Cast<to=1>(m)  y = Relu(x)",
    "a quantized output": "q = QuantizeLinear(x, s)  h = DequantizeLinear(q, s)  y = Relu(x)",
}


def is_accepted(body, error):
    model, x = graph([2, 8], body, "float y, float h", **CONSTANTS), weights(2, 8)
    y, h = run(model, {"x": x})
    options = {"inputs": {"x": x}, "expect": {"y": y * (1 + error), "h": h}, "keep_static": True}
    return onnxfix.diagnose(model, **options).outcome == "unchanged"


@pytest.mark.parametrize("name", EXACT_ENOUGH)
def test_an_error_of_two_percent_is_seen(name):
    assert is_accepted(EXACT_ENOUGH[name], 0.0005) and not is_accepted(EXACT_ENOUGH[name], 0.02)


def test_an_output_that_is_computed_in_half_precision_may_be_further_off():
    body = """c = Cast<to=10>(x)  m = MatMul(c, w)  t = Sin(m)  n = MatMul(t, w)  o = Sin(n)
        y = Cast<to=1>(o)  h = Neg(x)"""
    assert is_accepted(body, 0.01) and not is_accepted(body, 0.5)
