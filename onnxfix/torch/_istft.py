"""`torch.istft` in real arithmetic, which both exporters write for any batch and length."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode


def istft(
    input: Any,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: torch.Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Any = None,
    return_complex: bool = False,
) -> torch.Tensor:
    """One transposed convolution inverts each frame, windows it and adds it to the others."""
    real, imag = input.real, input.imag
    single, hop, width = real.dim() == 2, hop_length or n_fft // 4, win_length or n_fft
    parts = torch.cat([real, imag], -2)
    parts = parts.unsqueeze(0) if single else parts
    window = real.new_ones(width) if window is None else window
    window = functional.pad(window, ((n_fft - width) // 2, (n_fft - width + 1) // 2))
    basis = _basis(n_fft, int(real.shape[-2]), normalized)
    # The TorchScript exporter must be told the shape of a kernel in plain numbers.
    kernel = (torch.from_numpy(basis).to(real.dtype) * window).reshape(len(basis), 1, n_fft)
    signal = functional.conv_transpose1d(parts, kernel, stride=hop)
    frames, squares = torch.ones_like(parts[:, :1]), (window * window).reshape(1, 1, n_fft)
    envelope = functional.conv_transpose1d(frames, squares, stride=hop)
    start = n_fft // 2 if center else 0
    end = -start if start and length is None else None
    signal = signal[:, 0, start:end] / envelope[:, 0, start:end]
    if length is not None:
        signal = functional.pad(signal, (0, length))[:, :length]
    return signal[0] if single else signal


def _basis(size: int, bins: int, normalized: bool) -> np.ndarray:
    """The frame that a 1 in each real part gives, and then in each imaginary part."""
    units = np.concatenate([np.eye(bins), 1j * np.eye(bins)])
    return np.fft.irfft(units, size, norm="ortho" if normalized else "backward")


def takes(func: Any, kwargs: Any) -> bool:
    return func in (torch.istft, torch.Tensor.istft) and not (kwargs or {}).get("return_complex")


class RealInverse(TorchFunctionMode):
    """Under this mode, `torch.istft` is the function above."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (istft if takes(func, kwargs) else func)(*args, **(kwargs or {}))
