"""The most tokens that an expert takes, which is mostly worked out from the number of tokens."""

from __future__ import annotations

import math

from onnxfix._shapes.roles import listed_axes
from onnxfix._shapes.site import Site
from onnxfix._sizes.algebra import Kind, Size

AHEAD = 4  # nodes


def recognise(op: Site) -> bool:
    if op.node.op_type == "Slice":
        shape, ends = op.shape(0), op.entries(2, "ends")
        for axis, end in zip(op.ints(3, "axes") or range(len(ends)), ends, strict=True):
            if shape[op.axis(axis, len(shape))].size.has(Kind.DATA):
                _question_capacity(op, end)
    return False


def _question_capacity(op: Site, end: Size) -> None:
    """A Slice keeps the first few of the positions that a NonZero lists, for a Scatter to fill."""
    axes = [axis.size for axis in listed_axes(op.analysis, op.node, 0)]
    if not any(size.has(Kind.FREE) for size in axes) or not 0 < (end.number or 0) < math.prod(
        size.traced for size in axes
    ):
        return
    users = [op.node]
    for _ in range(AHEAD):
        users += [user for node in users for user in node.successors()]
    if any(user.op_type.startswith("Scatter") for user in users):
        message = f"an expert takes at most {end} tokens, which may be a share of all tokens"
        op.choices.ask("capacity", op.node, message, ["fixed"], along=axes, is_suspect=True)
