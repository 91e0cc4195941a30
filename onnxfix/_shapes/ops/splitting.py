"""Split, whose pieces end at cut points like those of a Slice."""

from __future__ import annotations

import itertools

import numpy as np

from onnxfix._shapes.analysis import How, Lane
from onnxfix._shapes.facts import EvenSplit
from onnxfix._shapes.lift import Lift
from onnxfix._shapes.ops.slicing import between, cut_point, read_cut
from onnxfix._shapes.registry import lifts, rule
from onnxfix._shapes.site import Site
from onnxfix._sizes.algebra import Size, ceil_div
from onnxfix._sizes.dims import Dim
from onnxfix._sizes.fitting import Series


@rule("Split")
def split(op: Site) -> None:
    shape, count = op.shape(0), len(op.results)
    axis = op.axis(op.attr("axis", 0), len(shape))
    dim = shape[axis]
    axes: list[Lane | Dim] = op.along(0, skip=[axis] if count > 1 else [])
    lengths = _split_lengths(op, dim, count)
    if count > 1:
        op.across([dim], How.CUT)
    elif isinstance(lane := axes[axis], Lane) and (op.node, 1) in op.analysis.operands:
        lane.entry = (1, 0)
    for index, length in enumerate(lengths):
        if count > 1:
            axes[axis] = length
        op.output(axes, index)


@lifts("Split")
def lift_split(lift: Lift) -> None:
    lift.shift_axis(0)


def _split_lengths(op: Site, dim: Dim, count: int) -> list[Dim]:
    if not op.has(1) and op.attr("split") is None:
        even = len(dim.parts) == count and len({part.traced for part in dim.parts}) == 1
        if even and op.repairing and len(set(dim.parts)) > 1:
            op.note(EvenSplit(dim.parts))
            return list(dim.parts)
        length = ceil_div(dim.size, count) if op.opset >= 18 else dim.size // count
        if op.opset < 18:
            op.solver.require(length * count, dim.size, True, op.node)
        lengths = [Dim(length)] * (count - 1) + [Dim(dim.size - length * (count - 1))]
        op.at_least(lengths[-1].size, 1)
        return lengths
    stored = op.entries(1, "split")
    if op.repairing and not dim.static and all(size.number for size in stored):
        edges = list(itertools.accumulate(size.traced for size in stored))
        pieces, axis = op.elsewhere(1, "split"), op.axis(op.attr("axis", 0), len(op.shape(0)))
        sums = np.cumsum([piece.values for piece in pieces], axis=0).tolist() if pieces else []
        elsewhere = [Series(pieces[0].points, tuple(values)) for values in sums]
        points = [
            read[0]
            if (read := read_cut(op, axis, elsewhere[k : k + 1]))
            else cut_point(op, dim, edge, f"cut{k}")
            for k, edge in enumerate(edges[:-1])
        ]
        bounds = itertools.pairwise([Size.of(0), *points, dim.size])
        lengths = [between(dim, first, last, 1) for first, last in bounds]
        for part in lengths:
            op.at_least(part.size, 1)
    else:
        lengths = [Dim(size) for size in stored]
        op.equal(dim, sum(stored, Size.of(0)))
    op.operand(1, stored, [length.size for length in lengths], attribute=("split", 13))
    return lengths
