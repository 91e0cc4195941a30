"""Stand in for `torch.onnx.export` in other people's code."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch
import torch.onnx.utils

from onnxfix.torch._export import export, is_exporting
from onnxfix.torch._exporters import replaced
from onnxfix.torch._settings import MAX_SECONDS, Settings

Function = Callable[..., Any]


class _Patch:
    """The replacements for the whole process, shared by all the open `hook` blocks."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._blocks: list[Settings] = []  # the last one counts
        self._replaced: list[tuple[Function, Function]] = []  # each original, and its stand-in

    def enter(self, settings: Settings) -> None:
        with self._lock:
            if not self._blocks:
                usual, legacy = torch.onnx.export, torch.onnx.utils.export
                self._replaced = [
                    (usual, self._wrap(usual, usual)),
                    (legacy, self._wrap(legacy, inspect.unwrap(usual), dynamo=False)),
                ]
                for original, stand_in in self._replaced:
                    _rebind(original, stand_in)
            self._blocks.append(settings)

    def leave(self, settings: Settings) -> None:
        with self._lock:
            self._blocks = [block for block in self._blocks if block is not settings]
            if not self._blocks:
                for original, stand_in in self._replaced:
                    _rebind(stand_in, original)
                torch.onnx.export = self._replaced[0][0]

    def _wrap(self, original: Function, exporter: Function, **implied: Any) -> Function:
        @functools.wraps(original)
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            # Somebody may keep this function beyond the block.
            if not (blocks := self._blocks[-1:]) or is_exporting():
                return original(*args, **kwargs)
            token = replaced.set(exporter)
            try:
                return export(*args, **(vars(blocks[0]) | implied | kwargs))
            finally:
                replaced.reset(token)

        return stand_in


def _rebind(old: object, new: object) -> None:
    """Replace a global in every module, to reach `from torch.onnx import export` too."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            # `vars` would make a lazy module load itself.
            names = object.__getattribute__(module, "__dict__")
            names.update({name: new for name, value in list(names.items()) if value is old})


_patch = _Patch()


@contextlib.contextmanager
def hook(
    *,
    examples: Sequence[Any] = (),
    repair: Mapping[str, Any] | None = None,
    max_seconds: float = MAX_SECONDS,
) -> Iterator[None]:
    """Make `torch.onnx.export` behave as `onnxfix.torch.export` in the block, in all threads.

    The arguments are passed on to each such export.
    """
    _patch.enter(settings := Settings(examples, repair or {}, max_seconds))
    try:
        yield
    finally:
        _patch.leave(settings)
