"""Operators that rearrange, join or repeat a tensor."""

from __future__ import annotations

import math

from onnxfix._shapes import readings
from onnxfix._shapes.analysis import Lane
from onnxfix._shapes.facts import Lengths, SqueezedAxes
from onnxfix._shapes.lift import Lift, shifted
from onnxfix._shapes.ops.creation import repeated
from onnxfix._shapes.registry import ALL, lifts, rule
from onnxfix._shapes.site import Site, Turn, UnderivableError
from onnxfix._sizes.algebra import Kind, Size, ceil_div, maximum
from onnxfix._sizes.dims import Dim, joined, merged
from onnxfix._sizes.fitting import Series
from onnxfix._sizes.solver import Condition


@rule("Transpose")
def transpose(op: Site) -> None:
    axes = op.along(0)
    op.output(axes[axis] for axis in op.attr("perm") or reversed(range(len(axes))))


@rule("Unsqueeze")
def unsqueeze(op: Site) -> None:
    axes, added = op.along(0), op.ints(1, "axes") or []
    rank = len(axes) + len(added)
    for axis in sorted(op.axis(axis, rank) for axis in added):
        axes.insert(axis, Dim.of(1))
    op.output(axes)


@rule("Squeeze")
def squeeze(op: Site) -> None:
    shape = op.shape(0)
    if listed := op.ints(1, "axes"):
        dropped = [op.axis(axis, len(shape)) for axis in listed]
    elif any(dim.size.has(Kind.DATA) for dim in shape):
        raise UnderivableError
    else:
        dropped = [axis for axis, dim in enumerate(shape) if dim.traced == 1]
        op.note(SqueezedAxes(dropped))
    for axis in dropped:
        op.equal(shape[axis], 1)
    op.output(lane for axis, lane in enumerate(op.along(0, dropped)) if axis not in dropped)


@rule("Concat")
def concat(op: Site) -> None:
    _join(op, op.present())


@lifts("Concat", inputs=ALL)
def lift_concat(lift: Lift) -> None:
    lift.shift_axis(0)
    lift.repeat_inputs()


@rule("QLinearConcat", domain="com.microsoft")
def quantized_concat(op: Site) -> None:
    _join(op, list(range(2, len(op.node.inputs), 3)))


def _join(op: Site, operands: list[int]) -> None:
    rank = len(op.shape(operands[0]))
    axis = op.axis(op.attr("axis", 1), rank)
    op.output(
        joined(op.shape(index)[a] for index in operands)
        if a == axis
        else op.lane(*((index, a) for index in operands))
        for a in range(rank)
    )


@rule("Expand")
def expand(op: Site) -> None:
    shape, stored = op.shape(0), op.entries(1)
    rank = max(len(shape), len(stored))
    axes: list[Lane | Dim] = []
    required, resolved = list(stored), list(stored)
    for k in range(rank, 0, -1):
        size = stored[-k] if k <= len(stored) else Size.of(1)
        dim = shape[-k] if k <= len(shape) else None
        if dim is None or (dim.size == 1 and size != 1):
            axes.append(grown := repeated(op, size))
            required[-k] = grown.size
            continue
        axes.append(lane := op.lane((0, -k)))
        if size != 1:
            lane.entry = (1, len(stored) - k)
            if op.repairing and size.number == dim.traced:
                required[-k] = dim.size
            elif op.repairing and dim.traced == 1 and size.traced != 1:
                op.fix(dim)
            else:
                lane.dim = op.equal(dim, size)
    op.operand(1, stored, required, resolved)
    op.output(axes)


@lifts("Expand")
def lift_expand(lift: Lift) -> None:
    lift.edit.operands[0] = lift.widened(0, len(lift.result))
    lift.set_list(1, "", [lift.batch, *lift.result])


@rule("Tile")
def tile(op: Site) -> None:
    shape, stored = op.shape(0), op.entries(1)
    counts = [repeated(op, size) for size in stored]
    op.operand(1, stored, [count.size for count in counts])
    op.output(
        op.lane((0, axis)) if count.size == 1 else merged([count, dim])
        for axis, (dim, count) in enumerate(zip(shape, counts, strict=True))
    )


@lifts("Tile")
def lift_tile(lift: Lift) -> None:
    lift.set_list(1, "", [1, *lift.entries(1)])


@rule("Pad")
def pad(op: Site) -> None:
    shape = op.shape(0)
    stored = op.entries(1, "pads")
    padded = [op.axis(a, len(shape)) for a in op.ints(3) or range(len(shape))]
    count, required = len(padded), list(stored)
    axes: list[Lane | Dim] = []
    elsewhere = op.elsewhere(1, "pads")
    for axis, dim in enumerate(shape):
        k = padded.index(axis) if axis in padded else None
        lengths = op.lengths_elsewhere(axis, elsewhere[0]) if elsewhere else None
        if k is not None and lengths and (elsewhere[k].moves or elsewhere[k + count].moves):
            length, required[k] = _read_padding(op, dim, lengths, elsewhere[k::count])
            required[k + count] = length.size - dim.size - required[k]
            axes.append(length)
            continue
        if k is None or stored[k] == stored[k + count] == 0:
            axes.append(op.lane((0, axis)))
            continue
        before, after = stored[k], stored[k + count]
        if op.attr("mode") == "reflect":
            op.at_least(dim.size, maximum(before, after) + 1)
        if min(before.traced, after.traced) < 0:
            length = Dim(dim.size + before + after)
        else:
            length = joined([Dim(before), dim, Dim(after)])
        steady = lengths is not None and lengths.moves and not _fills_alike(lengths)
        if op.repairing and before == 0 and (after.number or 0) > 0 and not (dim.static or steady):
            length = _filled(op, dim, length)
            required[k + count] = length.size - dim.size
        axes.append(length)
    op.operand(1, stored, required, attribute=("pads", 11))
    op.output(axes)


@lifts("Pad")
def lift_pad(lift: Lift) -> None:
    if lift.has(3):
        lift.set_list(3, "", shifted(lift.ints(3, "")))
    else:
        pads, rank = lift.entries(1), len(lift.row(0))
        lift.set_list(1, "pads", [0, *pads[:rank], 0, *pads[rank:]])


def _read_padding(op: Site, dim: Dim, lengths: Series, pads: list[Series]) -> tuple[Dim, Size]:
    """The padded length and the padding in front, where the pads differ among the exports."""
    totals = tuple(map(sum, zip(lengths.values, *(pad.values for pad in pads), strict=True)))
    series = Series(lengths.points, totals)
    length = op.moving(series, dim.size) if series.moves else Size.of(totals[0])
    if min(pads[0].values + pads[1].values) >= 0:  # a formula must not turn padding into a crop
        readings.limit(op.analysis, Condition(length, dim.size, False, op.node))
    if not pads[1].moves:
        return Dim(length), length - dim.size - pads[1].values[0]
    before = op.moving(pads[0], length - dim.size) if pads[0].moves else pads[0].values[0]
    return Dim(length), Size.of(before)


def _fills_alike(lengths: Series) -> bool:
    """Whether the lengths have one remainder by some number, so that a filling would not move."""
    return math.gcd(*(length - lengths.values[0] for length in lengths.values)) > 1


def _filled(op: Site, dim: Dim, padded: Dim) -> Dim:
    """Padding at the end is a plain number, unless it fills up to the size of another tensor."""
    length = op.maybe_baked(padded.traced)

    def settle() -> None:
        blocks = op.solver.resolve(length).factors
        found = op.solver.size(length.size)
        if len(blocks) == 2 and found.has(Kind.MAYBE_BAKED) and _fills_block(op, dim, *blocks):
            op.fix(blocks[1])
            op.equal(blocks[0], ceil_div(op.solver.size(dim.size), blocks[1].traced))
        elif found.has(Kind.MAYBE_BAKED):
            users = op.node.successors() if op.solver.size(dim.size).has(Kind.FREE) else ()
            if any(op.analysis.is_lone_block(user, s) for user in users for s in found.symbols):
                message = f"{dim.size} is padded to what may be one block of several"
                op.choices.ask("pad-target", op.node, message, ["fixed"])
            op.equal(length, padded)
        elif found.number is not None and op.solver.size(dim.size).has(Kind.FREE):
            message = f"{dim.size} is padded to {found}, and what follows takes no other size"
            op.choices.ask("pad-target", op.node, message, ["to-length"])
            op.at_least(found, dim.size)

    op.later(Turn.TARGETS, settle, after=dim)
    return length


def _fills_block(op: Site, dim: Dim, count: Dim, block: Dim) -> bool:
    """Whether the padding completes the last of the blocks that the axis is then cut into."""
    size = op.solver.size(dim.size)
    if not size.has(Kind.FREE) or (count.traced - 1) * block.traced >= dim.traced:
        return False
    message = f"{size} is padded and then cut into blocks of {block.traced}"
    options = ["to-multiple", "fixed"]
    return op.choices.ask("pad-target", op.node, message, options, default=options[0]) != "fixed"


@rule("DepthToSpace")
def depth_to_space(op: Site) -> None:
    (_, channels, *spatial), block = op.shape(0), Dim.of(op.attr("blocksize"))
    grown = [Dim(dim.size * block.size) for dim in spatial]
    op.output([op.lane((0, 0)), channels.size // (block.size * block.size), *grown])


@rule("SpaceToDepth")
def space_to_depth(op: Site) -> None:
    (_, channels, *spatial), block = op.shape(0), op.attr("blocksize")
    for dim in spatial:
        op.solver.require(dim.size // block * block, dim.size, True, op.node)
    op.output([op.lane((0, 0)), channels.size * block**2, *(d.size // block for d in spatial)])


@rule("Trilu")
@rule("Trilu", domain="com.microsoft")
def trilu(op: Site) -> None:
    rank = len(op.shape(0))
    op.output(op.along(0, skip=[rank - 2, rank - 1]))


@lifts("Trilu")
def lift_trilu(lift: Lift) -> None:
    lift.edit.operands[0] = lift.full(0)


@rule("ReverseSequence")
def reverse_sequence(op: Site) -> None:
    rows, time = op.attr("batch_axis", 1), op.attr("time_axis", 0)
    axes = op.along(0, skip=[rows, time])
    axes[rows] = op.lane((0, rows), (1, 0))
    op.note(Lengths(1, op.shape(0)[time]))
    op.output(axes)
