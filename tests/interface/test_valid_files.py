"""Every way of storing a model goes through the command, and the result runs."""

import os
import shutil
from pathlib import Path

import onnx
import pytest

import onnxfix
from tests.helpers import assert_answers, graph, needs_recent, weights
from tests.interface.models import W, assert_dense, dense, files, save_external


@pytest.mark.parametrize(
    ("source", "destination"),
    [("in.textproto", "out.onnx"), ("in.json", "out.onnxtxt"), ("in.onnxtxt", "out.json")],
)
@pytest.mark.filterwarnings("ignore:The onnxtxt format is experimental")
@needs_recent
def test_text_formats(command, source, destination):
    onnx.save(dense(), source)
    assert command(source, destination).status == 0
    assert_dense(onnx.load(destination))


@pytest.mark.parametrize("one_file", [True, False])
def test_a_result_with_external_data_works_from_another_folder(command, one_file):
    body = "f = Reshape(x, flat)  h = MatMul(f, w)  y = MatMul(h, v)"
    v, x = weights(32, 16), weights(5, 3, 4)
    model = graph([1, 3, 4], body, flat=[1, 12], w=W, v=v)
    save_external(model, "source/in.onnx", all_tensors_to_one_file=one_file, size_threshold=0)
    os.mkdir("result")
    assert command("source/in.onnx", "result/out.onnx").status == 0
    shutil.rmtree("source")
    os.rename("result", "moved")
    assert sorted(files()) == ["moved/out.onnx", "moved/out.onnx.data"]
    assert_answers("moved/out.onnx", {"x": x}, [x.reshape(5, 12) @ W @ v])


@pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")
@pytest.mark.parametrize("destination", ["out.onnx", "cache/snapshots/main/model.onnx"])
def test_a_hugging_face_cache(command, destination):
    save_external(dense(), "cache/snapshots/main/model.onnx", location="model.onnx_data")
    os.mkdir("cache/blobs")
    for name, blob in (("model.onnx", "1a2b"), ("model.onnx_data", "3c4d")):
        os.rename(f"cache/snapshots/main/{name}", f"cache/blobs/{blob}")
        os.symlink(f"../../blobs/{blob}", f"cache/snapshots/main/{name}")
    blobs = {name: data for name, data in files().items() if "blobs" in name}
    assert command("cache/snapshots/main/model.onnx", destination).status == 0
    assert blobs.items() <= files().items()
    assert_dense(onnxfix.repair(destination))
    assert_dense(destination)


@pytest.mark.parametrize("save", [onnx.save, save_external], ids=["inline", "external"])
def test_in_equal_to_out(command, save):
    save(dense(), "model.onnx")
    names = files().keys()
    assert command("model.onnx", "./model.onnx").status == 0
    assert files().keys() == names
    assert_dense("model.onnx")


def test_a_path_with_external_data_gives_a_whole_proto():
    save_external(dense(), "source/in.onnx")
    fixed = onnxfix.repair(Path("source/in.onnx"))
    shutil.rmtree("source")
    assert_dense(fixed)


def test_an_ir_version_that_is_too_new_is_lowered(command):
    model = dense()
    model.ir_version = 60
    result = command(model, "out.onnx")
    assert result.status == 0
    assert "ir-version" in result.out
    assert_dense("out.onnx")
