"""Local functions, through which no axis can be followed.

local.view(x, size)  ->  Reshape(x, Cast(size))
"""

from __future__ import annotations

from onnx_ir.passes.common import InlinePass

from onnxfix._passes.base import Context, Pass
from onnxfix._results import Finding
from onnxfix._rewrite.edits import Rewrite


def plan(context: Context) -> Rewrite:
    if not context.model.functions:
        return Rewrite()
    return Rewrite(transform=lambda model: InlinePass()(model).model)


def note() -> Finding:
    """For a model that is handed over inlined. One that needs no repair keeps its functions."""
    return Finding("functions-inlined", None, "note", "local functions were inlined")


PASS = Pass("inline-functions", plan)
