"""A stored sinusoidal table that ends before the sizes which were asked for.

Gather(waves[24,C], Range(seq)), --range seq=1..72  ->  Gather(the same waves in 72 rows, ...)
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from onnxfix._passes.base import Context, Pass
from onnxfix._passes.sizes.formulas import sinusoids
from onnxfix._rewrite.edits import Rewrite
from onnxfix._shapes.analysis import Origin, ShapeAnalysis
from onnxfix._shapes.values import HUGE
from onnxfix._sizes.algebra import Kind, Size, Symbol

CODE = "short-table"


def plan(context: Context) -> Rewrite:
    rewrite, goal = Rewrite(), context.goal
    asked = {name: high for name, (_, high) in goal.options.ranges.items() if high}
    asked |= {name: axis.pin for name, axis in goal.request.axes.items() if axis.pin}
    asked.pop(goal.request.batch or "", None)
    if not asked:
        return rewrite
    for node in context.nodes("Gather", "Slice"):
        analysis = context.analysis
        stored = analysis.operand(node, 0).stored
        if stored is None or not stored.dtype.is_floating_point() or len(stored.shape) < 2:
            continue
        most = {s: asked[n] for n, s in analysis.reading.binding.symbols.items() if n in asked}
        for axis, needed in _reach(analysis, node, most):
            rows = stored.shape.numpy()[axis]
            if needed <= rows:
                continue
            array, axes = np.asarray(stored.numpy()), {axis % len(stored.shape): Size.of(needed)}
            if (expr := sinusoids.from_zero(array, axes, _twins(analysis, stored))) is not None:
                rewrite.edit(node).operands[0] = expr
                message = "a sinusoidal table has too few rows for the sizes asked for"
                rewrite.found(CODE, node, message, rows, needed)
    return rewrite


def _reach(
    analysis: ShapeAnalysis, node: ir.Node, most: Mapping[Symbol, int]
) -> Iterator[tuple[int, int]]:
    """The axis that is read from its start, with the rows that the largest input will read."""
    if node.op_type == "Gather":
        axis, indices = node.attributes.get_int("axis", 0), analysis.operand(node, 1)
        if indices.peak is not None:
            yield axis, _at_most(indices.peak + 1, Size.of(0), most)
        elif indices.value is not None and indices.value.size > 1 and indices.value.min() >= 0:
            first, last = int(indices.value.min()), int(indices.value.max())
            yield axis, _at_most(Size.of(last + 1), Size.of(first), most)
        return
    bounds = [analysis.operands[node, i].stored for i in (1, 2) if (node, i) in analysis.operands]
    axes = analysis.operand(node, 3) if len(node.inputs) > 3 and node.inputs[3] else None
    if axes is None or axes.origin is not Origin.CONSTANT or axes.value is None:
        return
    if [len(sizes) for sizes in bounds] == [1, 1]:
        (start,), (end,) = bounds
        if 0 <= start.traced < end.traced < HUGE:
            yield int(axes.value.item()), _at_most(end, start, most)


def _at_most(end: Size, start: Size, most: Mapping[Symbol, int]) -> int:
    """`end` for the largest input. A number grows with the axis that was as long as the cut."""
    if end.number is None:
        return 0 if end.has(Kind.OPAQUE, Kind.DATA) else int(end.evaluate(dict(most)))
    alike = (n - s.traced for s, n in most.items() if s.recorded and end - start == s.traced)
    return end.traced + max(alike, default=0)


def _twins(analysis: ShapeAnalysis, table: ir.TensorProtocol) -> Iterator[np.ndarray]:
    for other in (tensor.stored for tensor in analysis.tensors.values()):
        if other is not None and other is not table and other.shape == table.shape:
            yield np.asarray(other.numpy())


PASS = Pass(CODE, plan)
