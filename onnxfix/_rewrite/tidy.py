"""Bring a model into the form that the analysis reads, and clear up after edits."""

from __future__ import annotations

import onnx_ir as ir

from onnxfix._graphs import bodies, label, unused_name


def name_everything(model: ir.Model) -> set[str]:
    """Make the names of values unique, and label the unnamed nodes. Return those labels."""
    taken: set[str | None] = set()
    for graph in model.graphs():  # sibling bodies may reuse a name
        outputs = (value for node in graph for value in node.outputs)
        for value in dict.fromkeys([*graph.inputs, *graph.initializers.values(), *outputs]):
            if value.name and value.name in taken:
                value.name = unused_name(value.name, taken)
            taken.add(value.name)
    names: set[str | None] = {node.name for node in model.graph.all_nodes()}
    given = set()
    for node in model.graph.all_nodes():
        if not node.name:
            node.name = unused_name(label(node), names) if label(node) in names else label(node)
            given.add(node.name)
    return given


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
        if any(value.uses() or value.is_graph_output() for value in node.outputs):
            for body in bodies(node).values():
                _drop_nodes(body)
            continue
        for inner in (inner for body in bodies(node).values() for inner in body.all_nodes()):
            for index in range(len(inner.inputs)):
                inner.replace_input_with(index, None)
        graph.remove(node, safe=True)
