"""A limit that the report states stops a run, in ONNX Runtime and in OpenVINO."""

import numpy as np
import pytest

import onnxfix
from tests.helpers import feed, free_shapes, graph, run, run_in_openvino, weights
from tests.passes.sizes.length_models import same_padding


@pytest.fixture(params=[run, lambda m, a: run(m, a, optimize=True), run_in_openvino])
def runtime(request):
    return request.param


def positions_after_a_cache(past=11):
    """The rows of a learned table for the cache and one new step."""
    body = "all = Concat<axis=1>(x, step)  y = Add(all, table)"
    table = weights(40, 4)[: past + 1]
    return graph(f"float[1,{past},4] x, float[1,1,4] step", body, table=table)


def tables(seq=12):
    return graph([1, seq, 4], "y = Add(x, table)", table=weights(40, 4)[:seq])


def padding_of_unknown_kind(seq=12):
    model = same_padding(seq)
    model.producer_name = "pytorch"
    return model


@pytest.mark.parametrize(
    ("build", "inside", "outside"),
    [(tables, 7, 13), (positions_after_a_cache, 5, 12), (padding_of_unknown_kind, 20, 13)],
)
def test_a_limit_is_enforced(runtime, build, inside, outside):
    fixed, report = onnxfix.repair_with_report(build(), shapes=free_shapes(build), batch="none")
    assert report.axes[0].limits.accepts(inside)
    assert not report.axes[0].limits.accepts(outside)
    arrays = feed(build(inside))
    np.testing.assert_allclose(runtime(fixed, arrays)[0], run(build(inside), arrays)[0], atol=1e-5)
    with pytest.raises(Exception, match="onnxfix requires"):
        runtime(fixed, feed(build(outside)))
