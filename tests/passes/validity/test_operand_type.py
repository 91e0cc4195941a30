"""Element types that a schema does not allow, or that contradict each other."""

import numpy as np
import pytest
from onnx import TensorProto

import onnxfix
from tests.helpers import codes, evidence, graph, operators, refusal, run, weights
from tests.passes.validity.loading import assert_left_alone, mended, saved, with_constants

CODE = "operand-type"
A, B = np.array([True, True, False, False]), np.array([True, False, True, False])
X = weights(4)
BIG = np.int64([-(2**60) - 1, 3, 2**60 + 1, 0])


@pytest.mark.parametrize(
    ("inputs", "body", "output", "arrays", "expected"),
    [
        (
            "int32[2] a, int64[2] b",
            "y = Concat<axis=0>(a, b)",
            "int64[4]",
            [np.int32([1, -2]), BIG[:2]],
            [1, -2, *BIG[:2]],
        ),
        ("bool[4] a, bool[4] b", "y = Add(a, b)", "bool[4]", [A, B], A | B),
        ("bool[4] a, bool[4] b", "y = Mul(a, b)", "bool[4]", [A, B], A & B),
        ("bool[4] a, bool[4] b", "y = Less(a, b)", "bool[4]", [A, B], A < B),
        ("bool[4] a", "y = BitwiseNot(a)", "bool[4]", [A], ~A),
        ("bool[4] a", "y = ReduceSum(a)", "int64[1]", [A], [2]),
        ("bool[4] a", "y = ReduceMean(a)", "float[1]", [A], [0.5]),
        ("uint8[2] a", "y = ReduceSum(a)", "int64[1]", [np.uint8([200, 100])], [300]),
        ("uint8[2] a", "n = Neg(a)  y = Cast<to=1>(n)", "float[2]", [np.uint8([1, 0])], [255, 0]),
        (
            "uint8[2] a, uint8[2] b",
            "y = And(a, b)",
            "uint8[2]",
            np.uint8([[12, 1], [10, 2]]),
            [8, 0],
        ),
        ("uint8[2] a, uint8[2] b", "y = And(a, b)", "bool[2]", np.uint8([[0, 1], [1, 2]]), B[1:3]),
        ("int64[4] a", "y = Ceil(a)", "int64[4]", [BIG], BIG),
        ("int64[2] a", "y = Sqrt(a)", "float[2]", [np.int64([2, 9])], [2**0.5, 3]),
        (
            "int64[4] a, float[4] b",
            "y = Div(a, b)",
            "float[4]",
            [np.arange(4), X],
            np.arange(4) / X,
        ),
        (
            "uint8[4] a, float[4] b",
            "y = Where(a, b, zero)",
            "float[4]",
            [A * np.uint8(7), X],
            A * X,
        ),
        ("float[4] a, float[1] b", "y = Gather(a, b)", "float[1]", [X, np.float32([2])], X[2:3]),
        ("float16[4] a, float[4] b", "y = Add(a, b)", "float[4]", [np.half(A), X], A + X),
        ("float[4] a", "y = ArgMax(a)", "int32[1]", [X], [X.argmax()]),
    ],
)
def test_operands_get_a_type_that_keeps_their_meaning(inputs, body, output, arrays, expected):
    model, arrays = (
        graph(inputs, body, f"{output} y", zero=0.0),
        dict(zip("ab", arrays, strict=False)),
    )
    fixed, _ = mended(model, arrays, expected, CODE)
    if output.startswith("int"):
        assert run(fixed, arrays)[0].tolist() == list(expected)


@pytest.mark.parametrize(
    ("inputs", "body", "output"),
    [
        ("float[3] x, uint64[2,1] at", "y = GatherND(x, at)", "float[2]"),
        ("float[3] x, bool[3] mask", "y = Gather(x, mask)", "float[3]"),
        ("float[3] x", "y = Gather(x, half)", "float[1]"),
        ("int64[3] x, uint64[3] z", "y = Add(x, z)", "int64[3]"),
        ("int64[3] x", "y = Not(x)", "int64[3]"),
        ("float[3] x", "y = Tanh(x)", "int64[3]"),
        ("string[3] x", "y = Tanh(x)", "float[3]"),
    ],
)
@pytest.mark.parametrize("verify", [True, False])
def test_a_cast_that_would_change_the_meaning_is_refused(inputs, body, output, verify):
    assert refusal(graph(inputs, body, f"{output} y", half=[0.5]), verify=verify)[0].code == CODE


def test_a_scalar_takes_the_type_of_the_tensor_unless_it_would_vanish():
    model = with_constants(graph([4], "y = Mul(x, c)", "float[4] y"), c=np.float64(0.1))
    fixed, _ = mended(model, {"x": X}, X * 0.1, CODE)
    assert operators(fixed) == ["Cast", "Mul"]
    body = "s = Add(x, tiny)  y = Log(s)"
    model = graph("float16[1] x", body, "float[1] y", tiny=1e-12)
    mended(model, {"x": np.half([0])}, [np.log(1e-12)], CODE)


def test_integers_raise_the_opset_where_only_a_float_would_do():
    model = graph("int64[4] x", "y = Max(x, zero)", "int64[4] y", opset=11, zero=0)
    fixed, _ = mended(model, {"x": BIG}, BIG.clip(0), CODE)
    assert run(fixed, {"x": BIG})[0].tolist() == BIG.clip(0).tolist()


def test_the_branches_of_an_if_and_the_state_of_a_loop_agree():
    body = """y = If(c) <then_branch = t () => (int64[4] p) { p = Cast<to=7>(x) },
        else_branch = e () => (float[4] q) { q = Neg(x) }>"""
    model = graph("float[4] x, bool c", body, "float[4] y")
    mended(model, {"x": X, "c": np.array(False)}, -X, CODE)
    body = """y = Loop(n, "", x) <body = b (int64 i, bool c, float16[4] v) => (bool d, float16[4] o)
        { d = Identity(c)  w = Neg(v)  o = Cast<to=10>(w) }>"""
    mended(graph([4], body, "float[4] y", n=3), {"x": X}, -X, CODE, 1e-2)


def converted(batch="batch"):
    """As a float16 converter leaves a mask: the Cast still says float, and its saved type not."""
    body = """h = MatMul(x, w)  k = Greater(x, zero)  m = Cast<to=1>(k)  p = Mul(h, m)
        q = MatMul(p, w)  y = Reshape(q, to)"""
    constants = {"w": np.half(weights(4, 4)), "zero": np.half(0), "to": [1, 2, 2]}
    model = graph(f"float16[{batch},4] x", body, f"float16[{batch},2,2] y", **constants)
    return saved(model, **dict.fromkeys("hmpq", (TensorProto.FLOAT16, [batch, 4])))


def test_a_float16_model_that_does_not_load_comes_out_loading_and_batched():
    fixed, report = onnxfix.repair_with_report(converted(1))
    assert {CODE, "stale-type", "baked-reshape"} <= codes(report)
    assert evidence(report) == {"batch": "verified"}
    x, w = np.half(weights(3, 4)), np.half(weights(4, 4))
    want = ((x @ w) * (x > 0)) @ w
    np.testing.assert_allclose(run(fixed, {"x": x})[0], want.reshape(3, 2, 2), atol=2e-2)
    assert operators(fixed).count("Cast") == 3  # what follows the mask stays in float16


def test_a_change_that_nothing_could_check_is_noted_and_is_not_verified():
    assert "not-compared" in codes(onnxfix.diagnose(converted(1)), "note")
    assert refusal(converted(1), require="verified")[0].code == "not-verified"


def test_a_check_lists_every_fault_at_once():
    body = """a = Floor(x)  b = Relu(a)  c = Reshape(b, to)  y = ReduceSum<axes=[1]>(c)"""
    report = onnxfix.diagnose(
        graph("int64[2,4] x", body, "int64[4,1] y", 17, to=np.int32([4, 2])), keep_static=True
    )
    assert sorted(f.code for f in report.faults) == ["missing-kernel", CODE, CODE, "schema-form"]


def test_legal_types_are_left_alone():
    assert_left_alone(graph("float[4] x, int32[2] at", "y = Gather(x, at)"))
    assert_left_alone(graph("float[4] x, int64[4] n", "y = Pow(x, n)", "float[4] y"))
