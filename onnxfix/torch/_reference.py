"""A module as the source of true outputs for its ONNX model."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from onnxfix._verify.runner import OFF_CENTRE
from onnxfix.torch._arguments import Arguments
from onnxfix.torch._state import Snapshot

logger = logging.getLogger("onnxfix")
Inputs = Mapping[str, int]  # the position of the leaf behind each input of a model


class _WithoutChance(TorchFunctionMode):
    """Random operators give the fixed draw that they give in the models that are checked.

    Under any such mode torch also leaves its fused attention path, as it does in an export.
    """

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").partition(".")[0], kwargs or {}
        self.calls.append(name)
        if func is functional.dropout or name == "dropout":
            return args[0] if args else kwargs["input"]
        result = func(*args, **kwargs)
        draw = _draw(name, args, kwargs)
        return result if draw is None else result.copy_(torch.as_tensor(draw))


def _draw(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Return the fixed draw of a random function of torch, or None for any other function."""

    def parameters(given: Sequence[Any], names: tuple[str, str]) -> list[Any]:
        values = dict(zip(names, (0.0, 1.0), strict=True)) | dict(zip(names, given, strict=False))
        return [kwargs.get(key, values[key]) for key in names]

    if name in ("normal", "normal_"):
        mean, spread = parameters(args[name == "normal_" :], ("mean", "std"))
        return mean + OFF_CENTRE.normal * spread
    if name == "uniform_":
        low, high = parameters(args[1:], ("from", "to"))
        return low + OFF_CENTRE.uniform * (high - low)
    return {"randn": OFF_CENTRE.normal, "rand": OFF_CENTRE.uniform}.get(name.removesuffix("_like"))


@dataclass(frozen=True)
class Reference:
    """Runs the module from the same state each time."""

    module: Callable[..., Any]
    snapshot: Snapshot
    training: bool | None = None  # the mode that the exporter sets, if it sets one

    def run(self, arguments: Arguments) -> list[np.ndarray]:
        return self.traced(arguments)[0]

    def traced(self, arguments: Arguments) -> tuple[list[np.ndarray], list[str]]:
        """Return the outputs, and the names of the torch functions that the module called."""
        args, kwargs = arguments.unpack()
        with self.snapshot.kept(), torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if self.training is not None and isinstance(self.module, torch.nn.Module):
                self.module.train(self.training)
            with _WithoutChance() as mode:
                result = self.module(*args, **kwargs)
            leaves = pytree.tree_leaves(result)
            return [to_array(leaf) for leaf in leaves if leaf is not None], mode.calls

    def answer(self, arguments: Arguments) -> list[np.ndarray] | None:
        """None if the module does not take these arguments."""
        try:
            return self.run(arguments)
        except Exception as error:
            logger.debug("the module turns down a trial input: %r", error)
            return None


def filled(example: Arguments, inputs: Inputs, feed: Mapping[str, np.ndarray]) -> Arguments:
    """The example, with the arrays of a feed in the places of its leaves."""
    leaves = example.leaves
    return example.replacing({k: _like(feed[name], leaves[k]) for name, k in inputs.items()})


def feed_of(arguments: Arguments, inputs: Inputs, model: ir.Model) -> dict[str, np.ndarray]:
    types = {value.name: value.dtype for value in model.graph.inputs}
    arrays = {name: to_array(arguments.leaves[leaf]) for name, leaf in inputs.items()}
    return {n: a.astype(t.numpy()) if (t := types[n]) else a for n, a in arrays.items()}


def to_array(value: Any) -> np.ndarray:
    """A copy, as ONNX holds it: a complex number is a pair."""
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    tensor = value.dequantize() if value.is_quantized else value.detach().resolve_conj()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return np.array(ir.tensor(tensor.cpu()).numpy())


def _like(array: np.ndarray, example: Any) -> Any:
    if not isinstance(example, torch.Tensor):
        return array.item()
    native = array.dtype.isbuiltin == 1  # bfloat16 and float8 are extensions
    tensor = torch.from_numpy(np.array(array, None if native else np.float32))
    return (torch.view_as_complex(tensor) if example.is_complex() else tensor).to(example)
