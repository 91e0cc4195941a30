"""With no `--shape`, an example frees the axes along which it differs from the model."""

import numpy as np
import pytest

import onnxfix
from tests.helpers import assert_answers, feed, graph, refusal, run, weights


def pooled(batch=1, height=8, width=8):
    body = "p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)  y = Reshape(p, to)"
    return graph([batch, 3, height, width], body, to=[batch, 3, height // 2 * (width // 2)])


@pytest.mark.parametrize("save", [np.save, np.savez, None])
def test_an_unnamed_array_is_enough(save, tmp_path):
    example = x = weights(2, 3, 12, 12)
    if save:
        save(tmp_path / "x", x)
        (example,) = tmp_path.iterdir()
    fixed, report = onnxfix.repair_with_report(pooled(), inputs=example)
    assert report.inputs == {"x": ("batch", 3, "height", "width")}
    assert_answers(fixed, {"x": x}, run(pooled(2, 12, 12), {"x": x}))


def test_only_what_differs_is_freed_besides_the_batch():
    report = onnxfix.repair_with_report(pooled(), inputs=weights(1, 3, 8, 20))[1]
    assert report.inputs == {"x": ("batch", 3, 8, "width")}


def test_inputs_that_differ_alike_share_an_axis():
    def build(seq=12, other=12):
        body = "m = Mul(a, b)  y = Concat<axis=1>(m, c)"
        return graph(f"float[1,{seq}] a, float[1,{seq}] b, float[1,{other}] c", body)

    report = onnxfix.repair_with_report(build(), inputs=feed(build(7, 9)))[1]
    assert [dims[1] for dims in report.inputs.values()] == ["seq", "seq", "seq2"]
    with pytest.raises(onnxfix.InputError, match="1 unnamed arrays"):
        onnxfix.repair(build(), inputs=weights(1, 7))


def test_a_result_that_would_not_take_the_example_is_refused():
    table = graph([1, 12, 4], "y = Add(x, table)", table=weights(12, 4))
    finding = refusal(table, inputs=weights(1, 20, 4))[0]
    assert finding.code == "outside-limits" and "at most 12" in finding.message


def test_an_example_with_its_channels_last_is_an_error():
    with pytest.raises(onnxfix.InputError, match=r"is \[1, 8, 8, 3\], and the model takes"):
        onnxfix.repair(pooled(), inputs=weights(1, 8, 8, 3))
