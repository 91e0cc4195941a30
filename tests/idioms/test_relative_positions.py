"""Attention scores by relative position."""

import numpy as np
import pytest

import onnxfix
from tests.helpers import (
    END,
    assert_answers,
    assert_repaired,
    feed,
    graph,
    run,
    weights,
)

SIZES = [{"batch": 3, "seq": 20, "past": 9}, {"batch": 2, "seq": 2, "past": 3}]


def by_distance(window, seq):
    """The rows for the distances from -window to window, and zeros beyond."""
    rows = np.pad(weights(2 * window + 1, 4), [(seq, seq), (0, 0)])
    return rows[window + 1 : window + 2 * seq]


def windowed_attention(batch=1, seq=9, *, window=3, folded=True):
    body = """d = MatMul(x, keys)  p = Pad(d, column)  f = Reshape(p, flat)  g = Pad(f, behind)
        v = Reshape(g, skewed)  s = Slice(v, starts, ends, axes)  w = Softmax(s)
        p2 = Pad(w, columns)  f2 = Reshape(p2, flat2)  g2 = Pad(f2, front)
        v2 = Reshape(g2, skewed2)  s2 = Slice(v2, one, end, two)  y = MatMul(s2, items)"""
    table = by_distance(window, seq)
    stored = {"keys": table.T[None], "items": table[None], "one": [1], "two": [2], "end": [END]}
    stored |= {
        "column": [0] * 5 + [1],
        "behind": [0, 0, 0, seq - 1],
        "flat": [batch, 2 * seq * seq],
    }
    stored |= {"skewed": [batch, seq + 1, 2 * seq - 1], "skewed2": [batch, seq, 2 * seq]}
    stored |= {"starts": [0, seq - 1], "ends": [seq, END], "axes": [1, 2], "front": [0, seq, 0, 0]}
    stored |= {"columns": [0] * 5 + [seq - 1], "flat2": [batch, seq * (2 * seq - 1)]}
    if not folded:
        del stored["keys"], stored["items"]
        zeros = seq - window - 1
        stored |= {"rows": weights(2 * window + 1, 4)[None], "around": [0, zeros, 0] * 2}
        stored |= {"zero": [0], "count": [2 * seq - 1]}
        body = f"""padded = Pad(rows, around)  items = Slice(padded, zero, count, one)
            keys = Transpose<perm=[0,2,1]>(items)  {body}"""
    return graph([batch, seq, 4], body, **stored)


def test_a_window_whose_padding_was_not_folded_serves_any_length():
    fixed = onnxfix.repair(windowed_attention(folded=False), shapes={"x": {1: "seq"}})
    for truth in (windowed_attention(1, seq) for seq in (2, 6, 20)):
        assert_answers(fixed, feed(truth), run(truth, feed(truth)))


@pytest.mark.parametrize("rows", [1, 2])
def test_a_window_of_distances_serves_any_length(rows):
    assert_repaired(lambda batch=rows, seq=9: windowed_attention(batch, seq), SIZES)


def test_a_window_that_the_trace_did_not_pass_is_a_limit():
    def build(seq=9):
        return windowed_attention(1, seq, window=12)

    report = assert_repaired(build, [{"seq": 4}])[1]
    assert report.axes[0].limits.max == 9
