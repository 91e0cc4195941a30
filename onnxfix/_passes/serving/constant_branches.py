"""An If that takes the same branch at every size, which would keep the rows from being batched.

If(true) { then: Squeeze(x), else: Identity(x) }  ->  Squeeze(x)
"""

from __future__ import annotations

import functools
from collections.abc import Mapping

import onnx_ir as ir

from onnxfix._graphs import bodies, key, overridable
from onnxfix._passes.base import Context, Pass
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.tidy import drop_unused
from onnxfix._shapes.facts import TakenBranch


def plan(context: Context, keeps_switches: bool = False) -> Rewrite:
    """With `keeps_switches`, an If stays if an input with a default decides it."""
    switches = overridable(context.model) if keeps_switches else set()
    taken = {
        key(node): next(name for name, body in bodies(node).items() if body is fact.graph)
        for node, fact in context.analysis.facts(TakenBranch).items()
        if node.inputs[0] not in switches
    }
    return Rewrite(transform=functools.partial(inline, taken) if taken else None)


def inline(taken: Mapping[str, str], model: ir.Model) -> ir.Model:
    """Replace each If in `taken` by the branch that it names."""
    for node in reversed([node for node in model.graph.all_nodes() if key(node) in taken]):
        graph, body = node.graph, node.attributes[taken[key(node)]].value
        assert graph is not None
        results, nodes = list(body.outputs), list(body)
        body.outputs.clear()
        body.remove(nodes)
        for value in (value for value in results if value.producer() in nodes):
            value.shape = None  # only outputs keep their rank, and a later pass may change this one
        for name in list(body.initializers):
            graph.register_initializer(body.initializers.pop(name))
        copies = [
            ir.node("Identity", [value], outputs=[ir.Value(name=old.name)], name=f"{node.name}/{k}")
            for k, (value, old) in enumerate(zip(results, node.outputs, strict=True))
        ]
        graph.insert_before(node, [*nodes, *copies])
        for old, copy in zip(node.outputs, copies, strict=True):
            copy.outputs[0].type, copy.outputs[0].shape = old.type, old.shape
            old.replace_all_uses_with(copy.outputs[0], replace_graph_outputs=True)
    drop_unused(model)
    return model


PASS = Pass("constant-branches", plan)
LATE_PASS = Pass(PASS.name, functools.partial(plan, keeps_switches=True))
