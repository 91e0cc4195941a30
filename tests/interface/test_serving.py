"""From a repaired model to a server or a compiler."""

import json

import numpy as np
import onnx
import pytest
from google.protobuf import text_format

import onnxfix
from tests.helpers import (
    assert_answers,
    codes,
    dims,
    evidence,
    feed,
    free_shapes,
    graph,
    operators,
    refusal,
    run,
    run_in_openvino,
    weights,
)
from tests.passes.sizes import length_models, test_images


def shapes_of(model):
    return [dims(value) for value in (*model.graph.input, *model.graph.output)]


def metadata(model):
    return {entry.key: entry.value for entry in model.metadata_props}


# --batch-first


def time_major(batch="batch"):
    model = graph([5, 2, 3], "y = CumSum(x, zero)", zero=np.int64(0))
    for value in (model.graph.input[0], model.graph.output[0]):
        dim = value.type.tensor_type.shape.dim[1]
        dim.dim_param = batch
    return model


def test_time_major_inputs_and_outputs_are_turned():
    fixed, report = onnxfix.repair_with_report(time_major(), batch_first=True)
    assert shapes_of(fixed) == [["batch", 5, 3]] * 2 and report.outcome == "repaired"
    x = weights(4, 5, 3)
    assert_answers(fixed, {"x": x}, [x.cumsum(1)])


def flat_rows(batch, order, levels=1):
    body = f"t = Transpose<perm={order}>(x)  f = Reshape(t, rows)  g = Neg(f)"
    body += "  y = Concat<axis=0>(f, g)" if levels > 1 else "  y = Identity(f)"
    return graph([batch, 6, 4], body, rows=[batch * 6, 4])


@pytest.mark.parametrize("levels", [1, 2])
@pytest.mark.parametrize("order", [[0, 1, 2], [1, 0, 2]], ids=["rows", "interleaved"])
@pytest.mark.parametrize("traced", [1, 2])
def test_flattened_rows_get_an_axis(traced, order, levels):
    fixed = onnxfix.repair(flat_rows(traced, order, levels), batch_first=True)
    assert shapes_of(fixed)[1] == ["batch", 6 * levels, 4]
    x = weights(3, 6, 4)
    assert_answers(fixed, {"x": x}, [np.concatenate([x, -x][:levels], 1)])


def test_the_batch_goes_first_in_a_model_of_fixed_size():
    fixed = onnxfix.repair(flat_rows(1, [0, 1, 2]), shapes={"x": [4, 6, 4]}, batch_first=True)
    assert shapes_of(fixed) == [[4, 6, 4]] * 2


def test_a_model_that_has_the_batch_first_keeps_its_nodes():
    model = graph("float[batch,3] x", "y = Relu(x)", "float[batch,3] y")
    assert onnxfix.repair_with_report(model, batch_first=True)[1].outcome == "unchanged"


def test_an_output_that_no_row_affects_is_repeated():
    model = graph([1, 3], "y = Relu(x)  z = Identity(c)", "float y, float z", c=weights(2))
    x = weights(4, 3)
    assert_answers(
        onnxfix.repair(model, batch_first=True), {"x": x}, [x.clip(0), np.tile(weights(2), (4, 1))]
    )


@pytest.mark.parametrize(
    ("inputs", "body", "output"),
    [
        ("float[batch,3] x", "y = ReduceSum<keepdims=0>(x, zero)", "float[3] y"),
        ("float[batch,3] x, float[3] gain", "y = Mul(x, gain)", "float[batch,3] y"),
        ("float[batch,3] x", "y = Shape(x)", "int64[2] y"),
    ],
)
def test_what_has_no_batch_to_put_first_is_refused(inputs, body, output):
    assert refusal(graph(inputs, body, output, zero=[0]), batch_first=True)[0].code == "batch-first"


def test_rows_that_cannot_change_places_are_refused():
    body = "t = Transpose(x)  y = CumSum(t, one)"
    model = graph("float[batch,3] x", body, "float[3,batch] y", one=np.int64(1))
    assert refusal(model, batch_first=True)[0].code == "check-failed"


def lone_image(height=8, width=8):
    body = "u = Unsqueeze(x, zero)  c = Conv(u, k)  f = Reshape(c, flat)  y = Softmax<axis=0>(f)"
    flat = [2 * (height - 2) * (width - 2)]
    return graph([3, height, width], body, zero=[0], k=weights(2, 3, 3, 3), flat=flat)


@pytest.mark.parametrize("first", ["batch", -1, 2])
def test_a_shape_with_one_more_dim_adds_a_batch_axis(first):
    fixed, report = onnxfix.repair_with_report(lone_image(), shapes=[first, 3, "height", "width"])
    assert "no-batch-axis" in codes(report) and report.axes[0].evidence == "verified"
    x = weights(2, 3, 5, 9)
    assert_answers(fixed, {"x": x}, [np.stack([run(lone_image(5, 9), {"x": r})[0] for r in x])])


def test_one_more_dim_is_an_error_where_the_input_has_its_batch():
    with pytest.raises(onnxfix.InputError, match="takes 2 dims, not 3"):
        onnxfix.repair(graph([1, 3], "y = Relu(x)"), shapes={"x": ["batch", 3, 3]})


# --portable


def branching(test="Equal(channels, one)", batch="batch"):
    body = f"""channels = Shape<start=1, end=2>(x)  rows = Shape<end=1>(x)  flag = {test}
        y = If(flag) <then_branch = t () => (float[?,1] p) {{ p = Sin(x) }},
        else_branch = e () => (float[?,1] q) {{ q = Cos(x) }}>"""
    return graph(f"float[{batch},1] x", body, f"float[{batch},1] y", one=[1])


@pytest.mark.parametrize("options", [{"portable": True}, {"shapes": {"x": [4, 1]}}], ids=str)
def test_an_if_that_the_shapes_decide_goes(options):
    fixed, x = onnxfix.repair(branching(), **options), weights(4, 1)
    assert "If" not in operators(fixed)
    assert_answers(fixed, {"x": x}, [np.sin(x)])
    assert "If" in operators(onnxfix.repair(branching()))


def test_an_if_on_a_free_size_stays_and_is_named():
    fixed, report = onnxfix.repair_with_report(branching("Equal(rows, one)"), portable=True)
    assert "If" in operators(fixed) and "not-portable" in codes(report, "note")


@pytest.mark.parametrize(
    "body",
    [
        "y = If(on) <then_branch = t () => (float[2] p) { p = Sin(x) },"
        " else_branch = e () => (float[2] q) { q = Cos(x) }>",
        "a = Cos(x)  b = Sin(x)  s = SequenceConstruct(a, b)"
        "  i = Cast<to=7>(on)  y = SequenceAt(s, i)",
    ],
    ids=["If", "SequenceAt"],
)
def test_a_switch_with_a_default_goes_on_working(body):
    model = graph("float[2] x, bool on", body, "float[2] y", on=True)
    fixed, x = onnxfix.repair(model, portable=True, keep_static=True), weights(2)
    assert_answers(fixed, {"x": x, "on": np.array(False)}, [np.cos(x)])


SEQUENCES = {
    "built": """a = SequenceConstruct(x)  n = Neg(x)  b = SequenceInsert(a, n, first)
        c = SequenceInsert(b, x)  d = SequenceErase(c, second)
        y = ConcatFromSequence<axis=-1, new_axis=1>(d)""",
    "split": "s = SplitToSequence<axis=1>(x, three)  y = SequenceAt(s, last)",
    "rejoined": """s = SplitToSequence<axis=1, keepdims=0>(x)  n = SequenceLength(s)
        f = Cast<to=1>(n)  j = ConcatFromSequence<axis=1, new_axis=1>(s)  y = Mul(j, f)""",
}


@pytest.mark.parametrize("name", SEQUENCES)
def test_a_sequence_of_fixed_length_becomes_tensors(name):
    numbers = {"first": 0, "second": 1, "last": -1, "three": 3}
    output = "float[?,?,?] y" if name == "built" else "float[?,?] y"
    model = graph("float[batch,4] x", SEQUENCES[name], output, **numbers)
    fixed, x = onnxfix.repair(model, portable=True), {"x": weights(3, 4)}
    assert not [op for op in operators(fixed) if "Sequence" in op]
    assert_answers(fixed, x, run(model, x))


def test_a_sequence_as_long_as_the_batch_stays():
    body = "s = SplitToSequence(x)  y = ConcatFromSequence<axis=0>(s)"
    fixed = onnxfix.repair(graph("float[batch,4] x", body, "float[?,4] y"), portable=True)
    assert "SplitToSequence" in operators(fixed)


def classifier():
    body = 's = Softmax(x)  y = ai.onnx.ml.ZipMap<classlabels_strings=["z","a","m"]>(s)'
    return graph("float[1,3] x", body, "seq(map(string, float[])) y")


def test_class_maps_become_scores_with_their_labels_in_the_metadata():
    fixed, x = onnxfix.repair(classifier(), portable=True, batch_first=True), weights(4, 3)
    assert shapes_of(fixed)[1] == ["batch", 3]
    assert json.loads(metadata(fixed)["onnxfix.labels.y"]) == ["z", "a", "m"]
    assert_answers(fixed, {"x": x}, [np.exp(x) / np.exp(x).sum(1, keepdims=True)])
    onnx.checker.check_model(fixed, full_check=True)


# Triton


def triton():
    return pytest.importorskip("tritonclient.grpc.model_config_pb2")


def configured(folder, model, **options):
    onnxfix.repair(model, triton_config=folder / "config.pbtxt", **options)
    return text_format.Parse((folder / "config.pbtxt").read_text("utf-8"), triton().ModelConfig())


def test_triton_batches_a_model_with_independent_rows(tmp_path):
    model = graph(
        [1, 12, 4],
        "m = ReduceMax<keepdims=0>(x, one)  y = ArgMax<axis=1, keepdims=0>(m)",
        "int64 y",
        one=[1],
    )
    model.graph.input[0].name = model.graph.node[0].input[0] = name = 'a "b":0\\é'
    shapes, ranges = {name: ["batch", "seq", 4]}, {"batch": (1, 32)}
    config = configured(tmp_path, model, shapes=shapes, ranges=ranges)
    (x,), (y,) = config.input, config.output
    assert (config.backend, config.max_batch_size) == ("onnxruntime", 32)
    assert config.HasField("dynamic_batching")
    assert (x.name, x.data_type, x.dims) == (name, triton().TYPE_FP32, [-1, 4])
    assert (y.data_type, y.dims, y.HasField("reshape"), y.reshape.shape) == (
        triton().TYPE_INT64,
        [1],
        True,
        [],
    )


@pytest.mark.parametrize(
    "body",
    [
        "m = ReduceMax(x)  y = Sub(x, m)",
        "q, s, z = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, s, z)",
    ],
)
def test_triton_never_mixes_requests_whose_rows_are_coupled(tmp_path, body):
    model = graph([2, 3], body)
    config = configured(
        tmp_path, model, shapes={"x": ["batch", 3]}, assume={"shared-scale": "shared"}
    )
    assert (config.max_batch_size, config.input[0].dims) == (0, [-1, 3])
    assert not config.HasField("dynamic_batching")


def test_the_largest_batch_fits_the_field_that_triton_has_for_it(tmp_path):
    config = configured(tmp_path, graph([1, 3], "y = Relu(x)"), ranges={"batch": (1, 2**40)})
    assert config.max_batch_size == 2**31 - 1


def test_triton_batches_only_along_the_first_axis(tmp_path):
    assert configured(tmp_path, time_major()).max_batch_size == 0
    assert configured(tmp_path, time_major(), batch_first=True).max_batch_size == 8
    fixed = configured(tmp_path, flat_rows(1, [0, 1, 2]), shapes={"x": [4, 6, 4]})
    assert (fixed.max_batch_size, fixed.input[0].dims) == (0, [4, 6, 4])


def test_a_model_that_triton_cannot_take_leaves_no_file(tmp_path):
    onnx.save(classifier(), source := tmp_path / "in.onnx")
    with pytest.raises(onnxfix.InputError, match="--portable"):
        onnxfix.repair_file(source, tmp_path / "out.onnx", triton_config=tmp_path / "c.pbtxt")
    with pytest.raises(onnxfix.InputError, match="would overwrite"):
        onnxfix.repair_file(source, tmp_path / "out.onnx", triton_config=source)
    assert [path.name for path in tmp_path.iterdir()] == ["in.onnx"]


# TensorRT


def test_the_profile_lies_inside_the_limits():
    shapes = {"x": ["batch", 3, "height", "width"]}
    ranges = {"batch": (1, 4), "height": (14, 70)}
    fixed, report = onnxfix.repair_with_report(test_images.swin(), shapes=shapes, ranges=ranges)
    assert report.trtexec == (
        "--minShapes=x:1x3x16x32",
        "--optShapes=x:1x3x32x32",
        "--maxShapes=x:4x3x64x32",
    )
    assert " ".join(report.trtexec) in str(report)
    recorded = json.loads(metadata(fixed)["onnxfix"])["axes"]
    assert [axis.get("range") for axis in recorded] == [[1, 4], [14, 70], None]
    assert onnxfix.Report.from_json(report.to_json()) == report


def test_there_is_no_profile_without_a_range():
    assert not onnxfix.repair_with_report(graph([1, 3], "y = Relu(x)"))[1].trtexec


# Metadata, opsets and names


def test_entries_that_hold_a_size_are_updated_or_noted():
    model = graph([1, 3, 32, 32], "y = Relu(x)")
    entries = {
        "imgsz": "[32, 32]",
        "batch": "1",
        "stride": "8",
        "args": "{'batch': 1, 'nms': False}",
    }
    onnx.helper.set_model_props(model, entries | {"crop": "32", "version": "8.32.1"})
    fixed, report = onnxfix.repair_with_report(model, shapes={"x": [4, 3, 48, 64]})
    updated = {"imgsz": "[48, 64]", "batch": "4", "args": "{'batch': 4, 'nms': False}"}
    assert metadata(fixed).items() >= (entries | updated | {"crop": "32"}).items()
    noted = [f.message for f in report.findings if f.code == "metadata" and f.advice]
    assert len(noted) == 1 and "'crop'" in noted[0]


def test_outputs_get_the_simplest_names_that_the_limits_allow():
    body = """c = Conv<strides=[2], pads=[1,1]>(x, k)  y = Conv<strides=[2], pads=[1,1]>(c, k)
        u = Resize(y, , four)  z = Add(u, x)"""
    model = graph([1, 1, 16], body, "float y, float z", k=weights(1, 1, 3), four=[1.0, 1, 4])
    assert dims(onnxfix.repair(model, shapes=[1, 1, "seq"]).graph.output[0])[2] == "seq//4"
    del model.graph.output[1], model.graph.node[2:]
    assert dims(onnxfix.repair(model, shapes=[1, 1, "seq"]).graph.output[0])[2] == "(seq+3)//4"


def test_changed_nodes_say_what_was_done():
    fixed = onnxfix.repair(length_models.tokens_and_back(), shapes=[1, 2, "height", "width"])
    described = [node for node in fixed.graph.node if node.doc_string]
    assert len(described) == 2
    assert "baked-reshape" in described[0].doc_string and "height*width" in described[0].doc_string


# OpenVINO


@pytest.mark.parametrize(
    ("build", "assume"),
    [
        (length_models.causal_mask, {}),
        (length_models.sinusoids, {}),
        (length_models.pool_over_the_map, {}),
        (length_models.mean_by_division, {}),
        (test_images.swin, {}),
        (test_images.detector, {}),
        (test_images.same, {"same-padding": "same"}),
        (test_images.vit, {"position-grid": "bicubic"}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_results_run_in_openvino(build, assume):
    shapes = free_shapes(build)
    fixed, report = onnxfix.repair_with_report(build(), shapes=shapes, assume=assume)
    sizes = {"batch": 3, "seq": 7, "height": 24, "width": 48}
    truth = build(**{name: sizes[name] for name in evidence(report)})
    got = run_in_openvino(fixed, feed(truth))
    np.testing.assert_allclose(got[0], run(truth, feed(truth))[0], rtol=1e-3, atol=1e-3)
