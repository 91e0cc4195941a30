"""The overlap-add of an inverse STFT."""

import numpy as np
import pytest

import onnxfix
from tests.helpers import (
    assert_answers,
    assert_repaired,
    codes,
    feed,
    graph,
    run,
    weights,
)


def overlap_add(seq=64, *, as_input=True, dtype=np.int32):
    """Frames of 16 every 8, added up again as torch writes it."""
    frames = seq // 8 + 1
    total, at = 8 * frames + 8, (np.arange(frames)[:, None] * 8 + np.arange(16)).reshape(-1, 1)
    body = """p = Pad(x, both)  f = Conv<strides=[8]>(p, w)  t = Transpose<perm=[0,2,1]>(f)
        flat = Reshape(t, to)  zeros = ConstantOfShape(size)
        sum = ScatterND<reduction="add">(zeros, at, flat)  y = Slice(sum, start, end)"""
    stored = {"both": [0, 0, 8, 0, 0, 8], "w": weights(16, 1, 16), "to": [16 * frames]}
    stored |= {"size": [total], "start": [8], "end": [8 + seq if as_input else total - 8]}
    length = seq if as_input else total - 16
    return graph([1, 1, seq], body, f"float[{length}] y", at=at.astype(dtype), **stored)


def assert_adds_up(fixed, seq, as_input):
    truth = overlap_add(seq, as_input=as_input, dtype=np.int64)
    assert_answers(fixed, feed(truth), run(truth, feed(truth)))


def test_an_overlap_add_of_whole_hops_takes_only_those_unless_told_where_it_ends():
    shapes = {"x": {2: "seq"}}
    fixed, report = onnxfix.repair_with_report(overlap_add(), shapes=shapes)
    assert "operand-type" in codes(report) and report.axes[0].limits.multiple_of == 8
    assert_adds_up(fixed, 104, True)
    with pytest.raises(Exception, match="onnxfix requires"):
        assert_adds_up(fixed, 101, True)
    for choice in ("input", "frames"):
        fixed = onnxfix.repair(overlap_add(), shapes=shapes, assume={"overlap-add-length": choice})
        assert_adds_up(fixed, 101, choice == "input")


@pytest.mark.parametrize("as_input", [True, False])
def test_an_overlap_add_with_a_part_of_a_hop_shows_where_it_ends(as_input):
    fixed = onnxfix.repair(overlap_add(69, as_input=as_input), shapes={"x": {2: "seq"}})
    assert_adds_up(fixed, 99, as_input)


def test_an_overlap_add_is_filled_up_to_the_length_of_the_input():
    def build(seq=43):
        body = """f = Conv<strides=[8]>(x, w)  s = ConvTranspose<strides=[8]>(f, w)
            y = Pad(s, rest)"""
        return graph([1, 1, seq], body, w=weights(2, 1, 16), rest=[0] * 5 + [seq % 8])

    assert_repaired(build, [{"seq": 64}, {"seq": 29}])


@pytest.mark.parametrize(("seq", "level"), [(101, "inferred"), (99, "verified")])
def test_an_answer_with_the_traced_part_of_a_hop_does_not_show_where_it_ends(seq, level):
    truth = overlap_add(seq, dtype=np.int64)
    answer = {"inputs": feed(truth), "expect": {"y": run(truth, feed(truth))[0]}}
    report = onnxfix.repair_with_report(overlap_add(69), shapes={"x": {2: "seq"}}, **answer)[1]
    assert report.axes[0].evidence == level
