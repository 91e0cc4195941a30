"""Exports that torch alone gets wrong, or does not make."""

import operator

import pytest
import torch
from torch import nn
from torch.export import Dim

import onnxfix


def codes(report):
    return {finding.code for finding in report.findings}


def test_an_example_with_one_row(module_of, export, agrees, input_dims):
    module = module_of(lambda x: x.view(1, -1) if x.shape[0] == 1 else x.flatten(1))
    report = export(module, (torch.randn(1, 2, 3),), dynamic_shapes={"x": {0: Dim("batch")}})
    assert "frozen-axis" in codes(report)
    assert input_dims() == {"x": ["batch", 2, 3]}
    agrees(module, torch.randn(6, 2, 3))


def test_an_axis_that_the_exporter_makes_static(module_of, export, agrees, input_dims, path):
    module = module_of(lambda x: x.reshape(len(x), 2, 5).softmax(-1))
    args, shapes = (torch.randn(4, 10),), {"x": {0: Dim("batch")}}
    torch.onnx.export(module, args, path, dynamic_shapes=shapes)
    assert input_dims() == {"x": [4, 10]}
    export(module, args, dynamic_shapes=shapes)
    assert input_dims() == {"x": ["batch", 10]}
    agrees(module, torch.randn(7, 10))


def test_a_batch_that_the_module_itself_fixes_is_checked_by_rows(module_of, export, agrees):
    module = module_of(lambda x: x.reshape(4, 2, 5).softmax(-1))
    report = export(module, (torch.randn(4, 10),), dynamic_shapes={"x": {0: Dim("batch")}})
    assert "the original, sample by sample" in report.axes[0].checked_against
    agrees(module_of(lambda x: x.reshape(-1, 2, 5).softmax(-1)), torch.randn(7, 10))


def test_an_export_that_dies_on_a_guard(module_of, export, agrees):
    module = module_of(lambda x: x.reshape(operator.index(x.shape[0]), 2, 5).softmax(-1))
    args, shapes = (torch.randn(4, 10),), {"x": {0: Dim.DYNAMIC}}
    with pytest.raises(
        torch.onnx.OnnxExporterError, match="conflicts between user-specified ranges"
    ):
        torch.onnx.export(module, args, dynamic_shapes=shapes)
    assert "export-relaxed" in codes(export(module, args, dynamic_shapes=shapes))
    agrees(module, torch.randn(7, 10))


def test_an_export_that_succeeds_only_statically(module_of, export, agrees):
    module = module_of(lambda x: x.reshape(*{x.shape[0]}, 2, 5).softmax(-1))  # SymInt has no hash
    args = (torch.randn(4, 10),)
    with pytest.raises(torch.onnx.OnnxExporterError):
        torch.onnx.export(module, args, dynamic_shapes={"x": {0: "batch"}})
    report = export(module, args, dynamic_shapes={"x": {0: "batch"}})
    assert "export-relaxed" in codes(report)
    agrees(module, torch.randn(7, 10))


def test_auto_leaves_what_the_module_fixes(export, agrees, input_dims):
    module = nn.Conv1d(3, 4, 3)
    report = export(module, (torch.randn(1, 3, 9),), dynamic_shapes=([Dim.AUTO] * 3,))
    assert "fixed-axis" in codes(report)
    assert [type(dim) for dim in input_dims()["input"]] == [str, int, str]
    agrees(module, torch.randn(4, 3, 20))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.down = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 3, 2, 1)
        self.norm, self.attention = nn.LayerNorm(8), nn.MultiheadAttention(8, 2, batch_first=True)
        self.up, self.last = nn.ConvTranspose2d(8, 8, 2, 2), nn.Conv2d(16, 3, 1)

    def forward(self, x):
        skip = self.first(x).relu()
        small = self.down(skip)
        tokens = small.flatten(2).transpose(1, 2)
        normed = self.norm(tokens)
        tokens = tokens + self.attention(normed, normed, normed)[0]
        return self.last(torch.cat([skip, self.up(tokens.transpose(1, 2).reshape(small.shape))], 1))


IMAGE = {0: "batch", 2: "height", 3: "width"}


@pytest.mark.parametrize(
    "options",
    [
        {"dynamic_axes": {"x": IMAGE, "y": IMAGE}, "dynamo": False},
        {"dynamic_axes": {"y": IMAGE, "x": IMAGE}},
        {"dynamic_shapes": {"x": {axis: Dim(name) for axis, name in IMAGE.items()}}},
    ],
    ids=["script", "dynamo-axes", "dynamo-shapes"],
)
def test_attention_in_a_unet(options, export, agrees, input_dims):
    module = UNet().eval()
    export(module, (torch.randn(1, 3, 8, 8),), input_names=["x"], output_names=["y"], **options)
    assert input_dims() == {"x": ["batch", 3, "height", "width"]}
    agrees(module, torch.randn(3, 3, 14, 6))
    agrees(module, torch.randn(1, 3, 4, 20))


def spectrogram(**options):
    def function(x):
        z = torch.stft(x, 32, 8, return_complex=True, **options)
        return z[..., :-1].abs() ** 2, z.real - z.imag, torch.view_as_real(z).sum(-1)

    return function


STFTS = {
    "centred": ((1, 200), {"window": torch.hann_window(32)}),
    "two-sided": (
        (2, 200),
        {"window": torch.hamming_window(32), "center": False, "onesided": False},
    ),
    "short-window": ((2, 90), {"window": torch.linspace(0, 1, 21), "win_length": 21}),
    "unbatched": ((200,), {"normalized": True, "center": False}),
}


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("case", STFTS)
def test_a_complex_stft(case, dynamo, module_of, export, agrees):
    shape, options = STFTS[case]
    module = module_of(spectrogram(**options))
    axes = dict(enumerate(["batch", "length"][-len(shape) :]))
    export(module, torch.randn(shape), input_names=["x"], dynamic_axes={"x": axes}, dynamo=dynamo)
    agrees(module, torch.randn((3, 333)[-len(shape) :]))
    agrees(module, torch.randn((1, 45)[-len(shape) :]))


def test_the_phase_of_a_scaled_stft(module_of, export, agrees):
    def function(x):
        z = torch.stft(x, 16, center=False, window=torch.ones(16), return_complex=True)
        return torch.angle(torch.linspace(1, 2, 9) * z.transpose(1, 2) / 4).cos()

    module = module_of(function)
    export(
        module,
        torch.randn(2, 60),
        input_names=["x"],
        dynamic_axes={"x": [0, 1]},
        dynamo=False,
        opset_version=17,
    )
    agrees(module, torch.randn(3, 99))
    agrees(module, torch.zeros(1, 20))


@pytest.mark.parametrize(
    ("function", "opset", "advice"),
    [
        (spectrogram(), 16, "opset_version=20"),
        (lambda x: (torch.stft(x, 32, return_complex=True) + 1).abs(), 17, "dynamo=True"),
    ],
    ids=["opset", "exporter"],
)
def test_one_line_says_what_can_export_an_stft(function, opset, advice, module_of, export):
    with pytest.raises(onnxfix.InputError, match=f"with {advice} it succeeds") as caught:
        export(module_of(function), torch.randn(2, 90), dynamo=False, opset_version=opset)
    assert "\n" not in str(caught.value)


def test_an_opset_without_stft_is_raised_and_reported(module_of, export, agrees, caplog):
    module = module_of(spectrogram())
    report = export(module, torch.randn(2, 90), dynamic_shapes=[{1: "length"}], opset_version=16)
    assert "opset-raised" in codes(report)
    assert "the exporter cannot write this model in opset 16, and can in 18" in caplog.messages
    agrees(module, torch.randn(2, 150))


def test_where_nothing_exports_the_error_is_torchs(module_of, export):
    with pytest.raises(RuntimeError, match="size of tensor a"):
        export(module_of(lambda x: x + torch.ones(5)), torch.randn(2, 3), dynamo=False)
