"""Legal types for which the runtime has no kernel."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import onnxfix
from onnxfix._verify.runtime import Runtime
from tests.helpers import codes, graph, needs_recent, operators, refusal, run, weights
from tests.passes.validity.loading import assert_left_alone, mended, with_constants

CODE = "missing-kernel"
pytestmark = needs_recent  # which kernels exist differs between releases


def as_evaluated(model, arrays, tolerance=1e-4):
    (expected,) = ReferenceEvaluator(model).run(None, arrays)
    return mended(model, arrays, expected, CODE, tolerance)


def doubles(body, output, shape=(1, 2, 5), **constants):
    model = graph(f"double{list(shape)} x", body, f"double{output} y")
    return with_constants(model, **{n: np.float64(a) for n, a in constants.items()})


def test_doubles_are_narrowed_with_the_error_measured_and_neighbours_share_their_casts():
    model = doubles("h = Conv(x, w)  y = Conv(h, w)", [1, 2, 3], w=weights(2, 2, 2))
    fixed, report = as_evaluated(model, {"x": np.float64(weights(1, 2, 5))})
    assert operators(fixed).count("Cast") == 3  # the input, the weights and the output
    assert codes(report, "note") == {"measured-error"}
    assert report.passes[0].oracle == "reference-evaluator"


def test_narrowing_that_moves_the_outputs_is_refused():
    body = "a = Add(x, far)  h = Conv(a, w)  y = Sub(h, far)"
    finding, _ = refusal(doubles(body, [1, 1, 5], (1, 1, 5), far=1e9, w=np.ones((1, 1, 1))))
    assert "rolled back" in finding.message and "float32" in finding.advice


def test_a_kernel_that_turns_the_type_down_only_when_it_runs():
    body = "all, y = LSTM<hidden_size=2>(x, w, r)"
    model = doubles(body, [1, 1, 2], (3, 1, 4), w=weights(1, 8, 4), r=weights(1, 8, 2))
    as_evaluated(model, {"x": np.float64(weights(3, 1, 4))})


@pytest.mark.parametrize("to", [10, 16])
def test_a_kernel_that_lacks_only_its_reduction_for_the_type(to):
    body = f"""h = Cast<to={to}>(x)  s = ScatterElements<reduction="add">(h, at, h)
        y = Cast<to=1>(s)"""
    model, x = graph([3], body, "float[3] y", at=[0, 0, 2]), np.float32([1, 2, 3])
    mended(model, {"x": x}, [4, 2, 6], CODE)


def test_a_runtime_that_does_not_list_its_kernels(monkeypatch):
    monkeypatch.setitem(Runtime._descriptions, ("kernels",), [])
    model = doubles("y = Conv(x, w)", [1, 2, 4], w=weights(2, 2, 2))
    as_evaluated(model, {"x": np.float64(weights(1, 2, 5))})
    assert_left_alone(graph([4], "y = Mish(x)"))


def test_bools_small_integers_and_bfloat16():
    flags = {"a": np.array([True, False]), "b": np.array([False, True])}
    as_evaluated(graph("bool[2] a, bool[2] b", "y = Where(a, a, b)", "bool[2] y"), flags)
    numbers = {"x": np.int16([[3, -30000, 7]])}
    as_evaluated(graph("int16[1,3] x", "y = ArgMin<axis=1>(x)", "int64[1,1] y"), numbers)
    body = "h = Cast<to=16>(x)  t = Sin(h)  y = Cast<to=1>(t)"
    as_evaluated(graph([4], body, "float[4] y", opset=22), {"x": weights(4)}, 1e-2)


def test_an_integer_that_wraps_around_does_so_before_the_next_node():
    body = "p = Neg(x)  y = Relu(p)"
    fixed = onnxfix.repair(graph("int16[2] x", body, "int16[2] y"), keep_static=True)
    assert run(fixed, {"x": np.int16([-32768, -5])})[0].tolist() == [0, 5]


def test_a_large_integer_stays_exact_or_stops_the_model():
    large = {"x": np.int64([[[2**60 + 1, -4]]])}
    relu = onnxfix.repair(
        graph("int64[1,1,2] x", "y = Relu(x)", "int64[1,1,2] y", 17), keep_static=True
    )
    assert run(relu, large)[0].tolist() == [[[2**60 + 1, 0]]]
    model = graph("int64[1,1,2] x", 'y = Resize(x, "", by)', "int64[1,1,4] y", by=[1.0, 1.0, 2.0])
    fixed, _ = as_evaluated(model, {"x": np.int64([[[2**24 - 1, -4]]])})
    with pytest.raises(Exception, match="onnxfix needs whole numbers below"):
        run(fixed, large)


@pytest.mark.parametrize("verify", [True, False])
def test_a_type_that_nothing_can_stand_in_for_is_refused(verify):
    model = graph("complex64[2] x", "y = Concat<axis=0>(x, x)", "complex64[4] y")
    assert refusal(model, verify=verify)[0].code == CODE


def test_without_checks_the_model_still_comes_out_loading():
    fixed = onnxfix.repair(graph("int64[2] x", "y = Relu(x)", "int64[2] y", 17), verify=False)
    assert run(fixed, {"x": np.int64([-1, 2])})[0].tolist() == [0, 2]
    onnx.checker.check_model(fixed, full_check=True)


def test_what_the_runtime_casts_or_inlines_itself_is_left_alone():
    assert_left_alone(graph("float16[4] x", "y = Sin(x)", "float16[4] y"))
    assert_left_alone(graph([4], "y = Mish(x)"))
    assert_left_alone(graph("double[4] x", "y = Add(x, x)", "double[4] y"))
