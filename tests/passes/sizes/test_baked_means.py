"""A sum over a free axis that is divided by a number may be a mean at the traced length."""

import numpy as np
import pytest

import onnxfix
from tests.helpers import graph, suspects

SUM = "ReduceSum<keepdims=0>"


def pooled(body, n):
    return graph("float[batch,seq,6] x", body, "float[batch,6] y", a=[1], n=n)


@pytest.mark.parametrize(
    ("body", "n"),
    [
        (f"s = {SUM}(x, a)  y = Div(s, n)", np.full(6, 12.0)),
        (f"d = Div(x, n)  y = {SUM}(d, a)", 12.0),
        (f"h = Cast<to=10>(x)  s = {SUM}(h, a)  d = Cast<to=1>(s)  y = Div(d, n)", 12.0),
        (f"h = Cast<to=10>(x)  s = {SUM}(h, a)  d = Mul(s, n)  y = Cast<to=1>(d)", np.half(1 / 12)),
    ],
)
def test_each_form_of_the_division_is_a_suspect(body, n):
    assert "divided by 12" in suspects(pooled(body, n))[0].message


@pytest.mark.parametrize("n", [12.5, np.arange(10.0, 16.0)])
def test_other_divisors_are_not(n):
    _, report = onnxfix.repair_with_report(pooled(f"s = {SUM}(x, a)  y = Div(s, n)", n))
    assert report.outcome == "unchanged"
