"""A stored table with a row for each position, which serves no longer input than it has rows.

Add(x, positions[1,16,C])  ->  Add(x, positions[:, :seq]), and seq <= 16
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from onnxfix._passes.base import Context, Pass
from onnxfix._passes.sizes.formulas import position_grid
from onnxfix._rewrite.edits import Guard, Rewrite
from onnxfix._rewrite.expr import Expr, arange, call, const, ref, reshape, scalar
from onnxfix._shapes.analysis import Origin, ShapeAnalysis
from onnxfix._shapes.facts import Shifted, TableCut, ZeroEnds
from onnxfix._shapes.guesses import Choices
from onnxfix._sizes.algebra import Kind, Size
from onnxfix._sizes.dims import Dim

CODE = "position-table"


def plan(context: Context) -> Rewrite:
    """Tables that the graph cuts or indexes itself. `folded_constant` finds those that were cut."""
    rewrite, analysis = Rewrite(), context.analysis
    for indexing in analysis.indexings:
        node, size = indexing.node, analysis.solver.size(indexing.dim.size)
        origins = {analysis.operand(node, index).origin for index in (0, indexing.index)}
        if origins == {Origin.CONSTANT} and size != 1 and not size.has(Kind.FREE):
            shape = analysis.used_shape(node, indexing.index) or ()
            if not _resize_grid(analysis, context.choices, rewrite, node):
                _question_area(analysis, context.choices, node, shape)
    for node, cut in analysis.facts(TableCut).items():
        _question_area(analysis, context.choices, node, [Dim(cut.length)])
        size = analysis.solver.size(cut.length)
        if size.number is None and (half := centred_on(analysis, size)):
            _cut_from_the_middle(analysis, rewrite, node, cut, half)
        elif size.number is None:
            rewrite.guards.append(Guard.at_most(size, cut.rows))
    return rewrite


def _resize_grid(
    analysis: ShapeAnalysis, choices: Choices, rewrite: Rewrite, node: ir.Node
) -> bool:
    """`Gather(table, [0, 1, ...])` for each cell of a map, after any class tokens."""
    table, ids = analysis.operand(node, 0).stored, analysis.operand(node, 1).value
    shape = analysis.shape(node.outputs[0]) or ()
    if node.op_type != "Gather" or table is None or ids is None or len(table.shape) != 2:
        return False
    if len(shape) < 2:
        return False
    *tokens, cells = (rows := analysis.solver.structured(shape[-2])).parts or (rows,)
    axes = {a: factor.size for a, factor in enumerate(cells.factors) if not factor.static}
    in_order = np.array_equal(ids.ravel(), np.arange(table.shape.numpy()[0]))
    if not (
        in_order and position_grid.spans_a_map(analysis, axes) and all(t.static for t in tokens)
    ):
        return False
    if choices.answer(CODE, node) or analysis.others.tell(cells.size):
        return False
    before, grid = np.split(np.asarray(table.numpy()), [rows.traced - cells.traced])
    how = position_grid.INTERPOLATIONS[position_grid.ask(choices, node, axes)]
    if choices.is_open(node, position_grid.TOPIC):
        return False
    grid = grid.reshape(*(factor.traced for factor in cells.factors), -1)
    resized = reshape(position_grid.resized(grid, axes, how), [-1, grid.shape[-1]])
    joined = call("Concat", const(before), resized, axis=0) if len(before) else resized
    rewrite.edit(node).results[0] = reshape(joined, (dim.size for dim in shape))
    return True


def _cut_from_the_middle(
    analysis: ShapeAnalysis, rewrite: Rewrite, node: ir.Node, cut: TableCut, half: Size
) -> None:
    """A table by distance is read to both sides of the distance 0."""
    centre, source = cut.first + half.traced - 1, node.inputs[0]
    rows = rows_around(ref(source), cut.axis, centre, cut.rows, half)
    rewrite.edit(node).results[0] = rows
    if not (source and (pad := source.producer()) and pad in analysis.facts(ZeroEnds)):
        rewrite.guards.append(Guard.at_most(half, min(centre + 1, cut.rows - centre)))


def takes_last_rows(choices: Choices, node: ir.Node, index: int, size: Size, likely: bool) -> bool:
    """Which end of a table a shorter input takes. `likely` is whether the start is far likelier."""
    message = f"a stored table has a row for each of {size}; a shorter input takes some of them"
    options, default, topic = ["first", "last"], "first" if likely else None, f"input{index}"
    return (
        choices.ask(CODE, node, message, options, default=default, topic=topic, along=[size])
        == "last"
    )


def _question_area(
    analysis: ShapeAnalysis, choices: Choices, node: ir.Node, dims: Iterable[Dim]
) -> None:
    """The first rows of a table over `height*width` are not the positions of a smaller image."""
    for dim in map(analysis.solver.structured, dims):
        for part in dim.parts or (dim,):
            if analysis.others.tell(part.size):
                continue  # their answers will show it
            if part.factors and not part.static and not analysis.reading.holds_batch(part.size):
                message = f"a stored table has a row for each of {dim.size}, which fits one grid"
                choices.ask(CODE, node, message, ["first"])


def centred_on(analysis: ShapeAnalysis, size: Size) -> Size | None:
    """The number of queries, if `size` counts distances to both sides of each."""
    counts = (analysis.solver.size(fact.queries.size) for fact in analysis.facts(Shifted).values())
    return next((count for count in counts if size == count * 2 - 1), None)


def rows_around(table: Expr, axis: int, centre: int, rows: int, half: Size) -> Expr:
    """The rows for the distances below `half`. Beyond the table's ends, its last rows go on."""
    at = call("Add", arange(half * 2 - 1), scalar(centre + 1 - half))
    at = call("Min", call("Max", at, scalar(0)), scalar(rows - 1))
    return call("Gather", table, at, axis=axis)


PASS = Pass(CODE, plan)
