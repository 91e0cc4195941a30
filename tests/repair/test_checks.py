"""The checks bite: passes that were made wrong on purpose are caught."""

import numpy as np
import pytest

import onnxfix
from onnxfix._passes import rewriting
from onnxfix._pipeline import steps
from onnxfix._plan.expr import Edit, Ref, Repair, call, const
from tests.helpers import assert_answers, graph, refusal, weights

SHAPES = {"x": ["batch", 2, 3]}


def model(tail="y = Tanh(r)"):
    body = f"[view] f = Reshape(x, flat)  [layer] m = MatMul(f, w)  [relu] r = Relu(m)  {tail}"
    return graph([1, 2, 3], body, flat=[1, 6], w=weights(6, 40), zero=0.0)


@pytest.fixture
def sabotage(monkeypatch):
    """Have every pass also feed `expr` to the Relu."""

    def install(expr):
        apply, extra = rewriting.apply, Repair("sabotage", {"r": Edit({0: expr})})
        monkeypatch.setattr(rewriting, "apply", lambda m, repair: apply(apply(m, repair), extra))

    return install


def test_the_model_is_repaired_without_sabotage():
    x = weights(3, 2, 3)
    expected = np.tanh(np.maximum(x.reshape(3, 6) @ weights(6, 40), 0))
    assert_answers(onnxfix.repair(model(), shapes=SHAPES), {"x": x}, [expected])


def test_a_wrong_pass_is_rolled_back(sabotage, monkeypatch):
    sabotage(call("Neg", Ref("m")))
    kept, apply = [], steps.Steps.apply

    def watched(self, repair):
        before = self.model
        try:
            apply(self, repair)
        finally:
            kept.append(self.model is before)

    monkeypatch.setattr(steps.Steps, "apply", watched)
    finding = refusal(model(), shapes=SHAPES)[0]
    assert (finding.code, finding.node) == ("check-failed", "relu")
    assert "rolled back" in finding.message
    assert all(kept)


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
