"""The result works in the tools that come before and after onnxfix."""

import hashlib
import os
from pathlib import Path

import onnx
import pytest
from onnxscript import optimizer

import onnxfix
from tests.helpers import assert_answers, codes, dims, feed, graph, refusal, run, weights

OPTIMISERS = {
    "onnxslim": lambda model: pytest.importorskip("onnxslim").slim(model),
    "onnxsim": lambda model: pytest.importorskip("onnxsim").simplify(model)[0],
    "onnxscript": optimizer.optimize,
}


@pytest.mark.parametrize("optimise", OPTIMISERS.values(), ids=OPTIMISERS)
@pytest.mark.parametrize("first", ["Relu(x)", "Reshape(x, same)"])
def test_guards_survive_an_optimiser(optimise, first):
    body = f"r = {first}  y = Conv<strides=[2,2], pads=[0,0,1,1]>(r, w)"
    model = graph([1, 3, 16, 16], body, w=weights(4, 3, 3, 3), same=[0, 0, 0, -1])
    fixed = onnxfix.repair(model, shapes={"x": ["batch", 3, "h", "w"]})
    slim, x = optimise(onnx.load_from_string(fixed.SerializeToString())), weights(2, 3, 20, 24)
    assert_answers(slim, {"x": x}, run(fixed, {"x": x}))
    for odd in (x[:, :, 1:], x[..., 1:]):
        with pytest.raises(Exception, match="Reshape"):
            run(slim, {"x": odd})


@pytest.mark.parametrize(
    ("shape", "first_axis", "sends_batches"),
    [(None, 0, True), ([1, 3, "h", "w"], 1, False), (["batch", 3, "h", "w"], "batch", True)],
)
def test_ultralytics_is_told_what_is_free(shape, first_axis, sends_batches):
    model = graph([1, 3, 32, 32], "y = Relu(x)")
    entries = {"imgsz": "[32, 32]", "batch": "1", "stride": "8", "args": "{'dynamic': False}"}
    onnx.helper.set_model_props(model, entries)
    once = onnxfix.repair(model, shapes=shape)
    for fixed in (once, onnxfix.repair(once)):
        written = {entry.key: entry.value for entry in fixed.metadata_props}
        assert [dims(v)[0] for v in (*fixed.graph.input, *fixed.graph.output)] == [first_axis] * 2
        assert (written["args"], written["imgsz"]) == (str({"dynamic": sends_batches}), "[32, 32]")


def two_layers(*files):
    """A model whose two weights lie in these files, in the working folder."""
    stored = {"a": weights(32, 32), "b": weights(32, 16)}
    model = graph([1, 32], "h = MatMul(x, a)  y = MatMul(h, b)", **stored)
    x = feed(model, batch=1)
    answer = run(model, x)
    for tensor, file in zip(model.graph.initializer, files, strict=True):
        onnx.external_data_helper.set_external_data(tensor, file)
    onnx.save(model, "model.onnx")
    return x, answer


def test_numbered_weight_files_stay_apart_for_transformers_js(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, answer = two_layers("model.onnx_data", "model.onnx_data_1")
    Path("out").mkdir()
    for _ in range(2):
        onnxfix.repair_file("model.onnx", "out/new.onnx")
        assert sorted(os.listdir("out")) == ["new.onnx", "new.onnx_data", "new.onnx_data_1"]
        assert_answers("out/new.onnx", x, answer)


@pytest.mark.parametrize("is_marked", [True, False])
def test_a_hugging_face_cache_with_shared_blobs(is_marked, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    two_layers("model.onnx_data", "model.onnx_data")
    snapshot = Path("cache/models--a--b/snapshots/0")
    snapshot.mkdir(parents=True)
    for name in ("model.onnx", "model.onnx_data"):
        digest = hashlib.sha256(name.encode()).hexdigest()
        os.renames(name, blob := tmp_path / "cache/blobs" / digest[:2] / digest)
        (snapshot / name).symlink_to(blob)
    if is_marked:
        Path("cache/blobs/.huggingface-shared-blobs").touch()
        assert not onnxfix.diagnose(snapshot / "model.onnx").faults
    else:
        with pytest.raises(onnxfix.InputError, match="leads outside"):
            onnxfix.diagnose(snapshot / "model.onnx")


def test_a_merged_decoder_is_healthy_and_keeps_the_names_of_its_axes():
    body = """y = If(cached) <else_branch = first () => (float[b,total,8] q) { q = Identity(x) },
        then_branch = step () => (float[b,total,8] p) { p = Concat<axis=1>(a, x) }>"""
    model = graph("float[b,past,8] a, float[b,seq,8] x, bool[1] cached", body, "float[b,total,8] y")
    fixed, report = onnxfix.repair_with_report(model)
    assert not report.faults and dims(fixed.graph.output[0]) == ["b", "total", 8]


def test_a_limit_on_a_sum_is_stated_as_one_and_kept_by_each_profile():
    body = "p = Slice(w, a, b, zero)  q = Add(x, p)  y = Concat<axis=1>(past, q)"
    stored = {"w": weights(128, 8), "a": [13], "b": [18], "zero": [0]}
    model = graph("float[1,5,8] x, float[1,13,8] past", body, **stored)
    shapes, ranges = {"x": {1: "seq"}, "past": {1: "past"}}, {"past": (0, 127), "seq": (1, 100)}
    fixed, report = onnxfix.repair_with_report(model, shapes=shapes, ranges=ranges, batch="none")
    assert report.joint_limits == ("past+seq <= 128",) and "past+seq <= 128" in str(report)
    assert [axis.limits.max for axis in report.axes] == [127, 127]
    assert "past+seq <= 128" in fixed.metadata_props[0].value
    for flag in report.trtexec:
        pairs = (pair.split(":") for pair in flag.partition("=")[2].split(","))
        (y,) = run(fixed, {name: weights(*map(int, shape.split("x"))) for name, shape in pairs})
    assert y.shape[1] >= 127


def test_portable_names_what_tensorrt_rejects():
    body = """r = Resize<mode="linear", antialias=1>(x, "", half)
        y = Scan<num_scan_inputs=1,
            body = b (float[?,?,?] p) => (float[?,?,?] q) { q = Neg(p) }>(r)"""
    model = graph([1, 1, 8, 8], body, half=[1, 1, 0.5, 0.5])
    report = onnxfix.repair_with_report(model, portable=True, keep_static=True)[1]
    assert sum("TensorRT" in f.message for f in report.findings if f.code == "not-portable") == 2


def test_triton_gets_no_dim_of_0(tmp_path):
    model = graph([1, 4], "y = Slice(x, one, one, one)", one=[1])
    with pytest.raises(onnxfix.InputError, match="no dim of 0"):
        onnxfix.repair(model, triton_config=tmp_path / "config.pbtxt")


def recogniser():
    """It declares its height dynamic, and works where pooling brings that down to 1."""
    body = """p = AveragePool<kernel_shape=[12,1], strides=[12,1]>(x)  f = Reshape(p, flat)
        r = Reshape(f, back)  y = Concat<axis=1>(p, r)"""
    return graph(["n", 3, "h", "w"], body, "float[n,6,1,w] y", flat=[0, 3, -1], back=[0, 3, 1, -1])


def test_a_number_in_shape_ends_the_questions_about_its_axis():
    finding = next(f for f in refusal(recogniser())[1].findings if f.code == "fixed-size")
    assert "only for h from 12 to 23 (axis 2 of 'x')" in finding.message
    fixed, report = onnxfix.repair_with_report(recogniser(), shapes={"x": [1, 3, 16, 40]})
    x = {"x": weights(1, 3, 16, 40)}
    assert_answers(fixed, x, run(recogniser(), x))
    assert not codes(report, "assumed")


def test_a_suggestion_is_a_whole_call_that_succeeds():
    body = "f = Flatten(x)  y = MatMul(f, w)"
    model, asked = graph([1, 4, 3], body, w=weights(12, 2)), {"shapes": {"x": ["batch", "seq", 3]}}
    report = refusal(model, **asked, opset=13, require="verified")[1]
    assert report.suggestion == ("--shape", "x:batch,4,3", "--opset", "13", "--require", "verified")
    assert onnxfix.repair(model, **report.keywords).opset_import[0].version == 13
    body = 'r = Resize<antialias=1, mode="linear">(x, "", by)  ' + body.replace("x", "r")
    blurred = graph([1, 4, 3], body, w=weights(12, 2), by=[1.0] * 3)
    report = refusal(blurred, **asked, opset=13)[1]
    assert not report.suggestion and str(report).splitlines()[-1].startswith("  Next step: ")
