"""Decide whether two results are the same."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

SINGLE, HALF = 1e-3, 3e-2  # relative, by the narrowest float that the model computes in
ROUNDED = 5e-2  # of the norm, where quantization can turn a rounding error into a whole step
FLOOR = 1e-6
HUGE = 1e30  # masks are filled with such numbers, which say nothing about scale


@dataclass(frozen=True)
class Tolerance:
    """Elements may differ by `rtol * |want| + atol`; by default `atol` is `rtol * std(want)`."""

    rtol: float = SINGLE
    atol: float | None = None
    norm: float = 0.0  # a difference that is this small beside the spread passes as a whole

    @classmethod
    def for_model(cls, model: ir.Model, rtol: float | None, atol: float | None) -> Tolerance:
        types = {value.dtype for value in (*model.graph.inputs, *model.graph.initializers.values())}
        nodes = list(model.graph.all_nodes())
        types |= {node.attributes["to"].value for node in nodes if "to" in node.attributes}
        half = bool(types & {ir.DataType.FLOAT16, ir.DataType.BFLOAT16})
        quantized = any("Quantize" in n.op_type or n.op_type.startswith("QLinear") for n in nodes)
        given = rtol is not None or atol is not None
        default = HALF if half else SINGLE
        return cls(default if rtol is None else rtol, atol, ROUNDED * (quantized and not given))

    def difference(self, got: Any, want: Any) -> str | None:
        """Why `got` is not `want`, or None. NaN equals NaN."""
        if isinstance(want, Mapping):
            if not isinstance(got, Mapping) or got.keys() != want.keys():
                return "other keys"
            return self.difference(np.array([got[k] for k in want]), np.array([*want.values()]))
        if want is None or got is None:
            return None if want is got else "one is absent"
        if isinstance(got, list):
            if len(got) != len(want):
                return f"{len(got)} items instead of {len(want)}"
            return next(filter(None, map(self.difference, got, want)), None)
        got, want = np.asarray(got), np.asarray(want)
        if got.shape != want.shape:
            return f"shape {list(got.shape)} instead of {list(want.shape)}"
        if got.dtype.kind in "OSU" or (got.dtype.kind in "biu" and not self.norm):
            wrong = got != want
            return f"{wrong.sum()} of {wrong.size} values differ" if wrong.any() else None
        return self._numbers(got, want)

    def _numbers(self, got: np.ndarray, want: np.ndarray) -> str | None:
        with np.errstate(all="ignore"):
            same = (got == want) | ((got != got) & (want != want))
            if same.all():
                return None
            spread = scale(want)
            got, want = got[~same].astype(np.float64), want[~same].astype(np.float64)
            gaps = np.abs(got - want)
            atol = self.rtol * spread + FLOOR if self.atol is None else self.atol
            wrong = ~(gaps <= self.rtol * np.abs(want) + atol) | np.isinf(want)
            if not wrong.any() or np.sqrt((gaps**2).sum() / same.size) < self.norm * spread:
                return None
        return f"{wrong.sum()} of {same.size} values differ, by up to {np.max(gaps[wrong]):.3g}"

    def first(self, names: Sequence[str], got: Sequence[Any], want: Sequence[Any]) -> str | None:
        """The first difference between two lists of outputs."""
        for name, a, b in zip(names, got, want, strict=False):
            if why := self.difference(a, b):
                return f"{name!r}: {why}"
        return None


def scale(array: np.ndarray) -> float:
    """How much the ordinary values of an array vary."""
    values = array.ravel()[:: max(array.size >> 20, 1)].astype(np.float64)
    values = values[np.abs(values) < HUGE]
    return float(values.std()) if values.size else 0.0
