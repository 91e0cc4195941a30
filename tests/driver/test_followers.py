"""Axes that meet in a node are tied, whatever they are called."""

import numpy as np
import pytest

import onnxfix
from tests.helpers import assert_answers, codes, dims, feed, graph, refusal, run, weights

A, B = weights(3, 8), weights(3, 8, seed=1)
SHAPES = {"a": ["batch", 8], "b": ["batch_size", 8]}
MEETINGS = [
    "y = Add(a, b)",
    "y = Mul(b, a)",
    "y = Concat<axis=1>(a, b)",
    "p = MatMul(b, w)  q = Relu(p)  y = Sub(a, q)",
    "p = Reshape(a, cube)  q = Reshape(b, cube)  y = MatMul(p, q)",
    "p = Unsqueeze(a, one)  q = Unsqueeze(b, two)  y = MatMul(p, q)",
    'y = Einsum<equation="bi,bi->b">(a, b)',
    "c = Less(a, b)  y = Where(c, a, b)",
]


def pair(body):
    constants = {"w": weights(8, 8), "cube": [1, 2, 2, 2], "one": [1], "two": [2]}
    return graph("float[1,8] a, float[1,8] b", body, **constants)


@pytest.mark.parametrize("body", MEETINGS)
def test_axes_that_meet_are_tied(body):
    fixed, report = onnxfix.repair_with_report(model := pair(body), shapes=SHAPES)
    alone = [run(model, {"a": A[[row]], "b": B[[row]]})[0] for row in range(3)]
    assert_answers(fixed, {"a": A, "b": B}, [np.concatenate(alone)])
    assert "related-axis" in codes(report, "note")


@pytest.mark.parametrize(("first", "second"), [("batch", 1), (1, "batch_size"), (2, 2)])
def test_declared_axes_and_larger_batches_are_tied_too(first, second):
    model = graph(f"float[{first},8] a, float[{second},8] b", "y = Add(a, b)", "float[?,8] y")
    assert_answers(onnxfix.repair(model, shapes=SHAPES), {"a": A, "b": B}, [A + B])


def test_axes_that_the_graph_takes_apart_stay_apart():
    fixed = onnxfix.repair(pair("t = Transpose(b)  y = MatMul(a, t)"), shapes=SHAPES)
    assert_answers(fixed, {"a": A, "b": B[:2]}, [A @ B[:2].T])


POOL = "MaxPool<kernel_shape=[2], strides=[2]>"


def halved(n=16, *, dims=None):
    inputs = "float[1,2,{}] a, float[1,2,{}] b".format(*dims or (n, n // 2))
    return graph(inputs, f"p = {POOL}(a)  y = Add(p, b)", "float[1,2,?] y")


def both_pooled(n=16, *, dims=None):
    inputs = "float[1,2,{}] a, float[1,2,{}] b".format(*dims or (n, n))
    return graph(inputs, f"p = {POOL}(a)  q = {POOL}(b)  y = Add(p, q)", "float[1,2,?] y")


@pytest.mark.parametrize(("build", "follows"), [(halved, "n//2"), (both_pooled, "n")])
@pytest.mark.parametrize("other", [{}, {"b": {2: "m"}}])
def test_axes_that_meet_after_a_stride_are_tied(build, follows, other):
    fixed = onnxfix.repair(build(), shapes={"a": {2: "n"}, **other}, batch="none")
    assert dims(fixed.graph.input[1])[2] == ("m" if other else follows)
    for truth in map(build, (7, 40)):
        assert_answers(fixed, feed(truth), run(truth, feed(truth)))
    assert onnxfix.diagnose(fixed).outcome == "unchanged"


@pytest.mark.parametrize("build", [halved, both_pooled])
def test_declared_axes_that_meet_after_a_stride_are_healthy(build):
    assert onnxfix.diagnose(build(dims=("n", "m"))).outcome == "unchanged"


def test_axes_that_were_traced_apart_are_not_taken_as_equal():
    model = both_pooled(dims=(16, 17))
    assert refusal(model, shapes={"a": {2: "n"}, "b": {2: "m"}})[0].code == "fixed-size"


def test_axes_that_meet_only_each_other_keep_their_number():
    body = f"p = {POOL}(a)  s = Add(b, c)  y = Add(p, s)"
    model = graph("float[2,2,16] a, float[2,2,8] b, float[2,2,8] c", body)
    fixed = onnxfix.repair(model, shapes={"a": ["batch", 2, "n"]})
    assert [dims(value) for value in fixed.graph.input[1:]] == [["batch", 2, "n//2"]] * 2
