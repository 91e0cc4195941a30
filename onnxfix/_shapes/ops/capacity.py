"""The most tokens that an expert takes, which is mostly worked out from the number of tokens."""

from __future__ import annotations

import math

from onnxfix._shapes.roles import listed_axes
from onnxfix._shapes.site import Site
from onnxfix._sizes.algebra import Kind, Size
from onnxfix._sizes.dims import Dim

AHEAD = 4  # nodes


def question_capacity(op: Site, dim: Dim, end: Size) -> None:
    """A Slice keeps the first few of the positions that a NonZero lists, for a Scatter to fill."""
    if not op.repairing or not dim.size.has(Kind.DATA):
        return
    axes = [axis.size for axis in listed_axes(op.analysis, op.node, 0)]
    names = dict.fromkeys(s.name for size in axes for s in size.symbols if s.kind is Kind.FREE)
    if not names or not 0 < (end.number or 0) < math.prod(size.traced for size in axes):
        return
    users = [op.node]
    for _ in range(AHEAD):
        users += [user for node in users for user in node.successors()]
    if any(user.op_type.startswith("Scatter") for user in users):
        message = f"at most {end} of the chosen are kept, which may be a share of all"
        op.choices.ask("capacity", op.node, message, ["fixed"], suspects=names)
