"""A recurrent state goes out as it comes in."""

import numpy as np
import pytest

import onnxfix
from tests.helpers import dims, graph, run, weights

INPUTS = ["float[1,5,6] x, float[1,1,8] h", "float[1,1,8] h, float[1,5,6] x"]
WAYS_IN = [
    "first = Identity(h)",
    "first = Slice(h, zero, one, zero)",
    "g = Gather(h, nought)  first = Unsqueeze(g, zero)",
    "first = Reshape(h, state)",
    "first = Mul(h, gain)",
]


def gru(way_in, inputs=INPUTS[0]):
    body = f"""t = Transpose<perm=[1,0,2]>(x)  {way_in}
        all, last = GRU<hidden_size=8>(t, w, r, , , first)  y = Concat<axis=0>(last)"""
    numbers = {"zero": [0], "one": [1], "nought": 0, "state": [1, 1, 8], "gain": 0.5}
    return graph(inputs, body, w=weights(1, 24, 6), r=weights(1, 24, 8), **numbers)


@pytest.mark.parametrize("inputs", INPUTS)
@pytest.mark.parametrize("way_in", WAYS_IN)
def test_a_state_has_the_batch_where_the_operator_wants_it(way_in, inputs):
    fixed = onnxfix.repair(gru(way_in, inputs))
    shapes = {value.name: dims(value) for value in (*fixed.graph.input, *fixed.graph.output)}
    assert shapes == {"x": ["batch", 5, 6], "h": [1, "batch", 8], "y": [1, "batch", 8]}


def test_a_state_that_is_asked_for_batch_first_returns_so():
    model, x, h = gru(WAYS_IN[1]), weights(3, 5, 6), weights(3, 1, 8)
    fixed = onnxfix.repair(model, shapes={"x": {0: "batch"}, "h": {0: "batch"}})
    alone = [run(model, {"x": x[[row]], "h": h[[row]]})[0] for row in range(3)]
    np.testing.assert_allclose(run(fixed, {"x": x, "h": h})[0], np.concatenate(alone), atol=1e-5)
