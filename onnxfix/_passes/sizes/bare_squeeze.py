"""A Squeeze that names no axes, and so drops a free axis whenever that is 1.

Squeeze(x[N,1,5])  ->  Squeeze(x, [1])
"""

from __future__ import annotations

import functools
from typing import Any

import onnx_ir as ir

from onnxfix._passes.base import Context, Pass
from onnxfix._results import listed
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.pattern import Builder, PatternRule
from onnxfix._rewrite.saved_shapes import with_ranks
from onnxfix._shapes.analysis import ShapeAnalysis
from onnxfix._shapes.facts import SqueezedAxes

CODE = "bare-squeeze"


class NameAxes(PatternRule[list[int]]):
    def pattern(self, op: Any, x: Any) -> Any:
        return op.Squeeze(x, **self.root)

    def build(self, op: Builder, node: ir.Node, axes: list[int], /, **matched: Any) -> Any:
        return op.Squeeze(matched["x"], axes=axes) if axes else op.Identity(matched["x"])


def plan(context: Context) -> Rewrite:
    rewrite = Rewrite()
    for node in context.nodes("Squeeze"):
        if any(not dim.static for dim in context.analysis.shape(node.inputs[0]) or ()):
            name_axes(rewrite, context.analysis, node)
    # An output that was saved while a free axis was 1 lacks that axis.
    shapes = ((v, context.analysis.sizes(v)) for v in context.model.graph.outputs if rewrite)
    ranks = {
        v.name: len(s) for v, s in shapes if s and v.shape is not None and len(s) > len(v.shape)
    }
    if ranks:
        rewrite.transform = functools.partial(with_ranks, ranks)
    return rewrite


def name_axes(rewrite: Rewrite, analysis: ShapeAnalysis, node: ir.Node) -> None:
    """Repair `node` if it is a bare Squeeze."""
    if (fact := analysis.facts(SqueezedAxes).get(node)) is not None:
        rewrite.use(NameAxes, node, fact.axes)
        message = "Squeeze names no axes, so it drops a free axis whenever that is 1"
        rewrite.found(CODE, node, message, after=f"axes {listed(fact.axes)}")


PASS = Pass(CODE, plan)
