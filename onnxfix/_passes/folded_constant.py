"""Constants that must grow with an axis.

Concat(cls[2,1,C], x)       ->  Concat(Expand(cls[:1], [batch,1,C]), x)
Add(scores, causal[16,16])  ->  Add(scores, the same mask, built from Range(seq))
Add(x, positions[1,16,C])   ->  Add(x, positions[:, :seq]), and seq <= 16
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfix._findings import fixed
from onnxfix._passes.base import Context, Pass
from onnxfix._passes.formulas import several, single
from onnxfix._passes.formulas.single import NoFormulaError, Use
from onnxfix._results import Finding, listed
from onnxfix._rewrite.edits import Rewrite
from onnxfix._shapes.analysis import How
from onnxfix._shapes.indices import index_uses
from onnxfix._sizes.algebra import Size


@dataclass(frozen=True)
class Ramps:
    """The fact that a node's rebuilt constants count along axes of these lengths."""

    lengths: list[Size]


def plan(context: Context) -> Rewrite:
    rewrite, analysis, choices = Rewrite(), context.analysis, context.choices
    uses = index_uses(analysis)
    per_channel = {a.node for a in analysis.across if a.how is How.CHANNELS}
    for node, index in analysis.constants:
        dims, stored = analysis.used_shape(node, index), analysis.operand(node, index).stored
        if dims is None or stored is None or all(dim.static for dim in dims):
            continue
        dims = tuple(map(analysis.solver.structured, dims))
        use = Use(analysis, choices, node, index, uses.get((node, index), []))
        wanted = listed(dim.size for dim in dims)
        try:
            array = np.asarray(stored.numpy())
            if any(analysis.others.tell(dim.size) for dim in dims):
                expr = several.rebuild(use, array, dims, context.evaluate)
            else:
                expr = single.rebuild(use, *single.shrunk(use, array, dims))
            if node in per_channel and set(use.kinds) - {"identical copies"}:
                raise NoFormulaError("it holds weights")
        except NoFormulaError as reason:
            message = f"a constant of shape {stored.shape} would have to be {wanted}, but {reason}"
            advice = "keep that axis at its traced size, or export the model again"
            choices.refuse("folded-constant", node, message, advice)
            continue
        rewrite.edit(node).operands[index] = expr
        kinds = " and ".join(use.kinds or ["identical copies"])
        message = f"{kinds}, folded at the traced size"
        rewrite.found("folded-constant", node, message, listed(stored.shape), wanted)
        rewrite.guards += use.guards
        analysis.facts(Ramps).setdefault(node, Ramps([])).lengths.extend(use.ramps)
    return rewrite


def repeated_for_rows(node: ir.Node, before: object, after: object) -> Finding:
    """The finding for an operand that the batch pass repeats."""
    return fixed("folded-constant", node, "an operand must be repeated for each row", before, after)


PASS = Pass("folded-constant", plan)
