"""Operators that work element by element, with broadcasting."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from onnxfix._analysis.dims import Dim
from onnxfix._analysis.site import Site, rule
from onnxfix._analysis.sizes import Kind
from onnxfix._analysis.trace import Lane, Origin, Placement, Shape

UNARY = """Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Celu Cos Cosh Elu Erf Exp Floor
    Gelu HardSigmoid HardSwish IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu
    Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu Clip CastLike
    RegexFullMatch Identity Dropout RandomNormalLike RandomUniformLike Bernoulli"""
BROADCASTING = """Add Sub Mul Div Pow Mod And Or Xor Equal Less Greater LessOrEqual GreaterOrEqual
    Min Max Sum Mean PRelu Where BitShift BitwiseAnd BitwiseOr BitwiseXor StringConcat"""


@rule(UNARY)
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


@rule("DynamicQuantizeLinear")
def quantize_dynamically(op: Site) -> None:
    op.output(op.along(0))
    for index in (1, 2):
        op.output([], index)
    op.trace.noted("shared-scale")[op.node] = None


@rule("QLinearAdd QLinearMul", domain="com.microsoft")
def quantized_binary(op: Site) -> None:
    op.output(broadcast(op, [0, 3]))


@rule(BROADCASTING)
def elementwise(op: Site) -> None:
    operands = op.present()
    moved = _misaligned(op, operands) if op.trace.reading.realign else []
    op.output(broadcast(op, [index for index in operands if index not in moved]))


def broadcast(op: Site, operands: Sequence[int], skip: int = 0) -> list[Lane]:
    """The lanes of operands that are aligned on the right, without their last `skip` axes."""
    ranks = {index: len(op.shape(index)) - skip for index in operands}
    return [
        op.lane(*((i, rank - k) for i, rank in ranks.items() if rank >= k), broadcasts=operands)
        for k in range(max(ranks.values()), 0, -1)
    ]


def _misaligned(op: Site, operands: Sequence[int]) -> list[int]:
    """Record the operands that do not fit on the right but fit elsewhere."""
    assert op.trace.reading.realign is not None
    rank = max(len(op.shape(index)) for index in operands)
    full = [op.shape(index) for index in operands if len(op.shape(index)) == rank]
    target = [next((d for d in dims if d.size != 1), dims[0]) for dims in zip(*full, strict=True)]
    found = []
    for index in operands:
        shape = op.shape(index)
        tail = target[rank - len(shape) :]
        clashes = [d for d, other in zip(shape, tail, strict=True) if _clash(d, other)]
        if len(shape) == rank or not clashes or not op.trace.reading.realign(op.node):
            continue
        varies = any(not d.static for d in tail)
        if not (varies and _repeats_itself(op, index)) and (fits := _placements(shape, target)):
            op.trace.misaligned[op.node, index] = fits
            found.append(index)
    return found


def _clash(a: Dim, b: Dim) -> bool:
    if 1 in (a.size, b.size) or (a.size - b.size).has(Kind.OPAQUE, Kind.DATA):
        return False
    # Two formulas over the same axes may well agree at the sizes that the model takes.
    return a.size != b.size and (a.static or b.static or a.size.symbols != b.size.symbols)


def _repeats_itself(op: Site, index: int) -> bool:
    """Whether the operand is more simply explained as a size that was baked."""
    value, tensor = op.node.inputs[index], op.tensor(index)
    producer = value.producer() if value is not None else None
    if producer is not None and producer.op_type in ("Tile", "Expand", "ConstantOfShape", "Range"):
        return True
    array = tensor.stored.numpy() if tensor.stored is not None else tensor.value
    if array is None or not array.size:
        return False
    counting = array.size > 3 and np.array_equal(array.ravel(), np.arange(array.size))
    return counting or bool((array == array.flat[0]).all())


def _placements(shape: Shape, target: Sequence[Dim]) -> list[Placement]:
    """Each way to spread the operand's axes, in order, over axes of the same size."""
    found: dict[Placement, Placement] = {}
    for axes in itertools.combinations(range(len(target)), len(shape)):
        pairs = [(dim, axis) for dim, axis in zip(shape, axes, strict=True) if dim.size != 1]
        if all(dim.size == target[axis].size for dim, axis in pairs):
            found.setdefault(tuple(axis for _, axis in pairs), axes)
    return list(found.values())
