"""Undo what running or exporting a module does to it and to the random generators."""

from __future__ import annotations

import contextlib
import copy
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from onnxfix._errors import InputError


class Snapshot:
    """A module's weights, buffers, modes and attributes. One level of containers is covered."""

    def __init__(self, module: object) -> None:
        parts = list(module.modules()) if isinstance(module, torch.nn.Module) else []
        if any(is_lazy(weight) for part in parts for weight in part.parameters(recurse=False)):
            raise InputError("the module has lazy parameters; run it once before exporting it")
        self._modes = [(part, part.training) for part in parts if hasattr(part, "training")]
        values: list[Any] = [
            value for part in parts for value in (vars(part), *vars(part).values())
        ]
        self._containers: list[tuple[Any, Any]] = [
            (value, copy.copy(value)) for value in values if isinstance(value, dict | list)
        ]
        for part in parts:
            values += [*part.parameters(recurse=False), *part.buffers(recurse=False)]
        tensors = {id(value): value for value in values if _has_data(value)}
        self._tensors = [(tensor, tensor.detach().clone()) for tensor in tensors.values()]

    def restore(self) -> None:
        for container, content in self._containers:
            if isinstance(container, list):
                container[:] = content
            elif container.keys() != content.keys() or any(
                container[key] is not value for key, value in content.items()
            ):
                container.clear()
                container.update(content)
        for part, training in self._modes:
            part.training = training
        for tensor, saved in self._tensors:
            if _form(tensor) != _form(saved):
                tensor.data = saved.clone()
            elif not torch.equal(tensor, saved):
                tensor.data.copy_(saved)

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Run the block, then put the module and the generators back."""
        python, numpy = random.getstate(), np.random.get_state()
        devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        try:
            with torch.random.fork_rng(devices):
                yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
            self.restore()


def _form(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _has_data(value: Any) -> bool:
    plain = type(value) in (torch.Tensor, torch.nn.Parameter) and not is_lazy(value)
    return plain and value.layout == torch.strided and not value.is_meta
