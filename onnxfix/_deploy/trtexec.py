"""The optimisation profile for TensorRT's trtexec."""

from __future__ import annotations

from collections.abc import Sequence

from onnxfix._results import Axis
from onnxfix._shapes.request import Request

FLAGS = ("--minShapes", "--optShapes", "--maxShapes")


def flags(request: Request, axes: Sequence[Axis]) -> tuple[str, ...]:
    """Nothing unless a free axis has a range. The axes without one stay at one size."""
    free = [axis for axis in axes if axis.name in request.independent]
    if not any(axis.range for axis in free):
        return ()
    binding, ends = request.bind(), {a.name: _ends(a, request.sizes[a.name]) for a in free}
    # A name with a colon, as TensorFlow gives them, must be quoted.
    names = {
        name: f"'{name}'" if ":" in name else name
        for name, dims in binding.inputs.items()
        if not all(dim.static for dim in dims or ())
    }
    words = []
    for k, flag in enumerate(FLAGS):
        shapes = binding.shapes({name: sizes[k] for name, sizes in ends.items()})
        specs = (f"{text}:{'x'.join(map(str, shapes[name] or ()))}" for name, text in names.items())
        words.append(f"{flag}={','.join(specs)}")
    return tuple(words)


def _ends(axis: Axis, traced: int) -> tuple[int, int, int]:
    """The least, the usual and the largest size, each within the limits."""
    if axis.range is None:
        return traced, traced, traced
    (low, high), limits = axis.range, axis.limits
    low = low if low == 0 and 0 in axis.tried else max(low, limits.min)
    low += (limits.remainder - low) % limits.multiple_of
    high = min(filter(None, (high, limits.max)), default=max(low, traced))
    high = max(low, high - (high - limits.remainder) % limits.multiple_of)
    return low, min(max(traced, low), high), high
