"""Operands of a type that their operator does not take."""

import numpy as np

import onnxfix
from tests.helpers import (
    assert_answers,
    graph,
    refusal,
)


def test_integers_of_two_widths_are_widened_and_nothing_is_narrowed():
    mixed = graph("int32[2] a, int64[2] b", "y = Concat<axis=0>(a, b)", "int64[4] y")
    arrays = {"a": np.int32([1, -2]), "b": np.int64([2**40, 3])}
    assert_answers(onnxfix.repair(mixed, keep_static=True), arrays, [np.int64([1, -2, 2**40, 3])])
    body = "y = GatherND(x, at)"
    lossy = graph("float[3] x, uint64[2,1] at", body, "float[2] y")
    assert refusal(lossy)[0].code == "cannot-run"
    healthy = graph("float[4] x, int32[2] at", "y = Gather(x, at)")
    assert not onnxfix.diagnose(healthy, keep_static=True).findings
