import contextlib
import errno
import os
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxfix
from onnxfix._budget import Budget
from onnxfix._errors import InputError
from onnxfix._files import (
    Document,
    check_destination,
    destination_for,
    saving,
    spans,
    text_written_after,
    walk,
)
from onnxfix._files.audience import Audience
from tests.helpers import needs_recent


def copy_model(source, target):
    with Document(source, Budget()) as document:
        document.model.doc_string = "edited"
        document.save(document.model, destination_for(target, [document]))


def write_text(path, text):
    with text_written_after(path, text, Audience()):
        pass


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def disk_full(*arguments):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_inline_stays_inline(weighted, tmp_path):
    onnx.save(weighted, tmp_path / "m.onnx")
    copy_model(tmp_path / "m.onnx", tmp_path / "m.onnx")
    weighted.doc_string = "edited"
    assert list(contents(tmp_path)) == ["m.onnx"]
    assert onnx.load(tmp_path / "m.onnx") == weighted


def test_external_data_goes_beside_the_output(weighted, save_external, has_weights, tmp_path):
    copy_model(save_external(weighted, tmp_path / "in" / "m.onnx", None), tmp_path / "größe.onnx")
    shutil.rmtree(tmp_path / "in")
    assert sorted(contents(tmp_path)) == ["größe.onnx", "größe.onnx.data"]
    assert has_weights(tmp_path / "größe.onnx")
    assert has_weights(onnx.load(tmp_path / "größe.onnx"))


def test_a_model_too_large_for_one_file(weighted, has_weights, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "LARGEST_INLINE", 5000)
    copy_model(weighted, tmp_path / "m.onnx")
    assert sorted(contents(tmp_path)) == ["m.onnx", "m.onnx.data"]
    assert has_weights(tmp_path / "m.onnx")


def test_in_place_keeps_the_weight_file_for_copies(weighted, save_external, has_weights, tmp_path):
    path = save_external(weighted, tmp_path / "m.onnx", "m.onnx.data")
    before = contents(tmp_path)
    copy_model(path, path)
    assert contents(tmp_path) == before | {"m.onnx": path.read_bytes()}
    assert onnx.load(path).doc_string == "edited"
    assert has_weights(path)


def test_the_inputs_weights_are_never_replaced(weighted, save_external, has_weights, tmp_path):
    path = save_external(weighted, tmp_path / "backup.onnx", "m.onnx.data")
    before = contents(tmp_path)
    copy_model(path, tmp_path / "m.onnx")
    with pytest.raises(InputError, match="weight file of the input"):
        copy_model(path, tmp_path / "m.onnx.data")
    assert contents(tmp_path).items() >= before.items()
    assert (tmp_path / "m.onnx.1.data").exists()
    assert has_weights(tmp_path / "m.onnx")


@pytest.mark.filterwarnings("ignore:The onnxtxt format is experimental")
@pytest.mark.parametrize("extension", ["textproto", "json", "onnxtxt"])
@needs_recent
def test_the_format_follows_the_extension(weighted, has_weights, tmp_path, extension):
    path = tmp_path / f"m.{extension}"
    copy_model(weighted, path)
    assert "then_branch" in path.read_text()
    assert has_weights(onnx.load(path))
    copy_model(path, tmp_path / "m.onnx")
    assert has_weights(tmp_path / "m.onnx")


@needs_recent
def test_onnxtxt_keeps_every_digit(parse, tmp_path):
    values = np.float32([1 / 3, 1e-30, 16777215])
    model = parse("g () => (float[3] y) { y = Neg(w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(values, "w"))
    copy_model(model, tmp_path / "m.onnxtxt")
    with Document(tmp_path / "m.onnxtxt", Budget()) as document:
        assert document.model.graph.initializers["w"].const_value.tobytes() == values.tobytes()


def test_onnxtxt_is_refused_where_it_would_lose_a_tensor(parse, tmp_path):
    model = parse("g () => (float[3] y) { y = Neg(w) }")
    sparse = model.graph.sparse_initializer.add(dims=[3])
    sparse.values.CopyFrom(onnx.numpy_helper.from_array(np.float32([5]), "w"))
    sparse.indices.CopyFrom(onnx.numpy_helper.from_array(np.array([1])))
    with pytest.raises(InputError, match="text syntax cannot hold this model"):
        copy_model(model, tmp_path / "m.onnxtxt")
    assert contents(tmp_path) == {}


@pytest.fixture(params=["first output", "earlier output"])
def out(request, weighted, save_external, tmp_path):
    (tmp_path / "out").mkdir()
    if request.param == "earlier output":
        earlier = onnx.ModelProto.FromString(weighted.SerializeToString())
        earlier.graph.initializer[1].raw_data = bytes(1200)
        save_external(earlier, tmp_path / "out" / "m.onnx", "m.onnx.data")
    return tmp_path / "out" / "m.onnx"


def test_a_full_disk_changes_nothing(weighted, save_external, tmp_path, out, monkeypatch):
    source, before = save_external(weighted, tmp_path / "in" / "m.onnx"), contents(out.parent)
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(InputError, match=r"cannot write .*: No space left on device"):
        copy_model(source, out)
    assert contents(out.parent) == before


@pytest.mark.parametrize("step", [1, 2, 3, 4])
def test_ctrl_c_leaves_a_matching_pair(
    weighted, save_external, has_weights, tmp_path, out, monkeypatch, step
):
    source, before = save_external(weighted, tmp_path / "in" / "m.onnx"), contents(out.parent)
    renamed = []

    def replace(old, new, replace=os.replace):
        replace(old, new)
        renamed.append(new)
        if len(renamed) == step:
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", replace)
    with contextlib.suppress(KeyboardInterrupt):
        copy_model(source, out)
    if out in renamed:
        assert not [name for name in contents(out.parent) if name.endswith(".tmp")]
        assert has_weights(out)
    else:
        assert contents(out.parent) == before


def test_a_full_scratch_folder_says_how_to_move_it(weighted, monkeypatch):
    monkeypatch.setattr(spans.WeightWriter, "add", disk_full)
    with pytest.raises(InputError, match=r"No space left on device.*TMPDIR"):
        Document(weighted, Budget())


@pytest.mark.parametrize(
    ("name", "cause"),
    [("", "is a folder"), ("new/", "is a folder"), ("a/b", "does not exist"), ("n" * 300, "")],
    ids=["folder", "slash", "no folder", "long name"],
)
def test_unusable_destinations(tmp_path, name, cause):
    with pytest.raises(InputError, match=f"cannot write .*{cause}"):
        check_destination(f"{tmp_path}/{name}")


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX files")
def test_write_text_keeps_permissions_and_spares_special_files(tmp_path):
    (tmp_path / "report.json").touch(0o600)
    write_text(tmp_path / "report.json", "größe\n")
    assert contents(tmp_path) == {"report.json": "größe\n".encode()}
    assert (tmp_path / "report.json").stat().st_mode & 0o777 == 0o600
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="not a regular file"):
        write_text(tmp_path / "pipe", "")


@pytest.mark.skipif(os.name != "posix", reason="needs permission bits")
def test_new_weights_are_as_private_as_the_model_they_join(weighted, save_external, tmp_path):
    (target := tmp_path / "out.onnx").touch(0o600)
    copy_model(save_external(weighted, tmp_path / "in" / "m.onnx", None), target)
    assert (tmp_path / "out.onnx.data").stat().st_mode & 0o777 == 0o600


def test_threads_may_write_one_output(weighted, save_external, has_weights, tmp_path):
    source = save_external(weighted, tmp_path / "in" / "m.onnx", None)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(copy_model, [source] * 40, [tmp_path / "out.onnx"] * 40))
    assert has_weights(tmp_path / "out.onnx")


def test_weights_start_at_whole_pages(weighted, save_external, tmp_path):
    copy_model(save_external(weighted, tmp_path / "in" / "m.onnx", None), tmp_path / "out.onnx")
    model = onnx.load(tmp_path / "out.onnx", load_external_data=False)
    places = (spans.reference(tensor) for tensor, _ in walk.tensors(walk.bodies(model)))
    offsets = {int(place["offset"]) for place in places if place}
    assert len(offsets) > 2 and {offset % 4096 for offset in offsets} == {0}


@needs_recent
@pytest.mark.parametrize(("name", "is_lost"), [("m.onnxtxt", True), ("m.textproto", False)])
def test_metadata_that_a_format_loses_is_named(parse, tmp_path, name, is_lost):
    model = parse("g (float[1,3] x) => (float[1,3] y) { y = Neg(x) }")
    model.graph.node[0].metadata_props.add(key="source", value="model.py")
    onnx.save(model, tmp_path / "in.onnx")
    report = onnxfix.repair_file(tmp_path / "in.onnx", tmp_path / name)
    notes = [finding.message for finding in report.findings if finding.code == "metadata-lost"]
    assert ["NodeProto.metadata_props" in note for note in notes] == [True] * is_lost
    assert ("model.py" not in (tmp_path / name).read_text()) == is_lost


def test_a_scratch_file_that_is_still_mapped_goes_with_its_last_view(weighted, monkeypatch):
    def in_use(*arguments, **keywords):
        raise PermissionError(errno.EACCES, "The file is being used by another process")

    document = Document(weighted, Budget())
    view = document.model.graph.initializers["w"].const_value.numpy()
    with monkeypatch.context() as patch:  # as on Windows
        patch.setattr(Path, "unlink", in_use)
        patch.setattr(tempfile.TemporaryDirectory, "cleanup", lambda self: self._finalizer.detach())
        document.close()
    assert document.scratch.exists()
    del view
    assert not document.scratch.exists()


def test_a_folder_that_denies_writing_is_tried_once(tmp_path, monkeypatch):
    tries = []

    def denied(path, *arguments):
        tries.append(path)
        raise PermissionError(errno.EACCES, "Permission denied")

    with monkeypatch.context() as patch, pytest.raises(InputError, match="denied"):
        patch.setattr(os, "open", denied)
        check_destination(tmp_path / "out.onnx")
    assert len(tries) == 1
