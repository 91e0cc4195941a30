"""A loop over a free axis that the exporter unrolled. There is no repair for it."""

from __future__ import annotations

import onnx_ir as ir

from onnxfix._findings import Choices
from onnxfix._passes.base import Context, Pass
from onnxfix._rewrite.edits import Rewrite
from onnxfix._sizes.algebra import Kind, Size


def plan(context: Context) -> Rewrite:
    """Find a Split into one piece for each step. `baked_index` finds a Gather for each."""
    for node in context.nodes("Split"):
        shape, steps = context.analysis.used_shape(node, 0), len(node.outputs)
        size = shape[node.attributes.get_int("axis", 0) % len(shape)].size if shape else None
        if size is not None and size.traced == steps > 2 and size.has(Kind.FREE):
            refuse(context.choices, node, size)
    return Rewrite()


def refuse(choices: Choices, node: ir.Node, size: Size) -> None:
    message = f"a loop over {size} was unrolled into {size.traced} steps"
    advice = "keep that axis at its traced size, or export with a loop or a recurrent operator"
    choices.refuse("unrolled-loop", node, message, advice)


PASS = Pass("unrolled-loop", plan)
