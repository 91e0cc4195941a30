"""Constant indices, which take their meaning from the axis that they index.

Gather(x[N,12], 11)                ->  Gather(x, seq - 1)
Gather(flat, Mul(rows, 12) + k)    ->  Gather(flat, Mul(rows, seq) + k)
"""

from __future__ import annotations

from collections import defaultdict

import numpy as np
import onnx_ir as ir

from onnxfix._passes.base import Context, Pass
from onnxfix._passes.sizes import unrolled_loop
from onnxfix._results import listed
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.expr import (
    Expr,
    call,
    cast,
    const,
    ref,
    scalar,
    sizes,
)
from onnxfix._shapes.analysis import Indexing, Origin, ShapeAnalysis
from onnxfix._shapes.guesses import Choices
from onnxfix._shapes.indices import caches, index_uses, strides
from onnxfix._shapes.priors import NEAR
from onnxfix._sizes.algebra import Kind, Size
from onnxfix._sizes.dims import Dim

CODE = "baked-index"
QUESTION = "ambiguous-index"


def plan(context: Context) -> Rewrite:
    rewrite, analysis, choices = Rewrite(), context.analysis, context.choices
    cached = caches(analysis)
    for (node, index), dims in index_uses(analysis).items():
        _rescale(analysis, rewrite, node, index, dims)
    picked: dict[Size, list[tuple[Indexing, np.ndarray]]] = defaultdict(list)
    for indexing in analysis.indexings:
        size = analysis.solver.size(indexing.dim.size)
        if analysis.operand(indexing.node, indexing.index).origin is not Origin.CONSTANT:
            continue
        if not size.has(Kind.FREE):
            _after_cache(analysis, rewrite, indexing, cached)
            continue
        known = all(symbol.recorded for symbol in size.symbols)
        if known and (positions := _fixed_positions(analysis, choices, indexing)) is not None:
            picked[size].append((indexing, positions))
    for size, group in picked.items():
        covered = {int(p) % size.traced for _, positions in group for p in positions}
        if len(covered) == size.traced > NEAR and len(group) > 1:
            unrolled_loop.refuse(choices, group[-1][0].node, size)
            continue
        for indexing, positions in group:
            _anchor(analysis, choices, rewrite, indexing, positions)
    return rewrite


def _is_read(analysis: ShapeAnalysis, node: ir.Node, index: int, size: Size) -> bool:
    """Whether other exports show if the operand follows `size`. `moved_constant` then has it."""
    return analysis.others.have(node, index) and analysis.others.tell(size)


def _rescale(
    analysis: ShapeAnalysis, rewrite: Rewrite, node: ir.Node, index: int, dims: list[Dim]
) -> None:
    """A factor or a few offsets that step through a flattened axis by one of its strides."""
    value, shape = analysis.operand(node, index).value, analysis.used_shape(node, index) or ()
    if value is None or not value.any() or not all(dim.static for dim in shape):
        return
    for stride in (stride for dim in dims for stride in strides(dim)):
        if _is_read(analysis, node, index, stride):
            continue
        scales = node.op_type == "Mul" and value.size == 1 and value.item() == stride.traced
        offsets = node.op_type == "Add" and value.size > 1 and not np.any(value % stride.traced)
        if scales or offsets:
            steps = const(value // stride.traced, value.dtype)
            rewrite.edit(node).operands[index] = call("Mul", steps, scalar(stride, value.dtype))
            message = "an index is scaled by the traced size"
            rewrite.found(CODE, node, message, stride.traced, stride)
            return


def _fixed_positions(
    analysis: ShapeAnalysis, choices: Choices, indexing: Indexing
) -> np.ndarray | None:
    """The positions picked, unless they are rebuilt along with an axis of the indices."""
    node, table = indexing.node, analysis.operand(indexing.node, indexing.index).value
    shape = analysis.used_shape(node, indexing.index) or ()
    free = [axis for axis, dim in enumerate(shape) if not dim.static]
    if table is None:
        if not free:
            message = f"{indexing.dim.size} is indexed by constants that could not be worked out"
            choices.refuse(CODE, node, message, "give that axis a fixed size in --shape")
        return None
    table = table if indexing.component is None else table[..., indexing.component]
    if any(np.diff(table, axis=axis).any() for axis in free if axis < table.ndim):
        return None
    size = analysis.solver.size(indexing.dim.size)
    if size.traced == 1 and any(shape[axis].size == size for axis in free):
        message = f"{size} was 1 at export, so its indices cannot be told from a fixed 0"
        choices.refuse(CODE, node, message, "export with a size above 1")
    return np.unique(table)


def _anchor(
    analysis: ShapeAnalysis,
    choices: Choices,
    rewrite: Rewrite,
    indexing: Indexing,
    positions: np.ndarray,
) -> None:
    """Decide whether fixed positions count from the start of a free axis or from its end."""
    node, dim = indexing.node, analysis.solver.resolve(indexing.dim)
    size, whole, batch = dim.size, dim.traced, analysis.reading.batch
    if (
        batch is not None
        and size.atoms & batch.atoms
        and not _is_read(analysis, node, indexing.index, batch)
    ):
        message = f"samples {listed(positions[:8])} of {size} are picked by number"
        advice = "keep the batch at its traced size, or run each sample alone with --loop-batch"
        choices.refuse("rows-by-number", node, message, advice)
        return
    if _is_read(analysis, node, indexing.index, size):
        return
    forward = positions[positions >= 0]
    head = dim.parts[0].traced if dim.parts and dim.parts[0].static else 0
    if not len(forward) or forward[-1] < max(head, 1):
        return
    first, last = int(forward[0]), int(forward[-1])
    if 2 * last + 1 < whole and (last <= NEAR or 4 * last < whole):
        return
    tail = dim.parts[-1].traced if dim.parts and dim.parts[-1].static else 0
    default = "end" if whole - first <= tail or (whole - first <= NEAR < first) else None
    message = f"positions {listed(forward[:8])} of {whole} may count from either end of {size}"
    options = {"start": Size.of(last)}
    options |= {"end": size - whole + last} if len(forward) == len(positions) else {}
    topic = "" if indexing.component is None else f"axis{indexing.component}"
    if (
        choices.ask(QUESTION, node, message, options, default=default, topic=topic, along=[size])
        == "end"
    ):
        _offset(analysis, rewrite, indexing, size - whole)
        after = listed(size - whole + int(p) for p in forward[:8])
        rewrite.found(CODE, node, "an index holds the traced size", listed(forward[:8]), after)


def _offset(analysis: ShapeAnalysis, rewrite: Rewrite, indexing: Indexing, offset: Size) -> None:
    node, index = indexing.node, indexing.index
    table = analysis.operand(node, index).value
    assert table is not None
    shift: Expr = scalar(offset, table.dtype)
    if indexing.component is not None:
        entries = (offset if k == indexing.component else 0 for k in range(table.shape[-1]))
        shift = cast(sizes(entries), np.int64, table.dtype)
    operands = rewrite.edit(node).operands
    operands[index] = call("Add", operands.get(index) or ref(node.inputs[index]), shift)


def _after_cache(
    analysis: ShapeAnalysis, rewrite: Rewrite, indexing: Indexing, cached: list[tuple[Size, Size]]
) -> None:
    """Position ids that start at the length of the cache."""
    table = analysis.operand(indexing.node, indexing.index).value
    if table is None or (indexing.component is not None and table.shape[-1] > 1):
        return
    rotary = indexing.node.op_type == "RotaryEmbedding"
    if not rotary and analysis.operand(indexing.node, 0).origin is not Origin.CONSTANT:
        return
    for past, new in cached:
        if _is_read(analysis, indexing.node, indexing.index, past):
            continue
        count = 1 if rotary and table.ndim < 2 else new.number  # a lone id is that of the first
        # Some tables keep their first rows for padding.
        first = int(table.min()) if table.size else -1
        starts = first == past.traced or 0 < first - past.traced <= NEAR < past.traced
        if starts and count and np.array_equal(np.unique(table), first + np.arange(count)):
            _offset(analysis, rewrite, indexing, past - past.traced)
            message = "position ids start at the traced length of the cache"
            rewrite.found(CODE, indexing.node, message, past.traced, past)
            return


PASS = Pass(CODE, plan)
