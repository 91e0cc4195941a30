"""Traced sizes that are held in attributes, scales, bounds, tables and defaults."""

import numpy as np
import onnx
import pytest

import onnxfix
from tests.helpers import (
    assert_answers,
    assert_repaired,
    assert_repaired_as_written,
    codes,
    dims,
    feed,
    graph,
    refusal,
    run,
    suspects,
    weights,
)
from tests.passes.sizes import held_models as models


@pytest.mark.parametrize(("build", "code"), models.FIRES)
def test_rule_fires(build, code):
    assert code in codes(assert_repaired(build)[1])


@pytest.mark.parametrize(("build", "code"), models.STAYS)
def test_rule_does_not_fire(build, code):
    assert code not in codes(assert_repaired(build)[1], "fixed", "assumed", "suspect")


def test_a_declared_deconvolution_shows_its_traced_size():
    model = models.deconvolution()
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[2].dim_param = "height"
    truth = models.deconvolution(height=14)
    assert_answers(onnxfix.repair(model), feed(truth), run(truth, feed(truth)))


def test_a_table_by_distance_serves_no_longer_input():
    fixed, _ = assert_repaired(models.relative_shift)
    with pytest.raises(Exception, match="requires seq <= 24"):
        run(fixed, feed(fixed, batch=1, seq=25))


@pytest.mark.parametrize("cut", [False, True])
def test_a_sinusoidal_table_is_extended_to_the_range(cut):
    def build(seq=12):
        return models.looked_up(seq, cut=cut)

    report = assert_repaired(build, [{"seq": 40}, {"seq": 3}], ranges={"seq": (1, 40)})[1]
    assert "short-table" in codes(report)


def test_a_learned_table_is_not_extended():
    def build(seq=12):
        return models.looked_up(seq, table=weights(32, 4))

    assert refusal(build, batch="none", ranges={"seq": (1, 40)})[0].code == "outside-limits"


def scaled_boxes(height=20, width=30):
    body = "m = ReduceMean<keepdims=0>(x, area)  y = Mul(m, corner)"
    return graph([1, 2, height, width], body, area=[2, 3], corner=[float(width), float(height)])


def test_a_constant_that_equals_the_image_size_is_suspect_until_it_is_settled():
    shapes = {"x": [1, 2, "height", "width"]}
    (suspect,) = suspects(scaled_boxes(), shapes=shapes)
    assert (suspect.code, set(suspect.axes)) == ("size-in-scalar", {"height", "width"})
    report = assert_repaired(scaled_boxes, assume={suspect.id: "width;height"})[1]
    assert codes(report, "suspect") == set()


def test_pixels_over_255_are_no_suspect_at_a_size_of_256():
    def build(seq=256):
        return graph([1, seq], "y = Div(x, peak)", peak=255.0)

    assert codes(assert_repaired(build)[1], "suspect") == set()


def test_a_cache_may_be_empty():
    def build(past=5):
        body = "p = Reshape(old, heads)  y = Concat<axis=1>(p, new)"
        return graph(f"float[1,2,{past},4] old, float[2,1,4] new", body, heads=[2, past, 4])

    fixed, _ = assert_repaired(build)
    arrays = feed(fixed, past=0)
    assert_answers(fixed, arrays, [arrays["new"]])


def split_hits(split, counts):
    body = f"on = Greater(x, zero)  hits = Compress(x, on)  {split}"
    return graph([4], body, "float[n] y", zero=0.0, counts=counts, first=0)


@pytest.mark.parametrize(
    "split",
    ["y = Split(hits, counts)", "s = SplitToSequence(hits, counts) y = SequenceAt(s, first)"],
)
def test_a_split_by_the_traced_count_takes_any_count(split):
    fixed, report = onnxfix.repair_with_report(split_hits(split, [2]), keep_static=True)
    assert "split-by-count" in codes(report)
    assert_answers(fixed, {"x": np.float32([1, -1, 2, 3])}, [np.float32([1, 2, 3])])


def test_a_split_into_several_traced_counts_is_never_passed():
    model = split_hits("y, rest = Split(hits, counts)", [1, 1])
    findings = onnxfix.diagnose(model, keep_static=True).findings
    assert any(f.status in ("suspect", "refused") and "Split" in f.node for f in findings)


@pytest.mark.parametrize("per_position", [False, True])
def test_a_norm_is_spatial_if_its_statistics_are(per_position):
    shape = (3, 5) if per_position else (3,)
    stats = {name: weights(*shape, seed=k) ** 2 for k, name in enumerate("gbmv")}
    body = "y = BatchNormalization<spatial=0>(x, g, b, m, v)"
    model = graph([2, 3, 5], body, "float[2,3,5] y", 8, **stats)
    fixed, report = onnxfix.repair_with_report(model, keep_static=True)
    g, b, m, v = (array.reshape(3, -1) for array in stats.values())
    x = weights(2, 3, 5)
    assert ("non-spatial-norm" in codes(report)) != per_position
    assert_answers(fixed, {"x": x}, [(x - m) / np.sqrt(v + 1e-5) * g + b])


def test_a_default_is_honoured_or_is_an_input_no_more():
    model = graph([1, 6], "r = Reshape(x, to)  y = Mul(r, gain)", to=[1, 2, 3], gain=[2.0])
    for tensor in model.graph.initializer:
        listed = onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        model.graph.input.append(listed)
    fixed, report = onnxfix.repair_with_report(model)
    assert [value.name for value in fixed.graph.input] == ["x", "gain"]
    assert [f.message[:4] for f in report.findings if f.code == "dropped-default"] == ["'to'"]
    x = weights(3, 6)
    assert_answers(fixed, {"x": x, "gain": np.float32([5])}, [5 * x.reshape(3, 2, 3)])
    with pytest.raises(onnxfix.InputError, match="stored value"):
        onnxfix.repair(model, shapes={"gain": ["n"]})


def test_declared_axes_that_are_pinned_to_what_the_graph_needs_are_numbers():
    body = "j = Concat<axis=1>(a, b)  y = MatMul(j, w)"
    model = graph("float[n,p] a, float[n,q] b", body, "float[n,2] y", w=weights(8, 2))
    fixed, report = onnxfix.repair_with_report(model, shapes={"a": {1: 5}, "b": {1: 3}})
    assert (report.outcome, dims(fixed.graph.input[0])) == ("repaired", ["n", 5])
    assert_answers(fixed, feed(fixed, n=4), run(model, feed(fixed, n=4)))


def test_pins_that_only_keep_a_product_are_repaired():
    body = "v = Reshape(x, image)  y = ReduceMax(v, one)"
    model = graph(["h", "w"], body, "float[p,1] y", image=[4, 6], one=[1])
    fixed = onnxfix.repair(model, shapes={"x": [6, 4]}, traced={"h": 4, "w": 6}, batch="none")
    x = weights(6, 4)
    assert_answers(fixed, {"x": x}, [x.max(1, keepdims=True)])


def test_an_odd_output_shape_with_same_padding_comes_from_half_of_it_rounded_up():
    def build(seq, length):
        body = (
            f'y = ConvTranspose<strides=[2], auto_pad="SAME_UPPER", output_shape=[{length}]>(x, w)'
        )
        return graph([1, 2, seq], body, "float[1,2,n] y", w=weights(2, 2, 3))

    fixed, truth = onnxfix.repair(build("seq", 15)), build(11, 21)
    assert_answers(fixed, feed(truth), run(truth, feed(truth)))


def test_a_deconvolution_that_restores_a_length_takes_only_its_remainder():
    fixed, _ = assert_repaired(models.deconvolution)
    with pytest.raises(Exception, match="onnxfix requires"):
        run(fixed, feed(fixed, batch=1, height=9, width=8))


def test_a_gain_after_a_softmax_is_left_as_it_is():
    assert "size-in-scalar" not in codes(assert_repaired_as_written(models.gain_after_attention)[1])


def test_a_divisor_that_equals_the_volume_of_the_input_is_suspect():
    model = graph([1, 3, 16, 20], "y = Div(x, n)", n=960.0)
    (suspect,) = suspects(model, shapes={"x": [1, 3, "height", "width"]})
    assert suspect.code == "size-in-scalar"


def test_an_answer_that_fits_two_readings_verifies_neither():
    def build(seq=4):
        body = "a, b = Split<axis=1>(x, parts)  t = Relu(a)  y = Concat<axis=1>(t, b)"
        return graph([1, seq], body, parts=[2, seq - 2])

    x = np.abs(weights(1, 9))
    options = {"shapes": {"x": [1, "seq"]}, "inputs": {"x": x}, "expect": {"y": x}}
    (axis,) = onnxfix.repair_with_report(build(), **options)[1].axes
    assert axis.evidence == "inferred" and "also fit" in axis.reason


def test_a_doubled_grid_that_is_then_tiled_is_not_taken_to_follow_the_image():
    assert "frozen-scale" not in codes(refusal(models.tiled_grid)[1], "found", "assumed")


def test_a_gain_after_a_mean_is_asked_about_and_the_mean_repaired():
    assert "size-in-scalar" in codes(assert_repaired_as_written(models.mean_with_a_gain)[1])
