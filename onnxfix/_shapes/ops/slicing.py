"""Slice, whose cut points may count from the start, from the end, or be a size."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from fractions import Fraction

import numpy as np
import onnx_ir as ir

from onnxfix._rewrite.expr import (
    cast,
    sizes,
)
from onnxfix._shapes import from_exports, priors
from onnxfix._shapes.analysis import How, Origin
from onnxfix._shapes.facts import TableCut
from onnxfix._shapes.guesses import other_roundings
from onnxfix._shapes.indices import cache_lengths
from onnxfix._shapes.lift import Lift, shifted
from onnxfix._shapes.ops.rolling import RollPoint, other_half
from onnxfix._shapes.priors import NEAR, SHARES, SMALL
from onnxfix._shapes.registry import lifts, rule
from onnxfix._shapes.roles import overlap_add_behind
from onnxfix._shapes.site import Site, Turn, UnderivableError
from onnxfix._shapes.values import HUGE, backward_end
from onnxfix._sizes.algebra import Kind, Size, ceil_div, minimum
from onnxfix._sizes.dims import Dim, joined
from onnxfix._sizes.fitting import Series
from onnxfix._sizes.solver import Condition

CUT = "ambiguous-cut"
WHOLE = "whole-slice"

# Idioms add functions here. Each gets an axis with the start and the end of a Slice, and returns
# what the end stands for if it knows.
END_READERS: list[Callable[[Site, Dim, Size, Size], Size | None]] = []
# These get an axis and a cut point, which is negative if it counts from the end, and return the
# name of the likely reading.
CUT_HINTS: list[Callable[[Site, Size, int], str | None]] = []


@rule("Slice")
def slice_(op: Site) -> None:
    shape = op.shape(0)
    starts, ends = op.entries(1, "starts"), op.entries(2, "ends")
    cut = [op.axis(axis, len(shape)) for axis in op.ints(3, "axes") or range(len(starts))]
    steps = op.ints(4) or [1] * len(starts)
    axes = op.along(0, skip=cut)
    new_starts, new_ends = list(starts), list(ends)
    for k, (axis, step) in enumerate(zip(cut, steps, strict=True)):
        dim = shape[axis]
        if op.tensor(0).origin is Origin.DATA:
            op.hinges_on(dim)
        if step < 0:
            axes[axis], new_starts[k], new_ends[k] = _backward(op, dim, starts[k], ends[k], -step)
            continue
        if op.repairing and _is_table(op, dim):
            found = _from_table(op, axis, starts[k], ends[k], step)
            if found is not None:
                axes[axis], new_starts[k], new_ends[k] = found
                continue
        shown = read_cut(op, axis, op.elsewhere(1, "starts")[k : k + 1])
        first, new_starts[k] = shown or _start(op, dim, axis, starts[k], step)
        shown = read_cut(op, axis, op.elsewhere(2, "ends")[k : k + 1])
        last, new_ends[k] = shown or _end(op, dim, axis, starts[k], ends[k], step)
        if first.number is None and starts[k].traced >= 0:
            op.at_least(first, 0)  # below 0 it would count from the end
        if first == 0 and last == dim.size and step == 1:
            if new_starts[k] != 0:  # counted from the end, so it would not span a longer axis
                continue
            axes[axis] = lane = op.lane((0, axis))
            lane.entry = None if ends[k].traced >= HUGE else (2, k)
            continue
        axes[axis] = length = between(dim, first, last, step)
        if length.traced > 0:
            op.at_least(length.size, 0 if _may_be_empty(op.node) else 1)
        op.across([dim], How.CUT)
    op.operand(1, starts, new_starts, attribute=("starts", 10))
    op.operand(2, ends, new_ends, attribute=("ends", 10))
    op.output(axes)


def _start(op: Site, dim: Dim, axis: int, start: Size, step: int) -> tuple[Size, Size]:
    """Return the same as `_point`. The 1 in `x[1::2]` is the stride's phase, and no size."""
    is_phase = 0 < (start.number or 0) < min(step, dim.traced)
    return (start, start) if is_phase else _point(op, dim, start, f"start{axis}")


def _end(op: Site, dim: Dim, axis: int, start: Size, end: Size, step: int) -> tuple[Size, Size]:
    """Return the same as `_point`, unless an idiom knows what the end stands for."""
    if step == 1 and _may_trim(op, start, f"end{axis}"):
        for read in END_READERS:
            if (meaning := read(op, dim, start, end)) is not None:
                return meaning, meaning
    return _point(op, dim, end, f"end{axis}", step)


def _may_be_empty(node: ir.Node) -> bool:
    """An empty piece does no harm in a Concat, as in a shift by one step at a length of 1."""
    is_joined = {user.op_type for user in node.successors()} == {"Concat"}
    return is_joined and not node.outputs[0].is_graph_output()


@lifts("Slice")
def lift_slice(lift: Lift) -> None:
    axes = shifted(lift.ints(3, "axes") or list(range(len(lift.entries(1)))))
    if lift.opset < 10:
        lift.edit.attributes["axes"] = axes
    else:
        starts = lift.analysis.operand(lift.node, 1).value
        dtype = np.int64 if starts is None else starts.dtype
        lift.edit.operands[3] = cast(sizes(axes), np.int64, dtype)


def _may_trim(op: Site, start: Size, topic: str) -> bool:
    """Whether half a frame may be cut off. An end that the user chose is read like any other."""
    return op.repairing and start.traced > NEAR and not op.choices.answer(CUT, op.node, topic)


def _is_table(op: Site, dim: Dim) -> bool:
    if op.tensor(0).origin is Origin.DATA or dim.size.has(Kind.FREE, Kind.OPAQUE, Kind.DATA):
        return False
    return overlap_add_behind(op.node, 0) is None


def between(dim: Dim, first: Size, last: Size, step: int) -> Dim:
    edges = list(itertools.accumulate((part.size for part in dim.parts), initial=Size.of(0)))
    if step == 1 and dim.parts and first in edges and last in edges:
        return joined(dim.parts[edges.index(first) : edges.index(last)])
    length = ceil_div(last - first, step)
    return Dim.of(0) if length.number is not None and length.number < 0 else Dim(length)


def _literal(dim: Dim, stored: Size, is_end: bool) -> Size:
    """The position that the runtime makes of `stored`."""
    if stored.number is not None and abs(stored.number) >= HUGE:
        return dim.size if stored.number > 0 else Size.of(0)
    if stored.traced < 0 and not stored.has(Kind.DATA):
        return (
            dim.size + stored
            if is_end and not dim.static
            else dim.size - minimum(-stored, dim.size)
        )
    return minimum(stored, dim.size) if is_end or dim.static else stored


def _point(op: Site, dim: Dim, stored: Size, topic: str, step: int = 0) -> tuple[Size, Size]:
    """A cut point as a position, and as the operand should spell it. Ends pass their `step`."""
    number, whole = stored.number, dim.traced
    if number is None or not op.repairing or not _may_follow(dim, number):
        return _literal(dim, stored, step > 0), stored
    if number == whole and step and _may_be_as_an_output(op, dim):
        end = op.maybe_baked(number)
        op.later(Turn.CUTS, lambda: _unless_settled(op, end, dim))
        return end.size, end.size
    if number == whole or (number == -whole and whole > NEAR):
        if dim.size.has(Kind.FREE) and not dim.parts:
            message = f"the slice spans all {whole} of {dim.size}"
            likely = whole > NEAR or dim.size == op.analysis.reading.batch
            if not takes_whole(op, dim, message, likely or None, topic):
                return _literal(dim, stored, step > 0), stored
        return (dim.size, dim.size) if number > 0 else (Size.of(0), Size.of(0))
    points, other = op.analysis.facts(RollPoint), other_half(op.node)
    if other in points and (points[other].number, points[other].size) == (number, dim.size):
        position = points[other].position
        if not op.choices.answer("", op.node, topic):  # else the user speaks of each half
            return position, position - dim.size if number < 0 else position
    if number < 0:
        position = dim.size - (1 if number == -1 else _from_end(op, dim, -number, topic))
    else:
        position = cut_point(op, dim, number, topic)
    op.note(RollPoint(number, dim.size, position))
    return position, position - dim.size if number < 0 else position


def _may_follow(dim: Dim, number: int) -> bool:
    """Return whether a cut point may stand for a size: it lies inside an axis that was traced."""
    is_traced = all(s.recorded and s.kind is not Kind.DATA for s in dim.size.symbols)
    return is_traced and not dim.static and 0 < abs(number) <= min(dim.traced, HUGE - 1)


def read_cut(op: Site, axis: int, stored: list[Series]) -> tuple[Size, Size] | None:
    """The same as `_point`, if the other exports show what a cut along input 0 follows."""
    dim, lengths = op.shape(0)[axis], op.lengths_elsewhere(axis, stored[0]) if stored else None
    if lengths is None or not (stored[0].moves or (lengths.moves and not dim.static)):
        return None
    number, pairs = stored[0].values[0], zip(stored[0].values, lengths.values, strict=True)
    positions = Series(lengths.points, tuple(slice(n).indices(whole)[1] for n, whole in pairs))
    if not stored[0].moves and abs(number) > min(lengths.values):
        return _literal(dim, Size.of(number), True), Size.of(number)
    if positions == lengths and number > 0:
        return dim.size, dim.size if stored[0].moves else Size.of(number)
    border = _at_part(dim, positions.values[0])
    if border is not None and not border.has(Kind.MAYBE_BAKED) and positions.is_given_by(border):
        return border, border - dim.size if number < 0 and not stored[0].moves else border
    if not stored[0].moves:
        return dim.size + number if number < 0 else Size.of(number), Size.of(number)
    position = op.moving(positions, dim.size) if positions.moves else Size.of(positions.values[0])
    return position, position


def _may_be_as_an_output(op: Site, dim: Dim) -> bool:
    """Whether an output is said to have a size that `dim` equals at the traced size only."""
    demands = (s for shape in op.analysis.reading.binding.outputs.values() for s in shape if s)
    return any(
        size.traced == dim.traced and size != dim.size and set(size.symbols) & set(dim.size.symbols)
        for size in demands
    )


def _unless_settled(op: Site, end: Dim, dim: Dim) -> None:
    if op.solver.size(end.size).has(Kind.MAYBE_BAKED):
        op.equal(end, dim)


def takes_whole(op: Site, dim: Dim, message: str, likely: bool | None, topic: str = "") -> bool:
    """Return whether a node that took all of `dim` at export is to take all of it at any size.

    `likely` is the answer by default, and None where the user must give one.
    """
    options = {"whole": dim.size, "fixed": minimum(dim.size, dim.traced)}
    default = {True: "whole", False: "fixed", None: None}[likely]
    choice = op.choices.ask(WHOLE, op.node, message, options, default=default, topic=topic)
    op.choices.add_readings(op.node, topic, other_roundings(options[choice]))
    return choice == "whole"


def _from_end(op: Site, dim: Dim, count: int, topic: str) -> Size:
    tails = itertools.accumulate(part.size for part in reversed(dim.parts))
    tail = next((size for size in tails if size.traced == count), None)
    if tail is not None and (count > SMALL or tail.number is not None):
        return tail
    back = op.maybe_baked(count)

    def settle() -> None:
        if op.solver.size(back.size).has(Kind.MAYBE_BAKED):
            options = {"fixed": Size.of(count)}
            options |= {} if tail is None else {str(tail): tail}
            if count > NEAR:
                options |= {str(s): s for s in _related(op, op.solver.size(dim.size), count)}
            size = op.solver.size(dim.size)
            default = _hinted(op, size, -count)
            if other_half(op.node) and not default and NEAR < count == size.traced // 2:
                options["share"], default = size // 2, "share"  # as in fftshift
            message = (
                f"the last {count} of {size} are cut out, which may be a fixed count or a size"
            )
            _choose(op, back, size, options, message, topic, default)

    op.later(Turn.CUTS, settle, after=dim)
    return back.size


def cut_point(op: Site, dim: Dim, number: int, topic: str) -> Size:
    """What the position `number` along `dim` stands for."""
    if (found := _at_part(dim, number)) is not None:
        return found
    position = op.maybe_baked(number, unit=True)
    op.later(
        Turn.CUTS, lambda: _settle_point(op, op.solver.resolve(dim), position, topic), after=dim
    )
    return position.size


def _at_part(dim: Dim, number: int) -> Size | None:
    """The position where it is the border of a concatenated part, or lies in a static one."""
    offset = Size.of(0)
    for part in dim.parts:
        if number == offset.traced + part.traced:
            return offset + part.size
        if number < offset.traced + part.traced:
            return offset + (number - offset.traced) if part.static else None
        offset += part.size
    return None


def _related(op: Site, size: Size, traced: int) -> list[Size]:
    return [s for s in op.analysis.candidates(traced) if set(s.symbols) <= set(size.symbols)]


def _settle_point(op: Site, dim: Dim, position: Dim, topic: str) -> None:
    number, whole, size = position.traced, dim.traced, dim.size
    if not op.solver.size(position.size).has(Kind.MAYBE_BAKED):
        return
    if not whole or not size.has(Kind.FREE, Kind.OPAQUE):  # an empty axis has no shares
        op.fix(position)
        return
    if (found := _at_part(dim, number)) is not None:
        op.equal(position, found)
        return
    share = Fraction(number, whole)
    options = {"start": Size.of(number), "end": size - (whole - number)}
    if share.denominator <= max(SHARES):
        options["share"] = size * share.numerator // share.denominator
    related = _related(op, size, number)
    options |= {str(s): s for s in related if s not in options.values()}
    default = _hinted(op, size, number) or priors.likely_cut(size, number, options, related)
    _choose(op, position, size, options, f"{size} is cut at {number} of {whole}", topic, default)


def _hinted(op: Site, size: Size, number: int) -> str | None:
    return next(filter(None, (hint(op, size, number) for hint in CUT_HINTS)), None)


def _choose(
    op: Site,
    unknown: Dim,
    size: Size,
    options: dict[str, Size],
    text: str,
    topic: str,
    default: str | None,
) -> None:
    """Settle a count along an axis of `size` as the option that fits, and ask if several do."""
    fitting = op.fitting(unknown, options)
    choice = next(iter(fitting))
    if len(fitting) > 1:
        message = f"{text}, which could mean {' or '.join(map(str, fitting.values()))}"
        default = default if default in fitting else None
        choice = op.choices.ask(CUT, op.node, message, fitting, default=default, topic=topic)
        op.choices.add_readings(op.node, topic, _rare_cuts(size, fitting[choice]))
    op.equal(unknown, fitting[choice])
    if fitting[choice].symbol and not (size - fitting[choice]).never_below(0):
        # Cut to another axis's length, the result would come out short where this one is shorter.
        from_exports.limit(op.analysis, Condition(size, fitting[choice], False, op.node))


def _rare_cuts(size: Size, taken: Size) -> list[Size]:
    """Return the further formulas for a cut that equal `taken` at export, such as `seq//2 - 1`."""
    parts = [part for n in SHARES for part in (size // n, ceil_div(size, n))]
    shares = [*parts, *(size - part for part in parts)]
    rounded = [size // block * block for block in priors.blocks(size.traced, taken.traced)]
    rounded += [size % block for block in priors.blocks(size.traced, (size - taken).traced)]
    return [*(share + (taken - share).traced for share in shares), *rounded]


def _from_table(
    op: Site, axis: int, start: Size, end: Size, step: int
) -> tuple[Dim, Size, Size] | None:
    """A cut from a constant, whose length its consumers settle: `table[:T]` or `table[-T:]`."""
    whole = (dim := op.shape(0)[axis]).traced
    if start.number is None or end.number is None:
        return None
    first, last, _ = slice(start.number, end.number).indices(whole)
    pasts = [s for s in cache_lengths(op.analysis) if 0 <= first - s.traced <= NEAR < s.traced]
    if pasts and step == 1 and start.number > 0 and len(op.shape(0)) > 1 and last < whole:
        length, begin = op.maybe_baked(last - first), pasts[0] + (first - pasts[0].traced)
        op.fix(dim)
        return length, begin, begin + length.size
    if last - first < 2 or (first <= NEAR and whole - last <= NEAR and not dim.static):
        return None
    if first <= NEAR and end.number >= HUGE:
        return None
    length = op.maybe_baked(len(range(first, last, step)))
    growth = (length.size - length.traced) * step
    if first <= NEAR:
        bounds = (
            Size.of(first) if first else start,
            end + growth if end.number == last else last + growth,
        )
    elif last == whole:
        bounds = start - growth, end
    elif first + last == whole:
        bounds = first - growth // 2, last + growth // 2
    else:
        return Dim.of(length.traced), start, end
    op.at_least(Size.of(whole), length.size * step + (first if first <= NEAR else 0) - step + 1)
    op.note(TableCut(length.size, whole, axis, first))
    op.fix(dim)
    return length, *bounds


def _backward(op: Site, dim: Dim, start: Size, end: Size, step: int) -> tuple[Dim, Size, Size]:
    if start.number is None or end.number is None:
        raise UnderivableError
    stop = backward_end(end.number)
    if dim.static:
        return Dim.of(len(range(dim.traced)[start.number : stop : -step])), start, end
    if op.repairing and start.number >= dim.traced - 1:
        start = start if start.traced >= HUGE else Size.of(-1)
    if op.repairing and -HUGE < end.number < -dim.traced:
        end = Size.of(-HUGE)
    first = dim.size + start if start.traced < 0 else dim.size - 1
    if 0 <= start.traced < HUGE:
        first = minimum(start, first)
    is_open = min(stop, end.traced) <= -HUGE
    last = Size.of(-1) if is_open else end if stop >= 0 else dim.size + end
    op.across([dim], How.CUT)
    return Dim(ceil_div(first - last, step)), start, end
