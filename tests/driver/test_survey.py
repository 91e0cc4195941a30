"""Inputs that are declared dynamic over a graph that is not, and the shapes that are saved."""

import numpy as np
import pytest

import onnxfix
from tests.helpers import assert_answers, codes, dims, graph, refusal, suspects, weights


def test_the_traced_sizes_are_recovered_and_every_fault_is_found_at_its_cause():
    body = """[heads] h = Reshape(x, split)  [act] t = Tanh(h)  [merge] y = Reshape(t, merged)"""
    model = graph(["batch", "seq", 8], body, "float[n,8] y", split=[2, 5, 2, 4], merged=[10, 8])
    report = onnxfix.diagnose(model)
    assert report.outcome == "faulty"
    assert [finding.node for finding in report.faults] == ["heads", "merge"]
    assert {axis.name: axis.traced for axis in report.axes} == {"batch": 2, "seq": 5}


def test_traced_sizes_that_lead_to_different_repairs_are_asked_for():
    body = "f = Reshape(x, flat)  y = Reshape(f, back)"
    model = graph(["batch", "a", "b"], body, "float[p,q,r,s] y", flat=[-1], back=[2, 2, 3, 5])
    finding = refusal(model)[0]
    assert "--traced" in finding.advice or "--assume" in finding.advice


def test_one_name_no_longer_stands_for_two_sizes():
    model = graph(["n", 3], "y = Concat<axis=0>(x, x)", "float[n,3] y")
    fixed, report = onnxfix.repair_with_report(model)
    assert codes(report) == {"stale-annotation"}
    assert dims(fixed.graph.output[0]) == ["2*n", 3]


def test_a_minus_one_that_swallows_the_batch():
    model = graph(["batch", 2, 3], "y = Reshape(x, flat)", "float[1,6] y", flat=[1, -1])
    x = weights(4, 2, 3)
    assert_answers(onnxfix.repair(model), {"x": x}, [x.reshape(4, 6)])


@pytest.mark.parametrize("target", [[1, -1], [1, -1, 2]])
def test_flat_rows_that_leave_behind_a_one_are_suspect(target):
    body = "f = Reshape(x, flat)  y = Reshape(f, to)"
    output = f"float[{','.join('?' * len(target))}] y"
    model, x = graph(["batch", 2, 3], body, output, flat=[-1], to=target), weights(4, 2, 3)
    (suspect,) = suspects(model)
    for choice, shape in (("as-written", target), ("traced", [4, *target[1:]])):
        fixed = onnxfix.repair(model, assume={suspect.id: choice})
        assert_answers(fixed, {"x": x}, [x.reshape(shape)])


def test_flat_rows_with_no_one_before_them_are_healthy():
    body = "f = Reshape(x, flat)  y = Reshape(f, to)"
    model, x = graph(["batch", 2, 3], body, "float[?,?] y", flat=[-1], to=[-1, 2]), weights(4, 2, 3)
    fixed, report = onnxfix.repair_with_report(model)
    assert_answers(fixed, {"x": x}, [x.reshape(-1, 2)])
    assert report.axes[0].evidence == "verified"


def test_a_minus_one_that_is_the_batch_is_healthy():
    model = graph(["batch", 2, 3], "y = Reshape(x, flat)", "float[batch,6] y", flat=[-1, 6])
    assert onnxfix.diagnose(model).outcome == "unchanged"


def test_a_squeeze_without_axes_keeps_a_batch_of_one():
    model = graph(["batch", 1, 3], "y = Squeeze(x)", "float[batch,3] y")
    x = weights(1, 1, 3)
    assert_answers(onnxfix.repair(model), {"x": x}, [x[:, 0]])


def test_a_limit_that_cannot_be_derived_is_no_fault():
    body = """n = Size(x)  f = Cast<to=1>(n)  r = Sqrt(f)  side = Cast<to=7>(r)
        square = Expand(side, two)  y = Reshape(x, square)"""
    model = graph(["height", "width"], body, "float[a,b] y", two=[2])
    fixed, report = onnxfix.repair_with_report(model, batch="none")
    assert (report.outcome, codes(report, "note")) == ("unchanged", {"limit"})
    assert_answers(fixed, {"x": weights(2, 8)}, [weights(2, 8).reshape(4, 4)])


@pytest.mark.parametrize(("row", "target"), [([1], [1, -1]), ([6], [1, -1, 6])])
def test_whole_rows_that_leave_behind_a_one_are_suspect(row, target):
    output = f"float[{','.join('?' * len(target))}] y"
    model, x = graph(["batch", *row], "y = Reshape(x, to)", output, to=target), weights(4, *row)
    (suspect,) = suspects(model)
    fixed = onnxfix.repair(model, assume={suspect.id: "as-written"})
    assert_answers(fixed, {"x": x}, [x.reshape(target)])
    by_row = onnxfix.repair(model, assume={suspect.id: "traced"})
    assert_answers(by_row, {"x": x}, [x.reshape(4, *target[1:])])


def test_rows_may_go_behind_a_one_for_a_recurrence():
    body = 'v = Reshape(x, to)  "", y = RNN<hidden_size=2>(v, w, r)'
    w, r, x = weights(1, 2, 6), weights(1, 2, 2), weights(4, 6)
    model = graph(["batch", 6], body, "float[?,?,?] y", to=[1, -1, 6], w=w, r=r)
    fixed, report = onnxfix.repair_with_report(model)
    assert_answers(fixed, {"x": x}, [np.tanh(x @ w[0].T)[None]])
    assert report.axes[0].evidence == "verified" and not codes(report, "suspect")


def times_the_batch(count, rest, after):
    body = "n = Shape<end=1>(x)  m = Mul(n, count)  to = Concat<axis=0>(m, rest)"
    body += f"  v = Reshape(x, to)  {after}"
    output = f"float[{','.join('?' * (len(rest) + 1))}] y"
    return graph(["batch", "seq", 6], body, output, count=[count], rest=rest)


def test_a_number_that_multiplies_the_batch_may_be_a_traced_length():
    x = weights(3, 5, 6)
    fixed = onnxfix.repair(times_the_batch(7, [6], "y = Neg(v)"))
    assert_answers(fixed, {"x": x}, [-x.reshape(15, 6)])


def test_a_number_that_multiplies_the_batch_stays_where_it_counts_heads():
    model, x = times_the_batch(2, [-1, 3], "y = Neg(v)"), weights(3, 5, 6)
    fixed, report = onnxfix.repair_with_report(model)
    assert_answers(fixed, {"x": x}, [-x.reshape(6, 5, 3)])
    assert report.outcome == "unchanged"


def test_a_count_of_windows_beside_the_batch_is_an_open_question():
    model, x = times_the_batch(5, [4, 6], "y = Neg(v)"), weights(3, 12, 6)
    fixed, report = onnxfix.repair_with_report(model)
    assert_answers(fixed, {"x": x}, [-x.reshape(9, 4, 6)])
    (guess,) = (f for f in report.findings if f.status == "assumed")
    other = onnxfix.repair(model, assume={guess.id: "piece1"})
    assert_answers(other, {"x": (x := weights(3, 10, 6))}, [-x.reshape(15, 2, 6)])


def test_rows_that_take_turns_in_the_original_do_not_refuse_its_length():
    body = "v = Reshape(x, to)  t = Transpose<perm=[1,0,2]>(v)  y = Reshape(t, rows)"
    model = graph(["batch", "seq", 6], body, "float[?,?] y", to=[0, 7, 6], rows=[-1, 6])
    fixed, report = onnxfix.repair_with_report(model)
    x = weights(3, 5, 6)
    assert_answers(fixed, {"x": x}, [x.transpose(1, 0, 2).reshape(15, 6)])
    assert report.axes[0].evidence == "inferred"
