"""A module as the source of true answers for its ONNX model."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from onnxfix.torch._arguments import Arguments
from onnxfix.torch._state import Snapshot

logger = logging.getLogger("onnxfix")
Inputs = Mapping[str, int]  # the position of the leaf behind each input of a model

_MEANS = {"randn": 0.0, "randn_like": 0.0, "rand": 0.5, "rand_like": 0.5}


class _WithoutNoise(TorchFunctionMode):
    """Random operators give their mean, as they do in the models that are checked.

    Under any such mode torch also leaves its fused attention path, as it does in an export.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").partition(".")[0]
        if func is functional.dropout or name == "dropout":
            return args[0] if args else kwargs["input"]
        result = func(*args, **(kwargs or {}))
        return result.fill_(_MEANS[name]) if name in _MEANS else result


@dataclass(frozen=True)
class Reference:
    """Runs the module from the same state each time."""

    module: Callable[..., Any]
    snapshot: Snapshot
    training: bool | None = None  # the mode that the exporter sets, if it sets one

    def run(self, arguments: Arguments) -> list[np.ndarray]:
        args, kwargs = arguments.unpack()
        with self.snapshot.kept(), torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if self.training is not None and isinstance(self.module, torch.nn.Module):
                self.module.train(self.training)
            with _WithoutNoise():
                result = self.module(*args, **kwargs)
            return [to_array(leaf) for leaf in pytree.tree_leaves(result) if leaf is not None]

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
