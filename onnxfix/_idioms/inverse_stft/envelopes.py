"""The sum of overlapping windows: it rises, repeats with the hop, and falls."""

from __future__ import annotations

import numpy as np

from onnxfix._passes.sizes.formulas.constant import Constant, Fit, family
from onnxfix._rewrite.edits import Guard
from onnxfix._rewrite.expr import arange, call, const, scalar
from onnxfix._shapes.roles import overlap_add_behind


@family
def envelope(constant: Constant) -> Fit | None:
    """Return the stored ends with as many hops between them as fit."""
    array, axes, node = constant.grid, constant.axes, constant.node
    source = (
        overlap_add_behind(node, 1 - constant.index) if node.op_type in ("Div", "Mul") else None
    )
    if source is None or len(axes) != 1 or array.dtype.kind != "f" or constant.varies_by_sample:
        return None
    hop = source.attributes.get_ints("strides", [1])[-1]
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
    expr, guard = call("Gather", const(array), index, axis=axis), Guard.at_least(size, head + tail)
    return constant.from_grid(Fit(expr, ["the envelope of an overlap-add"], [guard]))
