"""Under dynamic quantization, a sample's answer does not depend on its neighbours."""

import numpy as np
import pytest

import onnxfix
from tests.helpers import codes, evidence, graph, operators, run, weights, wiring

QUANTIZE = "q, s, z = DynamicQuantizeLinear(x)  "
SCALED = "  f = Cast<to=1>(i)  k = Mul(s, ws)  y = Mul(f, k)"
DENSE = QUANTIZE + "i = MatMulInteger(q, w, z, wz)" + SCALED


def integers(*shape):
    return np.random.default_rng(shape).integers(0, 128, shape).astype(np.uint8)


MATRIX = {"w": integers(12, 6), "wz": np.uint8(60), "ws": 0.02}
COLUMNS = {"w": integers(12, 6), "wz": integers(6), "ws": np.abs(weights(6)), "b": weights(6)}
KERNEL = {"w": integers(4, 1, 3, 3), "wz": np.uint8(60), "ws": 0.02}
FUSED = "y = com.microsoft.DynamicQuantizeMatMul(x, w, ws, wz, b)"
BOTH = """t = Transpose<perm=[0,2,1]>(x)  e = Abs(t)  w, ws, wz = DynamicQuantizeLinear(e)  """
EXACT = {
    "dequantized": ([5, 12], QUANTIZE + "y = DequantizeLinear(q, s, z)", {}),
    "integers alone": ([5, 12], QUANTIZE + "y = Cast<to=1>(q)", {}),
    "MatMulInteger": ([5, 12], DENSE, MATRIX),
    "a vector for each sample": ([12], DENSE, MATRIX),
    "by column": ([5, 12], DENSE, {name: COLUMNS[name] for name in MATRIX}),
    "flattened": (
        [5, 12],
        "r = Reshape(x, flat)  " + DENSE.replace("(x)", "(r)"),
        MATRIX | {"flat": [-1, 12]},
    ),
    "both sides": ([5, 12], BOTH + DENSE, {}),
    "ConvInteger": (
        [2, 7, 7],
        QUANTIZE + "i = ConvInteger<pads=[1,1,1,1], strides=[2,2], group=2>(q, w, z, wz)" + SCALED,
        KERNEL,
    ),
    "DynamicQuantizeMatMul": ([5, 12], FUSED, COLUMNS),
    "MatMulIntegerToFloat": (
        [5, 12],
        QUANTIZE + "y = com.microsoft.MatMulIntegerToFloat(q, w, s, ws, z, wz, b)",
        COLUMNS,
    ),
}
LOOPED = {
    "DynamicQuantizeLSTM": (
        [5, 12],
        """t = Transpose<perm=[1,0,2]>(x)
        h = com.microsoft.DynamicQuantizeLSTM<hidden_size=4>(t, w, r, , , , , , s, z, s, z)
        y = Transpose<perm=[2,0,1,3]>(h)""",
        {"w": integers(1, 12, 16), "r": integers(1, 4, 16), "s": [0.01], "z": np.uint8([60])},
    ),
    "QAttention": (
        [5, 12],
        QUANTIZE + "y = com.microsoft.QAttention<num_heads=2>(q, w, b, s, ws, , z, wz)",
        MATRIX | {"w": integers(12, 36), "b": weights(36), "ws": 0.002},
    ),
}


def samples(shape):
    """An ordinary sample, a loud one, one of zeros and one that is all positive."""
    one = weights(1, *shape)
    return np.concatenate([one, 100 * weights(1, *shape, seed=1), 0 * one, np.abs(one) + 1])


@pytest.mark.parametrize("traced", [1, 2])
@pytest.mark.parametrize("name", [*EXACT, *LOOPED])
def test_each_sample_gets_what_it_gets_alone(name, traced):
    shape, body, constants = (EXACT | LOOPED)[name]
    fixed, report = onnxfix.repair_with_report(graph([traced, *shape], body, **constants))
    alone, x = graph([1, *shape], body, **constants), samples(shape)
    want = np.concatenate([run(alone, {"x": row[None]})[0] for row in x])
    for optimize in (False, True):
        np.testing.assert_allclose(run(fixed, {"x": x}, optimize)[0], want, rtol=1e-5, atol=1e-5)
    assert evidence(report) == {"batch": "verified"} and "shared-scale" in codes(report)
    assert ("Loop" in operators(fixed)) == (name in LOOPED)


def test_a_shared_scale_keeps_the_kernel_and_is_not_verified():
    model = graph([1, 5, 12], FUSED, **COLUMNS)
    fixed, report = onnxfix.repair_with_report(model, assume={"shared-scale": "shared"})
    assert operators(fixed) == ["DynamicQuantizeMatMul"]
    assert (evidence(report), codes(report, "note")) == ({"batch": "inferred"}, {"coupled-rows"})


def test_a_model_that_takes_a_batch_already_is_changed_only_on_request():
    model, x = graph(["batch", 5, 12], DENSE, "float[batch,5,6] y", **MATRIX), samples([5, 12])
    same, report = onnxfix.repair_with_report(model)
    assert list(map(wiring, same.graph.node)) == list(map(wiring, model.graph.node))
    assert evidence(report) == {"batch": "inferred"} and "shared-scale=own" in str(report)
    fixed, report = onnxfix.repair_with_report(model, assume={"shared-scale": "own"})
    np.testing.assert_allclose(run(fixed, {"x": x})[0][:1], run(model, {"x": x[:1]})[0], rtol=1e-5)
    assert evidence(report) == {"batch": "verified"}


def test_weights_that_are_quantized_dynamically_stay_as_they_are():
    body = "q, s, z = DynamicQuantizeLinear(w)  d = DequantizeLinear(q, s, z)  y = Mul(x, d)"
    fixed, report = onnxfix.repair_with_report(graph([1, 4], body, w=weights(4)))
    assert "DynamicQuantizeLinear" in operators(fixed) and not report.findings
    assert evidence(report) == {"batch": "verified"}
