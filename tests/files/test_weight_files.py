"""No file is lost or mixed up when a model and its weights are written."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxfix
from onnxfix._files import Document
from tests.helpers import graph, run, weights

X = {"x": weights(1, 3, 32)}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def export(name, seed=0, seq=3, location=None):
    body = "p = MatMul(x, w)  y = Reshape(p, s)"
    model = graph([1, seq, 32], body, w=weights(32, 32, seed=seed), s=[1, seq, 4, 8])
    onnx.save(model, name, save_as_external_data=True, location=location or f"{name}.data")
    return name


def answers_alike(first, second):
    return np.allclose(run(onnx.load(first), X)[0], run(onnx.load(second), X)[0], atol=1e-5)


def names(pattern="*"):
    return sorted(path.name for path in Path().glob(pattern))


def test_a_repair_from_another_export_leaves_the_weights_of_the_first():
    export("static.onnx", location="model.onnx.data")
    before = Path("model.onnx.data").read_bytes()
    onnxfix.repair_file("static.onnx", "model.onnx", also=[export("larger.onnx", seq=20)])
    assert Path("model.onnx.data").read_bytes() == before
    assert answers_alike("model.onnx", "static.onnx")


@pytest.mark.parametrize("keep", [os.rename, shutil.copy])
@pytest.mark.parametrize("kept", ["kept.onnx", "out.onnx.bak", "v1.pb", "out.bak"])
def test_the_weights_of_a_renamed_or_copied_result_stay(keep, kept):
    onnxfix.repair_file(export("a.onnx", 1), "out.onnx")
    keep("out.onnx", kept)
    onnxfix.repair_file(export("b.onnx", 2), "out.onnx")
    assert answers_alike(kept, "a.onnx") and answers_alike("out.onnx", "b.onnx")


def test_a_name_that_another_model_still_refers_to_is_not_filled_with_other_weights():
    onnxfix.repair_file(export("a.onnx", 1), "out.onnx")
    os.rename("out.onnx", "kept.onnx")
    os.rename("out.onnx.data", "kept.onnx.data")
    onnxfix.repair_file(export("b.onnx", 2), "out.onnx")
    assert names("out*") == ["out.onnx", "out.onnx.1.data"]


def test_a_file_that_only_has_the_name_stays():
    Path("out.onnx.data").write_text("notes")
    export("a.onnx")
    for _ in range(2):
        onnxfix.repair_file("a.onnx", "out.onnx")
    assert Path("out.onnx.data").read_text() == "notes"
    assert names("out*") == ["out.onnx", "out.onnx.1.data", "out.onnx.data"]


@pytest.mark.parametrize("suffix", [".data", "_data"])
def test_a_second_run_keeps_the_name_and_the_form_of_the_weight_file(suffix):
    for seed in (1, 2):
        onnxfix.repair_file(export(f"{seed}.onnx", seed, location=f"{seed}{suffix}"), "out.onnx")
    assert names("*out*") == ["out.onnx", f"out.onnx{suffix}"]
    assert answers_alike("out.onnx", "2.onnx")


def test_a_result_with_its_weights_inside_leaves_no_old_weight_file():
    onnxfix.repair_file(export("a.onnx"), "out.onnx")
    onnx.save(onnx.load("a.onnx"), "inline.onnx")
    onnxfix.repair_file("inline.onnx", "out.onnx")
    assert names("out*") == ["out.onnx"]


def test_at_every_step_the_output_is_the_old_model_or_the_new(monkeypatch):
    """A kill leaves the folder as it is between two calls of the system."""
    onnxfix.repair_file(export("a.onnx", 1), "out.onnx")
    export("b.onnx", 2)
    states = []

    def watched(real):
        def call(*arguments, **keywords):
            real(*arguments, **keywords)
            states.append(next(s for s in "ab" if answers_alike("out.onnx", f"{s}.onnx")))

        return call

    for name in ("replace", "rename", "unlink"):
        monkeypatch.setattr(os, name, watched(getattr(os, name)))
    onnxfix.repair_file("b.onnx", "out.onnx")
    assert states == sorted(states) and set(states) == {"a", "b"}


def test_side_files_wait_for_the_model(monkeypatch):
    def no_room(*arguments):
        raise onnxfix.InputError("No space left on device")

    Path("page.html").write_text("earlier")
    monkeypatch.setattr(Document, "save", no_room)
    with pytest.raises(onnxfix.InputError):
        onnxfix.repair_file(export("a.onnx"), "out.onnx", html="page.html", triton_config="c.pbtxt")
    assert names("[!a]*") == ["page.html"] and Path("page.html").read_text() == "earlier"


@pytest.mark.skipif(os.name != "posix", reason="needs permission bits")
@pytest.mark.parametrize(
    ("model", "data", "other", "result"),
    [
        (0o600, 0o600, 0o644, 0o600),
        (0o644, 0o600, 0o644, 0o600),
        (0o644, 0o644, 0o600, 0o600),
        (0o640, 0o640, 0o644, 0o640),
        (0o444, 0o444, 0o444, 0o644),
    ],
)
def test_no_new_file_is_more_readable_than_its_sources(model, data, other, result):
    mask = os.umask(0o022)
    try:
        for name in (export("a.onnx"), export("b.onnx", seq=5)):
            os.chmod(f"{name}.data", 0o644)
        for name, mode in (("a.onnx", model), ("a.onnx.data", data), ("b.onnx", other)):
            os.chmod(name, mode)
        onnxfix.repair_file("a.onnx", "out.onnx", also=["b.onnx"], html="out.html")
    finally:
        os.umask(mask)
    assert [os.stat(name).st_mode & 0o777 for name in names("out*")] == [result] * 3


@pytest.mark.skipif(sys.platform != "linux", reason="needs names of any bytes")
def test_a_name_that_is_not_utf8():
    name = os.fsdecode(b"caf\xe9.onnx")
    onnxfix.repair_file(export("a.onnx"), name, html="page.html")
    os.rename(name, "renamed.onnx")
    assert answers_alike("renamed.onnx", "a.onnx")


@pytest.mark.parametrize("text", ["old.json", "old.textproto"])
def test_the_weights_of_a_model_in_a_text_format_stay(text):
    onnx.save(onnx.load(export("out.onnx", 1), load_external_data=False), text)
    before = Path("out.onnx.data").read_bytes()
    onnxfix.repair_file(export("a.onnx", 2), "out.onnx")
    assert Path("out.onnx.data").read_bytes() == before and answers_alike("a.onnx", "out.onnx")


@pytest.mark.parametrize("stored", ["m.onnx.data", "blob"])
def test_an_input_that_links_to_the_output_keeps_its_weights(stored):
    for folder in ("real", "view"):
        Path(folder).mkdir()
    export("real/m.onnx", location="m.onnx.data")
    Path("real/m.onnx.data").rename(f"real/{stored}")
    Path("view/m.onnx").symlink_to("../real/m.onnx")
    Path("view/m.onnx.data").symlink_to(f"../real/{stored}")
    (before,) = run(onnxfix.repair("view/m.onnx"), X)
    if stored == "blob":
        with pytest.raises(onnxfix.InputError, match="would lose its weights"):
            onnxfix.repair_file("view/m.onnx", "real/m.onnx")
    else:
        onnxfix.repair_file("view/m.onnx", "real/m.onnx")
    assert np.array_equal(run(onnxfix.repair("view/m.onnx"), X)[0], before)
    assert names("real/*") == sorted(["m.onnx", stored])
