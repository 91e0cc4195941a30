"""Resize and sampling grids, whose sizes usually mean "as large as that tensor"."""

from __future__ import annotations

import functools
import itertools
from fractions import Fraction

from onnxfix._shapes import from_exports
from onnxfix._shapes.analysis import How, Lane, Origin, Shape
from onnxfix._shapes.facts import Unenforced
from onnxfix._shapes.guesses import LIMIT, other_roundings
from onnxfix._shapes.ops.creation import repeated
from onnxfix._shapes.priors import SMALL
from onnxfix._shapes.registry import rule
from onnxfix._shapes.site import Setting, Site, Turn, UnderivableError
from onnxfix._sizes.algebra import Kind, Pair, Size
from onnxfix._sizes.dims import Dim
from onnxfix._sizes.solver import Condition

CODE = "resize-target"


@rule("Resize Upsample")
def resize(op: Site) -> None:
    shape = op.shape(0)
    chosen = [op.axis(axis, len(shape)) for axis in op.attr("axes") or range(len(shape))]
    axes = op.along(0, skip=chosen)
    if op.has(3) and op.tensor(3).shape != (Dim.of(0),):
        _by_sizes(op, chosen, axes)
    else:
        _by_scales(op, chosen, axes)
    op.across((shape[axis] for axis in chosen if not isinstance(axes[axis], Lane)), How.WINDOW)
    op.output(axes)


def _by_scales(op: Site, chosen: list[int], axes: list[Lane | Dim]) -> None:
    shape, scales = op.shape(0), op.attr("scales")
    if scales is None:
        tensor = op.tensor(index := 2 if op.opset >= 11 else 1)
        if tensor.value is None:
            scaled = chosen[_leading_ones(op, index) :]
            raise UnderivableError(Setting(index, set(range(len(shape))).difference(scaled)))
        scales = tensor.value.tolist()
        if tensor.origin is not Origin.CONSTANT and tensor.sizes is not None:
            for axis, scale, size in zip(chosen, scales, tensor.sizes, strict=True):
                length = op.unknown(int(shape[axis].traced * scale))
                axes[axis] = op.lane((0, axis)) if size == 1 else length
            return
    for axis, scale in zip(chosen, scales, strict=True):
        ratio = Fraction(scale).limit_denominator(1024)
        length = Dim(shape[axis].size * ratio.numerator // ratio.denominator)
        if ratio != scale:  # the runtime rounds in single precision
            exact = int(float(f"{shape[axis].traced * scale:.7g}"))
            length = Dim.of(exact) if shape[axis].static else op.unknown(exact)
        op.at_least(length.size, 1)
        axes[axis] = op.lane((0, axis)) if scale == 1 else length


def _leading_ones(op: Site, index: int) -> int:
    """Return 2 for the scales `Concat([1, 1], ratio, ratio)`."""
    source = value.producer() if (value := op.node.inputs[index]) is not None else None
    if source is None or source.op_type != "Concat":
        return 0
    pieces = (op.analysis.operand(source, k).value for k in range(len(source.inputs)))
    known = itertools.chain.from_iterable([0] if piece is None else piece.flat for piece in pieces)
    return len(list(itertools.takewhile(lambda scale: scale == 1, known)))


def _by_sizes(op: Site, chosen: list[int], axes: list[Lane | Dim]) -> None:
    if op.attr("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise UnderivableError(Setting(3))
    shape, stored = op.shape(0), op.entries(3)
    required = list(stored)
    batch = op.analysis.reading.batch
    for k, (axis, size) in enumerate(zip(chosen, stored, strict=True)):
        dim = shape[axis]
        rows = batch is not None and dim.size.divide(batch) is not None
        if size == dim.size or rows or (op.repairing and axis < 2 and size == dim.traced):
            axes[axis] = lane = op.lane((0, axis))
            lane.entry, required[k] = (3, k), dim.size
            if not op.repairing:
                op.note(Unenforced())
                op.equal(dim, size)
        elif size.number is None:
            axes[axis] = Dim(size)
        else:
            axes[axis] = length = op.maybe_baked(size.number)
            required[k] = length.size
            op.later(Turn.TARGETS, functools.partial(_settle, op, axis, length), after=dim)
    op.operand(3, stored, required)


def _settle(op: Site, axis: int, length: Dim) -> None:
    source, traced = op.shape(0)[axis].size, length.traced
    if not (settled := op.solver.size(length.size)).has(Kind.MAYBE_BAKED):
        others, covered = op.analysis.others, _covered(source, settled)
        if others and covered is not None and not others.tell(covered - settled):
            _ask(op, axis, length, {str(settled): settled}, str(settled))
        return
    related = op.analysis.candidates(traced)
    if not related and not source.has(Kind.FREE):
        op.fix(length)
        return
    if not all(symbol.recorded for symbol in source.symbols):
        op.fix(length)
        return
    if source.has(Kind.FREE):
        related = [size for size in related if size.symbols == source.symbols]
    options = {str(size): size for size in related}
    ratio = Fraction(traced, source.traced)
    if source.has(Kind.FREE) and 1 in (ratio.numerator, ratio.denominator):
        scaled = source * ratio.numerator // ratio.denominator
        options |= {} if scaled in related else {"scale": scaled}
    options = op.fitting(length, options | {"fixed": Size.of(traced)})
    # Resizing an input to the size that it has is preprocessing, and so may be meant as written.
    likely = [n for n, size in options.items() if size in related and source.has(Kind.FREE)]
    is_distinctive = traced > SMALL and not (source.symbol and ratio == 1)
    _ask(op, axis, length, options, likely[0] if likely and is_distinctive else None)


def _ask(op: Site, axis: int, length: Dim, options: dict[str, Size], default: str | None) -> None:
    source, choice = op.shape(0)[axis].size, next(iter(options))
    covered = _covered(source, options[default]) if default else None
    if default and covered is not None:
        is_open = op.solver.size(length.size).has(Kind.MAYBE_BAKED)
        options |= {str(covered): covered} if is_open else {}
        options[LIMIT], default = options[default], LIMIT
    if len(options) > 1:
        text = f"axis {axis} is resized from {source} to {length.traced}, by an unknown rule"
        topic, scaled = f"axis{axis}", source * length.traced // source.traced
        choice = op.choices.ask(CODE, op.node, text, options, default=default, topic=topic)
        roundings = other_roundings(options[choice], but=source.atoms)
        op.choices.add_readings(op.node, topic, [scaled, *roundings])
    op.equal(length, options[choice])
    if choice == LIMIT and covered is not None:
        from_exports.limit(op.analysis, Condition(options[choice], covered, True, op.node))


def _covered(source: Size, target: Size) -> Size | None:
    """The part of an input's axis that whole patches cover, if `source` is a few cells for each.

    From `8*(height//14)`, a model may go back to `height` or to `14*(height//14)`.
    """
    (monomial, cells), *others = source.terms
    patches = monomial[0] if len(monomial) == 1 and not others else None
    if not (isinstance(patches, Pair) and patches.is_floor and patches.left == target):
        return None
    covered = Size.of(patches) * patches.right
    return covered if covered.traced == target.traced and patches.right.traced % cells else None


@rule("GridSample")
@rule("GridSample", domain="com.microsoft")
def grid_sample(op: Site) -> None:
    image, grid = op.shape(0)[2:], op.shape(1)[1:-1]
    op.across(image, How.WINDOW)
    if [dim.traced for dim in image] == [dim.traced for dim in grid]:
        op.later(Turn.TARGETS, lambda: _settle_grid(op, image, grid))
    op.output([op.lane((0, 0), (1, 0)), op.lane((0, 1)), *grid])


def _settle_grid(op: Site, image: Shape, grid: Shape) -> None:
    size = op.solver.size
    pairs = zip(image, grid, strict=True)
    loose = [(a, b) for a, b in pairs if size(a.size).has(Kind.FREE) > size(b.size).has(Kind.FREE)]
    message, options = "the grid is as large as the image that it samples", ["image", "fixed"]
    if loose and op.choices.ask(CODE, op.node, message, options, default="image") != "fixed":
        for a, b in loose:
            op.equal(b, a)


@rule("AffineGrid")
def affine_grid(op: Site) -> None:
    stored = op.entries(1)
    rows = op.lane((0, 0))
    rows.entry = (1, 0)
    if not op.repairing:
        op.equal(rows.dim, stored[0])
    spatial = [repeated(op, size) for size in stored[2:]]
    op.operand(1, stored, [rows.dim.size, stored[1], *(dim.size for dim in spatial)])
    op.output([rows, *spatial, len(spatial)])
