"""Adaptive pools that torch.export writes as a GatherND, where the cells do not divide the map."""

import numpy as np
import pytest

import onnxfix
from tests.helpers import assert_answers, codes, graph, refusal, weights

FREE = {"shapes": {"x": ["batch", 2, "height", "width"]}}


def adaptive(x, cells):
    spans = [
        [slice(k * length // cells, -(-(k + 1) * length // cells)) for k in range(cells)]
        for length in x.shape[2:]
    ]
    means = [[x[..., rows, columns].mean((2, 3)) for columns in spans[1]] for rows in spans[0]]
    return np.transpose(means, (2, 3, 0, 1))


def gathered(starts=(0, 1, 2), more="y = Identity(m)", **stored):
    at = np.add.outer(starts, [0, 1])
    pairs = np.stack(np.broadcast_arrays(at[:, :, None, None], at), -1)
    body = f"""t = Transpose<perm=[2,3,0,1]>(x)  g = GatherND(t, at)
        c = Transpose<perm=[4,5,0,1,2,3]>(g)  m = ReduceMean<keepdims=0>(c, inside)  {more}"""
    return graph([1, 2, 4, 4], body, at=pairs, inside=[3, 5], **stored)


@pytest.mark.parametrize("shape", [(3, 2, 7, 5), (1, 2, 2, 9), (2, 2, 6, 3)])
def test_the_pool_keeps_its_cells_at_any_size(shape):
    x = weights(*shape)
    assert_answers(onnxfix.repair(gathered(), **FREE), {"x": x}, [adaptive(x, 3)])


def test_a_pool_that_divides_the_same_map_is_adaptive_too():
    more = """p = AveragePool<kernel_shape=[2,2], strides=[2,2]>(x)  u = Resize(p, "", "", to)
        v = Resize(m, "", "", to)  y = Concat<axis=1>(x, u, v)"""
    fixed, x = onnxfix.repair(gathered(more=more, to=[1, 2, 4, 4]), **FREE), weights(1, 2, 3, 3)
    halves = adaptive(x, 2)[..., [0, 0, 1], :][..., [0, 0, 1]]
    assert_answers(fixed, {"x": x}, [np.concatenate([x, halves, x], 1)])


def test_other_indices_are_no_pool_and_a_fixed_map_keeps_its_nodes():
    assert "gathered-pool" not in codes(onnxfix.diagnose(gathered((0, 2, 2)), **FREE), "found")
    assert "gathered-pool" not in codes(onnxfix.repair_with_report(gathered())[1])


def test_a_pyramid_that_is_flattened_is_asked_about_and_then_keeps_its_length():
    more = """p = AveragePool<kernel_shape=[2,2], strides=[2,2]>(x)  u = Reshape(p, eight)
        v = Reshape(m, eighteen)  y = Concat<axis=1>(u, v)"""
    model, x = gathered(more=more, eight=[1, 8], eighteen=[1, 18]), weights(1, 2, 7, 9)
    assert refusal(model, **FREE)[0].code == "adaptive-pool"
    fixed = onnxfix.repair(model, **FREE, assume={"adaptive-pool": "adaptive"})
    assert_answers(fixed, {"x": x}, [np.hstack([adaptive(x, n).reshape(1, -1) for n in (2, 3)])])
