"""A graph network takes any number of nodes and edges."""

import numpy as np

import onnxfix
from tests.helpers import assert_answers, graph, run, weights

SHAPES = {"x": ["nodes"], "edges": [2, "count"]}


def network(nodes=14, count=40, source="Gather(x, from)"):
    body = f"""all = Concat<axis=1>(edges, loops)  from = Gather(all, zero)  to = Gather(all, one)
        sent = {source}  sums = ScatterElements<reduction="add">(empty, to, sent)  y = Tanh(sums)"""
    stored = {"loops": np.tile(np.arange(nodes), (2, 1)), "empty": np.zeros(nodes)}
    inputs = f"float[{nodes}] x, int64[2,{count}] edges"
    return graph(inputs, body, f"float[{nodes}] y", zero=0, one=1, **stored)


def test_self_loops_and_sums_follow_the_nodes():
    fixed = onnxfix.repair(network(), shapes=SHAPES)
    for nodes in (5, 23):
        arrays = {"x": weights(nodes), "edges": np.random.default_rng(0).integers(0, nodes, (2, 9))}
        assert_answers(fixed, arrays, run(network(nodes, 9), arrays))


def test_bins_that_only_happen_to_number_as_many_as_an_axis_are_not_assumed_to_follow_it():
    report = onnxfix.diagnose(network(source="Cast<to=1>(from)"), shapes=SHAPES, batch="none")
    assert not any(f.status == "assumed" for f in report.findings)
