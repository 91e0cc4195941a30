"""Sizes that leak into values, recovered by exporting again."""

import math

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

import onnxfix

AXES = {"dynamo": False, "input_names": ["x"], "dynamic_axes": {"x": {0: "batch", 1: "h", 2: "w"}}}


def frames(x):
    pooled = functional.avg_pool1d(x, 3, 2)
    return pooled.sum(2) / (len(pooled[0, 0]) + 0.5)


LEAKS = {
    "mean": lambda x: x.sum(2) / len(x[0, 0]),
    "line": lambda x: x + (3 * len(x[0, 0]) - 7),
    "inverse": lambda x: x * (1 / (2 * len(x[0, 0]) + 1)),
    "logarithm": lambda x: x * (0.37 * math.log(len(x[0, 0]))),
    "inner-size": frames,
    "filled": lambda x: x @ torch.full((len(x[0, 0]), 2), 3 / len(x[0, 0])),
    "padding": lambda x: functional.pad(x, (0, -len(x[0, 0]) % 8)),
    "third": lambda x: x[..., len(x[0, 0]) // 3 :],
}


@pytest.mark.parametrize("leak", LEAKS)
def test_a_leak_is_recovered(leak, module_of, export, agrees):
    module = module_of(LEAKS[leak])
    export(module, (torch.randn(2, 12, 12),), **AXES | {"dynamic_axes": {"x": {2: "w"}}})
    agrees(module, torch.randn(2, 12, 7))
    agrees(module, torch.randn(2, 12, 58))


def test_leaks_of_several_axes_that_were_one_or_equal(module_of, export, agrees):
    def function(x):
        batch, h, w = len(x), len(x[0]), len(x[0, 0])
        return x * (batch * h * w + 1) ** -0.5 + h / w

    module = module_of(function)
    export(module, (torch.randn(1, 12, 12),), **AXES)
    agrees(module, torch.randn(4, 41, 7))
    agrees(module, torch.randn(1, 4, 58))


def test_a_leak_under_torch_export(module_of, export, agrees):
    module = module_of(lambda x: x.sum(1) / (2 * len(x[0]) + 3))
    report = export(module, (torch.randn(2, 12),), dynamic_shapes={"x": {1: Dim("seq")}})
    (moved,) = [finding for finding in report.findings if finding.code == "moved-constant"]
    assert moved.after == "2*seq+3"
    agrees(module, torch.randn(2, 77))


def test_other_sizes_are_those_that_the_module_takes(module_of, export, agrees):
    module = module_of(lambda x: x.reshape(2, -1, 8).sum(1) / (len(x[0]) + 1))
    export(module, (torch.randn(2, 16),), **AXES | {"dynamic_axes": {"x": {1: "n"}}})
    agrees(module, torch.randn(2, 88))


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 4)
        self.register_buffer("table", torch.randn(40, 4))

    def forward(self, ids, mask):
        return (self.embedding(ids) + self.table[: len(ids[0])]) * mask.reshape(len(ids), -1, 1)


def test_a_folded_table_gets_its_whole_length_back(export, agrees):
    module, args = Positions(), (torch.randint(20, (1, 6)), torch.ones(1, 6))
    axes = {"ids": [0, 1], "mask": [0, 1]}
    export(module, args, dynamo=False, input_names=list(axes), dynamic_axes=axes)
    agrees(module, torch.randint(20, (3, 40)), torch.rand(3, 40))


class Cached(nn.Module):
    def forward(self, x, past, mask):
        return (torch.cat([past, x], 1) * mask).sum(1) / (2 * len(mask[0]) + 1)


def test_an_axis_that_is_the_sum_of_two_others(export, agrees):
    axes = {"x": {1: "seq"}, "past": {1: "cached"}, "mask": {1: "total"}}
    args = (torch.randn(1, 3), torch.randn(1, 4), torch.ones(1, 7))
    export(Cached(), args, dynamo=False, input_names=list(axes), dynamic_axes=axes)
    agrees(Cached(), torch.randn(1, 1), torch.randn(1, 30), torch.rand(1, 31))


def test_an_unrolled_loop_raises(module_of, export):
    module = module_of(lambda x: sum(x[:, k] * (k + 1) ** 2 for k in range(len(x[0]))))
    with pytest.raises(onnxfix.RepairError, match="graph-varies"):
        export(module, (torch.randn(2, 4, 3),), **AXES)
