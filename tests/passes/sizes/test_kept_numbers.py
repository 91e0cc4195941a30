"""Answers that all have the traced remainder cannot show that a number depends on it."""

import numpy as np
import pytest

import onnxfix
from tests.helpers import END, graph, run, weights

SEQ = {"shapes": {"x": {1: "seq"}}, "batch": "none"}


def answered(build, traced, length, **options):
    inputs = {"x": weights(2, length)}
    expect = {"y": run(build(length), inputs)[0]}
    return onnxfix.repair_with_report(build(traced), inputs=inputs, expect=expect, **SEQ, **options)


def assert_right(fixed, build, length):
    new = {"x": weights(2, length)}
    want = run(build(length), new)[0]
    np.testing.assert_allclose(run(fixed, new)[0], want, rtol=1e-5, atol=1e-6)


def halved(seq):
    body = 'y = Resize<mode="linear">(x, , , to)'
    return graph([2, seq], body, "float[2,?] y", to=[2, seq // 2])


def averaged(seq):
    body = "p = Slice(x, zero, end, one, two)  s = ReduceSum(p, one)  y = Div(s, n)"
    numbers = {"zero": [0], "end": [2**63 - 1], "one": [1], "two": [2]}
    return graph([2, seq], body, "float[2,1] y", n=float((seq + 1) // 2), **numbers)


def first_half(seq):
    return graph([2, seq], "y = Slice(x, zero, half, one)", zero=[0], half=[seq // 2], one=[1])


@pytest.mark.parametrize("build", [halved, averaged, first_half])
@pytest.mark.parametrize(("length", "level"), [(34, "inferred"), (35, "verified")])
def test_a_guessed_quotient_takes_an_answer_at_another_remainder(build, length, level):
    fixed, report = answered(build, 22, length)
    assert report.axes[0].evidence == level
    assert_right(fixed, build, 13)


def convolved(seq, before, pads):
    body = f"u = Unsqueeze(x, one)  p = Pad(u, before)  y = Conv<pads={pads}>(p, w)"
    numbers = {"one": [1], "before": [0, 0, before, 0, 0, 0], "w": weights(1, 1, 3)}
    return graph([2, seq], body if before else body.replace("Pad(u, before)", "Neg(u)"), **numbers)


# At 13, each of these makes a multiple of 4.
CHANGES = {
    "a pad in front": lambda seq: graph([2, seq], "y = Pad(x, pads)", pads=[0, 3, 0, 0]),
    "pads on both sides": lambda seq: graph([2, seq], "y = Pad(x, pads)", pads=[0, 1, 0, 2]),
    "joined zeros": lambda seq: graph([2, seq], "y = Concat<axis=1>(x, z)", z=np.zeros((2, 3))),
    "a pad within a Conv": lambda seq: convolved(seq, 0, [1, 4]),
    "a cut end": lambda seq: graph([2, seq], "y = Slice(x, a, b, c)", a=[0], b=[seq - 1], c=[1]),
    "a cut start": lambda seq: graph([2, seq], "y = Slice(x, a, b, a)", a=[1], b=[END]),
}


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.parametrize(("length", "level"), [(21, "inferred"), (20, "verified")])
def test_what_may_make_a_multiple_takes_an_answer_at_another_remainder(name, length, level):
    fixed, report = answered(CHANGES[name], 13, length)
    assert report.axes[0].evidence == level
    assert_right(fixed, CHANGES[name], 18)


@pytest.mark.parametrize(
    "build",
    [
        lambda seq: convolved(seq, 2, [0, 0]),
        lambda seq: convolved(seq, 0, [2, 0]),
        lambda seq: convolved(seq, 0, [1, 1]),
        lambda seq: graph([2, seq], "y = Concat<axis=1>(z, x)", z=weights(2, 2)),
    ],
)
def test_causal_and_centred_pads_and_learned_tokens_take_any_answer(build):
    fixed, report = answered(build, 14, 30)
    assert report.axes[0].evidence == "verified"
    assert_right(fixed, build, 19)


@pytest.mark.parametrize(
    ("build", "traced"),
    [
        (lambda seq: graph([2, seq], "y = Pad(x, pads)", pads=[0, 0, 0, 8]), 24),
        (lambda seq: convolved(seq, 0, [3, 3]), 20),
    ],
)
@pytest.mark.parametrize(("more", "level"), [(8, "inferred"), (9, "verified")])
def test_a_whole_block_and_even_pads_beyond_the_window_do_too(build, traced, more, level):
    fixed, report = answered(build, traced, traced + more)
    assert report.axes[0].evidence == level
    assert_right(fixed, build, 18)


def test_the_padded_original_shows_no_other_remainder():
    _, report = answered(CHANGES["a pad in front"], 13, 21)
    assert len(report.axes[0].compared) == 2 and "a multiple of" in report.axes[0].reason


@pytest.mark.parametrize(("third", "level"), [(37, "inferred"), (38, "verified")])
def test_exports_with_one_remainder_show_no_other(third, level):
    build = CHANGES["pads on both sides"]
    _, report = onnxfix.repair_with_report(build(13), also=[build(21), build(third)], **SEQ)
    assert report.axes[0].evidence == level


def strided_half(seq):
    body = "p = Slice(x, zero, end, one, two)  y = Slice(p, zero, half, one)"
    return graph([2, seq], body, zero=[0], end=[END], one=[1], two=[2], half=[seq // 2])


def test_a_cut_that_spans_a_strided_length_takes_an_answer_at_another_remainder():
    assert answered(strided_half, 22, 34)[1].axes[0].evidence == "inferred"
    with pytest.raises(onnxfix.OnnxfixError, match="differs from the expected"):
        answered(strided_half, 22, 35)


def cut_back(seq, added=4):
    body = """u = Unsqueeze(x, one)  p = Pad<mode="edge">(u, after)  c = Conv<pads=[1,1]>(p, w)
        y = Slice(c, zero, end, two)"""
    numbers = {"zero": [0], "one": [1], "two": [2], "end": [seq], "w": weights(1, 1, 3)}
    return graph([2, seq], body, after=[0, 0, 0, 0, 0, added], **numbers)


def to_eights(seq):
    return cut_back(seq, -seq % 8)


def as_reference(build):
    return lambda arrays: run(build(arrays["x"].shape[1]), arrays)


def test_padding_that_is_cut_back_takes_an_answer_where_it_may_vanish():
    assert answered(to_eights, 12, 27)[1].axes[0].evidence == "inferred"
    with pytest.raises(onnxfix.OnnxfixError, match="at seq=16, the result differs"):
        onnxfix.repair(to_eights(12), reference=as_reference(to_eights), **SEQ)


def test_a_reference_is_asked_there():
    fixed, report = onnxfix.repair_with_report(
        cut_back(12), reference=as_reference(cut_back), **SEQ
    )
    assert 16 in report.axes[0].compared
    assert_right(fixed, cut_back, 24)


@pytest.mark.parametrize(("third", "level"), [(75, "inferred"), (80, "verified")])
def test_padding_to_a_multiple_may_add_a_whole_block_to_one(third, level):
    def build(seq):
        return graph([2, seq], "y = Pad(x, pads)", pads=[0, 0, 0, -seq % 16])

    _, report = onnxfix.repair_with_report(build(21), also=[build(42), build(third)], **SEQ)
    assert report.axes[0].evidence == level
