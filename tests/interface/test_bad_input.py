"""Bad input gets exit status 2 and one line that names the cause, and changes no file."""

import io
import os
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.helpers import graph, weights
from tests.interface.models import dense, files, save_external

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def serialized(body):
    return graph([1, 3], body, "float[1,3] y").SerializeToString()


def archive(**arrays):
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


@pytest.fixture
def error(command):
    """The message for these arguments, with a sound in.onnx and an earlier out.onnx at hand."""
    onnx.save(dense(), "in.onnx")
    Path("out.onnx").write_text("earlier")

    def call(*arguments):
        before = files()
        message = command(*arguments).error
        assert files() == before
        return message

    return call


BAD_FILES = {
    "empty": b"",
    "truncated": dense().SerializeToString()[:900],
    "Git LFS": LFS,
    "HTML": b"<!DOCTYPE html><html><body>Sign in</body></html>",
    "TFLite": b"\x1c\x00\x00\x00TFL3" + bytes(64),
    "cycle": serialized("a = Add(x, y)  y = Neg(a)"),
    "ghost": serialized("y = Add(x, ghost)"),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_file_that_is_no_model(error, cause):
    Path("bad.onnx").write_bytes(BAD_FILES[cause])
    assert cause in error("bad.onnx", "out.onnx")
    assert cause in error("bad.onnx", "--check")


def test_a_missing_model(error):
    assert "'absent.onnx'" in error("absent.onnx", "out.onnx")


def test_a_missing_weight_file(error):
    save_external(dense(), "in.onnx", location="in.weights")
    os.remove("in.weights")
    assert "in.weights" in error("in.onnx", "out.onnx")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--shape x", "NAME:D0,D1"),
        ("--shape x:batch,,4", "not a dim"),
        ("--shape x:0,3,4", "'0'"),
        ("--shape x:-2,3,4", "a name such as batch"),
        ("--shape x:9**9**9,3,4", "9**9**9"),
        ("--shape x:batch,3", "takes 3 dims"),
        ("--shape x:batch,3,3*w", "3*w"),
        ("--shape x:n,n,4", "two names"),
        ("--shape x:a,3,4 --shape x:b,3,4", "twice"),
        ("--range batch=8..1", "LO <= HI"),
        ("--range batch=1-8", "NAME=LO..HI"),
        ("--shape x:batch,3,4 --range bach=1..8", "'batch'"),
        ("--traced batch", "NAME=N"),
        ("--shape x:batch,3,4 --traced batch=2", "traced at 1"),
        ("--shape x:batch,3,4 --batch rows", "'batch'"),
        ("--assume flatten", "ID=CHOICE"),
        ("--assume flatten=yes", "'flatten'"),
        ("--require verified --no-verify", "verified"),
        ("--require inferred", "verified"),
        ("--rtol=-1", "rtol"),
        ("--atol nan", "atol"),
        ("--rtol tight", "--rtol"),
        ("--ir-version 2", "3"),
        ("--max-nodes 0", "above 0"),
        ("--check-seconds nan", "above 0"),
        ("--expect answers.npz", "inputs"),
        ("--inputs absent.npz", "absent.npz"),
        ("--custom-ops absent.so", "absent.so"),
        ("--report in.onnx", "overwrite"),
        ("--report out.onnx", "overwrite"),
        ("--report absent/report.json", "absent"),
        ("--fast", "--fast"),
    ],
)
def test_a_malformed_option(error, arguments, words):
    assert words in error("in.onnx", "out.onnx", *arguments.split())


@pytest.mark.parametrize(
    ("arguments", "flag"),
    [
        ("--max-nodes 0", "max-nodes"),
        ("--check-memory 0", "check-memory"),
        ("--ir-version 2", "ir-version"),
    ],
)
def test_an_option_is_named_as_it_was_typed(error, arguments, flag):
    assert flag in error("in.onnx", "out.onnx", *arguments.split())


def test_a_misspelt_input_name_lists_the_real_ones(error):
    inputs = "float[1,3] pixel_values, float[1,3] pixel_mask"
    onnx.save(graph(inputs, "y = Mul(pixel_values, pixel_mask)"), "in.onnx")
    message = error("in.onnx", "out.onnx", "--shape", "pixel_value:batch,3")
    assert "did you mean 'pixel_values'" in message
    assert "'pixel_mask'" in message


BAD_ARCHIVES = {
    "numpy.savez": b"1,2,3\n",
    "samples.npz": archive(x=weights(1, 3, 4))[:100],
    "Python objects": archive(x=np.array([{}], object)),
    "no arrays": archive(),
    "there are: 'x'": archive(y=weights(1, 3, 4)),
    "[3, 4]": archive(x=weights(3, 4)),
    "complex64": archive(x=weights(1, 3, 4) * 1j),
}


@pytest.mark.parametrize("words", BAD_ARCHIVES)
def test_malformed_sample_inputs(error, words):
    Path("samples.npz").write_bytes(BAD_ARCHIVES[words])
    assert words in error("in.onnx", "out.onnx", "--inputs", "samples.npz")


def test_a_misspelt_expected_output_lists_the_real_ones(error):
    np.savez("samples.npz", x=weights(3, 3, 4))
    np.savez("answers.npz", logits=weights(3, 32))
    arguments = ("--inputs", "samples.npz", "--expect", "answers.npz")
    assert "'y'" in error("in.onnx", "out.onnx", *arguments)


@pytest.mark.parametrize("destination", ["absent/out.onnx", "in.onnx/out.onnx", ".", "", "n" * 300])
def test_an_unusable_destination(error, destination):
    assert destination[:6] in error("in.onnx", destination)


@pytest.mark.skipif(os.name != "posix" or os.geteuid() == 0, reason="needs file permissions")
def test_a_read_only_folder(error):
    os.mkdir("locked", 0o500)
    assert "locked" in error("in.onnx", "locked/out.onnx")


def test_the_report_never_replaces_the_weights_of_the_input(error):
    save_external(dense(), "in.onnx", location="in.weights")
    assert "in.weights" in error("in.onnx", "--check", "--report", "in.weights")
