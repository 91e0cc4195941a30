"""Operators of PyTorch and TensorFlow that an exporter passed through."""

import math

import numpy as np
import onnx
import pytest

import onnxfix
from tests.helpers import graph, refusal, run
from tests.passes.validity.loading import assert_left_alone, mended

A = np.float32([[-2.5, -1e-9, 0, 0], [1e-9, 0.3, 4, 7.5]])
B = np.float32([[2, -3, -1, 1], [0.5, -0.25, 3, -2]])
POSITIVE, WHOLE = np.abs(B), np.int32(A)


def fallback(call, output="float", opset=17, **constants):
    """`call` is such as `ATen<operator="asinh">(a)`."""
    model = graph(
        "float[2,4] a, float[2,4] b", f"y = {call}", f"{output}[2,4] y", opset, **constants
    )
    if call.startswith("ATen"):
        model.graph.node[0].domain = "org.pytorch.aten"
        model.opset_import.append(onnx.helper.make_opsetid("org.pytorch.aten", 1))
    return model


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("arcsinh(a)", np.arcsinh(A)),
        ("expm1(a)", np.expm1(A)),
        ("log1p(p)", np.log1p(np.abs(A))),
        ("log2(q)", np.log2(POSITIVE)),
        ("log10(q)", np.log10(POSITIVE)),
        ("rsqrt(q)", POSITIVE**-0.5),
        ("exp2(a)", np.exp2(A)),
        ("special_erfc(b)", np.vectorize(math.erfc)(np.float64(B))),
        ("erfc(a)", np.vectorize(math.erfc)(np.float64(A))),
        ("add(a, b, one)", A + B),
        ("sub(a, b, three)", A - 3 * B),
        ("exp2(whole)", np.exp2(WHOLE)),
        ("log_sigmoid(a)", -np.logaddexp(0, -A)),
        ("logaddexp(a, b)", np.logaddexp(A, B)),
        ("atan2(a, b)", np.arctan2(A, B)),
        ("atan2(b, a)", np.arctan2(B, A)),
        ("hypot(a, b)", np.hypot(A, B)),
        ("copysign(b, a)", np.copysign(B, A)),
        ("remainder(a, b)", np.mod(A, B)),
        ("fmod(a, b)", np.fmod(A, B)),
        ("floor_divide(a, b)", np.floor_divide(A, B)),
        ("trunc(a)", np.trunc(A)),
        ("frac(a)", np.modf(A)[0]),
        ("deg2rad(a)", np.deg2rad(A)),
        ("silu(a)", A / (1 + np.exp(-A))),
        ("triu(a, one)", np.triu(A, 1)),
        ("softmax(a, one)", np.exp(A) / np.exp(A).sum(1, keepdims=True)),
        ("layer_norm(a, four)", (A - A.mean(1)[:, None]) / np.sqrt(A.var(1)[:, None] + 1e-5)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_aten_operator_keeps_its_digits(name, expected):
    kind, operands = name.split("(")
    model = fallback(
        f'ATen<operator="{kind}">({operands}',
        p=np.abs(A),
        q=POSITIVE,
        one=1,
        three=3,
        whole=WHOLE,
        four=[4],
    )
    arrays = {"a": A, "b": B}
    fixed = onnxfix.repair(model, keep_static=True)
    onnx.checker.check_model(fixed, full_check=True)
    np.testing.assert_allclose(run(fixed, arrays)[0], expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("call", "output", "expected"),
    [
        ("SquaredDifference<T=1>(a, b)", "float", (A - B) ** 2),
        ("AddV2(a, b)", "float", A + B),
        ("Relu6(a)", "float", A.clip(0, 6)),
        ("DivNoNan(b, a)", "float", np.divide(B, A, np.zeros_like(A), where=A != 0)),
        ("IsFinite(a)", "bool", np.isfinite(A)),
        ("GreaterEqual(a, b)", "bool", A >= B),
    ],
)
def test_a_tensorflow_operator_in_an_old_opset(call, output, expected):
    mended(fallback(call, output, opset=9), {"a": A, "b": B}, expected, "fallback-operator")


@pytest.mark.parametrize(
    "call",
    [
        'ATen<operator="add">(a, b, a)',
        'ATen<operator="linalg_inv">(a)',
        'ATen<operator="lgamma">(a)',
        "Rsqrt<scale=2.0>(a)",
        "Betainc(a, b, b)",
    ],
)
def test_an_operator_with_no_equivalent_or_other_arguments_is_refused(call):
    for verify in (True, False):
        assert refusal(fallback(call), verify=verify)[0].node.endswith("->y")


@pytest.mark.parametrize(
    ("name", "expected"), [("floor_divide", WHOLE // 3), ("__and_", WHOLE & 3)]
)
def test_integers_of_two_types(name, expected):
    model = fallback(f'ATen<operator="{name}">(whole, three)', "int32", whole=WHOLE, three=3)
    mended(model, {"a": A, "b": B}, expected, "fallback-operator")


def test_a_standard_operator_of_the_same_name_is_left_alone():
    assert_left_alone(fallback("Softmax(a)", opset=11))
