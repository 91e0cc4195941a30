"""Constant indices, which take their meaning from the axis that they index.

Gather(x[N,12], 11)                ->  Gather(x, seq - 1)
Gather(flat, Mul(rows, 12) + k)    ->  Gather(flat, Mul(rows, seq) + k)
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from onnxfix._analysis.dims import Dim
from onnxfix._analysis.roles import behind
from onnxfix._analysis.rules.slicing import NEAR
from onnxfix._analysis.sizes import Kind, Size, product
from onnxfix._analysis.trace import Indexing, Origin, Trace
from onnxfix._findings import Choices, listed
from onnxfix._plan.expr import Expr, Repair, call, cast, const, ref, scalar, sizes

IndexUses = dict[tuple[ir.Node, int], list[Dim]]


def index_uses(trace: Trace) -> IndexUses:
    """The uses of constants whose values flow into indices, each with the axes indexed."""
    uses: IndexUses = {}
    for indexing in trace.indexings:
        dim = trace.solver.structured(indexing.dim)
        for use in behind(indexing.node, indexing.index):
            if trace.operand(*use).stored is not None:
                uses.setdefault(use, []).append(dim)
    return uses


def strides(dim: Dim) -> list[Size]:
    """The varying distances between neighbours along the factors of a flattened axis."""
    inner = (product(f.size for f in dim.factors[k:]) for k in range(1, len(dim.factors)))
    return [size for size in inner if size.number is None and size.traced > 1]


def caches(trace: Trace) -> list[tuple[Size, Size]]:
    """`(past, new)` for each input length to which something is appended, as to a KV cache."""
    found: dict[tuple[Size, Size], None] = {}
    for value in trace.model.graph.outputs:
        for dim in trace.shape(value) or ():
            past = dim.parts[0].size if len(dim.parts) == 2 else None
            if past is not None and past.symbol and past.symbol.kind is Kind.FREE:
                new = dim.parts[1].size
                found |= {} if past.symbol in new.atoms else {(past, new): None}
    return list(found)


def plan(trace: Trace, choices: Choices, uses: IndexUses) -> Repair:
    repair = Repair("indices")
    for (node, index), dims in uses.items():
        _rescale(trace, repair, node, index, dims)
    picked: dict[Size, list[tuple[Indexing, np.ndarray]]] = defaultdict(list)
    for indexing in trace.indexings:
        size = trace.solver.size(indexing.dim.size)
        if trace.operand(indexing.node, indexing.index).origin is not Origin.CONSTANT:
            continue
        if not size.has(Kind.FREE):
            _after_cache(trace, repair, indexing)
            if size != 1 and trace.operand(indexing.node, 0).origin is Origin.CONSTANT:
                shape = trace.used_shape(indexing.node, indexing.index) or ()
                _question_area(trace, choices, indexing.node, shape)
            continue
        known = all(symbol.recorded for symbol in size.symbols)
        if known and (positions := _fixed_positions(trace, choices, indexing)) is not None:
            picked[size].append((indexing, positions))
    for size, group in picked.items():
        covered = {int(p) % size.traced for _, positions in group for p in positions}
        if len(covered) == size.traced > NEAR and len(group) > 1:
            _unrolled(choices, group[-1][0].node, size)
            continue
        for indexing, positions in group:
            _anchor(trace, choices, repair, indexing, positions)
    for node, (length, _) in trace.noted("table-cut").items():
        _question_area(trace, choices, node, [Dim(length)])
    for node, dim in trace.noted("unbound").items():
        if (size := trace.solver.size(dim.size)).has(Kind.FREE):
            _unrolled(choices, node, size)
    return repair


def _rescale(trace: Trace, repair: Repair, node: ir.Node, index: int, dims: list[Dim]) -> None:
    """A factor or a few offsets that step through a flattened axis by one of its strides."""
    value, shape = trace.operand(node, index).value, trace.used_shape(node, index) or ()
    if value is None or not value.any() or not all(dim.static for dim in shape):
        return
    for stride in (stride for dim in dims for stride in strides(dim)):
        scales = node.op_type == "Mul" and value.size == 1 and value.item() == stride.traced
        offsets = node.op_type == "Add" and value.size > 1 and not np.any(value % stride.traced)
        if scales or offsets:
            steps = const(value // stride.traced, value.dtype)
            repair.edit(node).operands[index] = call("Mul", steps, scalar(stride, value.dtype))
            message = "an index is scaled by the traced size"
            repair.found("baked-index", node, message, stride.traced, stride)
            return


def _question_area(trace: Trace, choices: Choices, node: ir.Node, dims: Iterable[Dim]) -> None:
    """The first rows of a table over `height*width` are not the positions of a smaller image."""
    batch = trace.reading.batch
    for dim in map(trace.solver.structured, dims):
        for part in dim.parts or (dim,):
            if part.factors and not part.static and not (batch and batch.atoms & part.size.atoms):
                message = f"a stored table has a row for each of {dim.size}, which fits one grid"
                choices.ask("position-table", node, message, ["first"])


def _unrolled(choices: Choices, node: ir.Node, size: Size) -> None:
    message = f"a loop over {size} was unrolled into {size.traced} steps"
    advice = "keep that axis at its traced size, or export with a loop or a recurrent operator"
    choices.refuse("unrolled-loop", node, message, advice)


def _fixed_positions(trace: Trace, choices: Choices, indexing: Indexing) -> np.ndarray | None:
    """The positions picked, unless they are rebuilt along with an axis of the indices."""
    node, table = indexing.node, trace.operand(indexing.node, indexing.index).value
    shape = trace.used_shape(node, indexing.index) or ()
    free = [axis for axis, dim in enumerate(shape) if not dim.static]
    if table is None:
        if not free:
            message = f"{indexing.dim.size} is indexed by constants that could not be worked out"
            choices.refuse("baked-index", node, message, "keep that axis at its traced size")
        return None
    table = table if indexing.component is None else table[..., indexing.component]
    if any(np.diff(table, axis=axis).any() for axis in free if axis < table.ndim):
        return None
    size = trace.solver.size(indexing.dim.size)
    if size.traced == 1 and any(shape[axis].size == size for axis in free):
        message = f"{size} was 1 at export, so its indices cannot be told from a fixed 0"
        choices.refuse("baked-index", node, message, "export with a size above 1")
    return np.unique(table)


def _anchor(
    trace: Trace, choices: Choices, repair: Repair, indexing: Indexing, positions: np.ndarray
) -> None:
    """Decide whether fixed positions count from the start of a free axis or from its end."""
    node, dim = indexing.node, trace.solver.resolve(indexing.dim)
    size, whole, batch = dim.size, dim.traced, trace.reading.batch
    if batch is not None and size.atoms & batch.atoms:
        message = f"rows {listed(positions[:8])} of {size} are picked by number"
        choices.refuse("rows-by-number", node, message, "keep the batch at its traced size")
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
    options = ["start", "end"] if len(forward) == len(positions) else ["start"]
    topic = "" if indexing.component is None else f"axis{indexing.component}"
    if (
        choices.ask("ambiguous-index", node, message, options, default=default, topic=topic)
        == "end"
    ):
        _offset(trace, repair, indexing, size - whole)
        after = listed(size - whole + int(p) for p in forward[:8])
        repair.found(
            "baked-index", node, "an index holds the traced size", listed(forward[:8]), after
        )


def _offset(trace: Trace, repair: Repair, indexing: Indexing, offset: Size) -> None:
    node, index = indexing.node, indexing.index
    table = trace.operand(node, index).value
    assert table is not None
    shift: Expr = scalar(offset, table.dtype)
    if indexing.component is not None:
        entries = (offset if k == indexing.component else 0 for k in range(table.shape[-1]))
        shift = cast(sizes(entries), np.int64, table.dtype)
    operands = repair.edit(node).operands
    operands[index] = call("Add", operands.get(index) or ref(node.inputs[index]), shift)


def _after_cache(trace: Trace, repair: Repair, indexing: Indexing) -> None:
    """Position ids that start at the length of the cache."""
    table = trace.operand(indexing.node, indexing.index).value
    if table is None or indexing.component is not None:
        return
    if trace.operand(indexing.node, 0).origin is not Origin.CONSTANT:
        return
    for past, new in caches(trace):
        ids = past.traced + np.arange(new.traced)
        if new.number is not None and np.array_equal(np.unique(table), ids):
            _offset(trace, repair, indexing, past - past.traced)
            message = "position ids start at the traced length of the cache"
            repair.found("baked-index", indexing.node, message, past.traced, past)
            return
