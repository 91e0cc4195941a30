"""The checks bite: passes that were made wrong on purpose are caught."""

import numpy as np
import pytest

import onnxfix
from onnxfix._driver.loop import PassLoop
from onnxfix._passes.sizes.baked_reshape import BakedReshape
from onnxfix._passes.validity import inline_functions, opset
from onnxfix._rewrite import apply
from onnxfix._rewrite.edits import Edit, Rewrite
from onnxfix._rewrite.expr import Ref, call, const
from onnxfix._shapes.registry import OPERATORS
from tests.helpers import assert_answers, feed, graph, refusal, run, weights

SHAPES = {"x": ["batch", 2, 3]}


def model(tail="y = Tanh(r)"):
    body = f"[view] f = Reshape(x, flat)  [layer] m = MatMul(f, w)  [relu] r = Relu(m)  {tail}"
    return graph([1, 2, 3], body, flat=[1, 6], w=weights(6, 40), zero=0.0)


@pytest.fixture
def sabotage(monkeypatch):
    """Have every pass that changes nodes one by one also feed `expr` to the Relu."""

    def install(expr):
        honest, extra = apply.apply, Rewrite(edits={"r": Edit({0: expr})})

        def dishonest(model, rewrite):
            changed, opset = honest(model, rewrite)
            return honest(changed, extra)[0] if rewrite.nodes else changed, opset

        monkeypatch.setattr(apply, "apply", dishonest)

    return install


def test_the_model_is_repaired_without_sabotage():
    x = weights(3, 2, 3)
    expected = np.tanh(np.maximum(x.reshape(3, 6) @ weights(6, 40), 0))
    assert_answers(onnxfix.repair(model(), shapes=SHAPES), {"x": x}, [expected])


def rolled_back(report):
    return [(run.name, run.checked_against) for run in report.passes if not run.kept]


def test_a_wrong_pass_is_rolled_back(sabotage, monkeypatch):
    sabotage(call("Neg", Ref("m")))
    left, honest = {}, PassLoop.run

    def watched(self, stage, *arguments):
        try:
            honest(self, stage, *arguments)
        finally:
            left[stage.name] = [node.op_type for node in self.model.graph]

    monkeypatch.setattr(PassLoop, "run", watched)
    finding, report = refusal(model(), shapes=SHAPES)
    assert (finding.code, finding.node) == ("check-failed", "relu")
    assert rolled_back(report) == [("batch", "the original, at the traced size")]
    assert left["ROWS"] == ["Reshape", "MatMul", "Relu", "Tanh"]


def spoiling(function):
    """`function`, but with every Relu of its result turned into a Neg."""

    def spoilt(*arguments):
        result = function(*arguments)
        for node in getattr(result, "model", result).graph:
            node.op_type = "Neg" if node.op_type == "Relu" else node.op_type
        return result

    return spoilt


def test_inlining_is_compared_with_the_original(monkeypatch):
    monkeypatch.setattr(
        inline_functions.InlinePass, "call", spoiling(inline_functions.InlinePass.call)
    )
    function = '<domain: "local", opset_import: ["": 18]> act (a) => (b) { b = Relu(a) }'
    report = refusal(graph([1, 9], "y = local.act(x)", functions=function))[1]
    assert rolled_back(report) == [("inline-functions", "the original, at the traced size")]


def test_an_opset_that_the_runtime_does_not_load_is_compared_in_the_evaluator(monkeypatch):
    monkeypatch.setattr(opset, "_convert", spoiling(opset._convert))
    old = graph([1, 9], "r = Relu(x)  y = Add(r, x)", "float[1,9] y", opset=6)
    assert rolled_back(refusal(old)[1]) == [
        ("opset", "the original, in ONNX's reference evaluator")
    ]


def test_a_realignment_is_checked_upstream(sabotage):
    body = "m = Tanh(x)  [relu] r = Relu(m)  y = Add(r, bias)"
    biased = graph([1, 3, 5], body, "float[1,3,5] y", bias=weights(3))
    sabotage(call("Neg", Ref("m")))
    finding, report = refusal(biased)
    assert finding.node == "relu"
    assert rolled_back(report) == [("misaligned-operand", "the original, upstream of the change")]


@pytest.mark.parametrize("error", [IndexError, ValueError])
def test_a_bug_in_a_shape_rule_stops_a_repair_and_is_noted_on_a_healthy_model(error, monkeypatch):
    def buggy(op):
        raise error("planted")

    monkeypatch.setattr(OPERATORS["", "Relu"], "shape", buggy)
    finding = refusal(model(), shapes=SHAPES)[0]
    assert (finding.code, finding.node) == ("rule-failed", "relu")
    assert "planted" in finding.message
    report = onnxfix.diagnose(graph(["batch", 3], "y = Relu(x)", "float[batch,3] y"))
    assert (report.outcome, [f.code for f in report.findings]) == ("unchanged", ["rule-failed"])


def test_a_bug_in_a_pass_is_not_passed_off_as_a_missing_size(monkeypatch):
    def buggy(*arguments, **matched):
        raise ValueError("planted")

    monkeypatch.setattr(BakedReshape, "build", buggy)
    with pytest.raises(ValueError, match="planted"):
        onnxfix.repair(model(), shapes=SHAPES)


def test_a_pass_that_is_right_only_at_the_traced_size_is_refused_where_rows_mix(sabotage):
    sabotage(call("CumSum", Ref("m"), const(0, np.int64)))
    finding = refusal(model(), shapes=SHAPES)[0]
    assert (finding.code, finding.node) == ("check-failed", "relu")
    assert "batch=3" in finding.message


def test_inner_tensors_are_compared_where_the_outputs_tell_nothing(sabotage):
    sabotage(call("CumSum", Ref("m"), const(0, np.int64)))
    assert refusal(model("y = Mul(r, zero)"), shapes=SHAPES)[0].node == "relu"


def test_a_pass_that_does_not_run_is_refused(sabotage):
    sabotage(call("Reshape", Ref("m"), const([7, 7], np.int64)))
    assert "rolled back" in refusal(model(), shapes=SHAPES)[0].message


def test_a_reference_that_disagrees_is_a_refusal():
    def reference(arrays):
        return np.zeros((len(arrays["x"]), 40), np.float32)

    assert "the reference" in refusal(model(), shapes=SHAPES, reference=reference)[0].message


def test_a_fault_of_the_evaluator_in_an_old_opset_refuses_nothing():
    body = "p = AveragePool<kernel_shape=[3], pads=[1,1]>(x)  y = Add(p, x)"
    old, new = (graph([n, 1, 5], body, f"float[{n},1,5] y", opset) for n, opset in ((1, 6), (2, 7)))
    assert_answers(onnxfix.repair(old), feed(new), run(new, feed(new)))
