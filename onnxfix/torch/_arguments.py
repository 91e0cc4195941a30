"""The example arguments of a module, as a flat list that can be refilled."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree
from typing_extensions import Self

from onnxfix._errors import InputError

Shapes = Mapping[int, tuple[int, ...]]  # by the position of the leaf


@dataclass(frozen=True)
class Arguments:
    """`(args, kwargs)`, flattened. Leaves are tensors, numbers and whatever else was passed."""

    leaves: tuple[Any, ...]
    tree: pytree.TreeSpec

    @classmethod
    def of(cls, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> Self:
        leaves, tree = pytree.tree_flatten((tuple(args), dict(kwargs or {})))
        return cls(tuple(leaves), tree)

    def unpack(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """`(args, kwargs)` with copies of the tensors, which a module may write to."""
        copies = [x.detach().clone() if isinstance(x, torch.Tensor) else x for x in self.leaves]
        return pytree.tree_unflatten(copies, self.tree)

    def replacing(self, leaves: Mapping[int, Any]) -> Self:
        return replace(self, leaves=tuple(leaves.get(k, x) for k, x in enumerate(self.leaves)))

    def resized(self, shapes: Shapes, fresh: bool = False) -> Self:
        """The tensors cut or repeated to `shapes`. With `fresh`, floats are drawn anew."""
        new = {k: _resized(self.leaves[k], shape) for k, shape in shapes.items()}
        if fresh:
            new |= {k: _redrawn(x, k) for k, x in new.items() if x.is_floating_point()}
        return self.replacing(new)

    def with_lengths(self, example: Arguments, frames: Mapping[int, int]) -> Self:
        """Scale each vector of lengths, whose longest was all of an axis, to that axis's new size.

        `frames` has the new size of each free axis by its size in the example.
        """
        new = {}
        for k, (old, lengths) in enumerate(zip(example.leaves, self.leaves, strict=True)):
            whole = torch.is_tensor(old) and old.dtype in (torch.int32, torch.int64)
            if whole and old.dim() == 1 and old.numel() and (longest := int(old.max())) in frames:
                scaled = -(-lengths * frames[longest] // max(int(lengths.max()), 1))
                falling = bool((old.diff() <= 0).all())  # as a packed sequence may need them
                new[k] = scaled.sort(descending=True).values if falling else scaled
        return self.replacing(new)


def _resized(tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    if not tensor.numel():
        return tensor.new_zeros(shape)
    for axis, size in enumerate(shape):
        positions = torch.arange(size, device=tensor.device) % tensor.shape[axis]
        tensor = tensor.detach().index_select(axis, positions)
    return tensor


def _redrawn(tensor: torch.Tensor, seed: int) -> torch.Tensor:
    """Distinct values with the example's signs, zeros and infinities, unless it is all zeros."""
    noise = np.random.default_rng(seed).uniform(0.5, 1, tuple(tensor.shape))
    factors = torch.as_tensor(noise).to(tensor)
    return tensor * factors if tensor.any() else factors


def signature(module: Any) -> inspect.Signature | None:
    """None for compiled TorchScript, which has no Python signature."""
    try:
        return inspect.signature(getattr(module, "forward", module))
    except (TypeError, ValueError):
        return None


def bind(module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments by the names of their parameters."""
    parameters = signature(module)
    if parameters is None:
        raise InputError(f"a {type(module).__name__} has no Python signature to name its inputs by")
    try:
        return dict(parameters.bind(*args, **kwargs).arguments)
    except TypeError as error:
        raise InputError(f"the example does not fit forward{parameters}: {error}") from error


def split(
    module: Any, args: Any, kwargs: Mapping[str, Any] | None, dynamo: bool
) -> tuple[tuple, dict]:
    """Read `args` as `torch.onnx.export` does: a dict at the end holds keyword arguments.

    To the TorchScript exporter a list is one argument, such as the images of a detector.
    """
    args = tuple(args) if isinstance(args, tuple | list if dynamo else tuple) else (args,)
    if kwargs or not args or not isinstance(args[-1], dict):
        return args, dict(kwargs or {})
    if (parameters := signature(module)) is not None:
        try:
            parameters.bind(*args[:-1], **args[-1])
        except TypeError:
            return args, {}
    return args[:-1], dict(args[-1])


def positional(module: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    """The arguments as the TorchScript exporter passes them: by position, defaults included."""
    parameters = signature(module)
    rest = list(parameters.parameters.values())[len(args) :] if parameters else []
    given = (kwargs.get(parameter.name, parameter.default) for parameter in rest)
    return (*args, *(value for value in given if value is not inspect.Parameter.empty))
