"""With a cache, the new tokens' position may be folded into a constant at the traced length."""

from __future__ import annotations

import math

import numpy as np

from onnxfix._passes.base import Context, Pass
from onnxfix._rewrite.edits import Rewrite
from onnxfix._shapes.indices import caches


def plan(context: Context) -> Rewrite:
    analysis, choices = context.analysis, context.choices
    for past, new in caches(analysis):
        for node in analysis.nodes:
            if node.op_type not in ("Add", "Mul") or new.number is None:
                continue
            for table, other in (node.inputs, node.inputs[::-1]):
                assert table is not None and other is not None
                stored, source = analysis.tensors[table].stored, other.producer()
                if analysis.others.have(node, node.inputs.index(table)) and analysis.others.tell(
                    past
                ):
                    continue
                if stored is None or not stored.dtype.is_floating_point():
                    continue
                first = float(np.asarray(stored.numpy()).flat[0]) if stored.size else 0.0
                rotary = any(abs(first - f(past.traced)) < 1e-3 for f in (math.cos, math.sin))
                learned = (
                    node.op_type == "Add" and source is not None and source.op_type == "Gather"
                )
                if len(stored.shape) > 1 and (rotary or learned):
                    message = f"a constant may encode the position, which was {past}={past.traced}"
                    choices.ask("folded-position", node, message, ["unrelated"])
    return Rewrite()


PASS = Pass("folded-position", plan)
