"""A model that would hang, crash or exhaust the machine gets an answer; limits can be raised."""

import platform
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import END, assert_answers, graph, weights
from tests.interface.models import assert_dense, dense, endless


@pytest.fixture
def refusal(command):
    def call(model, *options):
        result = command(model, "out.onnx", *options)
        assert (result.status, result.out) == (1, "")
        assert not Path("out.onnx").exists()
        return result.err

    return call


def test_an_endless_loop(refusal):
    message = refusal(endless(), "--check-seconds", 0.5)
    assert "forever" in message and "--check-seconds" in message


def test_a_node_that_asks_for_terabytes(refusal):
    body = "[huge] e = Expand(x, shape)  y = ReduceSum(e)"
    message = refusal(graph([1, 3], body, "float[1,1,1] y", shape=[2**20, 2**20, 3]))
    assert "huge" in message and "--check-memory" in message


def test_a_constant_of_terabytes(refusal):
    body = "[huge] r = Range(zero, end, one)  s = ReduceSum(r)  y = Add(x, s)"
    model = graph("int64[1,3] x", body, "int64[1,3] y", zero=0, end=2**40, one=1)
    assert "--check-memory" in refusal(model)


def test_an_input_of_terabytes(refusal):
    assert "--check-memory" in refusal(graph([1, 2**40], "y = Neg(x)", f"float[1,{2**40}] y"))


def test_a_requested_shape_of_terabytes(refusal):
    assert "--check-memory" in refusal(dense(), "--shape", f"x:{2**40},3,4")


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="only x86 traps on it")
def test_a_division_that_crashes_the_runtime(refusal):
    body = "z = Sub(x, x)  a = Add(z, lowest)  b = Sub(z, one)  y = Div(a, b)"
    numbers = {"lowest": np.int32(-(2**31)), "one": np.int32(1)}
    message = refusal(graph("int32[1,3] x", body, "int32[1,3] y", **numbers))
    assert "cannot-run" in message and "--no-verify" in message


def test_the_memory_limit_can_be_raised(command, refusal):
    body = "e = Expand(x, shape)  m = ReduceMax<keepdims=0>(e, front)  y = Reshape(m, flat)"
    model = graph([1, 2, 512], body, shape=[1024, 1, 2, 512], front=[0], flat=[1, 1024])
    assert "--check-memory" in refusal(model, "--check-memory", 0.002)
    assert command(model, "out.onnx", "--check-memory", 1).status == 0
    x = weights(3, 2, 512)
    assert_answers("out.onnx", {"x": x}, [x.reshape(3, 1024)])


def test_the_node_limit_can_be_raised_and_the_time_limit_lifted(command):
    assert "--max-nodes" in command(dense(), "out.onnx", "--max-nodes", 1).error
    assert command(dense(), "out.onnx", "--max-nodes", 2, "--check-seconds", "inf").status == 0
    assert_dense("out.onnx")


def test_the_nesting_limit_can_be_raised(command):
    header = '<domain: "local", opset_import: ["": 18, "local": 1]>'
    calls = [f"{header} f{k} (a) => (b) {{ b = local.f{k + 1}(a) }}" for k in range(40)]
    functions = " ".join([*calls, f"{header} f40 (a) => (b) {{ b = Neg(a) }}"])
    body = "f = Reshape(x, flat)  y = local.f0(f)"
    model = graph([1, 3, 4], body, "float[1,12] y", functions=functions, flat=[1, 12])
    assert "--max-depth" in command(model, "out.onnx").error
    assert command(model, "out.onnx", "--max-depth", 50).status == 0
    x = weights(5, 3, 4)
    assert_answers("out.onnx", {"x": x}, [-x.reshape(5, 12)])


def test_the_whole_call_has_a_time_limit(command, refusal):
    message = refusal(endless(), "--max-seconds", 1)
    assert "out-of-time" in message and "--max-seconds" in message
    assert "could not be checked" in command(endless(), "--check", "--max-seconds", 1e-9).out
    assert command(dense(), "out.onnx", "--max-seconds", "inf").status == 0
    assert_dense("out.onnx")


@pytest.mark.parametrize("inputs", ["float[1,6] x", "float[n,m] x"])
@pytest.mark.parametrize(
    "body",
    [
        "y = Reshape(x, huge)",
        "t = Tile(x, huge)  s = Shape(t)  y = Reshape(x, s)",
        "c = ConstantOfShape(huge)  s = Size(c)  f = Cast<to=1>(s)  y = Add(x, f)",
    ],
)
def test_the_largest_integer_as_a_size(refusal, inputs, body):
    assert "refused" in refusal(graph(inputs, body, "float[?,?] y", huge=[END, 2]))


def test_the_largest_integer_as_no_bound(command):
    body = "s = Shape(x)  m = Min(s, huge)  y = Reshape(x, m)"
    model = graph([1, 6], body, huge=[END, END])
    assert "y[batch, seq]" in command(model, "out.onnx", "--shape", "x:batch,seq").out
    assert_answers("out.onnx", {"x": weights(3, 9)}, [weights(3, 9)])
