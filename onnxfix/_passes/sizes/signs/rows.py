"""Signs that the graph was written for the traced rows, and mixes or drops those of a batch."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxfix._families import BROADCASTING, RANDOM, RECURRENT
from onnxfix._graphs import downstream, label
from onnxfix._passes.batch.location import On, axis_with_batch, locate
from onnxfix._passes.sizes.signs.sign import Sign
from onnxfix._shapes import roles
from onnxfix._shapes.analysis import Origin, ShapeAnalysis
from onnxfix._shapes.indices import fixed_picks
from onnxfix._sizes.algebra import Size, Symbol

STRETCHING = (*BROADCASTING, "Expand", "Tile", "Gemm", "Einsum")


def find(analysis: ShapeAnalysis, batch: Symbol, named: bool) -> Iterator[Sign]:
    """`named` says that the axis is called the batch, and not only taken for it by its place."""
    yield from _views(analysis, batch)
    yield from _lost_offsets(analysis, batch)
    yield from _numbered_rows(analysis, batch, named)
    yield from _shared_noise(analysis, batch)


def _shared_noise(analysis: ShapeAnalysis, batch: Symbol) -> Iterator[Sign]:
    """Noise of shape `[1, 8]` is added to `[batch, 8]`. Noise of shape `[8]` is meant for all."""
    sources = [
        node
        for node in analysis.nodes
        if node.op_type in RANDOM and not _has_batch(analysis, node.outputs[0])
    ]
    for source in sources:
        noise = downstream(analysis.model, source.outputs)
        shared = {value for value in noise if not _has_batch(analysis, value)}
        users = (user for value in shared for user in value.consumers())
        if any(_spreads_over_batch(analysis, user, shared, batch) for user in users):
            message = f"{source.op_type} draws noise for one sample, which the whole batch gets"
            yield Sign(source, Size.of(batch), 1, message, sure=True)


def _has_batch(analysis: ShapeAnalysis, value: ir.Value) -> bool:
    return any(map(analysis.reading.holds_batch, analysis.sizes(value) or ()))


def _spreads_over_batch(
    analysis: ShapeAnalysis, node: ir.Node, shared: set[ir.Value], batch: Symbol
) -> bool:
    """Whether the node stretches an axis of size 1 in a `shared` operand along the batch."""
    result, axis = analysis.sizes(node.outputs[0]), axis_with_batch(analysis, node.outputs[0])
    if result is None or axis is None or node.op_type not in STRETCHING:
        return False
    operands = node.inputs[2:] if node.op_type == "Gemm" else node.inputs
    shapes = [analysis.sizes(value) or () for value in operands if value in shared]
    if node.op_type == "Einsum":
        return any(shape[:1] == (1,) for shape in shapes)
    return any(len(shape) >= len(result) - axis for shape in shapes)


def _views(analysis: ShapeAnalysis, batch: Symbol) -> Iterator[Sign]:
    """A Reshape that has a number where the rows are, so that a -1 further on takes the batch."""
    axes = {v.name or "": axis_with_batch(analysis, v) for v in analysis.model.graph.inputs}
    found = locate(analysis, {name: axis for name, axis in axes.items() if axis is not None})
    blocks = {
        v: place.blocks for v, place in found.items() if isinstance(place, On) and place.blocks
    }
    for (node, _), operand in analysis.operands.items():
        if node.op_type != "Reshape" or node.inputs[0] not in blocks or -1 not in operand.stored:
            continue
        before, target = blocks[node.inputs[0]], [size.traced for size in operand.resolved]
        taker = operand.stored.index(Size.of(-1))
        places = (axis for axis in range(taker) if math.prod(target[:axis]) == before)
        numbers = [n for axis in places if (n := operand.stored[axis].number)]
        if axis_with_batch(analysis, node.outputs[0]) != taker or not numbers:
            continue
        size, count = Size.of(batch), numbers[0]
        if before % (math.prod(target[:taker]) or 1):
            message = f"Reshape has a {count} for the batch, and moves the samples to another axis"
            yield Sign(node, size, count, message, sure=count == 1)
        elif count == 1 and (meeting := _meeting_after(analysis, batch, node)) is not None:
            message = f"Reshape merges all samples, and {label(meeting)} works across them"
            yield Sign(node, size, 1, message, sure=False)
        elif count == 1 and (output := _joined_output(analysis, batch, node)) is not None:
            message = f"Reshape merges all samples, and {output.name!r} has them so"
            yield Sign(node, size, 1, message, sure=False)


def _meeting_after(analysis: ShapeAnalysis, batch: Symbol, view: ir.Node) -> ir.Node | None:
    """The first node after `view` that mixes the rows, or cuts the axis that they are merged in."""
    reached = downstream(analysis.model, view.outputs)
    nodes = [
        *(a.node for a in roles.mixing(analysis, batch)),
        roles.first_constant_index(analysis, batch),
    ]
    return next((node for node in nodes if node and reached.intersection(node.inputs)), None)


def _joined_output(analysis: ShapeAnalysis, batch: Symbol, view: ir.Node) -> ir.Value | None:
    """An output after `view` that has the rows behind an axis of size 1.

    A recurrence wants its batch second, which is reason enough for such a view.
    """
    cells = [node for node in analysis.nodes if node.op_type in RECURRENT]
    reached, direct = (downstream(analysis.model, view.outputs, but) for but in ((), cells))
    for value in (value for value in analysis.model.graph.outputs if value in reached):
        shape, axis = analysis.sizes(value) or (), axis_with_batch(analysis, value)
        is_unexplained = value in direct or Size.of(batch) not in shape
        if axis is not None and is_unexplained and 1 in shape[:axis]:
            return value
    return None


def _lost_offsets(analysis: ShapeAnalysis, batch: Symbol) -> Iterator[Sign]:
    """`flat[arange(batch) * seq + index]`, where the offsets were folded to 0."""
    for indexing in analysis.indexings:
        node, index = indexing.node, indexing.index
        row = analysis.solver.size(indexing.dim.size).divide(Size.of(batch))
        if row is None or row == 1 or analysis.operand(node, index).origin is not Origin.DATA:
            continue
        uses = {use: analysis.operand(*use) for use in roles.behind(node, index)}
        by_row = {
            tensor.origin
            for (owner, i), tensor in uses.items()
            if any(batch in size.atoms for size in analysis.sizes(owner.inputs[i]) or ())
        }
        zero = any(
            owner.op_type == "Add" and tensor.value is not None and not tensor.value.any()
            for (owner, _), tensor in uses.items()
        )
        among = analysis.operand(node, index).among
        within_row = among is not None and analysis.solver.size(among.size) == row
        if by_row == {Origin.DATA} and (zero or within_row):
            message = f"{node.op_type} indexes the flattened batch, with no offset for each sample"
            yield Sign(node, Size.of(batch), 1, message, sure=True)


def _numbered_rows(analysis: ShapeAnalysis, batch: Symbol, named: bool) -> Iterator[Sign]:
    """A Python loop over the rows leaves a Gather for each, and often a ScatterND."""
    model, size = analysis.model, Size.of(batch)
    if not (picks := fixed_picks(analysis, size)):
        return
    mixed = downstream(model, [v for a in roles.mixing(analysis, batch) for v in a.node.outputs])
    picks = {node: at for node, at in picks.items() if node.inputs[0] not in mixed}
    rows = np.unique(np.concatenate([*picks.values()])) if picks else np.zeros(0)
    if not picks or len(rows) != rows[-1] + 1:
        return
    first, count = next(iter(picks)), len(rows)
    which = "sample 0 is" if count == 1 else f"samples 0 to {count - 1} are"
    sources = [v for v in model.graph.inputs if axis_with_batch(analysis, v) is not None]
    of_rows = downstream(model, sources)
    only_picked = of_rows - downstream(model, sources, but=picks)
    if fill := next((node for node in picks if node.op_type.startswith("Scatter")), None):
        # To overwrite one row of the data may be meant. To leave the rest of a new tensor is not.
        sure = fill.inputs[0] not in of_rows or count > 1
        yield Sign(fill, size, count, f"{which} filled by number, and no other", named and sure)
    elif only_picked.intersection(model.graph.outputs):
        yield Sign(first, size, count, f"{which} picked by number, and no other is read", named)
    elif named and _holds_features(analysis, first.inputs[0]):
        yield Sign(first, size, count, f"{which} picked by number, for the whole batch", False)


def _holds_features(analysis: ShapeAnalysis, value: ir.Value | None) -> bool:
    """Positions, masks and lengths are often read from row 0 on purpose, as all rows share them."""
    signals = [
        given
        for given in analysis.model.graph.inputs
        if given.dtype is not None and given.dtype.is_floating_point() and not roles.is_mask(given)
    ]
    tables = [node.outputs[0] for node in analysis.nodes if _is_embedding(analysis, node)]
    return value in downstream(analysis.model, [*signals, *tables])


def _is_embedding(analysis: ShapeAnalysis, node: ir.Node) -> bool:
    table = analysis.operand(node, 0).stored if node.op_type == "Gather" else None
    return (
        table is not None
        and table.dtype.is_floating_point()
        and analysis.operand(node, 1).origin is Origin.DATA
    )
