"""Where the batch lies in a tensor, and how to move it."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass

from onnxfix._rewrite.expr import Expr, call, reshape, sizes
from onnxfix._shapes.lift import Row
from onnxfix._sizes.algebra import Size, product

ONE = Size.of(1)
VIEW_COST, MOVE_COST = 1.0, 10.0


@dataclass(frozen=True)
class Layout:
    """`axis`, of size `outer * inner` for one row, becomes `outer * batch * inner`.

    Axis -1 stands for a new axis in front.
    """

    axis: int
    outer: Size = ONE


LIFTED = Layout(-1)


def batched_shape(row: Row, layout: Layout, batch: Size) -> Row:
    if layout == LIFTED:
        return (batch, *row)
    return tuple(size * batch if axis == layout.axis else size for axis, size in enumerate(row))


@functools.lru_cache(maxsize=4096)
def prefix(row: Row, layout: Layout) -> Size:
    """How many blocks the batch is interleaved into. Layouts with one prefix differ by a view."""
    return product(row[: max(layout.axis, 0)]) * layout.outer


@functools.lru_cache(maxsize=4096)
def layouts_at(row: Row, blocks: Size) -> tuple[Layout, ...]:
    found = []
    for axis, size in enumerate(row):
        outer = blocks.divide(product(row[:axis]))
        if outer is not None and size.divide(outer) is not None:
            found.append(Layout(axis, outer))
    return tuple(found) if row else (LIFTED,)


def home(row: Row) -> Layout:
    """The leftmost axis of size 1, or else outermost."""
    return Layout(row.index(ONE)) if ONE in row else Layout(0) if row else LIFTED


def for_output(row: Row, siblings: Iterable[Row], flattened: bool = False) -> Layout:
    """Where an output gets a batch that cannot be followed to one of its axes.

    Scores `[N, 1]` and boxes `[N, 4]` are flattened rows, and both become `batch * N` long. So no
    axis of size 1 is taken if a sibling has none, and no last one if the rows were `flattened`.
    """
    layout = home(row)
    flat = any(other[:1] == row[:1] and ONE not in other for other in siblings)
    trailing = layout.axis == len(row) - 1 and flattened
    return Layout(0) if layout.axis > 0 and (flat or trailing) else layout


def cost(row: Row, source: Layout, target: Layout) -> float:
    if source == target:
        return 0.0
    return VIEW_COST if prefix(row, source) == prefix(row, target) else MOVE_COST


def convert(expr: Expr, row: Row, source: Layout | None, target: Layout, batch: Size) -> Expr:
    """`expr` in another layout. With no source, it is the same for every row and is repeated."""
    if source == target:
        return expr
    shape, blocks = batched_shape(row, target, batch), prefix(row, target)
    alone = target == LIFTED or row[target.axis] == 1
    if source is None:
        if alone:
            return call("Expand", expr, sizes(shape))
        return reshape(
            call("Expand", reshape(expr, [blocks, 1, _rest(row, blocks)]), sizes([1, batch, 1])),
            shape,
        )
    start = prefix(row, source)
    if start == blocks:
        return reshape(expr, shape)
    if alone and LIFTED not in (source, target) and row[source.axis] == 1:
        order = list(range(len(row)))
        order[source.axis], order[target.axis] = target.axis, source.axis
        return call("Transpose", expr, perm=order)
    if (between := blocks.divide(start)) is not None:
        view = [start, batch, between, _rest(row, blocks)]
    elif (between := start.divide(blocks)) is not None:
        view = [blocks, between, batch, _rest(row, start)]
    else:
        return convert(convert(expr, row, source, LIFTED, batch), row, LIFTED, target, batch)
    return reshape(call("Transpose", reshape(expr, view), perm=[0, 2, 1, 3]), shape)


def _rest(row: Row, blocks: Size) -> Size:
    return product(row) // blocks
