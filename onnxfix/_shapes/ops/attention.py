"""The standard operators for attention: Attention, RotaryEmbedding and TensorScatter."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from onnxfix._shapes.analysis import How, Lane, Origin
from onnxfix._shapes.facts import FullLengths, Lengths, Unenforced
from onnxfix._shapes.registry import rule
from onnxfix._shapes.site import Site
from onnxfix._sizes.dims import Dim, joined


@rule("Attention")
def attention(op: Site) -> None:
    query, keys, items = op.shape(0), op.shape(1), op.shape(2)
    members = [index for index in (0, 1, 2, 4, 5, 6) if op.has(index)]
    steps = op.equal(keys[-2], items[-2])
    total = joined([op.shape(4)[2], steps]) if op.has(4) else steps
    if op.has(3):
        mask = op.shape(3)
        members += [3] if len(mask) == 4 else []
        op.equal(mask[-1], total)
        if len(mask) > 1 and mask[-2].size != 1:
            op.equal(mask[-2], query[-2])
    rows = rows_lane(op, members, total, {6: 0}, broadcasts=[3])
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
    op.output([rows, query[1] if len(query) == 4 else op.attr("q_num_heads"), query[-2], total], 3)


@rule("TensorScatter")
def tensor_scatter(op: Site) -> None:
    cache, update = op.shape(0), op.shape(1)
    axis = op.axis(op.attr("axis", -2), len(cache))
    op.at_least(cache[axis].size, update[axis].size)
    op.across([cache[axis], update[axis]], How.POSITION)
    if op.has(2) and op.attr("mode", "linear") == "linear":
        op.indexes(2, Dim(cache[axis].size - update[axis].size + 1))
    rows = op.lane(*((index, 0) for index in op.present()))
    rest = (dim if a == axis else op.lane((0, a), (1, a)) for a, dim in enumerate(cache) if a)
    op.output([rows, *rest])


@rule("RotaryEmbedding")
def rotary_embedding(op: Site) -> None:
    shape = op.shape(0)
    tables = [3] if op.has(3) else [1, 2]
    for index in tables:
        op.equal(shape[-2], op.shape(index)[1])
    if op.has(3):
        op.indexes(3, op.weights(1)[0])
    op.output([op.lane((0, 0), *((index, 0) for index in tables)), *shape[1:]])


def rows_lane(
    op: Site,
    members: Mapping[int, int] | list[int],
    total: Dim,
    lengths: dict[int, int],
    broadcasts: Iterable[int] = (),
) -> Lane:
    """Return the lane of the rows, which is on axis 0 of each member or on the axis given for it.

    `lengths` has the operands that hold `total` plus some offset.
    """
    axes = members if isinstance(members, Mapping) else dict.fromkeys(members, 0)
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
    rows = op.lane(*(pair for pair in axes.items() if pair[0] not in full), broadcasts=broadcasts)
    if full:
        op.note(FullLengths(total, rows.dim, full, [index for index in full if index in members]))
    return rows
