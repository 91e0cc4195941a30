"""Operators that work element by element, with broadcasting."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxfix._families import BROADCASTING, UNARY
from onnxfix._rewrite.expr import Expr, OwnOutput, call, reshape
from onnxfix._shapes.analysis import Lane, Origin
from onnxfix._shapes.lift import Lift
from onnxfix._shapes.registry import ALL, lifts, rule
from onnxfix._shapes.site import Site
from onnxfix._sizes.algebra import Size, ceil_div, product


@rule(*UNARY, "BitCast")
@rule("Gelu QuickGelu FastGelu BiasGelu QLinearSigmoid QLinearLeakyRelu", domain="com.microsoft")
@rule("Binarizer LabelEncoder CategoryMapper", domain="ai.onnx.ml")
def unary(op: Site) -> None:
    kind = op.node.op_type
    if kind == "Identity" and op.tensor(0).stored is not None:
        op.results[0] = op.tensor(0)
        return
    biased = kind in ("FastGelu", "BiasGelu") and op.has(1)
    axes = op.along(0, skip=[len(op.shape(0)) - 1] if biased else [])
    for index in range(len(op.results)):
        result = op.output(axes, index)
        if kind.startswith(("Random", "Bernoulli")):
            result.origin = Origin.DATA
        elif kind == "CastLike":
            result.origin = op.tensor(0).origin


@lifts(*UNARY, "BitCast DynamicQuantizeLinear")
def lift_unary(lift: Lift) -> None:
    lift.edit.operands[0] = lift.full(0)


@lifts("Clip", inputs=3)
def lift_clip(lift: Lift) -> None:
    if list(lift.batched) != [0]:
        value = lift.widened(0, len(lift.result))
        for index, op_type in ((1, "Max"), (2, "Min")):
            if lift.has(index):
                value = call(op_type, value, lift.widened(index, len(lift.result)))
        lift.edit.results[0] = value


@rule("QuantizeLinear DequantizeLinear")
@rule("QuantizeLinear DequantizeLinear", domain="com.microsoft")
def quantize(op: Site) -> None:
    shape, scales, block = op.shape(0), op.weights(1), op.attr("block_size", 0)
    if _is_single([dim.size for dim in scales], block):
        op.output(op.along(0))
    elif block:
        axis, others = op.axis(op.attr("axis", 1), len(shape)), op.present()[1:]
        op.equal(scales[axis], ceil_div(shape[axis].size, block))
        op.output(
            dim if a == axis else op.lane((0, a), *((index, a) for index in others))
            for a, dim in enumerate(op.weights(0))
        )
    else:
        axis = op.axis(op.attr("axis", 1), len(shape))
        op.equal(shape[axis], scales[0])
        op.output(op.along(0, skip=[axis]))


def _is_single(scales: Sequence[Size], block: int | None) -> bool:
    """Whether one scale serves a tensor of any shape. That of a lone block does not."""
    return all(size == 1 for size in scales) and not (block and len(scales) > 1)


@lifts("QuantizeLinear DequantizeLinear", inputs=3)
def lift_quantize(lift: Lift) -> None:
    row, scales = lift.row(0), lift.row(1)
    is_single = _is_single(scales, lift.attr("block_size"))
    if lift.attr("block_size") and not is_single:
        lift.shift_axis(1)
        lift.repeat_inputs()
    elif list(lift.batched) != [0]:  # each row has its own scales, which become one long axis
        axis = 0 if is_single else lift.attr("axis", 1) % len(row)
        order = [*range(1, axis + 1), 0, *range(axis + 1, len(row) + 1)]
        count, moved = lift.batch * product(scales), _transposed(lift.full(0), order)
        after = row[axis + (not is_single) :]
        lift.edit.operands = {i: reshape(lift.full(i), [count]) for i in (1, 2) if lift.has(i)}
        lift.edit.operands[0] = reshape(moved, [*row[:axis], count, *after, 1])
        lift.edit.attributes |= {"axis": axis, "block_size": None}
        lift.edit.opset = 13
        result = reshape(OwnOutput(), [*row[:axis], lift.batch, *row[axis:]])
        lift.edit.results[0] = _transposed(result, np.argsort(order).tolist())
    elif not is_single:
        lift.shift_axis(1)


def _transposed(expr: Expr, order: list[int]) -> Expr:
    return expr if order == sorted(order) else call("Transpose", expr, perm=order)


@rule("DynamicQuantizeLinear")
def quantize_dynamically(op: Site) -> None:
    op.output(op.along(0))
    for index in (1, 2):
        op.output([], index)


@rule("QLinearAdd QLinearMul", domain="com.microsoft")
def quantized_binary(op: Site) -> None:
    op.output(broadcast(op, [0, 3]))


@rule("QLinearWhere", domain="com.microsoft")
def quantized_where(op: Site) -> None:
    op.output(broadcast(op, [0, 1, 4]))


@rule("SwiGLU GeGLU")
def gated(op: Site) -> None:
    op.output(op.lane((0, axis), (1, axis)) for axis in range(len(op.shape(0))))


@rule("BiasAdd", domain="com.microsoft")
def bias_add(op: Site) -> None:
    *_, channels = shape = op.shape(0)
    op.output([*(op.lane((0, a), (2, a)) for a in range(len(shape) - 1)), channels])


@rule("BiasSplitGelu", domain="com.microsoft")
def bias_split_gelu(op: Site) -> None:
    *_, channels = shape = op.shape(0)
    op.output([*op.along(0, skip=[len(shape) - 1])[:-1], channels.size // 2])


@rule(*BROADCASTING)
def elementwise(op: Site) -> None:
    op.output(broadcast(op, op.present()))


@lifts(*BROADCASTING, inputs=ALL)
def lift_elementwise(lift: Lift) -> None:
    for index in lift.batched:
        lift.edit.operands[index] = lift.widened(index, len(lift.result))
    if lift.node.op_type == "PRelu":
        lift.edit.operands[0] = lift.full(0)


def broadcast(op: Site, operands: Sequence[int], skip: int = 0) -> list[Lane]:
    """The lanes of operands that are aligned on the right, without their last `skip` axes."""
    ranks = {index: len(op.shape(index)) - skip for index in operands}
    return [
        op.lane(*((i, rank - k) for i, rank in ranks.items() if rank >= k), broadcasts=operands)
        for k in range(max(ranks.values()), 0, -1)
    ]
