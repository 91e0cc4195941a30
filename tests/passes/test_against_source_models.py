"""The six failures that the project exists for, each held against PyTorch or NumPy."""

import io
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch

import onnxfix
from onnxfix._verify import final
from tests.helpers import assert_answers, codes, dims, evidence, graph, refusal, run, weights

FRAME, HOP, SAMPLES, FLOOR = 16, 8, 320, 1.5
BASIS = weights(FRAME, 5)


def spectrogram(shape):
    """Framing by Slices, a target behind a Cast in a function, and a floor over the whole batch."""
    starts = range(0, SAMPLES - FRAME + 1, HOP)
    cuts = "".join(f"s{k} = Slice(v, a{k}, b{k}, two) u{k} = Unsqueeze(s{k}, two) " for k in starts)
    body = f"""v = local.view(x, packed)  {cuts}
        frames = Concat<axis=2>({", ".join(f"u{k}" for k in starts)})
        bins = MatMul(frames, basis)  power = Mul(bins, bins)  rows = local.view(power, unpacked)
        db = Log(rows)  top = ReduceMax(db)  low = Sub(top, floor)  y = Max(db, low)"""
    view = """<domain: "local", opset_import: ["": 18]>
        view (self, size) => (out) { target = Cast<to=7>(size)  out = Reshape(self, target) }"""
    bounds = {f"{end}{k}": [k + FRAME * (end == "b")] for k in starts for end in "ab"}
    targets = {"packed": [1, 2, SAMPLES], "unpacked": [2, len(starts), 5]}
    outputs = f"float[2,{len(starts)},5] y"
    return graph(
        shape, body, outputs, 18, view, two=[2], basis=BASIS, floor=FLOOR, **bounds | targets
    )


def true_spectrogram(x):
    frames = np.lib.stride_tricks.sliding_window_view(x, FRAME, axis=1)[:, ::HOP]
    db = np.log((frames @ BASIS) ** 2)
    return np.maximum(db, db.max() - FLOOR)


@pytest.mark.parametrize("batch", ["batch", 2])
def test_spectrogram_at_batch_3_keeps_its_rows_coupled(batch):
    model, x = spectrogram([batch, SAMPLES]), weights(3, SAMPLES) * np.float32([[1], [3], [0.1]])
    with pytest.raises(Exception, match=r"requested shape|invalid dimensions"):
        run(model, {"x": x})
    fixed, report = onnxfix.repair_with_report(model)
    assert_answers(fixed, {"x": x}, [true_spectrogram(x)])
    assert evidence(report) == {"batch": "verified"}


def test_a_repair_that_splits_the_floor_by_row_fails_the_final_check(monkeypatch):
    def split(job, candidate, stated, check=final.check):
        model = candidate.model.clone()
        axes = ir.val("own_row", const_value=ir.tensor(np.array([1, 2]), name="own_row"))
        model.graph.register_initializer(axes)
        top = next(node for node in model.graph if node.op_type == "ReduceMax")
        top.resize_inputs(2)
        top.replace_input_with(1, axes)
        return check(job, replace(candidate, model=model), stated)

    monkeypatch.setattr(final, "check", split)
    finding = refusal(spectrogram([2, SAMPLES]), shapes={"x": {0: "batch"}})[0]
    assert finding.code == "check-failed"
    assert "is not what it is alone" in finding.message


def test_spectrogram_at_any_length_is_rolled_up():
    fixed = onnxfix.repair(spectrogram([2, SAMPLES]), shapes={"x": ["batch", "samples"]})
    assert len(fixed.graph.node) < 40
    assert_answers(fixed, {"x": weights(3, 501)}, [true_spectrogram(weights(3, 501))])


class UNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.down = torch.nn.Conv2d(3, 8, 3, 2, 1)
        self.attention = torch.nn.MultiheadAttention(8, 2, batch_first=True)
        self.up = torch.nn.ConvTranspose2d(8, 3, 2, 2)

    def forward(self, x):
        low = self.down(x)
        tokens = low.flatten(2).transpose(1, 2)
        attended = self.attention(tokens, tokens, tokens)[0]
        return x + self.up(attended.transpose(1, 2).reshape(low.shape))


def exported(module, example, **options):
    file = io.BytesIO()
    torch.onnx.export(module, (example,), file, dynamo=False, input_names=["x"], **options)
    return onnx.load_from_string(file.getvalue())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("declared", [True, False])
def test_unet_with_multihead_attention(declared):
    torch.manual_seed(0)
    module, axes = UNet().eval(), {0: "batch", 2: "height", 3: "width"}
    example, x = torch.randn(2 if declared else 1, 3, 8, 8), torch.randn(3, 3, 12, 20)
    model = exported(module, example, dynamic_axes={"x": axes} if declared else None)
    with pytest.raises(Exception, match=r"requested shape|invalid dimensions"):
        run(model, {"x": x.numpy()})
    fixed, report = onnxfix.repair_with_report(model, shapes=None if declared else {"x": axes})
    assert "baked-reshape" in codes(report)
    assert_answers(fixed, {"x": x.numpy()}, [module(x).detach().numpy()])


@pytest.mark.parametrize("width", [3, 7])
def test_a_bias_that_lost_its_rank(width):
    shape, bias = ["batch", 3, "height", "width"], weights(3)
    model = graph(shape, "y = Add(x, bias)", "float[batch,3,height,width] y", bias=bias)
    fixed, report = onnxfix.repair_with_report(model)
    x = weights(2, 3, 5, width)
    assert set(evidence(report).values()) == {"inferred"}
    assert_answers(fixed, {"x": x}, [x + bias[:, None, None]])


def true_stft(x):
    bins = np.fft.rfft(np.lib.stride_tricks.sliding_window_view(x, 16, axis=1)[:, ::8])
    return np.stack([bins.real, bins.imag], axis=-1)


def test_a_stale_frame_count_no_longer_misleads_the_runtime():
    body = 's = STFT(x, hop, "", frame)  y = Identity(s)  shape = Shape(s)'
    model = graph([1, "samples", 1], body, "float[1,10,9,2] y, int64[4] shape", hop=8, frame=16)
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("s", 1, [1, 10, 9, 2]))
    x = weights(1, 80, 1)
    assert run(model, {"x": x}, optimize=True)[1][1] == 10
    fixed, report = onnxfix.repair_with_report(model)
    assert codes(report) == {"stale-annotation"}
    assert_answers(fixed, {"x": x}, [true_stft(x[..., 0]), np.array([1, 9, 9, 2])])


@pytest.mark.parametrize("shape", [["batch", "samples"], ["batch", "samples", 1]])
def test_stft_is_given_a_signal_of_rank_3(shape):
    model = graph(shape, 'y = STFT(x, hop, "", frame)', "float[batch,n,9,2] y", hop=8, frame=16)
    fixed, report = onnxfix.repair_with_report(model)
    onnx.checker.check_model(fixed, full_check=True)
    x = weights(3, 100)
    assert ("signal-rank" in codes(report)) == (len(shape) == 2)
    assert report.axes[1].limits.min == 16
    assert_answers(fixed, {"x": x.reshape(3, 100, *shape[2:])}, [true_stft(x)])


def test_scaled_axes_beside_a_scalar():
    body = "blocks = Reshape(x, split)  top = ReduceMax<keepdims=0>(blocks, inner)  y = Mul(top, k)"
    model = graph("float[32,20] x, float k", body, split=[2, 16, 5, 4], inner=[1, 3])
    fixed, report = onnxfix.repair_with_report(
        model, shapes={"x": ["16*h", "4*w"]}, ranges={"h": (1, 3), "w": (4, 6)}
    )
    assert [dims(value) for value in fixed.graph.input] == [["16*h", "4*w"], []]
    assert dims(fixed.graph.output[0]) == ["h", "w"]
    assert set(report.axes[1].tried) <= {4, 5, 6}
    x, k = weights(48, 24), np.array(2, np.float32)
    assert_answers(fixed, {"x": x, "k": k}, [x.reshape(3, 16, 6, 4).max((1, 3)) * 2])
