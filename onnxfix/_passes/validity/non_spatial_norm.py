"""A BatchNormalization that says `spatial=0`, and has the statistics of a spatial one.

BatchNormalization<spatial=0>(x[N,C,H,W], scale[C], ...)  ->  BatchNormalization(x, scale, ...)
"""

from __future__ import annotations

from onnxfix._passes.base import Context, Pass
from onnxfix._rewrite.edits import Rewrite

CODE = "non-spatial-norm"


def plan(context: Context) -> Rewrite:
    rewrite = Rewrite()
    for node in context.model.graph.all_nodes():
        if node.op_type != "BatchNormalization" or node.attributes.get_int("spatial") != 0:
            continue
        data, scale = (context.analysis.shape(value) or () for value in node.inputs[:2])
        if len(data) > 2 and len(scale) == 1:
            rewrite.edit(node).attributes["spatial"] = None
            message = "spatial=0 asks for statistics of each position, and they are of each channel"
            rewrite.found(CODE, node, message, "spatial=0", "spatial=1")
    return rewrite


PASS = Pass(CODE, plan, oracle="upstream")
