"""A traced size that was folded into a computation on shapes."""

import numpy as np

import onnxfix
from tests.exports.learning import learn
from tests.helpers import assert_answers, assert_repaired, codes, evidence, graph, weights


def after_special_tokens(seq=12):
    """The tokens in front are as many as all, less those that a ramp is made for."""
    body = """all = Concat<axis=1>(special, x)  r = Expand(ramp, count)  s = Shape(r)
        n = Sub(total, s)  tail = Slice(all, n, end, one)  y = Mul(tail, r)"""
    stored = {"special": weights(1, 3), "ramp": np.arange(seq, dtype=float), "count": [seq]}
    return graph([1, seq], body, total=[seq + 3], end=[2**62], one=[1], **stored)


def padded_to_blocks(seq=13):
    body = """left = Mod(length, five)  n = Sub(five, left)  zeros = Concat<axis=0>(three, n)
        y = Pad(x, zeros)"""
    return graph([1, seq], body, length=[seq], five=[5], three=[0, 0, 0])


def padded_to_twenty(seq=12):
    body = "s = Shape<start=1>(x)  n = Sub(most, s)  p = Concat<axis=0>(three, n)  y = Pad(x, p)"
    return graph([1, seq], body, most=[20], three=[0, 0, 0])


def test_a_number_that_a_piece_is_taken_from_is_the_whole_axis():
    assert "size-in-scalar" in codes(assert_repaired(after_special_tokens)[1])


def test_a_remainder_is_taken_of_the_length():
    report = assert_repaired(padded_to_blocks)[1]
    assert evidence(report) == {"seq": "inferred"}
    assert "size-in-scalar" in codes(report, "assumed")
    assert "size-in-scalar" not in codes(learn(padded_to_blocks)[1], "assumed")


def test_a_length_to_pad_to_stays():
    assert "size-in-scalar" not in codes(assert_repaired(padded_to_twenty, [{"seq": 7}])[1])


def test_a_number_that_is_added_to_a_count_of_edges():
    body = """k = Greater(edges, zero)  kept = Compress(edges, k)  all = Concat<axis=0>(kept, loops)
        s = Shape(kept)  n = Add(count, s)  at = Expand(all, n)  y = Gather(x, at)"""
    stored = {"zero": 0, "loops": np.arange(9), "count": [9]}
    model = graph("float[9,2] x, int64[20] edges", body, "float[?,2] y", **stored)
    fixed = onnxfix.repair(model, shapes={"x": ["nodes", 2], "edges": ["count"]})
    x = weights(4, 2)
    assert_answers(fixed, {"x": x, "edges": np.array([3, 0, 1])}, [x[[3, 1, 0, 1, 2, 3]]])


def test_a_length_to_pad_to_stays_although_an_axis_has_it():
    def build(seq=12):
        body = """all = Concat<axis=1>(special, x)  s = Shape<start=1>(x)  n = Sub(most, s)
            p = Concat<axis=0>(three, n)  y = Pad(all, p)"""
        return graph([1, seq], body, special=weights(1, 4), most=[16], three=[0, 0, 0])

    assert_repaired(build, [{"seq": 5}])
