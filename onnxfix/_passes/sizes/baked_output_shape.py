"""A ConvTranspose that states its traced output size. The runtime crops any other to that.

ConvTranspose(x, w, strides=2, output_shape=[8])  ->  ConvTranspose(x, w, strides=2, pads=[1, 0])
"""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from onnxfix._graphs import label
from onnxfix._passes.base import Context, Pass
from onnxfix._results import Finding, listed
from onnxfix._rewrite.edits import Guard, Rewrite
from onnxfix._rewrite.pattern import Builder, PatternRule
from onnxfix._shapes.analysis import ShapeAnalysis
from onnxfix._shapes.ops.spreading import Spread, StatedOutput
from onnxfix._sizes.algebra import Size

CODE = "baked-output-shape"


class PadExplicitly(PatternRule[dict[str, list[int]]]):
    def pattern(self, op: Any, x: Any) -> Any:
        return op.ConvTranspose(x, **self.root)

    def build(self, op: Builder, node: ir.Node, padding: dict[str, list[int]], /, **_: Any) -> Any:
        return op.like(node, {}, output_shape=None, auto_pad=None, **padding)


def plan(context: Context) -> Rewrite:
    rewrite, size = Rewrite(), context.analysis.solver.size
    for node, fact in context.analysis.facts(StatedOutput).items():
        lengths = (context.analysis.sizes(node.outputs[0]) or ())[2:]
        if all(length.number is not None for length in lengths):
            continue
        rewrite.use(PadExplicitly, node, _padding(node, fact.spreads))
        stated = listed(spread.length for spread in fact.spreads)
        rewrite.found(CODE, node, "output_shape holds the traced size", stated, listed(lengths))
        for spread, length in zip(fact.spreads, lengths, strict=True):
            rewrite.guards += _as_long_as_its_twin(context.analysis, length)
            source = size(spread.window.dim.size)
            others = {n for n in spread.sources if n} - {source.traced}
            if others and source.traced in spread.sources and _is_guess(context, node, spread):
                message = f"{source} is taken to have been {source.traced} at export"
                advice = f"if it was {min(others)}, give the input's size at export with --traced"
                rewrite.findings.append(
                    Finding(CODE, label(node), "assumed", message, advice=advice)
                )
    return rewrite


def _as_long_as_its_twin(analysis: ShapeAnalysis, length: Size) -> list[Guard]:
    """A decoder restores the length from before a stride. Fixed pads do so at one remainder."""
    twins = (size for size in analysis.candidates(length.traced) if size.symbols == length.symbols)
    twin = next(twins, length)
    return [] if twin == length else [Guard(length, twin, True, f"{length} == {twin}")]


def _padding(node: ir.Node, spreads: list[Spread]) -> dict[str, list[int]]:
    """The pads that the runtime derives from `output_shape` at the traced size."""
    upper = node.attributes.get_string("auto_pad", "") == "SAME_UPPER"
    heads, tails, extras = [], [], []
    for spread in spreads:
        window = spread.window
        full = (window.dim.traced - 1) * window.stride + window.span.traced + spread.extra
        total = max(full - spread.length, 0)
        heads.append(total // 2 if upper else total - total // 2)
        tails.append(total - heads[-1])
        extras.append(spread.extra + max(spread.length - full, 0))
    return {"pads": heads + tails, "output_padding": extras}


def _is_guess(context: Context, node: ir.Node, spread: Spread) -> bool:
    """Whether nothing but `output_shape` shows how long the input was."""
    axes, given = context.goal.request.axes, context.goal.options.traced
    names = [s.name for s in context.analysis.solver.size(spread.window.dim.size).symbols]
    same = node.attributes.get_string("auto_pad", "").startswith("SAME")
    return not same and any(n in axes and axes[n].declared and n not in given for n in names)


PASS = Pass(CODE, plan)
