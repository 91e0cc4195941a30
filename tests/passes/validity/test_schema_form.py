"""Nodes that do not have the form which their opset wants."""

import numpy as np
import onnx
import pytest

from tests.helpers import graph, refusal, weights
from tests.passes.validity.loading import assert_left_alone, mended

CODE = "schema-form"
X = weights(2, 4)
CONSTANTS = {"one": [1], "zero": [0], "to": [4, 2], "by": [1.0, 2.0], "low": 0.0, "at": [[0, 1]]}


def model_of(opset, body, shape):
    return graph([2, 4], body, f"float{list(shape)} y", opset, **CONSTANTS)


@pytest.mark.parametrize(
    ("opset", "body", "expected"),
    [
        (18, "y = ReduceMax<axes=[1]>(x)", X.max(1, keepdims=True)),
        (13, "y = Unsqueeze<axes=[0]>(x)", X[None]),
        (13, "y = Clip<max=0.5>(x)", X.clip(max=0.5)),
        (
            13,
            "y = Pad<pads=[0,1,0,0], value=2.0>(x)",
            np.pad(X, [(0, 0), (1, 0)], constant_values=2),
        ),
        (13, "y = Slice<starts=[1], ends=[3], axes=[1]>(x)", X[:, 1:3]),
        (13, "y, i = TopK<k=1>(x)", X.max(1, keepdims=True)),
        (11, "y = Unsqueeze(x, zero)", X[None]),
        (13, "y = ReduceMax(x, one)", X.max(1, keepdims=True)),
        (9, "y = Clip(x, low)", X.clip(0)),
        (11, "y = Reshape<allowzero=0>(x, to)", X.reshape(4, 2)),
        (13, "y = Reshape<allowzero=1>(x, to)", X.reshape(4, 2)),
        (11, "y = Trilu(x)", np.triu(X)),
        (18, "a, y = Split<axis=1>(x)", X[:, 2:]),
        (13, "a, y = Split<axis=1, num_outputs=2>(x)", X[:, 2:]),
        (13, "y = Upsample(x, by)", X.repeat(2, 1)),
        (11, "y = Resize(x, by)", X.repeat(2, 1)),
        (13, "y = Concat<axis=1.0>(x, x)", np.tile(X, 2)),
        (13, "y = LeakyRelu<alpha=2>(x)", np.where(X < 0, 2 * X, X)),
        (13, 'y = Relu<T=1, data_format="NCHW", inplace=1, training=0>(x)', X.clip(0)),
        (18, "y = ReduceMax<dim=1, keep_dims=0>(x)", X.max(1)),
        (13, "y = ReduceMax<axis=0, keepdim=0>(x)", X.max(0)),
    ],
)
def test_a_node_gets_the_form_of_its_opset(opset, body, expected):
    mended(model_of(opset, body, expected.shape), {"x": X}, expected, CODE)


def test_a_node_that_needs_a_later_opset_leaves_the_meaning_of_the_others():
    body = "s = Softmax<axis=0, T=1>(x)  y = Trilu(s)"
    mended(model_of(11, body, X.shape), {"x": X}, np.triu(np.exp(X) / np.exp(X).sum()), CODE)


@pytest.mark.parametrize("attribute", ["alpha=2.0", 'data_format="NHWC"', "transpose_a=1"])
def test_an_attribute_that_may_have_mattered_is_a_question(attribute):
    model = model_of(13, f"y = Add<{attribute}>(x, x)", X.shape)
    finding, _ = refusal(model)
    assert finding.choices == ("drop",)
    mended(model, {"x": X}, 2 * X, CODE, assume={finding.id: "drop"})


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("y = Concat(x, x)", "lacks its attribute axis"),
        ("y = Add(x)", "has 1 operands, and takes at least 2"),
        ('y = Add(x, "")', "lacks its operand B"),
        ("y, z = Relu(x)", "has 2 outputs"),
        ("y = Concat<axis=0.5>(x, x)", "is FLOAT, and must be INT"),
        ("y = Frobnicate(x)", "has no operator Frobnicate"),
        ("y = com.microsoft.SkipLayerNormalization(x)", "takes at least 3"),
    ],
)
@pytest.mark.parametrize("verify", [True, False])
def test_what_cannot_be_told_is_refused(body, words, verify):
    assert words in refusal(model_of(13, body, X.shape), verify=verify)[0].message


@pytest.mark.parametrize("opset", [onnx.defs.onnx_opset_version() + 1, 99])
def test_an_opset_that_is_newer_than_the_runtime(opset):
    fixed, _ = mended(
        model_of(opset, "y = Tanh(x)", X.shape), {"x": X}, np.tanh(X), "opset-too-new"
    )
    assert 21 <= fixed.opset_import[0].version < opset


def test_the_runtimes_own_operators_in_the_standard_domain_are_left_alone():
    for kind in ("SimplifiedLayerNormalization", "LayerNormalization"):
        assert_left_alone(graph([2, 4], f"y = {kind}(x, w)", opset=13, w=weights(4)))
