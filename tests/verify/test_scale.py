"""The short cuts for large tensors and for many axes change no verdict."""

import numpy as np
import pytest

import onnxfix
from onnxfix._verify import compare
from onnxfix._verify.compare import Tolerance, largest_gap, varies
from tests.helpers import assert_answers, feed, graph, run, weights


@pytest.mark.parametrize("shape", [(2, 900, 3), (3, 5, 400), (5000,)])
@pytest.mark.parametrize("error", [0, 1e-7, 3e-6, 1e-4, 1e-2, np.nan, np.inf])
def test_slabs_change_no_verdict(monkeypatch, shape, error):
    want = weights(*shape) * np.geomspace(1000, 0.001, shape[-1], dtype=np.float32)
    got, tolerance = want.copy(), Tolerance()
    got[..., -1] += error

    def verdicts():
        return tolerance.compare(got, want), largest_gap(got, want), varies(want, got, tolerance)

    whole = verdicts()
    monkeypatch.setattr(compare, "SLAB", 256)
    assert verdicts() == whole


def test_an_error_in_one_element_of_a_large_tensor_is_found():
    want = weights(3, 1024, 1024)
    got = want * np.float32(1 + 1e-6)
    assert Tolerance().difference(got, want) is None
    got[2, 1000, 7] += 0.1
    assert Tolerance().difference(got, want).startswith("1 of")


def test_each_of_many_lengths_is_compared():
    def model(count=20):
        inputs = ", ".join(f"float[1,{8 + k}] x{k}" for k in range(count))
        body = " ".join(f"y{k} = Tanh(x{k})" for k in range(count))
        return graph(inputs, body, ", ".join(f"float y{k}" for k in range(count)))

    fixed, report = onnxfix.repair_with_report(model(), axis={"x*": {1: None}}, batch="none")
    assert [axis.name for axis in report.axes if not axis.compared] == []
    arrays = feed(fixed, **{axis.name: 3 + k for k, axis in enumerate(report.axes)})
    assert_answers(fixed, arrays, [np.tanh(array) for array in arrays.values()])
    assert len(run(fixed, arrays)) == len(report.axes) == 20


def test_the_scale_of_a_large_tensor_is_that_of_all_its_columns():
    array = np.random.default_rng(0).standard_normal((compare.SLAB + 1, 2)) * [1e-3, 100]
    assert compare.scale(array) == pytest.approx(array.std(), rel=0.01)
