"""Operators that spread each element over a window: ConvTranspose, MaxUnpool and Col2Im."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import onnx_ir as ir

from onnxfix._rewrite.expr import OwnOutput, arange, call, reshape, scalar, sizes
from onnxfix._shapes.analysis import How, Lane, Origin
from onnxfix._shapes.facts import Unenforced
from onnxfix._shapes.lift import Lift
from onnxfix._shapes.ops.windows import (
    Window,
    is_same,
    kernel_of,
    only_unpooled,
    slide,
    windows_along,
    windows_of,
)
from onnxfix._shapes.registry import lifts, rule
from onnxfix._shapes.site import Site, Turn, UnderivableError
from onnxfix._sizes.algebra import Kind, Size, product
from onnxfix._sizes.dims import Dim, merged


@dataclass(frozen=True)
class Spread:
    """An axis of a ConvTranspose, with its `output_padding` and the length that is stated."""

    window: Window
    extra: int
    length: int

    @property
    def sources(self) -> tuple[int, int | None]:
        """The input lengths that give this one with SAME padding, and with the node's pads."""
        window = self.window
        room = self.length + window.before + window.after - window.span.traced - self.extra
        same = -(-self.length // window.stride)
        return same, None if room % window.stride or room < 0 else room // window.stride + 1


@dataclass(frozen=True)
class StatedOutput:
    """The fact that a ConvTranspose has an `output_shape`."""

    spreads: list[Spread]


@rule("ConvTranspose")
def conv_transpose(op: Site) -> None:
    windows, kernel = windows_of(op), kernel_of(op)
    op.equal(op.shape(0)[1], kernel[0])
    op.across((window.dim for window in windows), How.WINDOW)
    extras = op.attr("output_padding") or [0] * len(windows)
    lengths = [
        w.dim.size * w.stride
        if is_same(op)
        else (w.dim.size - 1) * w.stride + w.span + extra - w.before - w.after
        for w, extra in zip(windows, extras, strict=True)
    ]
    if fixed := op.attr("output_shape"):
        targets = zip(windows, extras, fixed[-len(windows) :], strict=True)
        op.note(fact := StatedOutput([Spread(*target) for target in targets]))
        lengths = [_to_stated_length(op, spread) for spread in fact.spreads]
    for length in lengths:
        op.at_least(length, 1)
    op.output([op.lane((0, 0)), kernel[1].size * op.attr("group", 1), *lengths])


def _to_stated_length(op: Site, spread: Spread) -> Size:
    """The runtime crops any input to `output_shape`, which is right for the traced one alone."""
    window, dim = spread.window, spread.window.dim
    if dim.static or dim.size.has(Kind.DATA):
        return Size.of(spread.length)
    if op.repairing:
        return (dim.size - dim.traced) * window.stride + spread.length
    same, as_padded = spread.sources
    uneven = spread.length % window.stride
    stated = window.before or window.after or op.attr("auto_pad") == "VALID" or uneven
    likely = as_padded if as_padded and stated and not is_same(op) else same
    recorded = all(symbol.recorded for symbol in dim.size.symbols)
    op.note(Unenforced())
    op.equal(dim, dim.traced if recorded else likely)
    return Size.of(spread.length)


@rule("MaxUnpool")
def unpool(op: Site) -> None:
    """The indices are positions in the input of their MaxPool, so the output has its shape."""
    source = op.node.inputs[1].producer() if op.node.inputs[1] is not None else None
    before = op.analysis.shape(source.inputs[0]) if source and source.op_type == "MaxPool" else None
    if source is None or before is None:
        _unpool_by_given_indices(op)
        return
    leading: list[Lane | Dim] = [op.equal(op.shape(0)[axis], op.shape(1)[axis]) for axis in (0, 1)]
    # Otherwise the pool counts within each row, or has no rows, and the lift adds their offsets.
    if only_unpooled(source) and op.tensor(1).origin is Origin.DATA:
        leading = [op.lane((0, axis), (1, axis)) for axis in (0, 1)]
    pairs = zip(op.shape(0)[2:], op.shape(1)[2:], strict=True)
    windows = windows_along(op, [op.equal(a, b) for a, b in pairs], op.attr("kernel_shape"))
    op.across((window.dim for window in windows), How.WINDOW)
    lengths = [(w.dim.size - 1) * w.stride + w.span - w.before - w.after for w in windows]
    required = [dim.size for dim in (*op.shape(0)[:2], *before[2:])]
    stored = op.entries(2) if op.has(2) else [*required[:2], *lengths]
    gaps = [size - wanted for size, wanted in zip(stored, required, strict=True)]
    if any(gap.traced if op.repairing else gap.number for gap in gaps):
        raise UnderivableError  # the source itself unpools to another shape
    if op.has(2):
        for axis, lane in enumerate(leading):
            if isinstance(lane, Lane):
                lane.entry = (2, axis)
        op.operand(2, stored, required)
    if not op.repairing:
        op.note(Unenforced())
        for size, wanted in zip(stored, required, strict=True):
            op.equal(Dim(size), wanted)
    op.output([*leading, *(required[2:] if op.repairing and op.has(2) else stored[2:])])


def _unpool_by_given_indices(op: Site) -> None:
    """They count through all rows and all of the map, so no axis is a lane and none may change."""
    shape = [op.fix(op.equal(a, b)) for a, b in zip(op.shape(0), op.weights(1), strict=True)]
    windows = windows_along(op, shape[2:], op.attr("kernel_shape"))
    lengths = [(w.dim.size - 1) * w.stride + w.span - w.before - w.after for w in windows]
    result = op.output(op.entries(2) if op.has(2) else [*shape[:2], *lengths])
    op.across(shape, How.POSITION)
    op.indexes(1, merged(result.shape or ()))


@lifts("MaxUnpool", inputs=2, beside_lanes=False)
def lift_unpool(lift: Lift) -> None:
    first, *rest = lift.row(1)
    offsets = call("Mul", arange(lift.batch, 0, len(rest) + 2), scalar(product(lift.result)))
    indices = reshape(
        call("Add", lift.widened(1, len(rest) + 1), offsets), [lift.batch * first, *rest]
    )
    lift.edit.operands = {0: lift.merged(0), 1: indices}
    if lift.has(2):
        lift.edit.operands[2] = sizes([lift.batch * first, *lift.result[1:]])
    lift.edit.results[0] = reshape(OwnOutput(), [lift.batch, *lift.result])


@rule("Col2Im")
def col2im(op: Site) -> None:
    _, channels, blocks = op.shape(0)
    stored, kernel = op.entries(1), op.entries(2)
    image = [Dim(size) if size.number is None else op.maybe_baked(size.number) for size in stored]
    op.operand(1, stored, [dim.size for dim in image])
    windows = windows_along(op, image, kernel)
    counts = [slide(op, window) for window in windows]
    moving = {w: n.traced for w, n in zip(windows, counts, strict=True) if n.traced > 1}
    if op.origin is not Origin.DATA:
        op.later(Turn.TARGETS, lambda: _as_many_as_the_signal(op, blocks))
    factors = op.solver.structured(blocks).factors or (blocks,)
    if op.repairing and [factor.traced for factor in factors] == list(moving.values()):
        for factor, window in zip(factors, moving, strict=True):
            op.later(
                Turn.TARGETS, functools.partial(_settle_image, op, window, factor), after=factor
            )
    else:
        op.equal(blocks, merged(counts))
    op.output([op.lane((0, 0)), channels.size // product(kernel), *image])


def _as_many_as_the_signal(op: Site, blocks: Dim) -> None:
    """Windows that are added up in the same way as the frames of data are one for each frame."""
    analysis = op.analysis

    def traced(value: ir.Value) -> list[int]:
        return [dim.traced for dim in analysis.shape(value) or ()]

    for other in (node for node in analysis.nodes if node.op_type == "Col2Im"):
        theirs = analysis.shape(other.inputs[0])
        same = traced(other.outputs[0])[2:] == traced(op.node.outputs[0])[2:]
        if theirs and same and theirs[2].traced == blocks.traced and theirs[2].size.has(Kind.FREE):
            if op.solver.size(blocks.size).has(Kind.MAYBE_BAKED):
                op.equal(blocks, theirs[2])
            return


def _settle_image(op: Site, window: Window, count: Dim) -> None:
    """The image is as large as one from which `count` blocks could have been taken."""
    dim, blocks = window.dim, op.solver.size(count.size)
    if not op.solver.size(dim.size).has(Kind.MAYBE_BAKED):
        return
    room = window.before + window.after - window.span
    fitting = (
        s for s in op.analysis.candidates(dim.traced) if (s + room) // window.stride + 1 == blocks
    )
    op.equal(dim, next(fitting, (blocks - blocks.traced) * window.stride + dim.traced))
