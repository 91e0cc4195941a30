"""The optimisation profile for TensorRT's trtexec."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnxfix._results import Axis
from onnxfix._shapes.request import Request
from onnxfix._sizes.limits import holds
from onnxfix._sizes.solver import Condition

FLAGS = ("--minShapes", "--optShapes", "--maxShapes")
MOST_STOPS = 4096
Sizes = dict[str, int]


def flags(request: Request, axes: Sequence[Axis], joint: Sequence[Condition]) -> tuple[str, ...]:
    """Nothing unless a free axis has a range. The axes without one stay at one size.

    TensorRT rejects a profile that breaks a limit on several axes, so such axes shrink alike.
    """
    free = [axis for axis in axes if axis.name in request.independent]
    if not any(axis.range for axis in free):
        return ()
    binding, ends = request.bind(), {a.name: _ends(a, request.sizes[a.name]) for a in free}
    fixed = {axis.name: axis.limits.min for axis in axes if axis not in free}

    def takes(sizes: Sizes) -> bool:
        every = fixed | sizes
        return all(holds([c], {s: every[s.name] for s in c.gap.symbols}) for c in joint)

    least, usual, most = ({name: sizes[k] for name, sizes in ends.items()} for k in range(3))
    steps = {axis.name: axis.limits.multiple_of for axis in free}
    if (low := next(filter(takes, _between(least, most, steps)), None)) is None:
        return ()
    high = next(filter(takes, _between(most, low, steps)))
    usual = {name: min(max(size, low[name]), high[name]) for name, size in usual.items()}
    profile = low, next(filter(takes, _between(usual, low, steps))), high
    # A name with a colon, as TensorFlow gives them, must be quoted.
    names = {
        name: f"'{name}'" if ":" in name else name
        for name, dims in binding.inputs.items()
        if not all(dim.static for dim in dims or ())
    }
    words = []
    for flag, sizes in zip(FLAGS, profile, strict=True):
        shapes = binding.shapes(sizes)
        specs = (f"{text}:{'x'.join(map(str, shapes[name] or ()))}" for name, text in names.items())
        words.append(f"{flag}={','.join(specs)}")
    return tuple(words)


def _between(start: Sizes, end: Sizes, steps: Sizes) -> Iterator[Sizes]:
    """Yield the sizes on the line from `start` to `end`, each axis moving by whole steps."""
    counts = {name: (end[name] - start[name]) // steps[name] for name in start}
    stops = min(max(1, *map(abs, counts.values())), MOST_STOPS)
    for k in range(stops + 1):
        yield {name: start[name] + counts[name] * k // stops * steps[name] for name in start}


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
