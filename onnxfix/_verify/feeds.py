"""Make inputs for a model, at any sizes."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix._shapes.guesses import value_at
from onnxfix._shapes.roles import Role, is_mask
from onnxfix._verify.compare import Tolerance
from onnxfix._verify.runtime import RunError

STYLES = ("signed", "positive", "ones", "zeros")  # tried in turn until the original runs
GAINS = ((16, True), (256, True), (16, False), (-16, False), (1024, False))  # factor, signed
Shapes = Mapping[str, tuple[int, ...] | None]


@dataclass(frozen=True)
class Sampler:
    """Random inputs with distinct rows, indices inside their tables, and padded masks.

    An input in `samples` is made from that instead.
    """

    inputs: Sequence[ir.Value]
    roles: Mapping[str, Role]
    gibibytes: float
    samples: Mapping[str, Any] = field(default_factory=dict)
    style: str = STYLES[0]

    def is_mask(self, value: ir.Value) -> bool:
        return value.dtype == ir.DataType.BOOL or (
            is_mask(value) and value.name not in self.samples
        )

    def is_setting(self, name: str, array: Any) -> bool:
        """Return whether an input is a setting, such as a sample rate or a Resize's scales."""
        role = self.roles.get(name)
        return getattr(array, "size", 0) == 1 if role is None else bool(role.entries)

    def feed(self, shapes: Shapes, sizes: Mapping[str, int], seed: int = 0) -> dict[str, Any]:
        count = sum(math.prod(shape or ()) for shape in shapes.values())
        if count * 8 > self.gibibytes * 2**30:
            message = (
                f"its inputs would hold {count:,} numbers; raise the limit with --check-memory"
            )
            raise RunError(message, "memory")
        feed = {}
        for value in self.inputs:
            name = value.name or ""
            random = np.random.default_rng([seed, zlib.crc32(name.encode(errors="replace"))])
            shape = shapes.get(name)
            sample = self.samples.get(name)
            if isinstance(sample, np.ndarray) and sample.size:
                turns = 0 if self.is_setting(name, sample) else seed  # its entries have an order
                feed[name] = self._within_role(name, _resized(sample, shape, turns), sizes)
            else:
                feed[name] = self._typed(value, value.type, shape, sizes, random)
        return feed

    def _within_role(self, name: str, array: np.ndarray, sizes: Mapping[str, int]) -> np.ndarray:
        """Real indices and lengths, brought inside the axes that they are about."""
        role = self.roles.get(name)
        if role is None or role.entries or array.dtype.kind not in "iu":
            return array
        if array.max() <= (top := _largest(role, sizes)):  # `top` may not even fit its type
            return array
        return (
            np.minimum(array, top)
            if role.up_to
            else np.where(array > top, array % (top + 1), array)
        )

    def _typed(
        self,
        value: ir.Value,
        kind: Any,
        shape: tuple[int, ...] | None,
        sizes: Mapping[str, int],
        random: np.random.Generator,
    ) -> Any:
        if isinstance(kind, ir.OptionalType):
            return self._typed(value, kind.elem_type, shape, sizes, random)
        if isinstance(kind, ir.SequenceType):
            return [self._typed(value, kind.elem_type, shape, sizes, random) for _ in range(2)]
        if kind is None:
            raise RunError(f"no values can be made up for the input {value.name!r}")
        shape = (1,) if shape is None else shape
        if kind.dtype == ir.DataType.STRING:
            return np.array(["a", "b", "onnx", "1"], object)[random.integers(0, 4, (1, *shape))][
                0, ...
            ]
        return np.asarray(self._numbers(value, shape, sizes, random)).astype(
            kind.dtype.numpy(), copy=False
        )

    def _numbers(
        self,
        value: ir.Value,
        shape: tuple[int, ...],
        sizes: Mapping[str, int],
        random: np.random.Generator,
    ) -> Any:
        assert value.dtype is not None
        role, whole = self.roles.get(value.name or ""), not value.dtype.is_floating_point()
        if role is not None and role.entries:  # it may have been given a batch since
            return np.resize([value_at(entry, sizes) for entry in role.entries], shape)
        if self.style in ("ones", "zeros") and whole:
            return np.full(shape, int(self.style == "ones"))
        if (
            self.is_mask(value)
            and shape
            and shape[-1] > 1
            and (role is None or "mask" in (value.name or ""))
        ):
            lengths = random.integers((shape[-1] + 1) // 2, shape[-1], (*shape[:-1], 1))
            return np.arange(shape[-1]) < lengths
        if self.is_mask(value) and value.dtype != ir.DataType.BOOL:
            return np.ones(shape)
        if role is not None and whole:
            top = _largest(role, sizes)
            values = random.integers((top + 1) // 2 if role.up_to else 0, top + 1, shape)
            if role.up_to and values.size:
                values.flat[0] = top  # a mask may be made as long as the longest row
            return values
        if value.dtype == ir.DataType.BOOL:
            return random.integers(0, 2, shape)
        if whole:
            return random.integers(*((0, 128) if value.dtype.itemsize == 1 else (1, 5)), shape)
        if self.style == "signed" and shape:
            return random.standard_normal(shape, np.float32)
        return random.uniform(0.1, 1, shape)


def _largest(role: Role, sizes: Mapping[str, int]) -> int:
    tops = (*(size - 1 for size in role.below), *role.up_to)
    return max(min(int(value_at(top, sizes)) for top in tops), 0)


def amplified(
    feed: Mapping[str, Any], names: Sequence[str], factor: int, signed: bool
) -> dict[str, Any]:
    """The feed with these inputs scaled up, and all of one sign unless `signed`."""
    return dict(feed) | {n: scaled(feed[n] if signed else abs(feed[n]), factor) for n in names}


def shaken(feed: Mapping[str, Any], names: Sequence[str], tolerance: Tolerance) -> dict[str, Any]:
    """The feed with a rounding error in each element of these inputs."""
    random, result = np.random.default_rng(0), dict(feed)
    for name in names:
        step = max(tolerance.rtol / 100, 2.0**-10 * (feed[name].itemsize <= 2))
        result[name] = scaled(feed[name], 1 + step * random.uniform(-1, 1, feed[name].shape))
    return result


def signals(feed: Mapping[str, Any], inputs: Sequence[ir.Value]) -> list[str]:
    """The inputs that may be scaled: tensors of floats, other than masks and single settings."""
    floats = (v for v in inputs if v.dtype and v.dtype.is_floating_point() and not is_mask(v))
    arrays = ((v.name or "", feed.get(v.name or "")) for v in floats)
    return [name for name, array in arrays if isinstance(array, np.ndarray) and array.size > 1]


def scaled(array: np.ndarray, factor: Any) -> np.ndarray:
    with np.errstate(over="ignore"):
        # The ufunc converts piece by piece, so no wide copy of a large input is made.
        return np.multiply(array, factor, np.empty_like(array), dtype=np.float64, casting="unsafe")


def _resized(sample: np.ndarray, shape: tuple[int, ...] | None, seed: int) -> np.ndarray:
    """The user's sample, cut or repeated to `shape`. Repeats are rolled, so that they differ."""
    for axis, size in enumerate(shape or ()):
        other = max(set(range(sample.ndim)) - {axis}, key=sample.shape.__getitem__, default=axis)
        repeats = range(-(-size // sample.shape[axis]))
        sample = np.concatenate([np.roll(sample, k, other) for k in repeats], axis).take(
            range(size), axis
        )
    return np.roll(sample, seed, int(np.argmax(sample.shape))) if sample.ndim else sample
