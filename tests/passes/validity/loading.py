"""Helpers for models that do not load."""

import numpy as np
import onnx
import pytest

import onnxfix
from tests.helpers import assert_answers, codes, run, wiring


def mended(model, arrays, expected, code, tolerance=1e-4, **options):
    """`model` must fail, and its repair must give `expected` through the same interface."""
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run(model, arrays)
    fixed, report = onnxfix.repair_with_report(model, keep_static=True, **options)
    onnx.checker.check_model(fixed, full_check=True)
    assert code in codes(report)
    assert interface(fixed) == interface(model)
    assert_answers(fixed, arrays, [np.asarray(expected)], tolerance)
    return fixed, report


def interface(model):
    return [
        (v.name, v.type.tensor_type.elem_type) for v in (*model.graph.input, *model.graph.output)
    ]


def assert_left_alone(model):
    fixed, report = onnxfix.repair_with_report(model, keep_static=True)
    assert not report.faults
    assert list(map(wiring, fixed.graph.node)) == list(map(wiring, model.graph.node))


def with_constants(model, **arrays):
    """Add constants in exactly their types. `graph` would turn doubles into floats."""
    for name, array in arrays.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def saved(model, **types):
    """Add saved types, each as `(element type, shape)`."""
    for name, (kind, shape) in types.items():
        model.graph.value_info.append(onnx.helper.make_tensor_value_info(name, kind, shape))
    return model
