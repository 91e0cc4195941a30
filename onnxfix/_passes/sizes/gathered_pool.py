"""An adaptive average pool that torch.export wrote out, since its cells do not divide the map.

mean(GatherND(x[N,C,4,4], the positions in each of 3x3 cells))  ->  rows[3,H] @ x @ columns[W,3]

The two matrices average over each cell, and are computed from the shape of `x`.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxfix._passes.base import Context, Pass
from onnxfix._results import listed
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.emit import NEW_NAMES
from onnxfix._rewrite.expr import Expr, call, const, ref, scalar
from onnxfix._shapes.analysis import Origin, ShapeAnalysis
from onnxfix._sizes.algebra import Kind, Size

CODE = "gathered-pool"
MOST_ALTERNATIVES = 4  # such as `height//3` for 3 cells over 10
CHANNELS_FIRST = [2, 3, 0, 1]  # GatherND reads the map as [H, W, N, C]
# The mean is one node where all cells are equally large. Else it is masked, summed and divided.
SUMMING, DIVIDING = ("Transpose", "Where", "Gather", "Add"), ("ReduceMean", "Div", "Mul")


def plan(context: Context) -> Rewrite:
    rewrite = Rewrite()
    nodes = context.nodes("GatherND") if context.goal.request.to_free else ()
    pools = {node: cells for node in nodes if (cells := _cells(context.analysis, node))}
    repairing = context.analyse_for_repair() if pools else None
    for node, cells in pools.items():
        assert repairing is not None
        (source, *_), mean = node.inputs, _mean_of(context.analysis, node, cells)
        lengths = (repairing.sizes(source) or ())[:2]
        if mean is not None and source is not None and any(s.has(Kind.FREE) for s in lengths):
            counts = [_count(context, repairing, node, cells, a, s) for a, s in enumerate(lengths)]
            rewrite.edit(mean).results[0] = averaged(_map_behind(source), counts)
            message = "an adaptive pool was written out for the traced size"
            rewrite.found(CODE, node, message, after=f"{listed(cells)} cells")
    return rewrite


def _count(
    context: Context,
    analysis: ShapeAnalysis,
    node: ir.Node,
    cells: list[int],
    axis: int,
    size: Size,
) -> int | None:
    """Return the number of cells along one axis, or None if the pool leaves that axis as it is."""
    count, options = cells[axis], {"fixed": Size.of(cells[axis])}
    if count == size.traced and size.has(Kind.FREE):
        message = f"the pool has as many cells as {size}, and may leave that axis as it is"
        default = "fixed" if len(set(cells)) == 1 else "whole"
        choice = context.choices.ask(
            CODE, node, message, options | {"whole": size}, default=default, topic=f"axis{axis}"
        )
        return None if choice == "whole" else count
    shares = ((size + up) // k for k in range(2, size.traced) for up in (0, k - 1))
    others = [s for s in shares if s.traced == count and s.symbols and not analysis.others.tell(s)]
    context.choices.keep_alternatives(CODE, node, options["fixed"], others[:MOST_ALTERNATIVES])
    return count


def averaged(x: Expr, cells: Sequence[int | None]) -> Expr:
    """Return `x[N, C, H, W]` pooled to `[N, C, *cells]`, as `adaptive_avg_pool2d` does it."""
    rows, columns = cells
    pooled = x if rows is None else call("MatMul", _averaging(x, 2, rows), x)
    if columns is None:
        return pooled
    return call("MatMul", pooled, call("Transpose", _averaging(x, 3, columns)))


def is_pooled(value: ir.Value | None) -> bool:
    """Whether `averaged` has been written for this map, whose type its matrices are given."""
    uses = value.uses() if value is not None else ()
    casts = (node for node, index in uses if (node.op_type, index) == ("CastLike", 1))
    return any((node.name or "").startswith(NEW_NAMES) for node in casts)


def _averaging(x: Expr, axis: int, count: int) -> Expr:
    """Return the matrix `[count, length]`. Cell k is `k*length//count` to where the next begins."""
    length = call("Gather", call("Shape", x), scalar(axis))
    at = call("Mul", call("Range", scalar(0), length, scalar(1)), scalar(count))
    begins = call("Mul", const(np.arange(count)[:, None], np.int64), length)
    inside = call(
        "And",
        call("Less", call("Sub", begins, scalar(count)), at),
        call("Less", at, call("Add", begins, length)),
    )
    ones = call("Cast", inside, to=int(ir.DataType.FLOAT))
    return call("CastLike", call("Div", ones, call("ReduceSum", ones, axes=[1])), x)


def _cells(analysis: ShapeAnalysis, node: ir.Node) -> list[int]:
    """Return the number of cells along each axis, if the indices list the positions in them."""
    indices, shape = analysis.operand(node, 1), analysis.sizes(node.inputs[0]) or ()
    table = indices.value if indices.origin is Origin.CONSTANT else None
    if table is None or table.ndim != 5 or table.shape[-1] != 2 or len(shape) != 4:
        return []
    for axis, length in enumerate(size.traced for size in shape[:2]):
        count, width = table.shape[2 * axis : 2 * axis + 2]
        starts = np.arange(count)[:, None] * length // count
        wanted = np.minimum(starts + np.arange(width), length - 1)
        if not (table[..., axis] == (wanted if axis else wanted[..., None, None])).all():
            return []
    divides = not (shape[0].traced % table.shape[0] or shape[1].traced % table.shape[2])
    return [] if divides else [table.shape[0], table.shape[2]]


def _mean_of(analysis: ShapeAnalysis, gather: ir.Node, cells: list[int]) -> ir.Node | None:
    """Return the node that ends the pool. The check of the pass shows whether it is the mean."""
    pending = list(gather.successors())
    for node in pending:
        if node.op_type in DIVIDING:
            shape = (analysis.sizes(node.outputs[0]) or ())[2:]
            return node if list(shape) == cells else None
        if node.op_type not in SUMMING:
            return None
        pending += [user for user in node.successors() if user not in pending]
    return None


def _map_behind(value: ir.Value) -> Expr:
    source = value.producer()
    if source is not None and list(source.attributes.get_ints("perm", ())) == CHANNELS_FIRST:
        return ref(source.inputs[0])
    return call("Transpose", ref(value), perm=CHANNELS_FIRST)


PASS = Pass(CODE, plan)
