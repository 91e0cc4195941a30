"""The export is never worse than torch's own: right ones pass, at the cost of one check."""

import math

import pytest
import torch
from torch import nn
from torch.export import Dim

import onnxfix
import onnxfix.torch
from onnxfix.torch import _attempt

BOTH = pytest.mark.parametrize("dynamo", [False, True])


def dynamic(dynamo, **axes):
    if not dynamo:
        return {"dynamo": False, "input_names": list(axes), "dynamic_axes": axes}
    return {"input_names": list(axes), "dynamic_shapes": tuple(axes.values())}


class Decoder(nn.Module):
    """Like the decoders of transformers, it takes a mask that is too long, and reads its start."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 4)

    def forward(self, ids, mask, past):
        x = self.embedding(ids).unsqueeze(1)
        keys = torch.cat([past, x], 2)
        steps = torch.arange(keys.shape[2])
        if mask.shape[1] == keys.shape[2]:
            seen = mask.bool()[:, None, None]
        else:
            seen = mask[:, -1:].bool()[:, None, None]
        seen = seen & (steps <= steps[past.shape[2] :, None])
        scores = (x @ keys.transpose(2, 3)).masked_fill(~seen, -1e4)
        return scores.softmax(-1) @ keys, keys


def decoding(batch, seq, past):
    mask = torch.ones(batch, past + seq, dtype=torch.int64)
    mask[0, 0] = 0
    return torch.randint(20, (batch, seq)), mask, torch.randn(batch, 1, past, 4)


@BOTH
def test_a_right_decoder_with_a_cache_costs_one_check(dynamo, export, agrees, monkeypatch):
    checks, attempted = [], _attempt._driver.attempted
    monkeypatch.setattr(
        _attempt._driver, "attempted", lambda *a, **k: checks.append(1) or attempted(*a, **k)
    )
    axes = {
        "ids": {0: "batch", 1: "seq"},
        "mask": {0: "batch", 1: "total"},
        "past": {0: "batch", 2: "cached"},
    }
    module = Decoder().eval()
    report = export(module, decoding(2, 3, 5), **dynamic(dynamo, **axes))
    assert (len(checks), {"re-exported", "export-relaxed"} & {f.code for f in report.findings}) == (
        1,
        set(),
    )
    agrees(module, *decoding(3, 1, 40))
    agrees(module, *decoding(1, 9, 2))


class Pooled(nn.Module):
    """A row whose subsampled length is 0 gives NaN, and one that is too long an error."""

    def forward(self, x, lengths):
        x, lengths = x[:, 3::4], lengths // 4
        keep = torch.arange(x.shape[1]) < lengths[:, None]
        last = x[torch.arange(x.shape[0]), lengths - 1]
        return (x * keep[..., None]).sum(1) / lengths[:, None] + last


@BOTH
def test_lengths_fit_the_frames(dynamo, export, agrees):
    axes = {"x": {0: "batch", 1: "frames"}, "lengths": {0: "batch"}}
    export(Pooled(), (torch.randn(2, 100, 3), torch.tensor([100, 60])), **dynamic(dynamo, **axes))
    agrees(Pooled(), torch.randn(3, 37, 3), torch.tensor([37, 20, 9]))


def test_a_further_example_is_compared(module_of, export):
    module = module_of(lambda x: x * 2 if x.shape[1] == 333 else x + 1)
    args, options = (torch.randn(2, 8),), dynamic(False, x={1: "seq"})
    export(module, args, **options)
    with pytest.raises(onnxfix.RepairError, match="seq=333"):
        export(module, args, examples=[(torch.randn(2, 333),)], **options)
    with pytest.raises(onnxfix.InputError, match=r"examples\[0\]"):
        export(module, args, examples=[(torch.randn(5, 9),)], **options)


def test_the_options_of_a_repair_are_passed_on(module_of, export, path):
    module = module_of(lambda x: x * (1.0 if torch.jit.is_tracing() else 1.01))
    args, options = (torch.randn(2, 8),), dynamic(False, x={1: "seq"})
    with pytest.raises(onnxfix.RepairError):
        export(module, args, **options)
    with (
        onnxfix.torch.hook(repair={"rtol": 0.05, "ranges": {"seq": (1, 300)}}),
        onnxfix.torch.reports() as made,
    ):
        torch.onnx.export(module, args, path, **options)
    assert 300 in made[0].axes[0].compared
    with pytest.raises(onnxfix.InputError, match="no option for an export 'shapes'"):
        export(module, args, repair={"shapes": {}}, **options)


def test_an_axis_that_the_module_cannot_vouch_for_may_be_accepted(module_of, path):
    module = module_of(lambda x: x + 1 if x.shape[1] == 8 else None + x)
    args, options = (torch.randn(2, 8),), dynamic(False, x={1: "seq"})
    with pytest.raises(onnxfix.RepairError, match="not-verified"):
        onnxfix.torch.export(module, args, path, **options)
    with onnxfix.torch.reports() as made:
        onnxfix.torch.export(module, args, path, repair={"require": None}, **options)
    assert [axis.evidence for axis in made[0].axes] == ["inferred"]


class Enhancer(nn.Module):
    def __init__(self, to_length, **settings):
        super().__init__()
        self.to_length, self.settings = to_length, {"n_fft": 16, "hop_length": 4, **settings}
        self.register_buffer("window", torch.hann_window(settings.get("win_length", 16)))

    def forward(self, x):
        spectrum = torch.stft(x, window=self.window, return_complex=True, **self.settings)
        length = x.shape[1] if self.to_length else None
        cleaned = spectrum * spectrum.abs().sigmoid()
        return torch.istft(cleaned, window=self.window, length=length, **self.settings)


@BOTH
@pytest.mark.parametrize(
    "module", [Enhancer(True), Enhancer(False, win_length=12, normalized=True)]
)
def test_an_inverse_stft(dynamo, module, export, agrees):
    export(module.eval(), (torch.randn(2, 64),), **dynamic(dynamo, x={0: "batch", 1: "samples"}))
    agrees(module, torch.randn(3, 203))
    agrees(module, torch.randn(1, 41))


def test_no_step_is_begun_after_the_time_is_up(module_of, export, path):
    with pytest.raises(onnxfix.RepairError, match="out-of-time"):
        export(
            module_of(torch.tanh), (torch.randn(2, 8),), max_seconds=1e-9, **dynamic(False, x=[1])
        )
    assert not path.exists()


def test_a_failed_attempt_prints_nothing(module_of, path, capfd):
    module = module_of(lambda x: x.reshape(2, int(x.shape[1]) // 2, 2).sum(1))
    onnxfix.torch.export(
        module.eval(), (torch.randn(2, 8),), path, dynamic_shapes={"x": {1: Dim("n")}}
    )
    printed = "".join(capfd.readouterr())
    assert "❌" not in printed and len(printed.splitlines()) < 20


class Relative(nn.Module):
    """Its table by distance is made anew for an input that outgrows it, which no trace records."""

    @staticmethod
    def waves(length):
        return torch.sin(
            torch.arange(length - 1, -length, -1)[:, None] * torch.tensor([1, 1 / math.e])
        )

    def forward(self, x):
        table = TABLE if x.shape[1] <= 500 else self.waves(x.shape[1])
        middle = table.shape[0] // 2
        rows = table[middle - x.shape[1] + 1 : middle + x.shape[1]]
        return (x @ rows.T).abs().mean(2)


TABLE = Relative.waves(500)


def test_a_position_table_is_reported_as_a_limit(export, agrees):
    report = export(Relative(), (torch.randn(2, 20, 2),), **dynamic(False, x={1: "seq"}))
    assert report.axes[0].limits.max == 500
    agrees(Relative(), torch.randn(2, 500, 2))
    with pytest.raises(Exception, match="onnxfix requires"):
        agrees(Relative(), torch.randn(2, 600, 2))
