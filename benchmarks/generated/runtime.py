"""Running models and comparing their outputs, without any of the code under test."""

from collections.abc import Mapping

import numpy as np
import onnx
import onnxruntime as ort

Arrays = Mapping[str, np.ndarray]

# Relative to the largest value of an output, since cancellation leaves errors of that scale.
TOLERANCE = 2e-4
FLOOR = 0.1
COLUMN_UNITS = (1000.0, 0.1)  # of an output of mixed scale


def load(model: onnx.ModelProto, optimise: bool = False) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def call(session: ort.InferenceSession, feed: Arrays) -> Arrays:
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, dict(feed)), strict=True))


def run(model: onnx.ModelProto, feed: Arrays, optimise: bool = False) -> Arrays:
    return call(load(model, optimise), feed)


def difference(actual: Arrays, expected: Arrays, mixed: bool = False) -> str | None:
    """The first way in which two sets of outputs differ.

    With `mixed`, each column of the first output is judged by itself.
    """
    if list(actual) != list(expected):
        return f"outputs are {list(actual)}, not {list(expected)}"
    for name, want in expected.items():
        got = actual[name]
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            return f"{name} is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
        columns = [(got, want, FLOOR)]
        if mixed and name == next(iter(expected)):
            columns = [
                (got[..., k], want[..., k], FLOOR * unit) for k, unit in enumerate(COLUMN_UNITS)
            ]
        for a, b, floor in columns:
            error, scale = np.abs(a - b).max(), np.abs(b).max()
            if not error <= TOLERANCE * max(scale, floor):
                return f"{name} is off by {error:.2g} in values up to {scale:.2g}"
    return None
