"""Pad, whose amounts may fill an axis up to a size or to a multiple."""

from __future__ import annotations

import functools
import math

from onnxfix._shapes import from_exports
from onnxfix._shapes.analysis import How, Lane
from onnxfix._shapes.facts import Unenforced
from onnxfix._shapes.lift import Lift, shifted
from onnxfix._shapes.ops.slicing import takes_whole
from onnxfix._shapes.registry import lifts, rule
from onnxfix._shapes.roles import overlap_add_behind
from onnxfix._shapes.site import Site, Turn
from onnxfix._sizes.algebra import Kind, Size, ceil_div, maximum
from onnxfix._sizes.dims import Dim, joined
from onnxfix._sizes.fitting import Series
from onnxfix._sizes.solver import Condition

CODE = "pad-target"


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


@rule("CenterCropPad")
def center_crop_pad(op: Site) -> None:
    shape, stored = op.shape(0), op.entries(1)
    chosen = [op.axis(axis, len(shape)) for axis in op.attr("axes") or range(len(shape))]
    axes, required = op.along(0, skip=chosen), list(stored)
    batch = op.analysis.reading.batch
    for k, (axis, size) in enumerate(zip(chosen, stored, strict=True)):
        dim = shape[axis]
        has_rows = batch is not None and dim.size.divide(batch) is not None
        if size == dim.size or (has_rows and size.number == dim.traced):
            axes[axis] = lane = op.lane((0, axis))
            lane.entry, required[k] = (1, k), dim.size
            if not op.repairing:
                op.note(Unenforced())
                op.equal(dim, size)
        else:
            op.across([dim], How.POSITION)
            axes[axis] = length = Dim(size) if size.number is None else op.maybe_baked(size.number)
            required[k] = length.size
            if op.repairing and size.number == dim.traced:
                op.later(Turn.CUTS, functools.partial(_settle_crop, op, dim, length, axis), dim)
    op.operand(1, stored, required)
    op.output(axes)


def _settle_crop(op: Site, dim: Dim, length: Dim, axis: int) -> None:
    """A fixed size is what the operator is for, even where the example already had it."""
    size = op.solver.size(dim.size)
    if size.has(Kind.FREE) and op.solver.size(length.size).has(Kind.MAYBE_BAKED):
        message = f"the crop spans all {dim.traced} of {size}"
        is_whole = takes_whole(op, Dim(size), message, False, f"axis{axis}")
        op.equal(length, dim if is_whole else dim.traced)


@lifts("CenterCropPad")
def lift_center_crop_pad(lift: Lift) -> None:
    lift.edit.attributes["axes"] = shifted(list(lift.attr("axes") or range(len(lift.row(0)))))


def _read_padding(op: Site, dim: Dim, lengths: Series, pads: list[Series]) -> tuple[Dim, Size]:
    """The padded length and the padding in front, where the pads differ among the exports."""
    totals = tuple(map(sum, zip(lengths.values, *(pad.values for pad in pads), strict=True)))
    series = Series(lengths.points, totals)
    length = op.moving(series, dim.size) if series.moves else Size.of(totals[0])
    if min(pads[0].values + pads[1].values) >= 0:  # a formula must not turn padding into a crop
        from_exports.limit(op.analysis, Condition(length, dim.size, False, op.node))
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
        inputs = [s for s in op.solver.size(dim.size).symbols if s.traced == padded.traced]
        if found.has(Kind.MAYBE_BAKED) and inputs and overlap_add_behind(op.node, 0) is not None:
            op.equal(length, Dim.of(inputs[0]))  # an inverse STFT fills up to the input's length
        elif len(blocks) == 2 and found.has(Kind.MAYBE_BAKED) and _fills_block(op, dim, *blocks):
            op.fix(blocks[1])
            op.equal(blocks[0], ceil_div(op.solver.size(dim.size), blocks[1].traced))
        elif found.has(Kind.MAYBE_BAKED):
            users = op.node.successors() if op.solver.size(dim.size).has(Kind.FREE) else ()
            if any(op.analysis.is_lone_block(user, s) for user in users for s in found.symbols):
                message = f"{dim.size} is padded to a length that may be a block size"
                op.choices.ask(CODE, op.node, message, ["fixed"])
            op.equal(length, padded)
        elif found.number is not None and op.solver.size(dim.size).has(Kind.FREE):
            message = f"{dim.size} is padded to {found}, and what follows takes no other size"
            op.choices.ask(CODE, op.node, message, ["to-length"])
            op.at_least(found, dim.size)
            from_exports.limit(op.analysis, Condition(found, dim.size, False, op.node))

    op.later(Turn.TARGETS, settle, after=dim)
    return length


def _fills_block(op: Site, dim: Dim, count: Dim, block: Dim) -> bool:
    """Whether the padding completes the last of the blocks that the axis is then cut into."""
    size = op.solver.size(dim.size)
    if not size.has(Kind.FREE) or (count.traced - 1) * block.traced >= dim.traced:
        return False
    message = f"{size} is padded and then cut into blocks of {block.traced}"
    options = ["to-multiple", "fixed"]
    return op.choices.ask(CODE, op.node, message, options, default=options[0]) != "fixed"
