"""Operators that rearrange, join or repeat a tensor."""

from __future__ import annotations

from onnxfix._shapes.analysis import Lane
from onnxfix._shapes.facts import Lengths, SqueezedAxes
from onnxfix._shapes.lift import Lift
from onnxfix._shapes.ops.creation import repeated
from onnxfix._shapes.registry import ALL, lifts, rule
from onnxfix._shapes.site import Site, UnderivableError
from onnxfix._sizes.algebra import Kind, Size
from onnxfix._sizes.dims import Dim, joined, merged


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
