"""Each test runs in a folder of its own, and must leave no scratch file behind."""

import json
import tempfile
from dataclasses import dataclass

import onnx
import pytest

from onnxfix._cli import main


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def report(self):
        return json.loads(self.out)

    @property
    def error(self):
        """The one line that bad input gets."""
        assert (self.status, self.out) == (2, ""), self.err
        assert self.err.startswith("onnxfix: error: ")
        assert len(self.err.splitlines()) == 1
        return self.err


@pytest.fixture(autouse=True)
def scratch(tmp_path, tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("scratch")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    for name in ("FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    yield folder
    assert not list(folder.iterdir())


@pytest.fixture
def command(capfd):
    """Run the command in this process. A model among the arguments is saved as in.onnx."""

    def call(*arguments):
        for model in (a for a in arguments if isinstance(a, onnx.ModelProto)):
            onnx.save(model, "in.onnx")
        capfd.readouterr()
        status = main(["in.onnx" if isinstance(a, onnx.ModelProto) else str(a) for a in arguments])
        return Result(status, *capfd.readouterr())

    return call
