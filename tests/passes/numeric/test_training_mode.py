"""Dropout and BatchNormalization that were exported in training mode."""

import numpy as np
import pytest

import onnxfix
from tests.helpers import assert_answers, graph, run, suspects, weights
from tests.passes.validity.loading import assert_left_alone

X = weights(5, 4)
STATISTICS = {"one": np.ones(4), "zero": np.zeros(4), "mean": weights(4), "var": np.full(4, 4.0)}


def model_of(body, inputs="float[batch,4] x", ratio=0.5, mode=True):
    return graph(inputs, body, "float[batch,4] y", ratio=ratio, mode=mode, **STATISTICS)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Dropout(x, ratio, mode)", X),
        (
            "y, m, v = BatchNormalization<training_mode=1>(x, one, zero, mean, var)",
            (X - weights(4)) / 2,
        ),
    ],
)
def test_training_mode_is_a_question(body, expected):
    (question,) = suspects(model_of(body))
    fixed = onnxfix.repair(model_of(body), assume={question.id: "inference"})
    assert_answers(fixed, {"x": X}, [expected])
    kept = onnxfix.repair(model_of(body), assume={"training-mode": "as-written"})
    assert not np.allclose(run(kept, {"x": X})[0], expected, atol=1e-2)


def test_a_dropout_that_drops_nothing_or_that_the_caller_switches_is_left_alone():
    assert_left_alone(model_of("y = Dropout(x, ratio, mode)", mode=False))
    assert_left_alone(model_of("y = Dropout(x, ratio, mode)", ratio=0.0))
    assert_left_alone(model_of("y = Dropout(x, ratio, on)", "float[batch,4] x, bool on"))


def test_weights_that_are_standardised_raise_no_question():
    body = """k = Neg(w)  s, m, v = BatchNormalization<training_mode=1>(k, one, zero, mean, var)
        y = MatMul(x, s)"""
    assert_left_alone(graph(["batch", 4], body, "float[batch,4] y", w=weights(4, 4), **STATISTICS))
