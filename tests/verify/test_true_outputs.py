"""A true answer verifies nothing that its input, or a NaN in it, keeps out of sight."""

import numpy as np
import pytest

import onnxfix
from tests.helpers import assert_answers, feed, graph, refusal, run, suspects, weights
from tests.verify.answers import BATCH, SEQ, axis_of, example, source

TRACED, LONGER = 24, 60


def answer(build, x):
    return {"inputs": {"x": x}, "expect": {"y": run(build(x.shape[1]), {"x": x})[0]}}


def noise(seq, gain=1):
    return gain * np.random.default_rng(seq).standard_normal((1, seq, 5), np.float32)


def test_a_masked_column_excuses_no_difference_on_louder_inputs():
    def capped(seq, cap=None):
        fill = [0, 0, 0, 0, -np.inf]
        return graph(
            [1, seq, 5], "c = Min(x, cap)  y = Add(c, fill)", cap=cap or 7 + seq / 10, fill=fill
        )

    assert refusal(capped(TRACED), reference=source(capped), **SEQ)[0].code == "check-failed"
    fixed_cap = source(lambda seq: capped(seq, 9.4))
    assert axis_of(capped(TRACED, 9.4), reference=fixed_cap, **SEQ).evidence == "verified"


@pytest.mark.parametrize(
    ("x", "level"),
    [
        (np.zeros((1, LONGER, 5), np.float32), "inferred"),
        (noise(1).repeat(LONGER, 1), "inferred"),
        (noise(LONGER), "verified"),
    ],
)
def test_an_example_must_vary_along_the_axis(x, level):
    def pooled(seq):
        body = "t = Transpose<perm=[0,2,1]>(x)  p = MaxPool<kernel_shape=[7]>(t)  y = Add(p, b)"
        return graph([1, seq, 5], body, b=weights(5, 1))

    assert axis_of(pooled(TRACED), **answer(pooled, x), **SEQ).evidence == level


@pytest.mark.parametrize("gains", [(1, 3000), (3000, 1), (1, 1, 3000)])
def test_each_real_example_is_held_against_the_reference(gains):
    def capped(seq):
        return graph([1, seq, 5], "y = Min(x, cap)", cap=1000.0 + 10 * seq)

    inputs = [{"x": noise(TRACED, gain)} for gain in gains]
    finding, _ = refusal(capped(TRACED), reference=source(capped), inputs=inputs, **SEQ)
    assert finding.code == "check-failed"


@pytest.mark.parametrize(
    "body",
    [
        "y = Clip(x, low, size)",
        "c = Min(x, size)  y = Mul(c, size)",
        "a = Mul(x, k1)  b = Div(a, k2)  c = Mul(b, k3)  d = Div(c, k4)  y = Min(d, size)",
        "i = Cast<to=7>(x)  c = Min(i, count)  f = Cast<to=1>(c)  y = Add(f, x)",
    ],
)
@pytest.mark.parametrize(("gain", "level"), [(1, "suspect"), (100, "verified")])
def test_each_number_like_the_length_must_show_by_itself(body, gain, level):
    def build(seq):
        numbers = {"k1": 23.0, "k2": 25.0, "k3": 12.0, "k4": 11.5, "low": -0.3}
        return graph([1, seq, 5], body, size=float(TRACED), count=TRACED, **numbers)

    options = answer(build, noise(LONGER, gain)) | SEQ
    if level == "suspect":
        assert suspects(build(TRACED), **options)
    else:
        assert axis_of(build(TRACED), **options).evidence == level


@pytest.mark.parametrize(
    "body",
    ["y = Pad(x, pads, one)", "y = Concat<axis=1>(x, column)", "y = Div(x, some)"],
)
@pytest.mark.parametrize(("number", "level"), [(11.0, "inferred"), (2.5, "verified")])
def test_the_batch_size_may_be_a_fill_or_one_of_a_list(body, number, level):
    column, some = np.full((11, 1), number), [number, number, 7.0]
    model = graph([11, 3], body, pads=[0, 0, 0, 1], one=number, column=column, some=some)
    assert axis_of(model, **BATCH).evidence == level


@pytest.mark.parametrize(("positive", "level"), [(False, "inferred"), (True, "verified")])
def test_nan_on_both_sides_is_no_comparison(positive, level):
    def logs(seq):
        body = """l = Log(x)  s = ReduceSum(l, one)  m = ReduceMax(x, one)
            y = Concat<axis=2>(m, s)"""
        return graph([1, seq, 5], body, one=[1])

    x = abs(noise(LONGER)) if positive else noise(LONGER)
    assert axis_of(logs(TRACED), **answer(logs, x), **SEQ).evidence == level


@pytest.mark.parametrize("offset", [0, 36])
def test_wide_integers_must_be_equal_in_a_quantized_model(offset):
    body = "q = QuantizeLinear(x, step)  c = Cast<to=7>(q)  y = Add(c, base)"
    model = graph([1, "seq", 5], body, "int64[1,seq,5] y", step=0.02, base=50_000)
    inputs = feed(model, seq=LONGER)
    options = {"inputs": inputs, "expect": {"y": run(model, inputs)[0] + offset}}
    if offset:
        assert "values differ" in refusal(model, **options)[0].message
    else:
        assert LONGER in axis_of(model, **options).compared


@pytest.mark.parametrize("stride", [2, 4])
@pytest.mark.parametrize(("extra", "level"), [(0, "inferred"), (1, "verified")])
def test_an_answer_must_tell_a_guessed_size_from_the_other_reading(stride, extra, level):
    def restored(seq):
        body = """t = Transpose<perm=[0,2,1]>(x)  s = Slice(t, zero, end, last, stride)
            y = Resize<mode="nearest">(s, , , size)"""
        numbers = {"zero": [0], "end": [2**62], "last": [2], "stride": [stride]}
        return graph([1, seq, 5], body, size=[1, 5, seq], **numbers)

    axis = axis_of(restored(TRACED), **answer(restored, noise(LONGER + extra)), **SEQ)
    assert axis.evidence == level
    assert extra or "=scale" in axis.reason


@pytest.mark.parametrize(
    ("traced", "end", "seq", "level"),
    [
        (5, lambda n: n // 2, 6, "inferred"),
        (5, lambda n: n - 3, 6, "inferred"),
        (5, lambda n: n - 3, 11, "verified"),
        (12, lambda n: n // 2 - 1, 13, "inferred"),
        (6, lambda n: 2, 7, "inferred"),
        (6, lambda n: 2, 13, "verified"),
    ],
)
def test_an_answer_next_to_the_traced_size_does_not_tell_a_cut_from_a_share(
    traced, end, seq, level
):
    def cut(seq):
        return graph([1, seq, 7], "y = Slice(x, zero, end, one)", zero=[0], end=[end(seq)], one=[1])

    x = {"x": weights(1, seq, 7)}
    given = {"inputs": x, "expect": {"y": run(cut(seq), x)[0]}, "shapes": {"x": {1: "seq"}}}
    assert axis_of(cut(traced), **given).evidence == level


def gated(batch, pieces):
    """The rows lie behind 8 channels, which a gate halves, and are then cut into two pieces."""
    body = """t = Transpose(x)  f = Reshape(t, flat)  a, b = Split<num_outputs=2>(f)
        p = Mul(a, b)  y = Reshape(p, to)"""
    return graph([batch, 8], body, flat=[8 * batch], to=pieces)


def test_the_samples_verify_a_batch_whichever_piece_holds_them():
    fixed, report = onnxfix.repair_with_report(gated(2, [4, 2]), **BATCH)
    assert report.axes[0].evidence == "verified"
    truth = gated(5, [4, 5])
    assert_answers(fixed, feed(truth), run(truth, feed(truth)))


@pytest.mark.parametrize("pieces", [lambda batch: [4, batch], lambda batch: [2 * batch, 2]])
def test_a_true_answer_shows_which_piece_holds_the_rows(pieces):
    asked, truth = gated(3, pieces(3)), gated(5, pieces(5))
    fixed, report = onnxfix.repair_with_report(gated(2, [4, 2]), **example(asked), **BATCH)
    assert report.axes[0].evidence == "verified"
    assert_answers(fixed, feed(truth), run(truth, feed(truth)))


@pytest.mark.parametrize("top", [14, 15, 16])
def test_a_fault_that_few_inputs_show_is_found_at_the_largest_length(top):
    """The source weighs its last position less, and only a maximum comes out."""

    def peak(seq, fading=top - 1):
        gains = np.where(np.arange(seq) < fading, 1, 0.5)[:, None]
        return graph([1, seq, 1], "m = Mul(x, gains)  y = ReduceMax(m, one)", gains=gains, one=[1])

    options = {"ranges": {"seq": (2, top)}, **SEQ}
    assert refusal(peak(9), reference=source(peak), **options)[0].code == "check-failed"
    level = source(lambda seq: peak(seq, seq))
    assert axis_of(peak(9), reference=level, **options).evidence == "verified"


@pytest.mark.parametrize(
    ("perm", "to", "axis", "level"),
    [
        ([1, 0, 2], [5, -1], 1, "inferred"),  # or [5*batch, -1]
        ([2, 0, 1], [-1, 5], 0, "inferred"),  # or [-1, batch*5]
        ([0, 2, 1], [-1, 5], 0, "verified"),
        ([0, 1, 2], [-1], 0, "verified"),
    ],
)
def test_rows_that_meet_in_a_minus_one_may_have_been_a_single_row(perm, to, axis, level):
    body = f"t = Transpose<perm={perm}>(x)  r = Reshape(t, to)  y = ReduceMean(r, axis)"
    assert (
        axis_of(
            graph(
                ["batch", 5, 7],
                body,
                "float[a,b] y" if to[1:] else "float[1] y",
                to=to,
                axis=[axis],
            )
        ).evidence
        == level
    )


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("follows", [True, False])
def test_a_made_up_index_reaches_every_position_of_its_row(rows, follows):
    def picked(feed):
        x, at = feed["x"], feed["at"]
        scale = np.where(at < 12, 1, 2 * (x.shape[1] / TRACED if follows else 1))
        return [(x[np.arange(len(x)), at] * scale[:, None]).astype(np.float32)]

    body = """f = Reshape(x, flat)  i = Add(at, offsets)  g = Gather(f, i)
        early = Less(at, half)  w = Where(early, one, two)  u = Unsqueeze(w, last)  y = Mul(g, u)"""
    stored = {"flat": [-1, 5], "offsets": np.arange(rows) * TRACED, "half": 12, "last": [1]}
    inputs = f"float[{rows},{TRACED},5] x, int64[{rows}] at"
    model = graph(inputs, body, f"float[{rows},5] y", one=1.0, two=2.0, **stored)
    options = {"shapes": {"x": ["batch", "seq", 5], "at": ["batch"]}, "reference": picked}
    if follows:
        assert refusal(model, **options)[0].code == "check-failed"
    else:
        arrays = {"x": weights(3, LONGER, 5), "at": np.array([50, 3, 17])}
        assert_answers(onnxfix.repair(model, **options), arrays, picked(arrays))


@pytest.mark.parametrize("doubling", ["Concat<axis=0>(x, x)", "Tile(x, twice)"])
@pytest.mark.parametrize(
    ("to", "last", "level"),
    [
        ([2, 1, -1, 3], "ReduceMean(r, axis)", "suspect"),  # or [2, batch, -1, 3]
        ([2, 1, -1, 3], "Relu(r)", "suspect"),
        ([-1, 1, 15], "ReduceMean(r, axis)", "inferred"),  # or [-1, batch, 15]
        ([-1, 3], "ReduceMean(r, axis)", "verified"),
        ([2, -1, 5, 3], "Relu(r)", "verified"),
    ],
)
def test_doubled_rows_in_a_minus_one_may_have_been_a_single_row(doubling, to, last, level):
    body = f"d = {doubling}  r = Reshape(d, to)  y = {last}"
    output = f"float[{','.join('?' * len(to))}] y"
    model = graph(["batch", 5, 3], body, output, to=to, twice=[2, 1, 1], axis=[to.index(-1)])
    assert suspects(model) if level == "suspect" else axis_of(model).evidence == level
