"""The Model Zoo graphs that ship with onnx, given random weights, batch with no flags.

The larger ones run only with ONNXFIX_WHOLE_ZOO=1.
"""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnxfix import repair_with_report
from tests.helpers import dims, evidence, feed, run

FOLDER = Path(onnx.__file__).parent / "backend/test/data/light"
SMALL = ["squeezenet", "shufflenet", "inception_v1"]
LARGE = ["inception_v2", "densenet121", "resnet50", "bvlc_alexnet", "zfnet512", "vgg19"]
FLOAT = onnx.TensorProto.FLOAT
FACTORS = {("BatchNormalization", 1), ("BatchNormalization", 4), ("Mul", 1)}
on_request = pytest.mark.skipif(
    not os.environ.get("ONNXFIX_WHOLE_ZOO"), reason="set ONNXFIX_WHOLE_ZOO=1"
)


def with_random_weights(model):
    """The light graphs make their large weights with ConstantOfShape; store random ones."""
    graph, random = model.graph, np.random.default_rng(0)
    gain = 1 if any(node.op_type == "Sum" for node in graph.node) else 2  # residuals add up
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape = onnx.numpy_helper.to_array(stored[node.input[0]]).tolist()
        graph.initializer.add(name=node.output[0], data_type=FLOAT, dims=shape)
        graph.input.append(onnx.helper.make_tensor_value_info(node.output[0], FLOAT, shape))
        graph.node.remove(node)
    uses = {name: (n.op_type, k) for n in graph.node for k, name in enumerate(n.input)}
    uses |= {n.input[0]: uses[n.output[0]] for n in graph.node if n.op_type == "Unsqueeze"}
    for tensor in (t for t in graph.initializer if t.data_type == FLOAT and t.name in uses):
        array = random.standard_normal(tensor.dims, np.float32)
        if uses[tensor.name] in FACTORS:
            array = 1 + 0.1 * np.tanh(array)
        elif array.ndim == 1:
            array *= 0.01
        else:
            fan_in = array.shape[-1] if uses[tensor.name][0] == "Reshape" else array[0].size
            array *= (gain / fan_in) ** 0.5
        tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    return model


@pytest.mark.parametrize("name", [*SMALL, *(pytest.param(n, marks=on_request) for n in LARGE)])
def test_a_zoo_graph_batches(name):
    model = with_random_weights(onnx.load(FOLDER / f"light_{name}.onnx"))
    fixed, report = repair_with_report(model)
    assert evidence(report) == {"batch": "verified"}
    assert dims(fixed.graph.output[0])[0] == "batch"
    ((image, x),) = feed(fixed, batch=2).items()
    x[1] *= 2
    want = np.concatenate([run(model, {image: row[None]})[0] for row in x])
    tolerance = 1e-4 * np.abs(want).max()
    assert np.abs(want[0] - want[1]).max() > 100 * tolerance, (
        "the rows must differ to prove anything"
    )
    np.testing.assert_allclose(run(fixed, {image: x}, True)[0], want, rtol=0, atol=tolerance)
