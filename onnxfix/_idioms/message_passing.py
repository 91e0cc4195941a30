"""Graph networks, whose number of nodes is baked where no other tensor's shape meets it.

Messages are scattered into `zeros[14, 8]`, and the self loops `0, 1, ..., 13` are joined to the
edges. Each 14 is the number of nodes if the edges also index into an axis that was 14 at export.
"""

from __future__ import annotations

import functools

import numpy as np

from onnxfix._shapes.analysis import Origin
from onnxfix._shapes.ops.creation import ask_for_count
from onnxfix._shapes.priors import SMALL
from onnxfix._shapes.site import Site, Turn
from onnxfix._sizes.algebra import Kind
from onnxfix._sizes.dims import Dim


def recognise(op: Site) -> bool:
    """Only notes what to settle later, so the operator's own rule still runs."""
    kind, axis = op.node.op_type, op.attr("axis", 0)
    origins = [op.tensor(index).origin for index in op.present()]
    if op.node.domain or Origin.DATA not in origins:
        return False
    if kind in ("ScatterElements", "ScatterND") and origins[0] is not Origin.DATA:
        counts = [0] if origins[1] is Origin.DATA else []
    else:
        counts = [i for i in op.present() if kind == "Concat" and _counts_up(op, i, axis)]
    for index in counts:
        op.later(Turn.CUTS, functools.partial(_settle, op, op.shape(index)[axis]))
    return False


def _counts_up(op: Site, index: int, axis: int) -> bool:
    tensor = op.tensor(index)
    if (
        tensor.origin is not Origin.CONSTANT
        or tensor.value is None
        or tensor.value.dtype.kind != "i"
    ):
        return False
    return bool((np.moveaxis(tensor.value, axis, -1) == np.arange(tensor.value.shape[axis])).all())


def _settle(op: Site, count: Dim) -> None:
    analysis, size = op.analysis, op.solver.size
    by_data = (
        i for i in analysis.indexings if analysis.operand(i.node, i.index).origin is Origin.DATA
    )
    axes = {size(indexing.dim.size) for indexing in by_data}
    nodes = [s for s in axes if s.symbol and s.has(Kind.FREE) and s.traced == count.traced > SMALL]
    if len(nodes) == 1 and size(count.size).has(Kind.MAYBE_BAKED):
        ask_for_count(op, count, nodes, str(nodes[0]))
