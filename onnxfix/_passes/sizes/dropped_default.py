"""An initializer that is also an input is a default, which callers may override.

Where a repair has put something else in its place, it is no input any more. The runtime then
rejects a value for it, and does not ignore one.
"""

from __future__ import annotations

import functools

import onnx_ir as ir

from onnxfix._graphs import key, label
from onnxfix._passes.base import Context, Pass
from onnxfix._results import Finding
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.tidy import drop_unused
from onnxfix._shapes.analysis import Origin, ShapeAnalysis

CODE = "dropped-default"


def readers(model: ir.Model) -> dict[str, frozenset[str]]:
    """The keys of the nodes that read each default. Before IR version 4 none can be overridden."""
    defaults = (v for v in model.graph.inputs if v.is_initializer() and model.ir_version > 3)
    return {v.name or "": frozenset(key(use.node) for use in v.uses()) for v in defaults}


def plan(context: Context) -> Rewrite:
    graph, findings, lost = context.model.graph, [], set()
    nodes = {key(node): node for node in graph.all_nodes()} if context.goal.defaults else {}
    for value in graph.inputs:
        before = context.goal.defaults.get(value.name or "", frozenset())
        kept = (nodes[name] for name in sorted(before) if name in nodes)
        node = next((node for node in kept if not _reads(context.analysis, node, value)), None)
        if node is not None or (before and not value.uses()):
            lost.add(value.name)
            message = f"{value.name!r} held a traced size, so it can no longer be fed as an input"
            findings.append(Finding(CODE, None if node is None else label(node), "note", message))
    return Rewrite(transform=functools.partial(_unlist, lost) if lost else None, findings=findings)


def _reads(analysis: ShapeAnalysis, node: ir.Node, value: ir.Value) -> bool:
    """Whether the node reads the value, be it through the cuts and copies of a repair."""
    found = [node]
    for reader in found:
        if value in reader.inputs:
            return True
        for source in reader.predecessors():
            tensor = analysis.tensors.get(source.outputs[0])
            derived = tensor is not None and tensor.origin is not Origin.DATA
            if derived and source.op_type != "Shape" and source not in found:
                found.append(source)
    return False


def _unlist(names: set[str | None], model: ir.Model) -> ir.Model:
    for value in [value for value in model.graph.inputs if value.name in names]:
        model.graph.inputs.remove(value)
    drop_unused(model)
    return model


PASS = Pass(CODE, plan, changes_nodes=False)
