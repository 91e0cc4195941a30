"""Tokens that are routed to experts."""

import numpy as np
import pytest

import onnxfix
from tests.helpers import (
    assert_repaired,
    codes,
    evidence,
    graph,
    refusal,
    weights,
)

SIZES = [{"batch": 3, "seq": 20, "past": 9}, {"batch": 2, "seq": 2, "past": 3}]


def routed(batch=1, seq=12, *, capacity=False):
    body = """t = Reshape(x, tokens)  g = MatMul(t, gate)  on = Greater(g, zero)  at = NonZero(on)
        row = Squeeze(at, first)  rows = Slice(row, first, most)  chosen = Gather(t, rows)
        e = MatMul(chosen, w)  column = Unsqueeze(rows, one)
        sum = ScatterND<reduction="add">(zeros, column, e)  y = Reshape(sum, back)"""
    body = body if capacity else body.replace("Slice(row, first, most)", "Identity(row)")
    stored = {"tokens": [-1, 4], "gate": weights(4), "w": weights(4, 4), "zero": 0.0, "one": [1]}
    stored |= {"first": [0], "most": [5], "zeros": np.zeros((batch * seq, 4))}
    return graph([batch, seq, 4], body, back=[batch, seq, 4], **stored)


@pytest.mark.parametrize("rows", [1, 2])
def test_tokens_that_are_routed_keep_their_rows(rows):
    report = assert_repaired(lambda batch=rows, seq=12: routed(batch, seq), SIZES)[1]
    assert evidence(report)["batch"] == "verified" and "coupled-rows" not in codes(report, "note")


def test_an_expert_with_a_capacity_gets_no_batch():
    assert refusal(routed(capacity=True), shapes={"x": {0: "batch"}})[0].code == "no-batch-rule"


def test_a_capacity_is_suspect_when_the_tokens_are_freed():
    for capacity in (False, True):
        report = onnxfix.diagnose(routed(capacity=capacity), shapes={"x": {1: "seq"}})
        assert ("capacity" in codes(report, "suspect")) == capacity
