"""A healthy model is checked without examples, even where an input sets an operator up."""

import numpy as np
import pytest

import onnxfix
from tests.helpers import assert_answers, dims, graph, refusal, run, weights

MODELS = [
    ("int64[2] s", "y = Reshape(x, s)", "float[?,?] y"),
    ("int32[5] s", "t = Cast<to=7>(s)  y = Reshape(x, t)", "float[?,?,?,?,?] y"),
    ("float[4] s", 'y = Resize<mode="cubic">(x, "", s)', "float[?,?,?,?] y"),
    ("int64[2] s", "y, z = Split<axis=-1>(x, s)", "float[?,?,?,?] y, float[?,?,?,?] z"),
    ("int64[2] s", "y = Slice(x, starts, ends, s)", "float[?,?,?,?] y"),
    ("float s", "y = OneHot(x, s, values)", "float[?,?,?,?,?] y"),
]
STORED = {"starts": [0, 1], "ends": [2, 3], "values": [0.0, 1.0]}


@pytest.mark.parametrize("batch", [1, "batch"])
@pytest.mark.parametrize(("setting", "body", "outputs"), MODELS)
def test_no_fault_is_found(setting, body, outputs, batch):
    model = graph(f"float[{batch},3,5,7] x, {setting}", body, outputs, **STORED)
    assert onnxfix.diagnose(model).outcome == "unchanged"


def test_the_repaired_model_takes_other_scales_than_those_that_were_tried():
    body = 'r = Reshape(x, shape)  y = Resize<mode="linear">(r, "", s)'
    model = graph("float[1,70] x, float[4] s", body, "float[1,2,?,?] y", shape=[1, 2, 5, 7])
    x, s = weights(3, 70), np.array([1, 1, 0.6, 3], np.float32)
    alone = [run(model, {"x": x[[row]], "s": s})[0] for row in range(3)]
    assert_answers(onnxfix.repair(model), {"x": x, "s": s}, [np.concatenate(alone)])


@pytest.mark.parametrize(
    ("setting", "body", "other"),
    [
        ("float[4] s", 'r = Resize(x, "", s)', np.float32([1, 1, 3, 3])),
        ("int64[2] s", "r = Slice(x, starts, ends, s)", np.array([1, 3])),
        ("int64[2] s", "r, rest = Split<axis=3>(x, s)", np.array([2, 5])),
    ],
)
def test_no_size_that_follows_a_setting_is_baked(setting, body, other):
    def build(batch):
        inputs, rest = f"float[{batch},3,5,7] x, {setting}", "y = Reshape(r, flat)"
        return graph(inputs, f"{body}  {rest}", f"float[{batch},?] y", flat=[batch, -1], **STORED)

    fixed, arrays = onnxfix.repair(build(2)), {"x": weights(3, 3, 5, 7), "s": other}
    assert_answers(fixed, arrays, run(build(3), arrays))
    assert dims(fixed.graph.output[0]) == ["batch", 0]


def test_the_axes_that_a_setting_leaves_alone_keep_their_sizes():
    body = 's = Concat<axis=0>(ones, ratio, ratio)  y = Resize(x, "", s)'
    model = graph("float[batch,3,8,8] x, float[1] ratio", body, "float[?,?,?,?] y", ones=[1.0, 1.0])
    assert onnxfix.diagnose(model).outputs["y"] == ("batch", 3, None, None)


def test_a_target_that_later_nodes_decide_still_needs_an_example():
    body = "r = Reshape(x, s)  y = MatMul(r, w)"
    model = graph("float[4,6] x, int64[2] s", body, "float[?,2] y", w=weights(8, 2))
    assert "--inputs" in refusal(model)[0].advice
    example = {"x": weights(4, 6), "s": np.array([3, 8])}
    assert onnxfix.diagnose(model, inputs=example).outcome == "unchanged"


def test_the_scales_of_an_example_reach_every_run_in_their_order():
    model = graph("float[1,3,5,7] x, float[4] s", 'y = Resize(x, "", s)', "float[1,3,?,?] y")
    scales, seen = np.float32([1, 1, 3, 2]), []

    def reference(arrays):
        seen.append(np.argsort(np.abs(arrays["s"]), kind="stable").tolist())
        rows = [run(model, arrays | {"x": x[None]})[0] for x in arrays["x"]]
        return np.concatenate(rows)

    onnxfix.repair(model, inputs={"x": weights(1, 3, 5, 7), "s": scales}, reference=reference)
    assert len(seen) > 2 and all(order == [0, 1, 3, 2] for order in seen)
