"""Give each sample its own scale under dynamic quantization.

    q, scale, zero = DynamicQuantizeLinear(x)  ->  q = QuantizeLinear(x, scale, zero), by x's range
    MatMulInteger(q, w, zero)                  ->  MatMulInteger(q, w) - zero * MatMulInteger(1, w)

The quantizer takes one range from its whole input, and the integer kernels take one zero point, so
in a batch a quiet sample loses its precision beside a loud one. Both forms on the right are exact.
They hold only operators that the next pass can apply to each sample by itself.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix._families import DYNAMIC_QUANTIZERS
from onnxfix._findings import fixed
from onnxfix._flags import pasteable
from onnxfix._passes.base import Context, Pass
from onnxfix._passes.batch.obstacles import Batched, batched_inputs
from onnxfix._passes.batch.reach import reach
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.expr import Expr, call, cast, const, ref, reshape, sizes
from onnxfix._rewrite.pattern import Builder, PatternRule
from onnxfix._shapes.analysis import ShapeAnalysis
from onnxfix._shapes.element_types import element_types
from onnxfix._shapes.lift import Row
from onnxfix._shapes.request import Request
from onnxfix._sizes.algebra import Size

CODE, OWN, SHARED = "shared-scale", "own", "shared"
OPSET = 13  # of a QuantizeLinear with a scale for each index of an axis
TAKES_A_SCALE = re.compile(r"Q[A-Z]|.*Integer")  # QAttention, QLinearConv, ConvInteger...
Quantized = tuple[Expr, Expr, Expr]  # the integers, the scale and the zero point


def is_wanted(request: Request, assume: Mapping[str, str]) -> bool:
    """Whether to give each sample its scale. A model whose axes all work stays as it is."""
    return assume.get(CODE, OWN if request.to_free else SHARED) == OWN


def first_sharing(analysis: ShapeAnalysis) -> ir.Node | None:
    """Return the first quantizer whose input holds several samples, if there is one."""
    quantizers = (node for node in analysis.nodes if node.op_type in DYNAMIC_QUANTIZERS)
    shapes = ((node, analysis.sizes(node.inputs[0]) or ()) for node in quantizers)
    return next(
        (node for node, shape in shapes if any(map(analysis.reading.holds_batch, shape))), None
    )


def sharing(node: ir.Node, assume: Mapping[str, str], request: Request) -> tuple[str, str | None]:
    """Return the message and the advice for a quantizer whose scale stays shared."""
    message = (
        f"{node.op_type} takes one scale from the whole batch, "
        "so a sample loses precision beside a louder one"
    )
    advice = f"{pasteable(assume={CODE: OWN})} gives each sample its own scale"
    return message, None if is_wanted(request, assume) else advice


def needing_a_loop(analysis: ShapeAnalysis, batched: Batched) -> list[ir.Node]:
    """Return the fused operators that have no exact form with a scale for each sample."""

    def is_tied_to_one_scale(node: ir.Node) -> bool:
        operands = batched_inputs(node, batched)
        if node.op_type in DYNAMIC_QUANTIZERS:
            return bool(operands)
        is_quantized = TAKES_A_SCALE.match(node.op_type) is not None
        return is_quantized and any(analysis.sizes(value) == () for value in operands.values())

    return list(filter(is_tied_to_one_scale, analysis.nodes))


class WrittenOut(PatternRule[Quantized]):
    def pattern(self, op: Any, x: Any) -> Any:
        return op.DynamicQuantizeLinear(x, **self.root)

    def build(self, op: Builder, node: ir.Node, parts: Quantized, /, **matched: Any) -> Any:
        _, scale, zero = parts
        return op.QuantizeLinear(matched["x"], scale, zero), op.Identity(scale), op.Identity(zero)


def plan(context: Context) -> Rewrite:
    """The analysis is of a single sample."""
    rewrite, request = Rewrite(), context.goal.request
    has_quantizer = any(n.op_type in DYNAMIC_QUANTIZERS for n in context.model.graph.all_nodes())
    if not has_quantizer or not is_wanted(request, context.goal.options.assume):
        return rewrite
    analysis, types = context.analysis, element_types(context.model)
    batched = reach(
        analysis, (v for v in context.model.graph.inputs if v.name in request.batch_axes)
    )
    scales: set[ir.Value] = set()
    for node in analysis.nodes:
        if node.op_type in DYNAMIC_QUANTIZERS and node.inputs[0] in batched:
            scales.update(node.outputs[1:] if node.op_type == "DynamicQuantizeLinear" else ())
            message = f"{node.op_type} would take one scale from the whole batch"
            advice = f"{pasteable(assume={CODE: SHARED})} keeps the runtime's faster kernel"
            found = fixed(CODE, node, message, after="a scale for each sample")
            rewrite.findings.append(replace(found, advice=advice))
    batched = reach(analysis, [*batched, *scales])
    for node in (node for node in analysis.nodes if batched_inputs(node, batched)):
        operands = _Operands(analysis, node, batched, types)
        _write_out(rewrite, operands)
        if node.op_type == "Mul":
            _widen_scales(rewrite, operands, scales)
    rewrite.opset = OPSET
    return rewrite


class _Operands:
    """The operands of one node, as expressions."""

    def __init__(
        self,
        analysis: ShapeAnalysis,
        node: ir.Node,
        batched: Batched,
        types: Mapping[ir.Value, ir.DataType],
    ) -> None:
        self.node, self._analysis, self._batched, self._types = node, analysis, batched, types

    def get(self, index: int) -> Expr | None:
        value = self.node.inputs[index] if index < len(self.node.inputs) else None
        return None if value is None else ref(value)

    def __getitem__(self, index: int) -> Expr:
        return ref(self.node.inputs[index])

    def shape(self, index: int) -> Row:
        return self._analysis.sizes(self.node.inputs[index]) or ()

    @property
    def rank(self) -> int:
        return len(self._analysis.sizes(self.node.outputs[0]) or ())

    def is_own(self, index: int) -> bool:
        """Whether the operand is a single number that differs from sample to sample."""
        is_batched = self.get(index) is not None and self.node.inputs[index] in self._batched
        return is_batched and all(size == 1 for size in self.shape(index))

    def filled(self, index: int, number: int, shape: Row = ()) -> Expr:
        """Return a tensor of one number, of the operand's type. A quantizer gives uint8."""
        value = self.node.inputs[index]
        dtype = self._types.get(value, ir.DataType.UINT8) if value else ir.DataType.UINT8
        single = const(number, np.uint8 if dtype.is_floating_point() else dtype.numpy())
        return call("Expand", single, sizes(shape)) if shape else single


def _write_out(rewrite: Rewrite, operands: _Operands) -> None:
    node, kind = operands.node, operands.node.op_type
    if kind == "DynamicQuantizeLinear":
        rewrite.use(WrittenOut, node, _quantized(operands[0]))
    elif not (operands.shape(0) and operands.rank):
        return
    elif kind == "DynamicQuantizeMatMul" and operands.shape(1):
        left, scale, zero = _quantized(operands[0])
        product = _product(operands, left, (zero, True), (operands.get(3), operands.is_own(3)))
        rewrite.edit(node).results[0] = _scaled(operands, product, scale, right=2, bias=4)
    elif kind == "MatMulIntegerToFloat" and operands.shape(1) and operands.is_own(2):
        zeros = [(operands.get(index), operands.is_own(index)) for index in (4, 5)]
        product = _product(operands, operands[0], *zeros)
        rewrite.edit(node).results[0] = _scaled(operands, product, operands[2], right=3, bias=6)
    elif kind == "MatMulInteger" and operands.shape(1) and any(map(operands.is_own, (2, 3))):
        zeros = [(operands.get(index), operands.is_own(index)) for index in (2, 3)]
        rewrite.edit(node).results[0] = _product(operands, operands[0], *zeros)
    elif kind == "ConvInteger" and operands.is_own(2):
        rewrite.edit(node).results[0] = _convolution(operands)


def _widen_scales(rewrite: Rewrite, operands: _Operands, scales: set[ir.Value]) -> None:
    """Give a scale the rank of the tensor that it multiplies, so that the batch can stay in front.

    `scales` gains the product of a scale with a constant, such as the weights' scales.
    """
    node = operands.node
    own = [index for index, value in enumerate(node.inputs) if value in scales]
    if own and operands.rank < 2:
        scales.add(node.outputs[0])
        return
    for index in own:
        rewrite.edit(node).operands[index] = _widened(
            operands[index], operands.shape(index), operands.rank
        )


def _widened(expr: Expr, shape: Row, rank: int) -> Expr:
    return reshape(expr, [*[1] * (rank - len(shape)), *shape])


def _quantized(x: Expr) -> Quantized:
    """Return what ONNX Runtime's quantizer gives. For an input of zeros its scale is 1."""
    nought, one, top = (const(number, np.float32) for number in (0, 1, 255))
    low = call("Min", call("ReduceMin", x, keepdims=0), nought)
    span = call("Sub", call("Max", call("ReduceMax", x, keepdims=0), nought), low)
    scale = call("Where", call("Equal", span, nought), one, call("Div", span, top))
    offset = call("Min", call("Div", call("Neg", low), scale), top)
    zero = cast(call("Round", offset), np.float32, np.uint8)
    return call("QuantizeLinear", x, scale, zero), scale, zero


ZeroPoint = tuple[Expr | None, bool]  # and whether each sample has its own


def _product(operands: _Operands, left: Expr, left_zero: ZeroPoint, right_zero: ZeroPoint) -> Expr:
    """Return `(left - left_zero) @ (right - right_zero)` as int32, with constant zero points."""
    inner, one = operands.shape(0)[-1], Size.of(1)
    row = (one, inner)[-len(operands.shape(0)) :]
    column = (inner, one)[: len(operands.shape(1))]
    first, second = (
        operands.filled(index, 0) if zero is None or is_own else zero
        for index, (zero, is_own) in enumerate((left_zero, right_zero))
    )

    def times_right(a: Expr) -> Expr:
        product = call("MatMulInteger", a, operands[1], first, second)
        row_sums = call("MatMulInteger", a, operands.filled(1, 1, column), first)
        return _less(product, right_zero, row_sums, operands.rank)

    column_sums = times_right(operands.filled(0, 1, row))
    return _less(times_right(left), left_zero, column_sums, operands.rank)


def _convolution(operands: _Operands) -> Expr:
    """The pads of ConvInteger hold the zero point, so a map of ones gives the sums at the edges."""
    attributes = {name: attribute.value for name, attribute in operands.node.attributes.items()}
    rest = [operands[1], operands.filled(0, 0), *filter(None, [operands.get(3)])]
    ones = operands.filled(0, 1, (Size.of(1), *operands.shape(0)[1:]))
    product, sums = (call("ConvInteger", x, *rest, **attributes) for x in (operands[0], ones))
    return _less(product, (operands[2], True), sums, operands.rank)


def _less(product: Expr, zero_point: ZeroPoint, sums: Expr, rank: int) -> Expr:
    zero, is_own = zero_point
    if zero is None or not is_own:
        return product
    factor = _widened(cast(zero, np.uint8, np.int32), (), rank)
    return call("Sub", product, call("Mul", factor, sums))


def _scaled(operands: _Operands, product: Expr, scale: Expr, right: int, bias: int) -> Expr:
    """Return the product in floats. `right` and `bias` are the positions of those operands."""
    scales = _widened(call("Mul", scale, operands[right]), operands.shape(right), operands.rank)
    result = call("Mul", cast(product, np.int32, np.float32), scales)
    return result if operands.get(bias) is None else call("Add", result, operands[bias])


PASS = Pass("own-scale", plan)
