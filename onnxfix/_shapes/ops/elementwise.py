"""Operators that work element by element, with broadcasting."""

from __future__ import annotations

from collections.abc import Sequence

from onnxfix._families import BROADCASTING, UNARY
from onnxfix._rewrite.expr import (
    call,
)
from onnxfix._shapes.analysis import Lane, Origin
from onnxfix._shapes.lift import Lift
from onnxfix._shapes.registry import ALL, lifts, rule
from onnxfix._shapes.site import Site


@rule(*UNARY)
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


@lifts(*UNARY, "DynamicQuantizeLinear")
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
    shape, scales = op.shape(0), op.weights(1)
    if all(dim.size == 1 for dim in scales):
        op.output(op.along(0))
    elif op.attr("block_size", 0):
        op.output(op.weights(0))
    else:
        axis = op.axis(op.attr("axis", 1), len(shape))
        op.equal(shape[axis], scales[0])
        op.output(op.along(0, skip=[axis]))


@lifts("QuantizeLinear DequantizeLinear")
def lift_quantize(lift: Lift) -> None:
    if any(size != 1 for size in lift.row(1)):
        lift.shift_axis(1)


@rule("DynamicQuantizeLinear")
def quantize_dynamically(op: Site) -> None:
    op.output(op.along(0))
    for index in (1, 2):
        op.output([], index)


@rule("QLinearAdd QLinearMul", domain="com.microsoft")
def quantized_binary(op: Site) -> None:
    op.output(broadcast(op, [0, 3]))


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
