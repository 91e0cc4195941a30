"""Bring a model into the form that the analysis reads, and clear up after edits."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from onnxfix._findings import key, label


def prepare(model: ir.Model) -> tuple[ir.Model, set[str]]:
    """A copy with functions inlined and names unique, and the names given to unnamed nodes."""
    model = model.clone()
    if model.functions:
        InlinePass()(model)
    model.opset_imports.setdefault("", 13)
    taken: set[str | None] = set()
    for graph in model.graphs():  # sibling bodies may reuse a name
        outputs = (value for node in graph for value in node.outputs)
        for value in dict.fromkeys([*graph.inputs, *graph.initializers.values(), *outputs]):
            if value.name and value.name in taken:
                value.name = _unused(value.name, taken)
            taken.add(value.name)
    names: set[str | None] = {node.name for node in model.graph.all_nodes()}
    given = set()
    for node in model.graph.all_nodes():
        if not node.name:
            node.name = _unused(label(node), names) if label(node) in names else label(node)
            given.add(node.name)
    return model, given


def _unused(stem: str, taken: set[str | None]) -> str:
    return next(name for k in itertools.count(1) if (name := f"{stem}_{k}") not in taken)


def drop_unused(model: ir.Model) -> None:
    """Remove dead nodes and constants. Inputs and optional outputs stay as they are."""
    _drop_nodes(model.graph)
    for graph in model.graphs():
        for name, value in list(graph.initializers.items()):
            listed = value.is_graph_input()
            if not (value.uses() or value.is_graph_output() or (listed and model.ir_version > 3)):
                if listed:
                    graph.inputs.remove(value)
                del graph.initializers[name]


def _drop_nodes(graph: ir.Graph) -> None:
    for node in reversed(graph):
        bodies = [a.value for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]
        if any(value.uses() or value.is_graph_output() for value in node.outputs):
            for body in bodies:
                _drop_nodes(body)
            continue
        for inner in (inner for body in bodies for inner in body.all_nodes()):
            for index in range(len(inner.inputs)):
                inner.replace_input_with(index, None)
        graph.remove(node, safe=True)


def inline_branches(model: ir.Model, taken: Mapping[str, str]) -> ir.Model:
    """A copy in which each If in `taken` is replaced by the branch that it names."""
    model = model.clone()
    for node in reversed([node for node in model.graph.all_nodes() if key(node) in taken]):
        graph, body = node.graph, node.attributes[taken[key(node)]].value
        assert graph is not None
        results, nodes = list(body.outputs), list(body)
        body.outputs.clear()
        body.remove(nodes)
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
