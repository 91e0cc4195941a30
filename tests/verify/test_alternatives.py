"""Two sources that export to the same file, and agree on the true output, verify nothing.

Each case is a pair of sources, with a size at which the test gives their common output, and a size
up to that at which they differ.
"""

import numpy as np
import pytest

import onnxfix
from tests.helpers import graph, run, weights
from tests.verify.answers import SEQ

CUT = {"zero": [0], "one": [1]}


def hidden(rest, shape="?,?,?", **stored):
    """A graph whose output ignores `t` unless the input is loud, as it is not in the example."""
    body = f"""{rest}  r = ReduceSumSquare<keepdims=0>(t)  top = ReduceMax<keepdims=0>(x)
        over = Sub(top, level)  gate = Relu(over)  g = Mul(r, gate)  y = Add(x, g)"""
    return lambda seq, **more: graph(
        [1, seq, 4], body, f"float[{shape}] y", level=50.0, **stored, **more
    )


def sliced(end):
    return lambda seq: hidden("t = Slice(x, zero, end, one)", **CUT)(seq, end=[end(seq)])


def picked(index):
    return lambda seq: hidden("t = Gather<axis=1>(x, at)")(seq, at=index(seq))


def pooled(kernel, rest="t = Neg(p)"):
    def build(seq):
        pool = f"MaxPool<kernel_shape=[{kernel(seq)}], strides=[{kernel(seq)}]>"
        body = f"u = Transpose<perm=[0,2,1]>(x)  p = {pool}(u)  {rest}"
        return hidden(body)(seq, size=[1, 4, seq])

    return build


def divided(number):
    return lambda seq: hidden("s = ReduceSum(x, one)  t = Div(s, n)", **CUT)(
        seq, n=float(number(seq))
    )


def resized(length):
    body = "h = Slice(x, zero, end, one, two)  t = Resize(h, , , size)"
    return lambda seq: hidden(body, end=[2**62], two=[2], **CUT)(seq, size=[1, length(seq), 4])


def split(pieces):
    body = "b = Reshape(x, to)  t = ReduceMax(b, one)"
    return lambda seq: hidden(body, **CUT)(seq, to=[1, *pieces(seq), 4])


def stepped(values):
    return lambda seq: hidden("t = Mul(x, ramp)")(seq, ramp=values(seq)[:, None])


def tabled(rows):
    return lambda seq: hidden("t = Mul(x, table)")(seq, table=rows(weights(12, 4), seq))


def copied(count):
    body = "m = ReduceMean(x, one)  t = Expand(m, to)"
    return lambda seq: hidden(body, **CUT)(seq, to=[1, count(seq), 4])


def padded(amount, rest="t = ReduceMean(p, one)"):
    return lambda seq: hidden(f"p = Pad(x, pads)  {rest}", **CUT)(
        seq, pads=[0, 0, 0, 0, amount(seq), 0], blocks=[1, -1, 8, 4]
    )


def strided(pads):
    def build(seq):
        body = f"u = Transpose<perm=[0,2,1]>(x)  t = Conv<strides=[2], pads={pads(seq)}>(u, w)"
        return hidden(body, w=weights(2, 4, 3))(seq)

    return build


RESIZED_BACK = "t = Resize(p, , , size)"
BLOCKS = "b = Reshape(p, blocks)  s = Softmax<axis=2>(b)  t = ReduceMax(s, one)"
# By the code of the guess: two sources that are one at seq=12, and a size at which they differ.
PAIRS = {
    "whole-slice": (sliced(lambda n: n), sliced(lambda n: 12), 20),
    "ambiguous-cut": (sliced(lambda n: n - 1), sliced(lambda n: 11), 20),
    "ambiguous-index": (picked(lambda n: n - 1), picked(lambda n: 11), 20),
    "whole-map-pool": (pooled(lambda n: n), pooled(lambda n: 12), 24),
    "adaptive-pool": (
        pooled(lambda n: n // 3, RESIZED_BACK),
        pooled(lambda n: 4, RESIZED_BACK),
        24,
    ),
    "size-in-scalar": (divided(lambda n: n), divided(lambda n: 12), 20),
    "resize-target": (resized(lambda n: n), resized(lambda n: 12), 20),
    "ambiguous-split": (split(lambda n: (n // 3, 3)), split(lambda n: (4, n // 4)), 24),
    "ambiguous-step": (
        stepped(lambda n: np.linspace(0, 1, n)),
        stepped(lambda n: np.arange(n) / 11),
        20,
    ),
    "position-table": (tabled(lambda t, n: t[:n]), tabled(lambda t, n: t[-n:]), 7),
    "ambiguous-size": (copied(lambda n: n), copied(lambda n: 12), 20),
    "pad-target": (padded(lambda n: -n % 8, BLOCKS), padded(lambda n: 8 - n % 8, BLOCKS), 16),
    "same-padding": (strided(lambda n: [n % 2, 1]), strided(lambda n: [0, 1]), 21),
    "kept-number": (padded(lambda n: 4), padded(lambda n: -n % 16), 20),
}


@pytest.mark.parametrize("code", PAIRS)
@pytest.mark.parametrize("which", [0, 1])
def test_an_output_that_fits_two_sources_does_not_verify_the_wrong_one(code, which):
    *sources, seq = PAIRS[code]
    quiet, loud = ({"x": gain * weights(1, seq, 4)} for gain in (1, 100))
    assert sources[0](12) == sources[1](12) or code == "ambiguous-step"
    assert not np.allclose(*(run(source(seq), loud)[0] for source in sources), rtol=1e-3)
    source = sources[which]
    expect = {"y": run(source(seq), quiet)[0]}
    try:
        fixed, report = onnxfix.repair_with_report(source(12), inputs=quiet, expect=expect, **SEQ)
    except onnxfix.RepairError as error:
        assert any(finding.id for finding in error.report.findings)
        return
    assert report.axes[0].evidence == "inferred"
    if report.axes[0].accepts(seq):
        np.testing.assert_allclose(run(fixed, quiet)[0], expect["y"], rtol=1e-5)


@pytest.mark.parametrize(
    "code",
    [
        "whole-slice",
        "ambiguous-index",
        "whole-map-pool",
        "size-in-scalar",
        "ambiguous-step",
        "position-table",
        "ambiguous-size",
    ],
)
@pytest.mark.parametrize("which", [0, 1])
def test_an_output_that_tells_the_sources_apart_verifies_the_right_one(code, which):
    *sources, seq = PAIRS[code]
    source, loud = sources[which], {"x": 100 * weights(1, seq, 4)}
    expect = {"y": run(source(seq), loud)[0]}
    fixed, report = onnxfix.repair_with_report(source(12), inputs=loud, expect=expect, **SEQ)
    assert (report.axes[0].evidence, report.axes[0].verified_up_to) == ("verified", max(seq, 12))
    other = {"x": 100 * weights(1, seq, 4, seed=1)}
    np.testing.assert_allclose(run(fixed, other)[0], run(source(seq), other)[0], rtol=1e-4)


def test_a_reading_that_the_user_states_is_no_guess():
    source, _, seq = PAIRS["whole-slice"]
    quiet = {"x": weights(1, seq, 4)}
    options = {"inputs": quiet, "expect": {"y": run(source(seq), quiet)[0]}, **SEQ}
    (axis,) = onnxfix.repair_with_report(source(12), **options)[1].axes
    assert "=fixed" in axis.reason
    (axis,) = onnxfix.repair_with_report(source(12), assume={"whole-slice": "whole"}, **options)[
        1
    ].axes
    assert axis.evidence == "verified"


def padded_to(total):
    def build(seq):
        return graph([1, seq], "p = Pad(x, pads)  y = Softmax(p)", pads=[0, 0, 0, total(seq) - seq])

    return build


def test_exports_that_also_fit_padding_to_a_power_of_two_verify_nothing():
    build = padded_to(lambda seq: 1 << (seq - 1).bit_length())
    report = onnxfix.repair_with_report(build(12), also=[build(20), build(32)], batch="none")[1]
    assert report.axes[0].evidence == "inferred" and "power of two" in report.axes[0].reason


def test_an_export_that_is_padded_to_no_power_of_two_rules_that_out():
    build = padded_to(lambda seq: -(-seq // 16) * 16)
    also = [build(20), build(48)]
    report = onnxfix.repair_with_report(build(12), also=also, batch="none")[1]
    assert report.axes[0].evidence == "verified"


def test_a_pad_that_adds_nothing_at_every_compared_size_verifies_nothing():
    build = padded_to(lambda seq: 1 << (seq - 1).bit_length())
    report = onnxfix.repair_with_report(build(16), also=[build(32), build(64)], batch="none")[1]
    assert report.axes[0].evidence == "inferred"
    idle = padded_to(lambda seq: seq)
    report = onnxfix.repair_with_report(idle(16), also=[idle(21), idle(64)], batch="none")[1]
    assert report.axes[0].evidence == "verified"
