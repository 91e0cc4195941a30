"""A batch and a length that are each right alone must be right together."""

import numpy as np
import pytest

import onnxfix
from onnxfix._passes.sizes.formulas import families
from onnxfix._shapes.indices import strides
from onnxfix._verify.runtime import Runtime
from tests.helpers import assert_answers, evidence, graph, refusal, run, weights

BOTH = {"shapes": {"x": ["batch", "seq", 5], "at": ["batch"]}}
AT_TWO = {**BOTH, "assume": {"unit-axis": "axis0", "ambiguous-cut": "start"}}


def pick_per_row(seq):
    """`x[:, 1:][arange(batch), at]`, with the offsets of two rows folded."""
    body = """s = Slice(x, one, end, one)  f = Reshape(s, flat)
        i = Add(at, offsets)  y = Gather(f, i)"""
    stored = {"one": [1], "end": [2**62], "flat": [2 * (seq - 1), 5], "offsets": [0, seq - 1]}
    return graph(f"float[2,{seq},5] x, int64[2] at", body, "float[2,5] y", **stored)


@pytest.mark.parametrize(("seq", "options"), [(2, AT_TWO), (8, BOTH)])
def test_offsets_follow_the_length_of_a_row_even_if_that_was_one(seq, options):
    x, at = weights(4, 11, 5), np.array([3, 0, 9, 5])
    fixed = onnxfix.repair(pick_per_row(seq), **options)
    assert_answers(fixed, {"x": x, "at": at}, [x[np.arange(4), at + 1]])


def test_rows_that_mix_only_at_another_length_are_refused(monkeypatch):
    monkeypatch.setattr(families, "strides", lambda dim, count: strides(dim))
    finding = refusal(pick_per_row(2), **AT_TWO)[0]
    assert finding.code == "check-failed"
    assert "depends on the rest of the batch" in finding.message


def test_a_rounding_error_that_the_model_magnifies_is_no_sign_of_mixed_rows(monkeypatch):
    def rounded_otherwise(feed):
        x = feed["x"]
        is_repeated_row = len(x) == 2 and x.shape[1] != 7 and np.array_equal(*x)
        return {"x": np.nextafter(x, 9)} if is_repeated_row else feed

    def run(self, model, feeds, **options):
        return usual(self, model, list(map(rounded_otherwise, feeds)), **options)

    usual = Runtime.run
    monkeypatch.setattr(Runtime, "run", run)
    body = "r = Reshape(x, to)  m = Mul(r, gain)  y = Sin(m)"
    model = graph([2, 7, 5], body, to=[2, 35], gain=2.0**20)
    fixed, x = onnxfix.repair(model, shapes={"x": ["batch", "seq", 5]}), weights(4, 11, 5)
    assert_answers(fixed, {"x": x}, [np.sin(x.reshape(4, 55).astype(float) * 2**20)], 1e-2)


def test_positions_that_go_through_all_rows_keep_their_step_of_one():
    body = "f = Reshape(x, flat)  y = Gather(f, at)"
    model = graph([2, 7, 5], body, flat=[14, 5], at=np.arange(14))
    fixed, x = onnxfix.repair(model, shapes={"x": ["batch", "seq", 5]}), weights(4, 11, 5)
    assert_answers(fixed, {"x": x}, [x.reshape(44, 5)])


@pytest.mark.parametrize("last", ["Squeeze(all, one)", "Neg(h)"])
@pytest.mark.parametrize("state", ["", ", float[1,1,2] first"])
def test_a_single_step_of_a_recurrence_is_verified_wherever_its_batch_lies(last, state):
    start = ', "", "", first' if state else ""
    body = (
        f"t = Transpose<perm=[1,0,2]>(x)  all, h = RNN<hidden_size=2>(t, w, r{start})  y = {last}"
    )
    stored = {"w": weights(1, 2, 4), "r": weights(1, 2, 2), "one": [1]}
    model = graph(f"float[1,1,4] x{state}", body, **stored)
    shapes = {"x": {0: "batch"}} | ({"first": {1: "batch"}} if state else {})
    assert evidence(onnxfix.repair_with_report(model, shapes=shapes)[1]) == {"batch": "verified"}


@pytest.mark.parametrize(
    ("target", "last", "shape"),
    [
        ([0, 0, -1], "Identity(j)", (1, 3, 4)),
        ([0, 0, -1], "Transpose<perm=[1,0,2]>(j)", (3, 1, 4)),
        ([1, 1, 4], None, (3, 1, 4)),
    ],
)
def test_a_reshape_that_copies_the_batch_keeps_it_behind_a_single_step(target, last, shape):
    body = """t = Transpose<perm=[1,0,2]>(x)
        s = RNN<hidden_size=2, direction="bidirectional">(t, w, r)
        p = Transpose<perm=[0,2,1,3]>(s)  """
    body += f"j = Reshape(p, to)  y = {last}" if last else "y = Reshape(p, to)"
    model, x = (
        graph([1, 1, 5], body, w=weights(2, 2, 5), r=weights(2, 2, 2), to=target),
        weights(3, 1, 5),
    )
    fixed, report = onnxfix.repair_with_report(model, shapes={"x": {0: "batch"}})
    rows = np.stack([run(model, {"x": row[None]})[0] for row in x])
    assert_answers(fixed, {"x": x}, [rows.reshape(shape)])
    assert evidence(report) == {"batch": "verified"}


@pytest.mark.parametrize(("target", "noted"), [([0, -1, 6], True), ([0, 0, -1], False)])
def test_a_limit_that_joins_two_axes_is_noted(target, noted):
    model = graph(["batch", "height", "width"], "y = Reshape(x, to)", "float[?,?,?] y", to=target)
    notes = [f for f in onnxfix.repair_with_report(model)[1].findings if f.code == "limit"]
    assert ["height*width" in note.after for note in notes] == [True] * noted


def test_a_list_of_chosen_elements_that_are_put_back_couples_no_samples():
    body = """k = Greater(x, zero)  n = NonZero(k)  at = Transpose(n)  g = GatherND(x, at)
        c = Shape(g)  s = Slice(g, first, c)  e = Exp(s)  y = ScatterND(x, at, {})"""
    for last, is_coupled in (("e", False), ("t)  t = CumSum(e, axis", True)):
        model = graph(["batch", 6], body.format(last), "float[?,6] y", zero=0.0, first=[0], axis=0)
        report = onnxfix.diagnose(model)
        assert any(f.code == "coupled-rows" for f in report.findings) == is_coupled


def test_a_model_that_magnifies_rounding_errors_is_compared_once_optimised(monkeypatch):
    def run(self, model, feeds, optimize=False):
        """Kernels that round in one way alone, in another in a batch, and alike once optimised."""
        toward = {True: 9, False: -9}
        moved = [{"x": np.nextafter(f["x"], np.float32(toward[len(f["x"]) > 1]))} for f in feeds]
        return usual(self, model, feeds if optimize else moved, optimize=optimize)

    usual = Runtime.run
    monkeypatch.setattr(Runtime, "run", run)
    body = "r = Reshape(x, to)  m = Mul(r, gain)  y = Sin(m)"
    report = onnxfix.repair_with_report(graph([1, 7, 5], body, to=[1, 35], gain=2.0**20))[1]
    assert evidence(report) == {"batch": "verified"}


@pytest.mark.parametrize(
    ("body", "is_coupled"),
    [
        ("m = ReduceMax(x)  s = Sub(x, m)  y = Softmax(s)", False),
        ("last = Slice(x, back, end, zero)  y = Sub(x, last)", True),
    ],
)
def test_samples_are_called_coupled_only_if_one_changes_another(body, is_coupled):
    model = graph(["batch", 6], body, "float[?,6] y", zero=[0], back=[-1], end=[2**62])
    report = onnxfix.diagnose(model)
    assert any(finding.code == "coupled-rows" for finding in report.findings) == is_coupled
