"""A Squeeze drops a batch of 1 and leaves a larger one, so the outputs get it back."""

import numpy as np
import onnx
import pytest

import onnxfix
from tests.helpers import codes, dims, evidence, graph, run, weights

BATCH = {"x": {0: "batch"}}
W, X = weights(8, 6), weights(4, 8, 5)
NUMBERS = {"front": [0], "last": [-1], "flat": [-1], "to": [1, 40], "steps": [5, 1, 8]}
POOLED = "m = GlobalAveragePool(x)  s = Squeeze(m)  y = MatMul(s, w)"


def model(body):
    return graph([1, 8, 5], body, w=W, v=W[:, :1], **NUMBERS)


def head(arrays):
    return [arrays["x"].mean(2).squeeze() @ W]


@pytest.mark.parametrize(
    "body",
    [
        POOLED,
        "s = Squeeze(x, front)  y = Softmax(s)",
        "r = Reshape(x, to)  y = Squeeze(r, front)",
        "m = GlobalAveragePool(x)  s = Squeeze(m)  y = Unsqueeze(s, last)",
        POOLED.replace("s, w", "s, v"),
        "r = Reshape(x, steps)  t = Transpose<perm=[1,0,2]>(r)  y = Squeeze(t, front)",
        "u = Unsqueeze(x, front)  y = Squeeze(u)",
    ],
)
def test_an_output_gets_back_the_batch_that_was_squeezed_away(body):
    fixed, report = onnxfix.repair_with_report(model(body), shapes=BATCH)
    onnx.checker.check_model(fixed, full_check=True)
    want = np.stack([run(model(body), {"x": row[None]})[0] for row in X])
    np.testing.assert_allclose(run(fixed, {"x": X})[0], want, rtol=1e-5, atol=1e-6)
    assert dims(fixed.graph.output[0]) == ["batch", *want.shape[1:]]
    assert "squeezed-batch" in codes(report, "note") and evidence(report) == {"batch": "verified"}


@pytest.mark.parametrize(
    ("body", "shapes"),
    [
        ("s = Squeeze(x, front)  y = Reshape(s, flat)", BATCH),
        ("s = Squeeze(x, front)  y = Unsqueeze(s, front)", BATCH),
        ("f = Reshape(x, flat)  u = Unsqueeze(f, front)  y = Squeeze(u, front)", BATCH),
        ("f = Reshape(x, flat)  u = Unsqueeze(f, front)  y = Squeeze(u)", BATCH),
        (POOLED, BATCH | {"y": ["6*batch"]}),
    ],
)
def test_an_output_keeps_its_rank_where_the_source_or_the_user_gives_it(body, shapes):
    fixed, report = onnxfix.repair_with_report(model(body), shapes=shapes)
    want = np.concatenate([run(model(body), {"x": row[None]})[0] for row in X])
    np.testing.assert_allclose(run(fixed, {"x": X})[0], want, rtol=1e-5, atol=1e-6)
    assert "squeezed-batch" not in codes(report, "note")


@pytest.mark.parametrize(
    "step",
    [
        "y = Transpose(s)",
        "y = Concat<axis=0>(s, s)",
        "y = Reshape(s, flat)",
        "u = Unsqueeze(s, front)  y = Concat<axis=0>(u, u)",
        "y = Concat<axis=-1>(s, s)",
        "t = Transpose(s)  y = Unsqueeze(t, front)",
    ],
)
def test_each_sample_keeps_its_output_after_a_later_node(step):
    one = model(f"s = Squeeze(x, front)  {step}")
    fixed, report = onnxfix.repair_with_report(one, shapes=BATCH)
    want = np.stack([run(one, {"x": row[None]})[0] for row in X])
    np.testing.assert_array_equal(run(fixed, {"x": X})[0].ravel(), want.ravel())
    assert evidence(report) == {"batch": "verified"}


@pytest.mark.parametrize(
    ("shape", "body", "want"),
    [
        ([1, 1, 3, 5], "y = Conv(s, k)", ["batch", 2, 4]),
        ([1, 5, 1, 3], '"", y = RNN<hidden_size=2>(s, w, r)', [1, "batch", 2]),
        (
            [1, 5, 3],
            'u = Unsqueeze(s, one)  "", y = RNN<hidden_size=2>(u, w, r)',
            ["batch", 1, 1, 2],
        ),
    ],
)
def test_a_layer_that_has_a_batch_axis_without_an_unsqueeze_takes_the_rows(shape, body, want):
    stored = {"k": weights(2, 3, 2), "w": weights(1, 2, 3), "r": weights(1, 2, 2)}
    one = graph(shape, f"s = Squeeze(x, front)  {body}", front=[0], one=[1], **stored)
    fixed, x = onnxfix.repair(one, shapes=BATCH), weights(4, *shape[1:])
    rows = np.stack([run(one, {"x": row[None]})[0] for row in x])
    assert dims(fixed.graph.output[0]) == want
    np.testing.assert_allclose(run(fixed, {"x": x})[0].ravel(), rows.ravel(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("options", [{"reference": head}, {"batch_first": True}])
def test_the_source_may_squeeze_a_single_row(options):
    fixed, report = onnxfix.repair_with_report(model(POOLED), shapes=BATCH, **options)
    np.testing.assert_allclose(run(fixed, {"x": X})[0], head({"x": X})[0], rtol=1e-5, atol=1e-6)
    assert evidence(report) == {"batch": "verified"}


def test_a_loop_gives_the_batch_back_too():
    body = "s = Squeeze(x, front)  u = Unique(s)  n = ReduceMax<keepdims=0>(u)  y = Add(s, n)"
    fixed, report = onnxfix.repair_with_report(model(body), shapes=BATCH, loop_batch=True)
    np.testing.assert_allclose(run(fixed, {"x": X})[0], X + X.max((1, 2), keepdims=True))
    assert "looped-batch" in codes(report)


def declared(body, output):
    """As an exporter saves it after a trace at batch 1."""
    return graph(["batch", 8, 5], body, f"float[{output}] y", w=W, **NUMBERS)


@pytest.mark.parametrize(
    ("body", "output"),
    [
        (POOLED, "6"),
        ("t = Transpose<perm=[1,0,2]>(x)  y = Squeeze(t)", "8,5"),
        ("s = Squeeze(x)  y = Unsqueeze(s, front)", "1,8,5"),
        ("s = Squeeze(x)  u = Unsqueeze(s, front)  y = Concat<axis=0>(u, u)", "2,8,5"),
        ("s = Squeeze(x)  y = Softmax<axis=-1>(s)", "8,5"),
    ],
)
def test_a_declared_batch_that_gets_through_a_bare_squeeze_keeps_its_answers(body, output):
    fixed, report = onnxfix.repair_with_report(declared(body, output))
    onnx.checker.check_model(fixed, full_check=True)
    want = run(declared(body, output), {"x": X})[0]
    np.testing.assert_array_equal(run(fixed, {"x": X})[0], want, strict=True)
    assert codes(report, "fixed") == {"bare-squeeze", "stale-annotation"}


@pytest.mark.parametrize("axis", [0, 1])
def test_an_axis_that_was_counted_without_the_declared_batch_moves(axis):
    one = declared(f"s = Squeeze(x)  y = Softmax<axis={axis}>(s)", "8,5")
    want = np.stack([run(one, {"x": row[None]})[0] for row in X])
    np.testing.assert_allclose(run(onnxfix.repair(one), {"x": X})[0], want, rtol=1e-5)


@pytest.mark.parametrize(("to", "want"), [([1, 8, 5, 1], (8, 5, 4)), ([1, 40, 1], (40, 4))])
def test_a_squeeze_of_another_one_than_the_batch_drops_no_batch(to, want):
    one = graph([8, 5, 1], "r = Reshape(x, to)  y = Squeeze(r, front)", to=to, front=[0])
    fixed, report = onnxfix.repair_with_report(one, shapes={"x": {2: "batch"}})
    x = weights(8, 5, 4)
    np.testing.assert_array_equal(run(fixed, {"x": x})[0], x.reshape(want))
    assert "squeezed-batch" not in codes(report, "note")


@pytest.mark.parametrize("to", [[1, 1, 40], [1, 40]])
def test_a_squeeze_after_a_view_keeps_the_samples_apart(to):
    one = graph([1, 8, 5], "r = Reshape(x, to)  y = Squeeze(r, front)", to=to, front=[0])
    fixed, report = onnxfix.repair_with_report(one, shapes=BATCH)
    np.testing.assert_array_equal(run(fixed, {"x": X})[0], X.reshape(4, *to[1:]))
    assert evidence(report) == {"batch": "verified"}


@pytest.mark.parametrize(
    ("to", "want"), [([1, 40, 1], X.reshape(4, 40).T), ([1, 40], X.reshape(4, 40))]
)
def test_an_output_keeps_its_rank_if_a_one_is_left_that_may_be_the_batch(to, want):
    body = "f = Reshape(x, flat)  r = Reshape(f, to)  y = Squeeze(r, front)"
    one = graph([1, 8, 5], body, flat=[40], to=to, front=[0])
    fixed, report = onnxfix.repair_with_report(one, shapes=BATCH)
    np.testing.assert_array_equal(run(fixed, {"x": X})[0], want)
    assert ("squeezed-batch" in codes(report, "note")) == (to == [1, 40])
