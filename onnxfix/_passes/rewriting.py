"""Apply the edits of a repair, as rules of onnxscript's rewriter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
from onnxscript.rewriter import RewriteRuleClassBase, RewriteRuleSet

from onnxfix._findings import key
from onnxfix._passes.emit import Emitter
from onnxfix._passes.tidy import drop_unused
from onnxfix._plan.expr import Edit, Expr, Port, Repair, Result, descend


class _ApplyEdit(RewriteRuleClassBase):
    """Replaces each node of one operator for which there is an edit."""

    def __init__(
        self, signature: tuple[str, str, int], edits: dict[ir.Node, Edit], emitter: Emitter
    ) -> None:
        super().__init__(name="onnxfix")
        self._signature, self._edits, self._emitter = signature, edits, emitter

    def pattern(self, op: Any) -> Any:
        domain, op_type, count = self._signature
        return getattr(op, op_type)(
            _domain=domain,
            _outputs=[f"output{index}" for index in range(count)],
            _allow_other_inputs=True,
            _allow_other_attributes=True,
        )

    def check(self, context: Any, **_: Any) -> bool:  # type: ignore[override]
        return context.root in self._edits and _signature(context.root) == self._signature

    def rewrite(self, op: Any, output0: ir.Value, **_: Any) -> Sequence[ir.Value]:
        # The nodes go through the emitter and not through `op`, which would lose their names and
        # could not share sizes between matches.
        node = output0.producer()
        assert node is not None and node.graph is not None
        self._emitter.move_to(node.graph, node)
        results = _replace(self._emitter, node, self._edits.pop(node))
        for old, new in zip(node.outputs, results, strict=True):
            new.doc_string = old.doc_string
            new.metadata_props.update(old.metadata_props)
            self._emitter.values[old.name] = new
        return results


def _signature(node: ir.Node) -> tuple[str, str, int]:
    return node.domain, node.op_type, len(node.outputs)


def _replace(emitter: Emitter, node: ir.Node, edit: Edit) -> list[ir.Value]:
    name, node.name = node.name, None
    whole = edit.results.get(0) if len(node.outputs) == 1 else None
    if whole is not None and Result() not in descend(whole):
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
    results = [emitter.emit(edit.results.get(i, Result(i))) for i in range(len(new.outputs))]
    emitter.results = ()
    return results


def apply(model: ir.Model, repair: Repair) -> ir.Model:
    """A copy of `model` with the edits made."""
    model = model.clone()
    emitter = Emitter(model)
    nodes = {key(node): node for node in model.graph.all_nodes()}
    graphs = {
        port: nodes[port[0]].attributes[port[1]].value if port[0] else model.graph
        for port in repair.outputs
    }
    edits = {nodes[name]: edit for name, edit in repair.edits.items() if name in nodes}
    absent = [(name, i) for name, n in nodes.items() for i, v in enumerate(n.outputs) if not v.name]
    if edits:
        signatures = dict.fromkeys(map(_signature, edits))
        rules = [_ApplyEdit.rule(signature, edits, emitter) for signature in signatures]
        RewriteRuleSet(rules).apply_to_model(model)
    for name, index in absent:  # the rewriter names outputs that were left out
        if (producer := emitter.values[name].producer()) and index < len(producer.outputs):
            producer.outputs[index].name = ""
    _replace_outputs(emitter, graphs, repair.outputs)
    drop_unused(model)
    model.graph.sort()
    return model


def _replace_outputs(
    emitter: Emitter, graphs: dict[Port, ir.Graph], exprs: dict[Port, Expr]
) -> None:
    replaced = []
    for port, expr in exprs.items():
        emitter.move_to(graphs[port])
        replaced.append((graphs[port], port[2], emitter.emit(expr)))
    for graph, position, new in replaced:
        rename_output(emitter, graph, position, new)


def rename_output(emitter: Emitter, graph: ir.Graph, position: int, new: ir.Value) -> None:
    """Make `new` the graph's output in place of the old one, under the old name."""
    old = graph.outputs[position]
    graph.outputs[position], new.type = new, old.type
    if graph is emitter.model.graph and old not in graph.outputs:
        name, old.name = old.name, emitter.fresh("row")
        new.name, new.doc_string, new.shape, old.shape = name, old.doc_string, old.shape, None
        new.metadata_props.update(old.metadata_props)
