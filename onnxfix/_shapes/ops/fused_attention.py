"""What ONNX Runtime's optimiser for transformers fuses: attention, and embeddings."""

from __future__ import annotations

import functools

from onnxfix._shapes.analysis import Lane, Origin
from onnxfix._shapes.facts import EndsThenStarts
from onnxfix._shapes.ops.attention import rows_lane
from onnxfix._shapes.registry import rule
from onnxfix._shapes.site import Site, UnderivableError
from onnxfix._sizes.algebra import Kind
from onnxfix._sizes.dims import Dim, joined, merged


@rule("Attention", domain="com.microsoft")
def fused_attention(op: Site) -> None:
    if op.has(4):
        raise UnderivableError
    shape, widths = op.shape(0), op.attr("qkv_hidden_sizes")
    width = widths[2] if widths else op.weights(1)[1].size // 3
    op.across(shape[1:2])
    op.output([_masked_rows(op, [0], 3, shape[1], shape[1]), shape[1], width])


@rule("MultiHeadAttention", domain="com.microsoft")
def multi_head_attention(op: Site) -> None:
    query, heads = op.shape(0), op.attr("num_heads")
    if len(query) != 3 or not op.has(2) or any(index > 7 for index in op.present()):
        raise UnderivableError  # the operands are packed, or the cache is a buffer
    keys, items = op.shape(1), op.shape(2)
    steps = op.equal(keys[-2], items[-2])
    total = joined([op.equal(op.shape(6)[2], op.shape(7)[2]), steps]) if op.has(6) else steps
    if op.has(3):
        op.weights(3)
    op.across([total])
    rows = _masked_rows(op, [i for i in (0, 1, 2, 6, 7) if op.has(i)], 4, query[1], total)
    widths = [shape[-1].size // (heads if len(shape) == 3 else 1) for shape in (keys, items)]
    op.output([rows, query[1], widths[1] * heads])
    for index, width in enumerate(widths, 1):
        op.output([rows, heads, total, width], index)
    op.output([rows, heads, query[1], total], 3)


def _masked_rows(op: Site, members: list[int], mask: int, queries: Dim, total: Dim) -> Lane | Dim:
    """The axis of the rows, given the operand that masks the keys. Operand 5 is a bias."""
    for index in (index for index in (mask, 5) if op.has(index)):
        members.append(index)
        for dim, size in zip(op.shape(index)[:0:-1], (total, queries), strict=False):
            op.equal(dim, size)
    rows = op.shape(0)[0]
    if not op.has(mask) or len(lengths := op.shape(mask)) > 1:
        return rows_lane(op, members, total, {}, broadcasts=[5])
    if lengths[0].traced == rows.traced:
        return rows_lane(op, members, total, {mask: 0}, broadcasts=[5])
    if lengths[0].traced != 2 * rows.traced:
        raise UnderivableError
    # Where each row ends, and then where each starts. No lane has its rows apart like that.
    op.note(EndsThenStarts(mask))
    op.equal(lengths[0], merged([Dim.of(2), rows]))
    if op.tensor(mask).origin is Origin.CONSTANT:
        op.fix(total)
    return rows


@rule("EmbedLayerNormalization QEmbedLayerNormalization", domain="com.microsoft")
def embed_layer_normalization(op: Site) -> None:
    tables = {0: 2, 1: 4, 8: 3}  # the operand that each kind of id is looked up in
    if op.node.op_type.startswith("Q"):  # it has scales in place of the positions
        del tables[8]
    members = [index for index in (*tables, 7) if op.has(index)]
    rows = op.lane(*((index, 0) for index in members), broadcasts=[8])
    steps = functools.reduce(op.equal, (op.shape(index)[1] for index in members))
    for index in (index for index in tables if op.has(index)):
        op.indexes(index, op.weights(tables[index])[0])
    peak = op.tensor(8).peak if 8 in members else steps.size - 1
    if peak is not None:
        op.at_least(op.weights(3)[0].size, peak + 1)
    width = op.weights(2)[1]
    op.output([rows, steps, width])
    op.output([rows], 1)
    op.output([rows, steps, width], 2)


@rule("RotaryEmbedding", domain="com.microsoft")
def fused_rotary_embedding(op: Site) -> None:
    shape, rows = op.shape(0), op.weights(2)[0]
    op.weights(3)
    if len(op.tensor(1).shape or ()) < 2:  # the first position, from which the others count
        op.at_least(rows.size, shape[-2].size + op.entries(1)[0])
        op.indexes(1, rows)
        op.output([op.lane((0, 0)), *shape[1:]])
        return
    op.equal(shape[-2], op.shape(1)[1])
    if (peak := op.tensor(1).peak) is not None:
        op.at_least(rows.size, peak + 1)
    op.indexes(1, rows)
    op.output([op.lane((0, 0), (1, 0)), *shape[1:]])


@rule("GroupQueryAttention", domain="com.microsoft")
def grouped_attention(op: Site) -> None:
    query, heads, groups = op.shape(0), op.attr("num_heads"), op.attr("kv_num_heads")
    steps = query[1]
    if any(index > 8 for index in op.present()):
        raise UnderivableError
    if op.has(1):
        for index in (1, 2):
            steps = op.equal(steps, op.shape(index)[1])
    total = joined([op.shape(3)[2], steps]) if op.has(3) else steps
    (given,) = op.entries(6)
    recorded = all(symbol.recorded for symbol in total.size.symbols)
    if given.has(Kind.DATA) or (recorded and given.traced != total.traced):
        raise UnderivableError  # the cache may be a buffer of a fixed size
    if given.number is None:
        op.equal(total, given)
    if op.has(7):
        for index in (7, 8):
            op.at_least(op.weights(index)[0].size, total.size)
    rows = rows_lane(op, [index for index in range(6) if op.has(index)], total, {5: -1, 6: 0})
    op.across([total])
    width = query[2].size // (heads if op.has(1) else heads + 2 * groups)
    op.output([rows, steps, width * heads])
    for index in (1, 2):
        op.output([rows, groups, total, width], index)
