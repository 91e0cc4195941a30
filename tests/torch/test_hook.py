"""The hook, the script runner, the reports and the imports."""

import subprocess
import sys
import tempfile
import threading
import types

import onnx
import pytest
import torch

import onnxfix.torch
from onnxfix.torch import hook, reports

AXES = {"dynamo": False, "input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}


def baked(x):
    return x.reshape(len(x), 2, 3).softmax(-1)


def test_the_hook_repairs_and_restores(module_of, agrees, path):
    original, module = torch.onnx.export, module_of(baked)
    with reports() as made, hook():
        assert torch.onnx.export(model=module, args=torch.randn(1, 6), f=path, **AXES) is None
        onnxfix.torch.export(module, torch.randn(1, 6), path, **AXES)
    assert torch.onnx.export is original
    assert [report.outcome for report in made] == ["repaired"] * 2
    agrees(module, torch.randn(5, 6))


def test_nested_hooks_are_undone_by_an_exception():
    original = torch.onnx.export
    with pytest.raises(KeyError), hook():
        with hook():
            pass
        assert torch.onnx.export is not original
        raise KeyError
    assert torch.onnx.export is original


def test_an_earlier_import_is_hooked_and_a_kept_one_is_not(module_of, path, monkeypatch):
    library, args = types.ModuleType("library"), (module_of(baked), torch.randn(1, 6), path)
    library.to_onnx = torch.onnx.export
    monkeypatch.setitem(sys.modules, "library", library)
    with reports() as made:
        with hook():
            kept = library.to_onnx
            library.to_onnx(*args, **AXES)
        kept(*args, **AXES)
    assert len(made) == 1
    assert library.to_onnx is torch.onnx.export


def test_each_thread_gets_its_own_reports(module_of, tmp_path):
    names, together = {}, threading.Barrier(2)

    def work(name):
        options = AXES | {"dynamic_axes": {"x": {0: name}}}
        with reports() as made, hook():
            together.wait()
            torch.onnx.export(module_of(baked), torch.ones(2, 6), tmp_path / name, **options)
        names[name] = [axis.name for report in made for axis in report.axes]

    original, threads = torch.onnx.export, [threading.Thread(target=work, args=n) for n in "ab"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert names == {"a": ["a"], "b": ["b"]}
    assert torch.onnx.export is original


SCRIPT = """
import sys
import torch
from torch.onnx import export
from neighbour import Model

if __name__ == "__main__":
    print(sys.argv[1:])
    axes = {"dynamo": False, "input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    export(Model(False), torch.ones(1, 6), sys.argv[2], **axes)
    export(Model(True), torch.ones(1, 6), "leaky.onnx", **axes)
"""
NEIGHBOUR = """
import torch

class Model(torch.nn.Module):
    def __init__(self, leaky):
        super().__init__()
        self.leaky = leaky

    def forward(self, x):
        return x * (len(x) ** 3 % 11) if self.leaky else x.reshape(len(x), 2, 3).softmax(-1)
"""


def python(*words, cwd=None):
    return subprocess.run([sys.executable, *words], capture_output=True, text=True, cwd=cwd)


def test_a_script_runs_unmodified(module_of, agrees, tmp_path, path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/script.py").write_text(SCRIPT)
    (tmp_path / "code/neighbour.py").write_text(NEIGHBOUR)
    words = ["--out", path.name, "-h"]
    done = python("-m", "onnxfix.torch", "code/script.py", *words, cwd=tmp_path)
    assert done.stdout.strip() == str(words)
    assert done.returncode == 1
    assert done.stderr.count("Repaired") == done.stderr.count("Refused") == 1
    assert "Traceback" not in done.stderr
    assert not (tmp_path / "leaky.onnx").exists()
    agrees(module_of(baked), torch.randn(5, 6))


def test_the_public_names():
    assert onnxfix.torch.__all__ == ["dynamic_shapes", "export", "hook", "reports"]
    assert [name for name in dir(onnxfix.torch) if name[0] != "_"] == onnxfix.torch.__all__


def test_only_this_package_needs_torch():
    code = """
import sys, onnxfix
onnxfix.repair
print("torch" in sys.modules)
sys.modules["torch"] = None
import onnxfix.torch
"""
    done = python("-c", code)
    assert done.stdout.strip() == "False"
    assert "pip install torch" in done.stderr.splitlines()[-1]


def test_a_list_is_one_argument_to_the_torchscript_exporter(tmp_path):
    class Images(torch.nn.Module):
        def forward(self, images):
            return torch.stack([image.mean((1, 2)) for image in images])

    with onnxfix.torch.hook():
        images = [torch.rand(3, 8, 8), torch.rand(3, 6, 8)]
        torch.onnx.export(Images(), images, tmp_path / "m.onnx", dynamo=False)
    assert len(onnx.load(tmp_path / "m.onnx").graph.input) == 2


def test_a_file_that_the_caller_holds_open_gets_the_model():
    with onnxfix.torch.hook(), tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        torch.onnx.export(torch.nn.Linear(4, 4), (torch.rand(2, 4),), file.name, dynamo=False)
        assert onnx.load(file) == onnx.load(file.name) != onnx.ModelProto()


def test_a_wrapper_around_the_hook_and_the_older_function_are_checked(tmp_path, monkeypatch):
    arguments = torch.nn.Linear(4, 4), (torch.rand(2, 4),), str(tmp_path / "m.onnx")
    legacy = torch.onnx.utils.export
    with onnxfix.torch.hook(), onnxfix.torch.reports() as made, monkeypatch.context() as patch:
        inner = torch.onnx.export
        patch.setattr(torch.onnx, "export", lambda *a, **k: inner(*a, **k, dynamo=False))
        torch.onnx.export(*arguments)
        torch.onnx.utils.export(*arguments, input_names=["x"], dynamic_axes={"x": {0: "batch"}})
    assert [len(report.axes) for report in made] == [0, 1] and torch.onnx.utils.export is legacy


def test_a_batch_that_needs_a_loop_says_so_in_the_terms_of_the_hook(tmp_path):
    class Chosen(torch.nn.Module):
        def forward(self, x):
            return torch.cat([row[row > 0.5] for row in x])

    axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    with onnxfix.torch.hook(), pytest.raises(onnxfix.RepairError) as caught:
        torch.onnx.export(Chosen(), (torch.rand(1, 6),), tmp_path / "m.onnx", dynamo=False, **axes)
    assert '"loop_batch": True' in str(caught.value) and "also" not in str(caught.value)


@pytest.mark.parametrize(("version", "status"), [("2.9.0a0+git1234567", 0), ("2.8.1", 1)])
def test_an_early_build_of_a_release_counts_as_that_release(version, status):
    script = f"""import torch
torch.__version__ = torch.torch_version.TorchVersion({version!r})
import onnxfix.torch"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == status
