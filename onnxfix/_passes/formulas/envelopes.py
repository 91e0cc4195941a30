"""The sum of overlapping windows: it rises, repeats with the hop, and falls."""

from __future__ import annotations

import numpy as np

from onnxfix._passes.formulas.lines import Axes
from onnxfix._rewrite.edits import Guard
from onnxfix._rewrite.expr import Expr, arange, call, const, scalar
from onnxfix._sizes.algebra import Size


def envelope(array: np.ndarray, axes: Axes, hop: int | None) -> tuple[Expr, Guard] | None:
    """The stored ends with as many hops between them as fit, and the least length for that."""
    if hop is None or len(axes) != 1 or array.dtype.kind != "f":
        return None
    ((axis, size),) = axes.items()
    count = size.traced
    if (size - count).divide(hop) is None or count < 3 * hop:
        return None
    rows = np.moveaxis(array, axis, 0).reshape(count, -1)
    slack = 16 * float(np.finfo(array.dtype).eps)
    breaks = np.flatnonzero(~np.isclose(rows[hop:], rows[:-hop], slack, 0).all(axis=1))
    middle = (count - hop) // 2
    head = int(breaks[breaks <= middle].max(initial=-1)) + 1
    tail = count - hop - int(breaks[breaks >= middle].min(initial=count - hop))
    if count - head - tail < 2 * hop:
        return None
    at = arange(size)
    repeating = call("Add", call("Mod", call("Sub", at, scalar(head)), scalar(hop)), scalar(head))
    from_end = call("Add", at, scalar(count - size))
    index = call("Where", call("Less", at, scalar(size - tail)), repeating, from_end)
    index = call("Where", call("Less", at, scalar(head)), at, index)
    guard = Guard(size, Size.of(head + tail), False, f"{size} >= {head + tail}")
    return call("Gather", const(array), index, axis=axis), guard
