"""`onnxfix.repair` on an `ONNXProgram`."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import onnxfix


class Centred(nn.Module):
    """Only the exported module can vouch for another length."""

    def forward(self, x, factor, *, shift):
        return (x - x.mean(0)) * factor + shift


@pytest.fixture(scope="module")
def dynamic():
    shapes = {"x": {0: Dim("batch"), 1: Dim("seq")}, "factor": None, "shift": None}
    args, kwargs = (torch.randn(2, 5), 3), {"shift": torch.ones(1)}
    return torch.onnx.export(Centred().eval(), args, kwargs=kwargs, dynamic_shapes=shapes)


def test_the_exported_module_is_the_reference(dynamic):
    _, report = onnxfix.repair_with_report(dynamic)
    assert [(a.evidence, a.checked_against[0]) for a in report.axes] == [
        ("verified", "the reference")
    ] * 2
    _, alone = onnxfix.repair_with_report(dynamic.model)
    assert [axis.evidence for axis in alone.axes if not axis.batch] == ["inferred"]


def test_the_callers_reference_comes_first(dynamic):
    with pytest.raises(onnxfix.RepairError, match="differs from the reference"):
        onnxfix.repair(dynamic, reference=lambda feed: feed["x"])


def test_a_static_program_is_freed_and_left_unchanged(module_of, agrees, path):
    module, x = module_of(lambda x: x.reshape(len(x), 2, 5).softmax(-1)), torch.randn(1, 10)
    program = torch.onnx.export(module, (x,))
    before = program.model_proto.SerializeToString()
    program(x)  # which leaves a session of the old model in it
    fixed, report = onnxfix.repair_with_report(program)
    assert program.model_proto.SerializeToString() == before
    assert report.axes[0].evidence == "verified"
    assert fixed.exported_program is program.exported_program
    rows = torch.randn(6, 10)
    torch.testing.assert_close(fixed(rows)[0], module(rows))
    fixed.save(path)
    agrees(module, rows)


def test_a_program_without_its_module(dynamic):
    fixed = onnxfix.repair(torch.onnx.ONNXProgram(dynamic.model, None))
    x, shift = torch.randn(4, 3), torch.ones(1)
    torch.testing.assert_close(fixed(x, shift)[0], Centred()(x, 3, shift=shift))
