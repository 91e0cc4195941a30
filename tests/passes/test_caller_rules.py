"""`rules=[...]`: the caller's own rewrite rules go through the checked loop."""

import numpy as np
import pytest
from onnxscript.rewriter import RewriteRule, RewriteRuleSet

import onnxfix
from tests.helpers import assert_answers, evidence, graph, operators, refusal, weights

X = weights(3, 2, 3)
DOUBLE_NEG = RewriteRule(lambda op, x: op.Neg(op.Neg(x)), lambda op, x: op.Identity(x), name="negs")
NO_RELU = RewriteRule(lambda op, x: op.Relu(x), lambda op, x: op.Abs(x))


def model(batch=1):
    body = "f = Reshape(x, flat)  a = Neg(f)  b = Neg(a)  [act] y = Relu(b)"
    return graph([batch, 2, 3], body, f"float[{batch},6] y", flat=[1, 6])


@pytest.mark.parametrize("batch", [1, "batch"])
@pytest.mark.parametrize("rules", [[DOUBLE_NEG], DOUBLE_NEG, [RewriteRuleSet([DOUBLE_NEG])]])
def test_a_rule_runs_first_and_the_repair_goes_on(rules, batch):
    fixed, report = onnxfix.repair_with_report(model(batch), rules=rules)
    assert "Neg" not in operators(fixed)
    assert report.passes[0].checked_against == "the original, at the traced size"
    assert evidence(report) == {"batch": "verified"}
    assert_answers(fixed, {"x": X}, [np.maximum(X.reshape(3, 6), 0)])


def test_a_rule_that_changes_values_is_rolled_back_and_named():
    finding, report = refusal(model(), rules=[DOUBLE_NEG, NO_RELU])
    assert [(run.name, run.kept) for run in report.passes] == [("negs", True), ("rules[1]", False)]
    assert (finding.code, finding.node) == ("check-failed", "act")
    assert "leave it out" in finding.advice


def test_a_rule_that_matches_nothing_changes_nothing():
    healthy = graph(["batch", 3], "y = Tanh(x)", "float[batch,3] y")
    report = onnxfix.repair_with_report(healthy, rules=[DOUBLE_NEG])[1]
    assert report.outcome == "unchanged"
    assert "negs" not in [run.name for run in report.passes]


def test_a_rule_on_a_healthy_model_is_kept():
    healthy = graph(["batch", 2, 3], "a = Neg(x)  y = Neg(a)", "float[batch,2,3] y")
    fixed = onnxfix.repair(healthy, rules=[DOUBLE_NEG])
    assert operators(fixed) == ["Identity"]
    assert_answers(fixed, {"x": X}, [X])


def test_a_rule_may_replace_an_operator_that_the_runtime_lacks():
    custom = graph([1, 2, 3], "y = local.Squash(x)", "float[1,2,3] y")
    rule = RewriteRule(lambda op, x: op.Squash(x, _domain="local"), lambda op, x: op.Tanh(x))
    fixed, report = onnxfix.repair_with_report(custom, rules=[rule])
    assert report.passes[0].checked_against is None
    assert_answers(fixed, {"x": X}, [np.tanh(X)])


def test_a_rule_that_matches_its_own_result_is_stopped():
    endless = RewriteRule(lambda op, x: op.Relu(x), lambda op, x: op.Relu(x))
    with pytest.raises(onnxfix.InputError, match="its own result"):
        onnxfix.repair(model(), rules=[endless])


@pytest.mark.parametrize("rules", [3, ["Relu"], [RewriteRule]])
def test_anything_else_is_bad_input(rules):
    with pytest.raises(onnxfix.InputError, match="rules"):
        onnxfix.repair(model(), rules=rules)


def test_a_rule_that_returns_its_input_keeps_the_names_of_the_interface():
    body = "a = Identity(x)  b = Relu(a)  y = Identity(b)"
    rule = RewriteRule(lambda op, x: op.Identity(x), lambda op, x: x)
    fixed = onnxfix.repair(graph([1, 2, 3], body, "float b, float y"), rules=[rule])
    assert [value.name for value in (*fixed.graph.input, *fixed.graph.output)] == ["x", "b", "y"]
    assert_answers(fixed, {"x": X}, [np.maximum(X, 0)] * 2)


def test_a_rule_is_checked_on_a_model_that_runs_only_once_it_is_realigned():
    biased = graph([1, 3, 5], "s = Add(x, b)  y = Relu(s)", "float[1,3,5] y", b=weights(3))
    assert not refusal(biased, rules=[NO_RELU])[1].passes[-1].kept


def test_a_rule_that_is_right_at_one_size_of_a_dynamic_model_is_rolled_back():
    def at_five_rows(op, x):
        return op.Reshape(op.Tanh(x), op.Constant(value_ints=[5, -1]))

    rule = RewriteRule(lambda op, x: op.Flatten(op.Tanh(x)), at_five_rows)
    healthy = graph(["batch", 2, 3], "t = Tanh(x)  y = Flatten(t)", "float[batch,6] y")
    assert not refusal(healthy, rules=[rule])[1].passes[-1].kept


def test_a_function_that_a_rule_makes_is_repaired_too():
    def view(op, x, target):
        return op.View(x, target, _domain="local")

    rule = RewriteRule(lambda op, x, target: op.Reshape(x, target), view, as_function=True)
    assert_answers(
        onnxfix.repair(model(), rules=[rule]), {"x": X}, [np.maximum(X.reshape(3, 6), 0)]
    )
