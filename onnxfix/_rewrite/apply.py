"""Apply a `Rewrite` to a copy of a model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from onnxfix._graphs import key
from onnxfix._rewrite.edits import Edit, Port, Rewrite
from onnxfix._rewrite.emit import Emitter, UnreadableSizeError
from onnxfix._rewrite.expr import Expr, OwnOutput, descend
from onnxfix._rewrite.pattern import rewriter, signature
from onnxfix._rewrite.tidy import drop_unused


def apply(model: ir.Model, rewrite: Rewrite) -> tuple[ir.Model, int]:
    """The changed copy, and the opset that it needs. It is void if its own opset is lower."""
    model, opset = model.clone(), rewrite.opset
    if rewrite.regroup or rewrite.nodes or rewrite.outputs:
        emitter = Emitter(model)
        if rewrite.regroup is not None:
            rewrite.regroup(emitter)
        nodes = _by_key(model)
        graphs = {
            port: nodes[port[0]].attributes[port[1]].value if port[0] else model.graph
            for port in rewrite.outputs
        }
        _apply_rules(emitter, rewrite, nodes)
        _apply_edits(emitter, rewrite.edits)
        _replace_outputs(emitter, graphs, rewrite.outputs)
        drop_unused(model)
        try:
            model.graph.sort()
        except ValueError as cycle:  # a size is read from a value that is computed from it
            raise UnreadableSizeError from cycle
        opset = max(opset, emitter.opset, *(edit.opset for edit in rewrite.edits.values()))
    return model if rewrite.transform is None else rewrite.transform(model), opset


def _by_key(model: ir.Model) -> dict[str, ir.Node]:
    return {key(node): node for node in model.graph.all_nodes()}


def _apply_rules(emitter: Emitter, rewrite: Rewrite, nodes: dict[str, ir.Node]) -> None:
    # An earlier pass may have left a node unused, and dropped it.
    pending = {
        rule: {name: decision for name, decision in decisions.items() if name in nodes}
        for rule, decisions in rewrite.decisions.items()
    }
    rules = [
        rule(kind, decisions, emitter).rule()
        for rule, decisions in pending.items()
        for kind in dict.fromkeys(signature(nodes[name]) for name in decisions)
    ]
    if rules:
        run_rules(emitter.model, rules)
    assert not any(pending.values()), f"a pattern misses the nodes decided for it: {pending}"


def run_rules(model: ir.Model, rules: Sequence[Any]) -> int:
    """Apply the rules in place, and count the matches."""
    absent = [
        (name, index)
        for name, node in _by_key(model).items()
        for index, value in enumerate(node.outputs)
        if not value.name
    ]
    count = rewriter().RewriteRuleSet(rules).apply_to_model(model)
    nodes = {v.name: node for node in model.graph.all_nodes() for v in node.outputs if absent}
    for name, index in absent:  # the rewriter names outputs that were left out
        outputs = nodes[name].outputs[index:] if name in nodes else ()
        if outputs and outputs[0].name != name and not outputs[0].uses():
            outputs[0].name = ""
    return count


def _apply_edits(emitter: Emitter, edits: dict[str, Edit]) -> None:
    if not edits:
        return
    for name, node in _by_key(emitter.model).items():
        if name in edits:
            graph = node.graph
            assert graph is not None
            emitter.move_to(graph, node)
            results = _edited(emitter, node, edits[name])
            emitter.succeed(node, results)
            ir.convenience.replace_nodes_and_values(graph, node, [node], [], node.outputs, results)


def _edited(emitter: Emitter, node: ir.Node, edit: Edit) -> list[ir.Value]:
    name, node.name = node.name, None
    whole = edit.results.get(0) if len(node.outputs) == 1 else None
    if whole is not None and OwnOutput() not in descend(whole):
        return [emitter.node("Identity", [emitter.emit(whole)], name=name).outputs[0]]
    inputs = dict(enumerate(node.inputs))
    inputs |= {i: None if e is None else emitter.emit(e) for i, e in edit.operands.items()}
    count = max((index + 1 for index, value in inputs.items() if value is not None), default=0)
    attributes = {**node.attributes, **edit.attributes}
    new = emitter.node(
        edit.op_type or node.op_type,
        [inputs.get(index) for index in range(count)],
        {name: value for name, value in attributes.items() if value is not None},
        name=name,
        outputs=len(node.outputs),
        domain=node.domain,
    )
    new.doc_string = node.doc_string
    new.metadata_props.update(node.metadata_props)
    emitter.results = new.outputs
    results = [emitter.emit(edit.results.get(i, OwnOutput(i))) for i in range(len(new.outputs))]
    emitter.results = ()
    return results


def _replace_outputs(
    emitter: Emitter, graphs: dict[Port, ir.Graph], exprs: dict[Port, Expr]
) -> None:
    replaced = []
    for port, expr in exprs.items():
        emitter.move_to(graphs[port])
        replaced.append((graphs[port], port[2], emitter.emit(expr)))
    for graph, position, new in replaced:
        old = graph.outputs[position]
        graph.outputs[position], new.type = new, old.type
        if graph is emitter.model.graph and old not in graph.outputs:
            emitter.take_over(old, new)
        elif old not in graph.outputs:
            old.shape = None  # it was declared for an output of the body
