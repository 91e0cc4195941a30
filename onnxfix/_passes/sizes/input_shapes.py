"""Declare the inputs as they were asked for.

x[1,3,224,224]  ->  x[batch,3,height,width]
"""

from __future__ import annotations

import onnx_ir as ir

from onnxfix._graphs import dims_of, real_inputs
from onnxfix._passes.base import Context, Pass
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.saved_shapes import set_dims


def plan(context: Context) -> Rewrite:
    shapes = context.goal.request.dims()
    if all(dims_of(value) == shapes[value.name or ""] for value in real_inputs(context.model)):
        return Rewrite()

    def declare(model: ir.Model) -> ir.Model:
        for value in real_inputs(model):
            set_dims(value, shapes[value.name or ""])
        return model

    return Rewrite(transform=declare)


PASS = Pass("input-shapes", plan, changes_nodes=False)
