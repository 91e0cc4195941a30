"""Operators that read a shape, or make a tensor from one."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxfix._rewrite.expr import OwnOutput, call, scalar, sizes
from onnxfix._shapes import values
from onnxfix._shapes.analysis import Origin, ShapeAnalysis
from onnxfix._shapes.lift import Lift
from onnxfix._shapes.registry import lifts, rule
from onnxfix._shapes.site import Site, Turn, UnderivableError
from onnxfix._sizes.algebra import Kind, Size, Symbol, ceil_div, product
from onnxfix._sizes.dims import Dim


def repeated(op: Site, size: Size) -> Dim:
    """A count of copies, which stays a number unless a consumer ties it to a size."""
    if size.number is None:
        return op.solver.structured(Dim(size))
    count = op.maybe_baked(size.number)
    if not count.static:
        op.later(Turn.COPIES, lambda: _settle_count(op, count))
    return count


def _settle_count(op: Site, count: Dim) -> None:
    symbol = op.solver.size(count.size).symbol
    if symbol is None or symbol.kind is not Kind.MAYBE_BAKED:
        return
    related = op.analysis.candidates(count.traced)
    shown = [*(op.analysis.shape(v) or () for v in op.analysis.model.graph.outputs)]
    shown.append(tuple(a.dim for a in op.analysis.across))
    matters = any(symbol in op.solver.size(dim.size).atoms for dims in shown for dim in dims)
    if related and matters:
        ask_for_count(op, count, related)
    else:
        op.fix(count)


def ask_for_count(
    op: Site, count: Dim, related: Sequence[Size], default: str | None = None
) -> None:
    """Settle a count as a number, or as one of the sizes that equal it at export."""
    options = {"fixed": Size.of(count.traced)} | {str(size): size for size in related}
    message = f"{count.traced} copies are made, and nothing shows whether that is a size"
    op.equal(
        count, options[op.choices.ask("ambiguous-size", op.node, message, options, default=default)]
    )


def keep_as_number(analysis: ShapeAnalysis, symbol: Symbol, node: ir.Node) -> None:
    """A maybe-baked size that is still unknown at the end, and fits no size, was a plain number."""
    solver, choices = analysis.solver, analysis.reading.choices
    if solver.size(Size.of(symbol)).symbol is not symbol:
        return
    gaps = solver.pending(symbol)
    free = {s.name for gap in gaps for s in gap.symbols if s.kind is Kind.FREE}
    fitting = [
        size
        for size in (analysis.candidates(symbol.traced) if free else ())
        if all(gap.substitute({symbol: size}.get) == 0 for gap in gaps)
    ]
    if len(fitting) == 1:  # as `seq` is for a mask that is strided like the frames
        solver.unify(Dim.of(symbol), Dim(fitting[0]), node)
        return
    if free and choices is not None:
        message = (
            f"{symbol.traced} or another number here must grow with {' and '.join(sorted(free))}"
        )
        choices.ask("ambiguous-size", node, message, ["fixed"])
    solver.unify(Dim.of(symbol), Dim.of(symbol.traced), node)


@rule("Constant")
def constant(op: Site) -> None:
    tensor = ir.convenience.get_const_tensor(op.node.outputs[0])
    if tensor is None:
        raise UnderivableError
    op.results[0] = values.stored(tensor)


@rule("Shape Size")
def shape_of(op: Site) -> None:
    shape = op.tensor(0).shape
    if shape is None:
        op.output([op.unknown()] if op.node.op_type == "Shape" else [])
        return
    read = [op.solver.size(dim.size) for dim in shape][op.attr("start", 0) : op.attr("end")]
    array = np.array(read if op.node.op_type == "Shape" else product(read), object)
    result = op.output(array.shape)
    values.set_sizes(result, array)
    varies = any(size.has(Kind.FREE, Kind.OPAQUE) for size in read)
    result.origin = Origin.SHAPES if varies else Origin.CONSTANT
    if any(size.has(Kind.DATA) for size in read):
        result.origin = Origin.DATA


@rule("ConstantOfShape")
def constant_of_shape(op: Site) -> None:
    stored = op.entries(0)
    dims = [repeated(op, size) for size in stored]
    op.operand(0, stored, [dim.size for dim in dims])
    result, fill = op.output(dims), op.attr("value")
    steady = not any(size.has(Kind.FREE, Kind.OPAQUE, Kind.DATA) for size in stored)
    if steady and fill is not None and math.prod(s.traced for s in stored) <= values.MAX_FLOATS:
        result.value = np.full([size.traced for size in stored], fill.numpy().flat[0])


@rule("Range")
def arange(op: Site) -> None:
    tensors = [op.tensor(index) for index in range(3)]
    known = [tensor.value.item() for tensor in tensors if tensor.value is not None]
    if any(number % 1 for number in known):
        count = math.ceil((known[1] - known[0]) / known[2]) if len(known) == 3 else None
        steady = count is not None and op.origin is Origin.CONSTANT
        op.output([count if steady and count is not None else op.unknown(count)])
        return
    (start,), (limit,), (step,) = (op.entries(index) for index in range(3))
    if not step.number:
        op.output([op.unknown()])
        return
    sign = 1 if step.number > 0 else -1
    length = Dim(ceil_div((limit - start) * sign, step * sign))
    if length.static:
        length = repeated(op, length.size if length.traced > 0 else Size.of(0))
        reach = length.size * step
        # A range that counts down, or up to zero, is anchored at its end.
        if limit.number in (-1, 0, 1) and abs(start.traced) > 1:
            op.operand(0, [start], [limit - reach + (start + reach - limit).traced])
        else:
            op.operand(1, [limit], [start + reach - (start + reach - limit).traced])
    result = op.output([length])
    result.peak = start + (length.size - 1) * step if sign > 0 else start
    if op.origin is Origin.CONSTANT and len(known) == 3 and length.traced <= values.MAX_INTEGERS:
        assert tensors[0].value is not None
        result.value = np.arange(*known, dtype=tensors[0].value.dtype)


@rule("RandomNormal RandomUniform")
def random(op: Site) -> None:
    """A 1 may be a batch of one sample, and each sample is to get noise of its own."""
    dims = [
        op.maybe_baked(1, unit=True) if count == 1 else repeated(op, Size.of(count))
        for count in op.attr("shape")
    ]
    op.output(dims).origin = Origin.DATA


@rule("EyeLike")
def eye_like(op: Site) -> None:
    op.output(op.shape(0))


@lifts("EyeLike")
def lift_eye_like(lift: Lift) -> None:
    lift.edit.operands[0] = call("Gather", lift.batched[0], scalar(0))
    lift.edit.results[0] = call("Expand", OwnOutput(), sizes([lift.batch, *lift.result]))


@rule("HannWindow HammingWindow BlackmanWindow")
def window(op: Site) -> None:
    op.output(op.entries(0))


@rule("OneHot")
def one_hot(op: Site) -> None:
    axes, (depth,) = op.along(0), op.entries(1)
    classes = repeated(op, depth)
    op.operand(1, [depth], [classes.size])
    op.indexes(0, classes)
    axes.insert(op.axis(op.attr("axis", -1), len(axes) + 1), classes)
    op.output(axes)


@lifts("OneHot")
def lift_one_hot(lift: Lift) -> None:
    lift.shift_axis(-1)
