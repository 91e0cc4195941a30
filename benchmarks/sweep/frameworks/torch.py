"""PyTorch. A family's module is made small, with random weights under which every branch shows."""

import copy
import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxslim
import torch
from torch import nn

from benchmarks.sweep.family import Family, Feed

BatchNorm = nn.modules.batchnorm._BatchNorm
KEPT = 2  # of a run of like blocks, since blocks often alternate


class Exported(nn.Module):
    def __init__(self, module: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.module, self.call = module, call

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        result = self.call(self.module, *inputs)
        return tuple(result) if isinstance(result, tuple | list) else (result,)


class Source:
    def __init__(self, family: Family) -> None:
        torch.set_num_threads(1)
        torch.manual_seed(0)
        self._module = module = Exported(family.make(), family.call).eval()
        if family.name.startswith(("timm", "torchvision")):
            _shorten(module)
        with torch.no_grad():
            randomise(module)
            calibrate(module, _tensors(family.feed({**family.traced, "batch": 4})))

    def answer(self, feed: Feed) -> list[np.ndarray] | None:
        """Some modules remember sizes, so each call gets a copy."""
        try:
            with torch.no_grad():
                return [out.numpy() for out in copy.deepcopy(self._module)(*_tensors(feed))]
        except (AssertionError, IndexError, RuntimeError, ValueError):
            return None

    def export(self, exporter: str, feed: Feed, path: Path) -> None:
        dynamo = exporter == "torch.export"
        torch.onnx.export(
            copy.deepcopy(self._module),
            _tensors(feed),
            path,
            input_names=list(feed),
            dynamo=dynamo,
            opset_version=20 if dynamo else 17,
            external_data=False,
        )
        if exporter == "onnxslim":
            onnx.save(onnxslim.slim(onnx.load(path)), path)


def _tensors(feed: Feed) -> tuple[torch.Tensor, ...]:
    return tuple(map(torch.tensor, feed.values()))


def _shorten(module: nn.Module) -> None:
    """Drop the blocks of a stage that only repeat the ones before."""

    def likeness(block: nn.Module) -> tuple[Any, ...]:
        return type(block), [weight.shape for weight in block.parameters()]

    for stage in [m for m in module.modules() if type(m) is nn.Sequential]:
        runs = (list(run) for _, run in itertools.groupby(list(stage), likeness))
        spare = {block for run in runs for block in run[KEPT:]}
        for name, block in list(stage.named_children()):
            if block in spare:
                delattr(stage, name)


def randomise(module: nn.Module) -> None:
    """Libraries start many branches at or near zero, where a wrong repair would not show."""
    for layer in module.modules():
        for name, weight in layer.named_parameters(recurse=False):
            if not weight.requires_grad:
                continue
            is_layer = isinstance(layer, nn.Linear | nn.modules.conv._ConvNd | nn.RNNBase)
            if (
                weight.ndim > 1
                and (is_layer or "weight" in name)
                and type(layer) is not nn.Embedding
            ):
                weight.normal_(0, 1 / math.sqrt(weight[0].numel()))
            elif name in ("weight", "scale"):
                weight.normal_(1, 0.1) if weight.ndim < 2 else weight.normal_(0, 0.5)
            else:
                weight.normal_(0, 0.1 if name == "bias" else 0.5)


def calibrate(module: nn.Module, inputs: Sequence[torch.Tensor]) -> None:
    """Give each batch norm the scale of what reaches it, so that values neither fade nor swell."""

    def measure(norm: Any, given: tuple[torch.Tensor, ...]) -> None:
        if norm.running_var is not None:
            norm.running_var.fill_(float(given[0].square().mean()) + 1e-6)

    norms = [layer for layer in module.modules() if isinstance(layer, BatchNorm)]
    hooks = [norm.register_forward_pre_hook(measure) for norm in norms]
    module(*inputs)
    for hook in hooks:
        hook.remove()
