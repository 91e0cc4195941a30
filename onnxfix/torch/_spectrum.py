"""Take `torch.stft(..., return_complex=True)` through the TorchScript exporter.

That exporter has no complex tensors. While it traces, the module gets a `Spectrum` in their
place: two real tensors, with the operations that lead from a spectrum back to real numbers.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from onnxfix.torch import _istft

# What does the same to the real and to the imaginary parts.
LAYOUT = {"clone", "contiguous", "detach", "flatten", "flip", "movedim", "narrow", "permute"}
LAYOUT |= {"reshape", "squeeze", "swapaxes", "transpose", "unflatten", "unsqueeze", "view"}
MAKERS: dict[Any, Callable[..., tuple[torch.Tensor, torch.Tensor]]] = {
    torch.complex: lambda real, imag: (real, imag),
    torch.polar: lambda radius, angle: (radius * angle.cos(), radius * angle.sin()),
    torch.view_as_complex: lambda pairs: (pairs.select(-1, 0), pairs.select(-1, 1)),
}
SHAPE = {"device", "dim", "ndim", "shape", "size"}


class UnsupportedError(RuntimeError, AttributeError):
    """The module computes with complex numbers."""

    def __init__(self, operation: str) -> None:
        super().__init__(f"dynamo=False cannot export {operation!r} of a complex STFT")


@dataclass(frozen=True, eq=False)
class Spectrum:
    """A complex tensor, as its parts."""

    real: torch.Tensor
    imag: torch.Tensor

    def abs(self) -> torch.Tensor:
        return (self.real * self.real + self.imag * self.imag).sqrt()

    __abs__ = absolute = abs

    def angle(self) -> torch.Tensor:
        # The exporter's atan2 is NaN at 0/0, and -pi on the negative real axis.
        on_axis = self.imag == 0
        turned = torch.atan2(torch.where(on_axis, 1.0, self.imag), self.real)
        return torch.where(on_axis, (self.real < 0).to(turned.dtype) * math.pi, turned)

    def view_as_real(self) -> torch.Tensor:
        return torch.stack([self.real, self.imag], -1)

    istft = _istft.istft

    def __getitem__(self, index: Any) -> Spectrum:
        return self._each(lambda part: part[index])

    def __mul__(self, factor: Any) -> Spectrum:
        if isinstance(factor, Spectrum):
            a, b, c, d = self.real, self.imag, factor.real, factor.imag
            return Spectrum(a * c - b * d, a * d + b * c)
        return self._each(lambda part: part * _real(factor, "*"))

    __rmul__ = mul = __mul__

    def __truediv__(self, divisor: Any) -> Spectrum:
        return self._each(lambda part: part / _real(divisor, "/"))

    def __add__(self, other: Any) -> Spectrum:
        raise UnsupportedError("arithmetic")

    __radd__ = __sub__ = __rsub__ = __pow__ = __matmul__ = __rtruediv__ = __add__

    def __getattr__(self, name: str) -> Any:
        if name in SHAPE:
            return getattr(self.real, name)
        if name not in LAYOUT:
            raise UnsupportedError(name)
        return lambda *args, **kwargs: self._each(lambda part: getattr(part, name)(*args, **kwargs))

    def _each(self, function: Callable[[torch.Tensor], torch.Tensor]) -> Spectrum:
        return Spectrum(function(self.real), function(self.imag))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ == "mul":
            args = sorted(args, key=lambda argument: not isinstance(argument, cls))
        if not args or not isinstance(args[0], cls):
            raise UnsupportedError(func.__name__)
        member = getattr(args[0], func.__name__)
        return member(*args[1:], **(kwargs or {})) if callable(member) else member


def _real(operand: Any, operation: str) -> Any:
    if isinstance(operand, Spectrum | complex):
        raise UnsupportedError(operation)
    return operand


def _is_complex_stft(func: Any, kwargs: Any) -> bool:
    return func is torch.stft and bool((kwargs or {}).get("return_complex"))


class RealSpectra(TorchFunctionMode):
    """Under this mode, a complex STFT gives a `Spectrum`, and its inverse takes one."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run = functools.partial(func, *args, **(kwargs or {}))
        if _istft.takes(func, kwargs):
            return _istft.istft(*args, **(kwargs or {}))
        if func in MAKERS and not kwargs:
            return Spectrum(*MAKERS[func](*args))
        if not _is_complex_stft(func, kwargs):
            return run()
        pairs = run(return_complex=False)
        return Spectrum(pairs.select(-1, 0), pairs.select(-1, 1))


class Watch(TorchFunctionMode):
    """Notes whether a complex STFT is computed, and whether one is inverted."""

    seen = inverted = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.inverted |= _istft.takes(func, kwargs)
        self.seen |= self.inverted or _is_complex_stft(func, kwargs)
        return func(*args, **(kwargs or {}))
