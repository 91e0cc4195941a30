"""Fused attention, and rotary embeddings."""

from __future__ import annotations

from collections.abc import Iterable

from onnxfix._shapes.analysis import Lane, Origin
from onnxfix._shapes.facts import FullLengths, Lengths, Unenforced
from onnxfix._shapes.registry import rule
from onnxfix._shapes.site import Site, UnderivableError
from onnxfix._sizes.algebra import Kind
from onnxfix._sizes.dims import Dim, joined


@rule("Attention")
def attention(op: Site) -> None:
    query, keys, items = op.shape(0), op.shape(1), op.shape(2)
    members = [index for index in (0, 1, 2, 4, 5, 6) if op.has(index)]
    steps = op.equal(keys[-2], items[-2])
    total = steps.size + (op.shape(4)[2].size if op.has(4) else 0)
    if op.has(3):
        mask = op.shape(3)
        members += [3] if len(mask) == 4 else []
        op.equal(mask[-1], total)
        if len(mask) > 1 and mask[-2].size != 1:
            op.equal(mask[-2], query[-2])
    rows = _rows(op, members, Dim(total), {6: 0}, broadcasts=[3])
    op.across([steps])
    if len(query) == 4:
        heads, widths = keys[1].size, [keys[3].size, items[3].size]
        op.output([rows, query[1], query[2], items[3]])
    else:
        heads = op.attr("kv_num_heads")
        widths = [keys[2].size // heads, items[2].size // heads]
        op.output([rows, query[1], widths[1] * op.attr("q_num_heads")])
    for index, width in enumerate(widths, 1):
        op.output([rows, heads, total, width], index)


@rule("RotaryEmbedding")
def rotary_embedding(op: Site) -> None:
    shape = op.shape(0)
    tables = [3] if op.has(3) else [1, 2]
    for index in tables:
        op.equal(shape[-2], op.shape(index)[1])
    if op.has(3):
        op.indexes(3, op.weights(1)[0])
    op.output([op.lane((0, 0), *((index, 0) for index in tables)), *shape[1:]])


@rule("Attention", domain="com.microsoft")
def fused_attention(op: Site) -> None:
    if op.has(4):
        raise UnderivableError
    shape, widths = op.shape(0), op.attr("qkv_hidden_sizes")
    width = widths[2] if widths else op.weights(1)[1].size // 3
    op.across(shape[1:2])
    for index in (3, 5):
        square = op.has(index) and len(op.tensor(index).shape or ()) > 1
        for dim in op.shape(index)[1 + (index == 5) :] if square else ():
            op.equal(dim, shape[1])
    by_length = op.has(3) and len(op.tensor(3).shape or ()) == 1
    rows = _rows(op, [i for i in (0, 3, 5) if op.has(i)], shape[1], {3: 0} if by_length else {})
    op.output([rows, shape[1], width])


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
    for index in (1, 2) if op.has(1) else ():
        steps = op.equal(steps, op.shape(index)[1])
    total = joined([op.shape(3)[2], steps]) if op.has(3) else steps
    (given,) = op.entries(6)
    recorded = all(symbol.recorded for symbol in total.size.symbols)
    if given.has(Kind.DATA) or (recorded and given.traced != total.traced):
        raise UnderivableError  # the cache may be a buffer of a fixed size
    if given.number is None:
        op.equal(total, given)
    for index in (7, 8) if op.has(7) else ():
        op.at_least(op.weights(index)[0].size, total.size)
    rows = _rows(op, [index for index in range(6) if op.has(index)], total, {5: -1, 6: 0})
    op.across([total])
    width = query[2].size // (heads if op.has(1) else heads + 2 * groups)
    op.output([rows, steps, width * heads])
    for index in (1, 2):
        op.output([rows, groups, total, width], index)


def _rows(
    op: Site,
    members: list[int],
    total: Dim,
    lengths: dict[int, int],
    broadcasts: Iterable[int] = (),
) -> Lane:
    """The lane of the rows. `lengths` has the operands that hold `total` plus some offset."""
    full = {}
    for index, offset in lengths.items():
        tensor = op.tensor(index) if op.has(index) else None
        if tensor is not None and tensor.origin is Origin.DATA and not offset:
            op.note(Lengths(index, total))
        if tensor is None or tensor.origin is not Origin.CONSTANT or tensor.value is None:
            continue
        numbers = set((tensor.value - offset).flat)
        if op.repairing and numbers == {total.traced}:
            full[index] = offset
        elif not op.repairing and len(numbers) == 1 and not total.static:
            op.note(Unenforced())
            op.equal(total, int(numbers.pop()))
    rows = op.lane(*((index, 0) for index in members if index not in full), broadcasts=broadcasts)
    if full:
        op.note(FullLengths(total, rows.dim, full, [index for index in full if index in members]))
    return rows
