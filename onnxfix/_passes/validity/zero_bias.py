"""A bias of zeros that has the wrong length. It adds nothing at any length, so it can go.

Conv(x, w[3,4,3,3], zeros[1])  ->  Conv(x, w)
"""

from __future__ import annotations

import onnx_ir as ir

from onnxfix._passes.base import Context, Pass
from onnxfix._passes.validity.casts import stored_array
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.expr import const

CODE = "zero-bias"


def plan(context: Context) -> Rewrite:
    rewrite = Rewrite()
    for node in context.nodes("Conv", "ConvTranspose", "Gemm"):
        bias = context.analysis.sizes(node.inputs[2]) if any(node.inputs[2:]) else None
        wanted = _channels(context, node)
        if not bias or wanted is None or bias[-1].number in (None, wanted):
            continue
        if node.op_type == "Gemm" and bias[-1] == 1:
            continue  # it broadcasts
        if (zeros := stored_array(node.inputs[2])) is not None and not zeros.any():
            # Before opset 11, a Gemm must have a bias.
            rewrite.edit(node).operands[2] = (
                const([0], zeros.dtype) if node.op_type == "Gemm" else None
            )
            message = f"the bias is all zeros, and has {bias[-1]} entries for {wanted} channels"
            rewrite.found(CODE, node, message)
    return rewrite


def _channels(context: Context, node: ir.Node) -> int | None:
    weights = context.analysis.sizes(node.inputs[1]) or ()
    if len(weights) < 2:
        return None
    if node.op_type == "ConvTranspose":
        return (weights[1] * node.attributes.get_int("group", 1)).number
    return weights[node.op_type == "Gemm" and not node.attributes.get_int("transB")].number


PASS = Pass(CODE, plan, is_defined=False, repeats=True)
