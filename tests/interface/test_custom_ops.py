"""--custom-ops, with the library that the package onnxruntime-extensions ships."""

import importlib.util
from importlib.machinery import PathFinder

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from tests.helpers import graph, weights


@pytest.fixture
def library():
    """Found without importing the package, which would import torch and transformers."""
    package = importlib.util.find_spec("onnxruntime_extensions")
    if package is None:
        pytest.skip("needs onnxruntime-extensions")
    return PathFinder.find_spec("_extensions_pydll", package.submodule_search_locations).origin


def test_a_custom_operator_is_batched_once_its_library_is_given(command, library):
    body = "[split] n, p = ai.onnx.contrib.NegPos(x)  d = Sub(p, n)  y = Reshape(d, flat)"
    model = graph([1, 3, 4], body, "float[1,12] y", flat=[1, 12])
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.contrib", 1))

    refused = command(model, "out.onnx")
    assert refused.status == 1
    assert "ai.onnx.contrib.NegPos" in refused.err and "--custom-ops" in refused.err

    result = command(model, "out.onnx", "--custom-ops", library, "--report", "-")
    assert [axis["evidence"] for axis in result.report["axes"]] == ["verified"]
    options, x = ort.SessionOptions(), weights(5, 3, 4)
    options.register_custom_ops_library(library)
    (got,) = ort.InferenceSession("out.onnx", options).run(None, {"x": x})
    np.testing.assert_array_equal(got, np.abs(x).reshape(5, 12))
