"""Each sample gets noise of its own, unless the graph shares it on purpose."""

import numpy as np
import pytest

import onnxfix
from tests.helpers import graph, run, weights, wiring

NOISES = [
    "e = RandomNormal<shape=[1,8]>()",
    "u = RandomUniform<shape=[1,4]>()  e = MatMul(u, w)",
    "e = RandomNormalLike(like)",
    "e = Bernoulli(like)",
    "u = RandomNormal<shape=[8]>()  e = Unsqueeze(u, zero)",
]
CONSTANTS = {"w": 3 * weights(4, 8), "like": np.full((1, 8), 0.5), "zero": [0]}
ZEROS = {"x": np.zeros((200, 8), np.float32)}


@pytest.mark.parametrize("batch", [1, "batch"])
@pytest.mark.parametrize("noise", NOISES)
def test_noise_that_was_traced_for_one_sample(noise, batch):
    model = graph([batch, 8], f"{noise}  y = Add(x, e)", f"float[{batch},8] y", **CONSTANTS)
    assert run(onnxfix.repair(model), ZEROS)[0].std(axis=0).min() > 0.3


@pytest.mark.parametrize("use", ["Gemm(x, w, e)", 'Einsum<equation="bi,bi->bi">(ones, e)'])
def test_noise_that_a_product_spreads_over_the_batch(use):
    body = f"e = RandomNormal<shape=[1,8]>()  ones = Exp(x)  y = {use}"
    fixed = onnxfix.repair(graph(["batch", 8], body, "float[batch,8] y", w=weights(8, 8)))
    assert run(fixed, ZEROS)[0].std(axis=0).min() > 0.3


def test_noise_in_a_model_that_computes_with_the_batch_size():
    body = """e = RandomNormal<shape=[1,8]>()  n = Shape<end=1>(x)  f = Cast<to=1>(n)
        d = Div(x, f)  y = Add(d, e)"""
    fixed = onnxfix.repair(graph(["batch", 8], body, "float[batch,8] y"))
    assert run(fixed, ZEROS)[0].std(axis=0).min() > 0.3


@pytest.mark.parametrize(
    ("body", "assume"),
    [
        ("e = RandomNormal<shape=[8]>()  y = Add(x, e)", {}),
        ("e = RandomNormal<shape=[8,8]>()  y = MatMul(x, e)", {}),
        ("e = RandomNormalLike(x)  y = Add(x, e)", {}),
        ("e = RandomNormal<shape=[1,8]>()  y = Add(x, e)", {"hidden-trace": "as-written"}),
    ],
)
def test_other_noise_stays(body, assume):
    model = graph(["batch", 8], body, "float[batch,8] y")
    fixed = onnxfix.repair(model, assume=assume)
    assert list(map(wiring, fixed.graph.node)) == list(map(wiring, model.graph.node))


def test_true_outputs_of_a_caller_are_at_the_mean():
    model = graph([1, 8], "e = RandomNormalLike(x)  y = Add(x, e)")
    report = onnxfix.repair_with_report(model, reference=lambda feed: feed["x"])[1]
    assert report.axes[0].evidence == "verified"
