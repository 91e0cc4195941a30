"""The fallback for a node that no rule derives: go by the shapes that the runtime showed."""

from __future__ import annotations

from collections.abc import Collection

from onnxfix._shapes.analysis import How, Lane, Origin, Shape
from onnxfix._shapes.site import Setting, Site
from onnxfix._sizes.algebra import Kind
from onnxfix._sizes.dims import Dim

Seen = list[tuple[int, ...] | None]  # the shape of each output in one run


def observed(op: Site, setting: Setting | None) -> None:
    """Guess that rows run along axis 0, and that an axis which kept its size is the same axis.

    Nothing rests on the guess alone: the final check compares these shapes, and the values, with
    real runs at new sizes. A `setting` that an input gives has no rows, whatever its length.
    """
    for result in op.results:
        result.origin = Origin.DATA
    shapes = {
        index: op.shape(index)
        for index in op.present()
        if op.tensor(index).shape
        and op.tensor(index).origin is not Origin.CONSTANT
        and (setting is None or index != setting.operand)
    }
    seen = [op.analysis.reading.observed.get(value.name or "") for value in op.node.outputs]
    if all(shape is None for shape in seen):
        return
    if not shapes:
        _keep_as_seen(op, seen)
    elif ragged := [s for s in shapes.values() if any(dim.size.has(Kind.DATA) for dim in s)]:
        _follow_data(op, ragged[0], seen)
    else:
        _follow_rows(op, shapes, seen)
    if setting is not None:
        _forget_sizes(op, but=setting.untouched)


def _forget_sizes(op: Site, but: Collection[int]) -> None:
    """Make each size of the results unknown, except for the rows and these axes.

    The runs do not vary a setting, so they would not show that a size follows it.
    """
    for index, result in enumerate(op.results):
        kept = {*but, *(lane.outputs.get(index) for lane in op.lanes)}
        result.shape = result.shape and tuple(
            dim if axis in kept or dim.size.has(Kind.DATA) else op.unknown(dim.traced)
            for axis, dim in enumerate(result.shape)
        )


def _keep_as_seen(op: Site, seen: Seen) -> None:
    """Constants and scalars give the same shapes in every run."""
    if all(op.tensor(index).shape is not None for index in op.present()):
        for index, numbers in enumerate(seen):
            if numbers is not None:
                op.output(numbers, index)


def _follow_rows(op: Site, shapes: dict[int, Shape], seen: Seen) -> None:
    first = next(iter(shapes.values()))

    def has_rows(index: int) -> bool:
        """A constant must match in its second axis too, or it may be a weight."""
        shape = op.tensor(index).shape
        if not shape or shape[0].traced != first[0].traced:
            return False
        return index in shapes or (
            1 < len(shape) <= len(first) and shape[1].traced == first[1].traced
        )

    lane = op.lane(*((index, 0) for index in op.present() if has_rows(index)))
    for index, numbers in enumerate(seen):
        if numbers is not None:
            axes: list[Lane | Dim] = [_like(op, shapes, a, n) for a, n in enumerate(numbers)]
            if numbers and numbers[0] == first[0].traced:
                axes[0] = lane
            op.output(axes, index)
    if () in seen:  # one number for all rows, as a loss gives
        op.across([first[0]], How.OTHER)


def _follow_data(op: Site, operand: Shape, seen: Seen) -> None:
    """One run shows one count, as of the boxes that were kept, and other data gives another."""
    for index, numbers in ((i, numbers) for i, numbers in enumerate(seen) if numbers):
        dims = []
        for axis, number in enumerate(numbers):
            places = (axis + len(operand) - len(numbers), axis)
            aligned = (operand[place] for place in places if 0 <= place < len(operand))
            kept = (d for d in aligned if d.traced == number and not d.size.has(Kind.DATA))
            dims.append(next(kept, Dim.of(1) if number == 1 else op.unknown()))
        if any(dim.size.has(Kind.DATA) for dim in dims):  # or it is unknown where the count went
            op.output(dims, index)


def _like(op: Site, shapes: dict[int, tuple[Dim, ...]], axis: int, number: int) -> Dim:
    aligned = [shape[axis] for shape in shapes.values() if axis < len(shape)]
    free = [dim for shape in shapes.values() for dim in shape[1:] if dim.size.has(Kind.FREE)]
    for dim in (*aligned, *free):
        if dim.traced == number:
            return dim
    return op.unknown(number) if any(dim in free for dim in aligned) else Dim.of(number)
