"""What `export` shares with `torch.onnx.export`, and what it leaves alone."""

import copy
import io
import logging
import operator
import random
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.export import Dim

import onnxfix
import onnxfix.torch

SCRIPT = {"dynamo": False, "input_names": ["x"], "dynamic_axes": {"x": {0: "batch", 1: "seq"}}}
DYNAMO = {"dynamic_shapes": {"x": {0: Dim("batch"), 1: Dim("seq")}}}
both_exporters = pytest.mark.parametrize("options", [SCRIPT, DYNAMO], ids=["script", "dynamo"])


class Heads(nn.Module):
    """A size that is used as a Python int is baked in by either exporter."""

    def __init__(self, width=8):
        super().__init__()
        self.linear = nn.Linear(8, width)

    def forward(self, x):
        return self.linear(x).reshape(*map(operator.index, x.shape[:2]), 2, -1).softmax(-1)


@both_exporters
def test_baked_sizes_are_freed_and_reported(options, export, agrees, input_dims, caplog):
    module = Heads().eval()
    with caplog.at_level(logging.INFO, "onnxfix"):
        report = export(module, (torch.randn(3, 5, 8),), **options)
    assert input_dims() == {"x": ["batch", "seq", 8]}
    assert report.outcome == "repaired"
    assert [axis.checked_against[0] for axis in report.axes] == ["the module"] * 2
    assert str(report) in caplog.messages
    agrees(module, torch.randn(4, 19, 8))
    agrees(module, torch.randn(1, 1, 8))


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_static_export_stays_static(dynamo, export, agrees, input_dims):
    module = Heads().eval()
    report = export(module, torch.randn(1, 5, 8), input_names=["x"], dynamo=dynamo)
    assert (report.outcome, report.axes) == ("unchanged", ())
    assert input_dims() == {"x": [1, 5, 8]}
    agrees(module, torch.randn(1, 5, 8))


def test_only_the_axes_that_were_asked_for_are_freed(export, agrees, input_dims):
    module = Heads().eval()
    export(module, (torch.randn(1, 5, 8),), **SCRIPT | {"dynamic_axes": {"x": {1: "seq"}}})
    assert input_dims() == {"x": [1, "seq", 8]}
    agrees(module, torch.randn(1, 12, 8))


def test_a_sound_export_keeps_its_nodes(module_of, export, path, tmp_path):
    module = module_of(lambda x: x.reshape(x.shape[0], -1, 4).sum(1) / 4)
    args = (torch.randn(4, 4, 4),)
    torch.onnx.export(module, args, tmp_path / "plain.onnx", **SCRIPT)
    report = export(module, args, **SCRIPT)
    assert not report.findings
    ours, plain = (onnx.load(file).graph for file in (path, tmp_path / "plain.onnx"))
    assert [(n.name, n.op_type, n.input) for n in ours.node] == [
        (n.name, n.op_type, n.input) for n in plain.node
    ]


@both_exporters
def test_a_file_object(options, agrees, path):
    module, file = Heads().eval(), io.BytesIO()
    result = onnxfix.torch.export(module, (torch.randn(3, 5, 8),), file, **options)
    assert (result is None) == (options is SCRIPT)
    path.write_bytes(file.getvalue())
    agrees(module, torch.randn(2, 7, 8))


def test_without_a_file_the_program_is_returned(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module, x = Heads().eval(), torch.randn(2, 7, 8)
    program = onnxfix.torch.export(module, (torch.randn(3, 5, 8),), **DYNAMO)
    assert isinstance(program, torch.onnx.ONNXProgram)
    torch.testing.assert_close(program(x)[0], module(x))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("external", [True, False])
def test_external_data(external, export, agrees, path):
    module = Heads(2048).eval()
    export(module, (torch.randn(3, 5, 8),), external_data=external, **DYNAMO)
    assert path.with_suffix(".onnx.data").exists() == external
    assert (path.stat().st_size < 8 * 2048 * 4) == external
    agrees(module, torch.randn(2, 7, 8))


def test_weights_can_be_left_out(export, agrees):
    module = nn.Linear(8, 3)
    export(
        module, (torch.randn(2, 8),), export_params=False, **SCRIPT | {"dynamic_axes": {"x": [0]}}
    )
    x = torch.randn(5, 8)
    agrees(module, x, feed={"x": x, **module.state_dict()})


@pytest.mark.parametrize("f", [None, 3, "missing/model.onnx"])
def test_a_bad_destination_is_named_before_exporting(f, module_of, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = module_of(lambda x: pytest.fail("the module was run"))
    with pytest.raises(onnxfix.InputError, match=r"path|folder"):
        onnxfix.torch.export(module, (torch.ones(2, 2),), f, **SCRIPT)


def test_a_misspelt_option_is_a_type_error(path):
    with pytest.raises(TypeError, match="dynamic_axis"):
        onnxfix.torch.export(Heads(), (torch.randn(3, 5, 8),), path, dynamic_axis={})


class Restless(nn.Module):
    """Changes its input, its state and three random generators whenever it runs."""

    def __init__(self):
        super().__init__()
        self.norm, self.frozen = nn.BatchNorm1d(3), nn.Dropout().eval()
        self.register_buffer("calls", torch.zeros(()))
        self.lengths = []

    def forward(self, x):
        self.calls += 1
        self.last = self.lengths.append(len(x[0]))
        torch.rand(1), random.random(), np.random.rand()
        return self.frozen(self.norm(x.mul_(2).transpose(1, 2))) / (2 * len(x[0]) + 1)


@both_exporters
def test_module_inputs_and_generators_are_unchanged(options, export, agrees):
    module, x = Restless().eval(), torch.randn(2, 5, 3)
    module.norm.training = options is SCRIPT  # which exports in eval mode, and then mixes them up
    options = options if options is SCRIPT else {"dynamic_shapes": {"x": {0: "batch"}}}
    before, x_before, given = copy.deepcopy(module), x.clone(), copy.deepcopy(options)
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()
    export(module, (x,), **options)
    assert torch.equal(torch.get_rng_state(), states[0])
    assert random.getstate() == states[1]
    np.testing.assert_equal(np.random.get_state(), states[2])
    assert torch.equal(x, x_before)
    assert options == given
    torch.testing.assert_close(module.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert [m.training for m in module.modules()] == [m.training for m in before.modules()]
    assert module.lengths == []
    assert not hasattr(module, "last")
    agrees(module.eval(), torch.randn(7, 5, 3))


def test_noise_does_not_count_as_a_difference(module_of, export, path):
    module = module_of(lambda x: (x + torch.randn_like(x)).reshape(len(x), -1))
    export(module, (torch.randn(2, 3, 4),), **SCRIPT)
    assert "RandomNormalLike" in {node.op_type for node in onnx.load(path).graph.node}


def test_a_lazy_module_is_left_lazy(export):
    module = nn.LazyLinear(3)
    with pytest.raises(onnxfix.InputError, match="run it once"):
        export(module, (torch.randn(1, 5, 8),), **SCRIPT)
    assert module.has_uninitialized_params()


def test_a_module_that_runs_only_while_traced_is_not_vouched_for(module_of, export):
    module = module_of(lambda x: x / x.shape[0].float())
    with pytest.raises(onnxfix.RepairError, match="the module fails on the example"):
        export(module, (torch.randn(2, 3),), dynamo=False)


def test_a_scripted_module(export, agrees):
    module = torch.jit.script(nn.Linear(8, 3))
    export(module, (torch.randn(1, 5, 8),), **SCRIPT)
    agrees(module, torch.randn(3, 2, 8))


def test_an_exported_program(export, agrees):
    module = nn.Linear(8, 3)
    exported = torch.export.export(module, (torch.randn(2, 8),), dynamic_shapes=[{0: Dim("n")}])
    assert len(export(exported, ()).axes) == 1
    agrees(module, torch.randn(5, 8))


@pytest.mark.parametrize("to_path", [True, False])
def test_a_leak_that_cannot_be_recovered_raises(to_path, module_of, agrees, path):
    module, x = module_of(lambda x: x * (len(x[0]) ** 3 % 11 + 2)), torch.randn(2, 12)
    path.write_bytes(b"an earlier model")
    f = path if to_path else io.BytesIO()
    with onnxfix.torch.reports() as reports, pytest.raises(onnxfix.RepairError) as caught:
        onnxfix.torch.export(module, (x,), f, **SCRIPT)
    assert reports == [caught.value.report]
    assert reports[0].outcome == "refused"
    assert ("moved-constant", "/Mul") in [(f.code, f.node) for f in reports[0].findings]
    assert path.read_bytes() == b"an earlier model"
    assert to_path or not f.getvalue()
    kept = Path(re.search("The unrepaired export is (.*)", str(caught.value))[1])
    assert kept.name == "model.unrepaired.onnx"
    assert (kept.parent == path.parent) == to_path
    agrees(module, x, file=kept)
    if not to_path:
        kept.unlink()
        kept.parent.rmdir()


@pytest.mark.parametrize("beyond", [lambda x: x * 2, lambda x: x + 2])
def test_a_branch_on_a_distant_size_becomes_a_limit(module_of, export, agrees, beyond):
    module, args = (
        module_of(lambda x: beyond(x) if x.shape[1] > 300 else x + 1),
        (torch.randn(2, 9),),
    )
    report = export(module, args, dynamic_shapes={"x": {1: Dim("seq")}})
    assert report.axes[0].limits.max == 300 and "untried-guard" in str(report)
    agrees(module, torch.randn(2, 300))


def test_a_branch_on_the_data_raises(module_of, export):
    module = module_of(lambda x: x + 1 if (x > 0).all() else x - 1)
    with pytest.raises(onnxfix.RepairError, match="differs from the module"):
        export(module, (torch.ones(4, 9),), **SCRIPT | {"dynamic_axes": {"x": [1]}})
