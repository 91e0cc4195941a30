"""Operators that read or write at indices."""

from __future__ import annotations

import numpy as np

from onnxfix._rewrite.expr import (
    Expr,
    OwnOutput,
    arange,
    call,
    reshape,
    sizes,
)
from onnxfix._shapes.analysis import How, Lane, Origin
from onnxfix._shapes.facts import Stepped, Unenforced
from onnxfix._shapes.lift import Lift, Row, shifted
from onnxfix._shapes.ops.slicing import cut_point
from onnxfix._shapes.priors import NEAR
from onnxfix._shapes.registry import lifts, rule
from onnxfix._shapes.roles import listed_axes
from onnxfix._shapes.site import Site, Turn, UnderivableError
from onnxfix._sizes.algebra import Kind, Size, product
from onnxfix._sizes.dims import Dim, merged


def _indexed(op: Site, dim: Dim, component: int | None = None) -> None:
    """Input 1 holds positions along `dim` of input 0."""
    indices = op.tensor(1)
    op.indexes(1, dim, component)
    op.across([dim], How.CUT)
    if op.repairing and indices.origin is Origin.CONSTANT and not dim.static:
        # The indices of a Scatter may say how large its target is, before that takes a default.
        for after in (None, dim) if op.node.op_type.startswith("Scatter") else (dim,):
            op.later(Turn.CUTS, lambda: _settle_cover(op, dim, component), after)
    if op.repairing and op.node.op_type.startswith("Scatter") and dim.size.has(Kind.MAYBE_BAKED):
        axes = listed_axes(op.analysis, op.node, 1)
        listed = {d.size: d for d in axes if d.traced == dim.traced and not d.static}
        if len(listed) == 1:
            op.equal(dim, *listed.values())
    if component is not None and (op.repairing or op.shape(1)[-1].size != 1):
        return
    if op.repairing and indices.among is not None and indices.among.traced == dim.traced:
        op.equal(dim, indices.among)
    if indices.counts is not None:
        _read_by_a_counter(op, dim, indices.counts)
    elif indices.peak is not None:
        op.at_least(dim.size, indices.peak + 1)
    elif indices.sizes is not None and not op.repairing:
        for size in op.entries(1):
            op.at_least(dim.size, size + 1)
    elif indices.value is not None and indices.value.size and not op.repairing:
        op.at_least(dim.size, max(int(indices.value.max()) + 1, -int(indices.value.min())))


def _read_by_a_counter(op: Site, dim: Dim, end: Dim) -> None:
    """A loop that reads steps up to `end` of an axis is read like the slice `x[:end]`."""
    if end.size.has(Kind.DATA) or (dim.static and not end.size.has(Kind.FREE)):
        return
    if not op.repairing:
        _limit_by_loop_end(op, dim, end)
    elif end.traced == dim.traced and not dim.static:
        op.note(Unenforced())
        op.equal(dim, end)
    elif 0 < end.traced < dim.traced and end.size.has(Kind.MAYBE_BAKED) and dim.size.has(Kind.FREE):
        op.equal(end, cut_point(op, dim, end.traced, "end"))


def _limit_by_loop_end(op: Site, dim: Dim, end: Dim) -> None:
    """Require an axis to reach the loop's end, or to equal it if that was its traced length."""
    count = None if dim.size.has(Kind.DATA) else end.size.number
    is_untraced = any(s.kind is Kind.FREE and not s.recorded for s in dim.size.symbols)
    if count and is_untraced:  # the count may be the traced length, or be meant
        op.note(Stepped(dim.size, count))
    if end.size.has(Kind.FREE) or (count and (is_untraced or count < dim.traced)):
        op.at_least(dim.size, end.size)
    else:
        op.note(Unenforced())
        op.equal(dim, end)


def _settle_cover(op: Site, dim: Dim, component: int | None) -> None:
    """Evenly spaced indices that run through a whole axis are as many as fit in it."""
    size, table = op.solver.size(dim.size), op.tensor(1).value
    if table is None or not table.size:
        return
    table = table if component is None else table[..., component]
    counts = op.shape(1)[: table.ndim]
    for axis, count in enumerate(counts if size.has(Kind.FREE) else ()):
        if count.size.has(Kind.MAYBE_BAKED) and (times := _repeats(table, axis, size.traced)):
            message = f"each of {size} is picked {times} times"
            options = {"scale": size * times, "fixed": Size.of(count.traced)}
            choice = op.choices.ask("repeated-indices", op.node, message, options, default="scale")
            op.equal(count, merged([dim, Dim.of(times)]) if choice == "scale" else count.traced)
            return
    if scatters := op.node.op_type.startswith("Scatter"):  # frames may be laid end to end
        counts = tuple(leaf for dim in counts for leaf in dim.factors or (dim,))
        table = table.reshape([count.traced for count in counts])
    runs = []
    for axis, count in enumerate(counts):
        steps = np.unique(np.diff(table, axis=axis))
        if len(steps) == 1 and steps[0]:
            runs.append((abs(int(steps[0])), count))
    step, count = max(runs, key=lambda r: (r[0], r[1].traced), default=(0, Dim.of(0)))
    spare = size.traced - step * count.traced
    if size.has(Kind.MAYBE_BAKED) and count.size.has(Kind.FREE):
        lone = sum(other.size.has(Kind.FREE) for other in counts) == 1
        fills = abs(spare) <= NEAR or (lone and table.max() + 1 == size.traced)
        if scatters and fills:  # into a tensor that was made for the purpose
            op.equal(dim, count.size * step + spare)
    elif size.has(Kind.FREE) and count.size.has(Kind.MAYBE_BAKED):
        first = int(table.max()) - (count.traced - 1) * step
        if 0 <= table.min() < step and table.max() + step >= size.traced:
            op.equal(count, dim if (first, step) == (0, 1) else (size - first - 1) // step + 1)


def _repeats(table: np.ndarray, axis: int, length: int) -> int:
    """Return 2 for indices that run 0, 0, 1, 1, ... through `length`, and 0 for no such pattern."""
    times, rest = divmod(table.shape[axis], length)
    if rest or times < 2 or length < 2:
        return 0
    return times * bool((np.moveaxis(table, axis, -1) == np.arange(length).repeat(times)).all())


@rule("Gather")
def gather(op: Site) -> None:
    shape = op.shape(0)
    axis = op.axis(op.attr("axis", 0), len(shape))
    _indexed(op, shape[axis])
    axes = op.along(0, skip=[axis])
    op.output([*axes[:axis], *op.along(1), *axes[axis + 1 :]])


@lifts("Gather", inputs=2)
def lift_gather(lift: Lift) -> None:
    rank, picks = len(lift.row(0)), len(lift.row(1))
    axis = lift.attr("axis", 0) % rank
    if 1 not in lift.batched:
        lift.edit.attributes["axis"] = axis + 1
        return
    if 0 not in lift.batched:
        order = [axis, *range(axis), *range(axis + 1, rank + picks)]
        lift.edit.results = {0: call("Transpose", OwnOutput(), perm=order)} if axis else {}
        return
    data = lift.batched[0]
    if axis:
        data = call(
            "Transpose", data, perm=[0, axis + 1, *(a + 1 for a in range(rank) if a != axis)]
        )
    indices = call("Unsqueeze", call("Cast", lift.batched[1], to=7), axes=[picks + 1])
    picked = call("GatherND", data, _with_rows(lift, indices, (*lift.row(1), Size.of(1))))
    front = range(1 + picks, 1 + picks + axis)
    order = [0, *front, *range(1, 1 + picks), *range(1 + picks + axis, rank + picks)]
    lift.edit.results[0] = (
        picked if order == sorted(order) else call("Transpose", picked, perm=order)
    )


def _with_rows(lift: Lift, indices: Expr, shape: Row) -> Expr:
    """Index tuples, each led by the number of its row."""
    rows = arange(lift.batch, 0, len(shape) + 1)
    return call(
        "Concat", call("Expand", rows, sizes([lift.batch, *shape[:-1], 1])), indices, axis=-1
    )


@rule("GatherBlockQuantized", domain="com.microsoft")
def gather_quantized(op: Site) -> None:
    shape, table = op.weights(0), op.tensor(0).stored
    if table is None or op.attr("gather_axis", 0):
        raise UnderivableError
    packed = 8 // op.attr("bits", 4) if table.dtype.name == "UINT8" else 1
    op.indexes(1, shape[0])
    op.output([*op.along(1), *shape[1:-1], shape[-1].size * packed])


def _paired(op: Site, operands: list[int], axis: int) -> list[Lane | Dim]:
    """The axes of the indices. Off `axis` they may be shorter than the data's, but rarely are."""
    axes: list[Lane | Dim] = []
    if not (given := op.tensor(0).origin is Origin.DATA):
        op.note(Unenforced())  # a constant that was repeated for 8 rows also serves fewer
    for a, (data, index) in enumerate(zip(op.shape(0), op.shape(1), strict=True)):
        either_fixed = index.static or (given and data.static and data.size != 1)
        shorter = data.traced != index.traced and (op.repairing or either_fixed)
        if a != axis and not shorter:
            axes.append(op.lane(*((operand, a) for operand in operands)))
            continue
        if a != axis:
            op.across([data], How.CUT)
            op.at_least(data.size, index.size)
        for operand in operands[2:]:
            op.equal(index, op.shape(operand)[a])
        axes.append(index)
    return axes


@rule("GatherElements")
def gather_elements(op: Site) -> None:
    shape = op.shape(0)
    axis = op.axis(op.attr("axis", 0), len(shape))
    _indexed(op, shape[axis])
    axes = _paired(op, [0, 1], axis)
    axes[axis] = op.lane((1, axis))
    op.output(axes)


@rule("ScatterElements Scatter")
def scatter_elements(op: Site) -> None:
    shape = op.shape(0)
    axis = op.axis(op.attr("axis", 0), len(shape))
    _indexed(op, shape[axis])
    axes = _paired(op, [0, 1, 2], axis)
    op.output(a if isinstance(a, Lane) else dim for a, dim in zip(axes, shape, strict=True))


@lifts("GatherElements ScatterElements Scatter", inputs=3)
def lift_elements(lift: Lift) -> None:
    lift.shift_axis(0)
    lift.repeat_inputs()


def _depth(op: Site) -> int:
    last = op.shape(1)[-1]
    if last.size.has(Kind.FREE, Kind.DATA):
        raise UnderivableError
    return op.fix(last).traced


@rule("GatherND")
def gather_nd(op: Site) -> None:
    shape, shared, depth = op.shape(0), op.attr("batch_dims", 0), _depth(op)
    for component, dim in enumerate(shape[shared : shared + depth]):
        _indexed(op, dim, component)
    lanes = [op.lane((0, a), (1, a)) for a in range(shared)]
    rest = range(shared, len(op.shape(1)) - 1)
    lanes += [op.lane((1, a)) for a in rest] if not shared else []
    picked = [] if not shared else [op.shape(1)[a] for a in rest]
    op.output([*lanes, *picked, *(op.lane((0, a)) for a in range(shared + depth, len(shape)))])


@rule("ScatterND")
def scatter_nd(op: Site) -> None:
    shape, depth = op.shape(0), _depth(op)
    picked = op.shape(1)[:-1]
    for component, dim in enumerate(shape[:depth]):
        _indexed(op, dim, component)
    for index, update in zip(picked, op.shape(2), strict=False):
        op.equal(index, update)
    tail = range(depth, len(shape))
    op.output([*shape[:depth], *(op.lane((0, a), (2, a - depth + len(picked))) for a in tail)])


@lifts("GatherND ScatterND", inputs=3)
def lift_by_tuples(lift: Lift) -> None:
    lift.repeat_inputs()
    if shared := lift.attr("batch_dims", 0):
        lift.edit.attributes["batch_dims"] = shared + 1
    else:
        lift.edit.operands[1] = _with_rows(lift, lift.full(1), lift.row(1))


@rule("NonZero")
def non_zero(op: Site) -> None:
    op.across(op.shape(0))
    op.output([max(len(op.shape(0)), 1), op.unknown()])


@rule("Unique")
def unique(op: Site) -> None:
    shape, axis, count = list(op.shape(0)), op.attr("axis"), op.unknown()
    op.across(shape)
    for index in range(4):
        op.output([op.unknown() if index == 2 else count], index)
    if axis is not None:
        shape[axis] = count
        op.output(shape)


@rule("NonMaxSuppression")
def non_max_suppression(op: Site) -> None:
    boxes, scores = op.shape(0), op.shape(1)
    op.across([op.equal(boxes[0], scores[0]), op.equal(boxes[1], scores[2])])
    op.output([op.unknown(), 3])


@rule("Compress")
def compress(op: Site) -> None:
    shape, axis, kept = op.shape(0), op.attr("axis"), op.tensor(1)
    op.across(op.shape(1))
    count = op.unknown()
    if kept.origin is Origin.CONSTANT and kept.value is not None:
        count = Dim.of(int(kept.value.sum()))
        op.weights(1)
        for dim in shape if axis is None else [shape[axis]]:
            op.across([dim], How.POSITION)
            op.fix(dim)  # the condition has an entry for each position of the example
    if axis is None:
        op.output([count])
    else:
        axis = op.axis(axis, len(shape))
        op.output(count if a == axis else x for a, x in enumerate(op.along(0, skip=[axis])))


@lifts("Compress")
def lift_compress(lift: Lift) -> None:
    if lift.attr("axis") is None:
        lift.edit.operands[0] = reshape(lift.batched[0], [lift.batch, product(lift.row(0))])
    lift.edit.attributes["axis"] = shifted([lift.attr("axis", 0)])[0]


@rule("RoiAlign")
def roi_align(op: Site) -> None:
    shape = op.shape(0)
    op.indexes(2, shape[0])
    op.across(shape[:1], How.CUT)
    height, width = op.attr("output_height", 1), op.attr("output_width", 1)
    op.output([op.lane((1, 0), (2, 0)), op.lane((0, 1)), height, width])
