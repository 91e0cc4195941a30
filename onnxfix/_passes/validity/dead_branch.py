"""A branch that is never taken, and that keeps the model from loading.

If(size == 1) { then: Squeeze(x[batch,5,6], [1]), else: Identity(x) }  ->  Identity(x)
"""

from __future__ import annotations

import functools

from onnxfix._graphs import bodies, key, overridable
from onnxfix._passes.base import Context, Pass
from onnxfix._passes.serving.constant_branches import inline
from onnxfix._rewrite.edits import Rewrite
from onnxfix._shapes.facts import TakenBranch

CODE = "dead-branch"


def plan(context: Context) -> Rewrite:
    model, support = context.model, context.support
    taken = context.analysis.facts(TakenBranch) if context.nodes("If") else {}
    # A size that was only traced as 1 may be another when the model is used.
    fixed = [node for node in taken if context.analysis.operand(node, 0).sizes is None]
    if not fixed or not (error := support.load_error(model)):
        return Rewrite()
    for node in fixed:
        name = next(name for name, body in bodies(node).items() if body is taken[node].graph)
        transform = functools.partial(inline, {key(node): name})
        is_switch = node.inputs[0] in overridable(model)
        if not is_switch and str(support.load_error(transform(model.clone()))) != str(error):
            rewrite = Rewrite(transform=transform)
            message = f"If always takes its {name}, and the other one does not load: {error}"
            rewrite.found(CODE, node, message)
            return rewrite
    return Rewrite()


PASS = Pass(CODE, plan, repeats=True)
