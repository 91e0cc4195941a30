"""An operand with a rank that its operator does not allow, and with an evident meaning.

Gemm(x[N,T,K], w[K,M], b)   ->  Add(MatMul(x, w), b)
Conv(x, w, bias[1,C,1,1])   ->  Conv(x, w, Reshape(bias, [-1]))
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix._families import REDUCTIONS, family
from onnxfix._passes.base import Context, Pass
from onnxfix._results import listed
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.expr import Expr, call, const, ref
from onnxfix._rewrite.pattern import Builder, PatternRule
from onnxfix._shapes.analysis import ShapeAnalysis
from onnxfix._shapes.element_types import element_types
from onnxfix._sizes.algebra import Size, product

CODE = "operand-rank"
# The operands that must be vectors, and those that must be scalars. Schemas say so only in prose.
VECTORS: dict[str, tuple[int, ...]] = dict.fromkeys(REDUCTIONS, (1,))
VECTORS |= dict.fromkeys(family("Reshape Expand Tile TopK Split Squeeze Unsqueeze Pad"), (1,))
VECTORS |= dict.fromkeys(("Slice", "BatchNormalization"), (1, 2, 3, 4))
VECTORS |= {"Conv": (2,), "ConvTranspose": (2,), "InstanceNormalization": (1, 2)}
VECTORS |= {"ConstantOfShape": (0,), "Resize": (2, 3), "OneHot": (2,)}
SCALARS = {"Range": (0, 1, 2), "Clip": (1, 2), "CumSum": (1,), "Trilu": (1,), "Dropout": (1, 2)}
SCALARS |= {"Pad": (2,), "STFT": (1, 3), "DFT": (1, 2), "SequenceAt": (1,)}


class GemmAsMatMul(PatternRule[tuple[list[bool], ir.DataType]]):
    """The decision says which of the two factors to transpose, and has their type."""

    def pattern(self, op: Any, a: Any, b: Any) -> Any:
        return op.Gemm(a, b, **self.root)

    def build(
        self, op: Builder, node: ir.Node, decision: tuple[list[bool], ir.DataType], /, **_: Any
    ) -> Any:
        transposed, dtype = decision

        def scaled(value: Any, name: str) -> Any:
            factor = node.attributes.get_float(name, 1.0)
            return value if factor == 1 else op.Mul(value, const(factor, dtype.numpy()))

        factors = zip(node.inputs, transposed, strict=False)
        result = scaled(op.MatMul(*(op.Transpose(v) if t else v for v, t in factors)), "alpha")
        bias = node.inputs[2] if len(node.inputs) > 2 else None
        return result if bias is None else op.Add(result, scaled(bias, "beta"))


def plan(context: Context) -> Rewrite:
    rewrite = Rewrite()
    for node in context.nodes("Gemm", "Concat", *VECTORS, *SCALARS):
        shapes = [context.analysis.sizes(value) if value else None for value in node.inputs]
        if node.op_type == "Gemm":
            _gemm(context, rewrite, node)
        if node.op_type == "Clip" and any(product(shape or ()) != 1 for shape in shapes[1:]):
            _clip(rewrite, node)
            continue
        for index, shape in enumerate(shapes):
            if shape is not None and (rank := _rank_for(context.analysis, node, index)) is not None:
                target = const([-1] * rank, np.int64)
                rewrite.edit(node).operands[index] = call(
                    "Reshape", ref(node.inputs[index]), target
                )
                message = f"operand {index} of {node.op_type} must have rank {rank}"
                rewrite.found(CODE, node, message, listed(shape), listed([product(shape)] * rank))
    # The runtime takes some of these, such as a vector of one element for a scalar.
    return rewrite if rewrite and context.run_error() else Rewrite()


def _rank_for(analysis: ShapeAnalysis, node: ir.Node, index: int) -> int | None:
    """Return the rank to which the operand must be reshaped, if it lacks it and can have it."""
    shape = analysis.sizes(node.inputs[index]) or ()
    long_axes = sum(size != 1 for size in shape)
    if index in SCALARS.get(node.op_type, ()):
        return 0 if shape and not long_axes else None
    if node.op_type == "Concat":  # scalars among the entries of a shape
        is_flat = all(len(analysis.sizes(value) or ()) < 2 for value in node.inputs)
        return 1 if is_flat and not shape else None
    is_vector = index in VECTORS.get(node.op_type, ()) and node.attributes.get_int("spatial") != 0
    return 1 if is_vector and len(shape) != 1 and long_axes < 2 else None


def _clip(rewrite: Rewrite, node: ir.Node) -> None:
    result: Expr = ref(node.inputs[0])
    for op_type, bound in zip(("Max", "Min"), node.inputs[1:], strict=False):
        result = result if bound is None else call(op_type, result, ref(bound))
    rewrite.edit(node).results[0] = result
    rewrite.found(CODE, node, "Clip takes only scalars as its bounds", "Clip", "Max and Min")


def _gemm(context: Context, rewrite: Rewrite, node: ir.Node) -> None:
    a, b = (context.analysis.sizes(value) for value in node.inputs[:2])
    flags = [bool(node.attributes.get_int(name)) for name in ("transA", "transB")]
    if not a or not b or len(a) == len(b) == 2 or len(b) > 2 or (flags[0] and len(a) > 2):
        return
    width: Size = b[-1] if flags[1] else b[0]
    saved = node.outputs[0].shape
    wants_matrix = saved is not None and len(saved) == 2 and len(b) == 2
    message = "Gemm takes only matrices"
    if len(a) > 2 and product(a[1:]) == width and (wants_matrix or a[-1] != width):
        rewrite.edit(node).operands[0] = call("Flatten", ref(node.inputs[0]))
        rewrite.found(CODE, node, message, listed(a), listed([a[0], width]))
    elif len(a) == 1 and wants_matrix:
        rewrite.edit(node).operands[0] = call("Unsqueeze", ref(node.inputs[0]), axes=[0])
        rewrite.edit(node).attributes["transA"] = None
        rewrite.found(CODE, node, message, listed(a), listed([1, *a]))
    elif len(b) == 1 and saved is not None and len(saved) == len(a) == 2:
        rewrite.edit(node).operands[1] = call("Unsqueeze", ref(node.inputs[1]), axes=[1])
        rewrite.edit(node).attributes["transB"] = None
        rewrite.found(CODE, node, message, listed(b), listed([*b, 1]))
    else:
        dtype = element_types(context.model).get(node.outputs[0], ir.DataType.FLOAT)
        transposed = [flag and len(shape) == 2 for flag, shape in zip(flags, (a, b), strict=True)]
        rewrite.use(GemmAsMatMul, node, (transposed, dtype))
        rewrite.found(
            CODE, node, f"{message}, and has {listed(a)} and {listed(b)}", "Gemm", "MatMul"
        )


PASS = Pass(CODE, plan, is_defined=False, repeats=True)
