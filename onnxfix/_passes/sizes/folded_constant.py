"""Constants that must grow with an axis.

Concat(cls[2,1,C], x)       ->  Concat(Expand(cls[:1], [batch,1,C]), x)
Add(scores, causal[16,16])  ->  Add(scores, the same mask, built from Range(seq))
Add(x, positions[1,16,C])   ->  Add(x, positions[:, :seq]), and seq <= 16
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxfix._findings import fixed
from onnxfix._passes.base import Context, Pass
from onnxfix._passes.sizes.formulas import several, single
from onnxfix._passes.sizes.formulas.constant import Constant, NoFormulaError
from onnxfix._results import Finding, listed
from onnxfix._rewrite.edits import Rewrite
from onnxfix._shapes.analysis import How
from onnxfix._shapes.indices import index_uses


def plan(context: Context) -> Rewrite:
    rewrite, analysis, choices = Rewrite(), context.analysis, context.choices
    uses = index_uses(analysis)
    per_channel = {a.node for a in analysis.across if a.how is How.CHANNELS}
    for node, index in analysis.constants:
        dims, stored = analysis.used_shape(node, index), analysis.operand(node, index).stored
        if dims is None or stored is None or all(dim.static for dim in dims):
            continue
        dims = tuple(map(analysis.solver.structured, dims))
        array, indexed = np.asarray(stored.numpy()), uses.get((node, index), [])
        constant = Constant(analysis, choices, node, index, array, dims, indexed)
        wanted = listed(dim.size for dim in dims)
        try:
            if any(analysis.others.tell(dim.size) for dim in dims):
                fit = several.rebuild(constant, context.evaluate)
            else:
                fit = single.rebuild(single.shrunk(constant))
            if node in per_channel and set(fit.kinds) - {"identical copies"}:
                raise NoFormulaError("it holds weights")
        except NoFormulaError as reason:
            message = f"a constant of shape {stored.shape} would have to be {wanted}, but {reason}"
            advice = "give that axis a fixed size in --shape, or export the model again"
            choices.refuse("folded-constant", node, message, advice)
            continue
        rewrite.edit(node).operands[index] = fit.expr
        message = f"{' and '.join(fit.kinds or ['identical copies'])}, folded at the traced size"
        rewrite.found("folded-constant", node, message, listed(stored.shape), wanted)
        rewrite.guards += fit.guards
        rewrite.ramps.setdefault(node, []).extend(fit.ramps)
    return rewrite


def repeated_for_rows(node: ir.Node, before: object, after: object) -> Finding:
    """The finding for an operand that the batch pass repeats."""
    return fixed(
        "folded-constant", node, "an operand must be repeated for each sample", before, after
    )


PASS = Pass("folded-constant", plan)
