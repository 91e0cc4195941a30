"""Every pass names what it was compared with, and the report says so where that is nothing."""

import numpy as np
import pytest
from onnxscript.rewriter import RewriteRule

import onnxfix
from tests.helpers import codes, graph, operators, refusal, run, weights


def oracles(report):
    return {run.name: run.oracle for run in report.passes}


def double_conv():
    model = graph(
        "double[1,1,5] x",
        "w = Cast<to=11>(k)  y = Conv(x, w)",
        "double[1,1,3] y",
        k=weights(1, 1, 3),
    )
    model.graph.node[1].name = "conv"
    return model


def in_floats(last):
    def replacement(op, x, w):
        return op.Cast(getattr(op, last)(op.Conv(op.Cast(x, to=1), op.Cast(w, to=1))), to=11)

    return RewriteRule(lambda op, x, w: op.Conv(x, w), replacement, lambda _, x, w: x.name == "x")


def test_the_reference_evaluator_stands_in_for_a_runtime_that_does_not_load_the_original():
    report = onnxfix.repair_with_report(
        double_conv(), rules=in_floats("Identity"), require="verified"
    )[1]
    assert oracles(report)["rules[0]"] == "reference-evaluator"
    assert refusal(double_conv(), rules=in_floats("Neg"))[0].code == "check-failed"


def misaligned():
    return graph([1, 3, 5], "r = Relu(x)  y = Add(r, b)", "float[1,3,5] y", b=weights(3))


def test_a_change_that_nothing_covers_is_noted_and_cannot_be_required():
    report = onnxfix.repair_with_report(misaligned(), keep_static=True)[1]
    assert oracles(report)["misaligned-operand"] == "upstream"
    assert "misaligned-operand were not compared" in str(report)
    assert refusal(misaligned(), keep_static=True, require="verified")[0].code == "not-verified"


def test_true_outputs_cover_such_a_change():
    x = weights(1, 3, 5)
    given = {"inputs": {"x": x}, "expect": {"y": np.maximum(x, 0) + weights(3)[:, None]}}
    report = onnxfix.repair_with_report(
        misaligned(), keep_static=True, require="verified", **given
    )[1]
    assert "not-compared" not in codes(report, "note")


@pytest.mark.parametrize("given", [lambda rule: rule, lambda rule: iter([rule])])
def test_one_rule_or_a_generator_serves_every_export(given):
    rule = RewriteRule(lambda op, x: op.Relu(x), lambda op, x: op.Max(x, op.Sub(x, x)))
    first, second = (graph([1, n], "y = Relu(x)") for n in (5, 7))
    fixed = onnxfix.repair(first, rules=given(rule), also=[second])
    assert "Relu" not in operators(fixed)
    x = weights(3, 9)
    np.testing.assert_array_equal(run(fixed, {"x": x})[0], np.maximum(x, 0))
