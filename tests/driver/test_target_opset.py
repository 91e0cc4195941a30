"""`--opset` and `--ir-version`: the result in another opset answers as the model does."""

import numpy as np
import onnx
import pytest

import onnxfix
from tests.helpers import (
    assert_answers,
    feed,
    graph,
    needs_recent,
    operators,
    refusal,
    run,
    weights,
)


def opsets(model):
    return {entry.domain: entry.version for entry in model.opset_import}


@pytest.mark.parametrize(
    ("body", "opset"),
    [
        ("y = Gelu(x)", 11),
        ("y = HardSwish(x)", 13),
        ("y = LayerNormalization<axis=1>(x, gain, gain)", 9),
        ("a, b, y = Split<axis=2, num_outputs=3>(x)", 13),
        ("y = Softmax<axis=1>(x)", 12),
        ("y = LogSoftmax(x)", 11),
        ("y = ReduceMean(x, one)", 12),
        ("y = Trilu<upper=0>(x, unit)", 13),
        ("s = Shape<start=1>(x)  f = Concat<axis=0>(rest, s)  y = Reshape<allowzero=1>(x, f)", 11),
        ('y = Resize<mode="linear">(x, "", twice)', 11),
        ("u = Unsqueeze(x, three)  y = DFT(u)", 17),
        ("y = Relu(x)", 21),
    ],
)
@needs_recent
def test_a_node_is_written_for_the_opset(body, opset):
    stored = {"gain": weights(4, 8), "one": [1], "three": [3], "unit": 1, "rest": [-1]}
    model = graph(["batch", 4, 8], body, "float[?] y", opset=20, twice=[1.0, 1.0, 2.0], **stored)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    fixed, x = onnxfix.repair(model, opset=opset), feed(model, batch=3)
    assert opsets(fixed) == {"": opset}
    onnx.checker.check_model(fixed, full_check=True)
    assert_answers(fixed, x, run(model, x))


def test_a_layer_norm_keeps_its_digits_far_from_zero():
    model = graph([2, 8], "y = LayerNormalization(x, gain)", gain=np.ones(8))
    x = weights(2, 8) + np.float32(1000)
    centred = x - x.mean(1, np.float64, keepdims=True)
    want = centred / centred.std(1, keepdims=True)
    assert_answers(onnxfix.repair(model, opset=13), {"x": x}, [want], 1e-3)


def test_what_the_repair_adds_is_lowered_too():
    model = graph([1, 12], "m = ReduceSum(x, one)  y = Reshape(m, one)", one=[1])
    fixed = onnxfix.repair(model, shapes={"x": ["batch", "seq"]}, opset=11)
    assert opsets(fixed) == {"": 11} and run(fixed, {"x": weights(3, 5)})[0].shape == (3,)


@pytest.mark.parametrize(
    ("body", "opset"),
    [('y = Resize<antialias=1, mode="linear">(x, "", half)', 17), ('y = Resize(x, "", half)', 10)],
)
def test_a_node_with_no_older_form_is_refused(body, opset):
    finding = refusal(graph([1, 1, 8, 8], body, half=[1, 1, 0.5, 0.5]), opset=opset)[0]
    assert finding.node == "Resize->y" and "higher --opset" in finding.advice


@pytest.mark.parametrize(("version", "opset"), [(10, 21), (9, 19), (8, 15), (7, 12)])
def test_an_ir_version_gets_the_opsets_that_all_its_runtimes_take(version, opset):
    model = graph([1, 3], "g = Gelu(x)  y = ai.onnx.ml.Normalizer(g)", opset=21)
    fixed = onnxfix.repair(model, ir_version=version)
    assert (fixed.ir_version, opsets(fixed)) == (version, {"": opset, "ai.onnx.ml": 1})
    assert_answers(fixed, feed(model), run(model, feed(model)))


def test_the_opset_may_be_any_of_its_ir_version():
    model = graph([1, 3], "y = Relu(x)", opset=21)
    assert opsets(onnxfix.repair(model, ir_version=8, opset=17)) == {"": 17}
    with pytest.raises(onnxfix.InputError, match="opset goes up to 18 with IR version 8"):
        onnxfix.repair(model, ir_version=8, opset=19)


@needs_recent
def test_an_operator_that_is_newer_than_the_runtime_is_written_out():
    model = graph([2, 4], "y = GeGLU(x, x)", "float[2,4] y", opset=29)
    plain = graph([2, 4], "g = Gelu(x)  y = Mul(g, x)", opset=20)
    assert_answers(onnxfix.repair(model), feed(plain), run(plain, feed(plain)))


def test_an_attribute_value_of_a_later_opset_is_refused():
    def padded(mode):
        return graph([1, 4], f'y = Pad<mode="{mode}">(x, pads)', pads=[0, 1, 0, 1], opset=19)

    assert refusal(padded("wrap"), opset=18)[0].code == "old-opset"
    assert opsets(onnxfix.repair(padded("edge"), opset=18)) == {"": 18}


@needs_recent
def test_an_rms_norm_is_written_for_an_opset_whose_mean_takes_no_axes():
    model = graph([2, 3, 8], "y = RMSNormalization(x, g)", g=weights(8), opset=23)
    fixed = onnxfix.repair(model, opset=17)
    assert opsets(fixed) == {"": 17}
    assert_answers(fixed, feed(model), run(model, feed(model)))


OLD_SCALES = [[1, 1, 0.6, 0.6], [1, 1, 1.7, 0.6], [1, 1, 1.7, 2.0]]


def old_resize(scales):
    return graph([1, 2, 7, 7], 'y = Resize<mode="nearest">(x, s)', opset=10, s=scales)


@pytest.mark.parametrize("scales", OLD_SCALES)
def test_a_nearest_resize_of_opset_10_keeps_its_pixels(scales):
    model = old_resize(scales)
    fixed = onnxfix.repair(model, opset=18, keep_static=True)
    assert_answers(fixed, feed(model), run(model, feed(model)))
    assert operators(fixed).count("Resize") == 1 + (min(scales) < 1 < max(scales))


@pytest.mark.parametrize("scales", OLD_SCALES)
def test_so_does_one_whose_file_was_only_relabelled(scales):
    model, relabelled = old_resize(scales), old_resize(scales)
    relabelled.opset_import[0].version = 13
    fixed = onnxfix.repair(relabelled, keep_static=True)
    assert_answers(fixed, feed(model), run(model, feed(model)))


@pytest.mark.parametrize(("opset", "is_kept"), [(20, True), (21, False)])
def test_a_group_norm_keeps_its_scale_for_each_group(opset, is_kept):
    body = "y = GroupNormalization<num_groups=2>(x, s, b)"
    model = graph([1, 4, 7], body, s=[1.0, 2.0], b=[0.5, 0.1])
    fixed = onnxfix.repair(model, opset=opset, keep_static=True)
    assert_answers(fixed, feed(model), run(model, feed(model)))
    assert ("GroupNormalization" in operators(fixed)) == is_kept


def test_a_nearest_resize_of_opset_10_keeps_its_pixels_at_any_scales():
    model = graph("float[1,2,7,9] x, float[4] s", "y = Resize(x, s)", "float[1,2,?,?] y", opset=10)
    fixed = onnxfix.repair(model, opset=13, keep_static=True)
    for scales in OLD_SCALES:
        arrays = {"x": weights(1, 2, 7, 9), "s": np.float32(scales)}
        assert_answers(fixed, arrays, run(model, arrays))


def test_an_upsample_stays_one_node():
    model = graph("float[1,2,7,9] x, float[4] s", "y = Upsample(x, s)", "float[1,2,?,?] y", opset=9)
    assert operators(onnxfix.repair(model, opset=13, keep_static=True)).count("Resize") == 1
