"""The queue of attempts, and its log."""

import onnxfix
from onnxfix._driver import search
from onnxfix._render import lines
from tests.helpers import graph, refusal, run, weights
from tests.verify.answers import SEQ


def cut(seq=12):
    return graph([1, seq], "y = Slice(x, zero, end, one)", zero=[0], end=[seq - 5], one=[1])


def true_output(seq=20):
    inputs = {"x": weights(1, seq)}
    return {"inputs": inputs, "expect": {"y": run(cut(seq), inputs)[0]}}


def test_each_attempt_is_logged_and_shown_with_the_details():
    report = onnxfix.repair_with_report(cut(), **true_output(), **SEQ)[1]
    first, second, third = report.attempts
    assert "refused" in first and "=start" in second and "refused" in second
    assert "=end" in third and third.endswith("succeeded")
    assert third not in str(report)
    assert third in [line[-1][0] for line in lines(report, verbose=True)]
    assert onnxfix.Report.from_json(report.to_json()).attempts == report.attempts


def test_without_true_outputs_no_other_reading_is_tried():
    assert [text for text in refusal(cut(), **SEQ)[1].attempts if "--assume" in text] == []


def test_the_budget_ends_the_search_with_the_first_refusal(monkeypatch):
    monkeypatch.setattr(search, "MAX_READINGS", 1)
    finding, report = refusal(cut(), **true_output(), **SEQ)
    assert (finding.code, len(report.attempts)) == ("ambiguous-cut", 2)
