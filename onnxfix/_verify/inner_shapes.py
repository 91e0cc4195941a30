"""Make a model give the shapes of values that lie inside its If, Loop and Scan nodes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxfix._graphs import bodies
from onnxfix._rewrite.emit import Emitter
from onnxfix._rewrite.expr import call, const, ref, scalar
from onnxfix._rewrite.tidy import drop_unused

MOST_AXES = 16
END, NOT_RUN = -1, -2  # after the last axis; in place of all, where the other branch was taken


def exposed(model: ir.Model, names: Sequence[str]) -> ir.Model:
    """A copy with an output for each name, which `read` turns into its shape at the first step."""
    model = model.clone()
    emitter = Emitter(model)
    owners = {body: node for node in model.graph.all_nodes() for body in bodies(node).values()}
    results = []
    for value in (emitter.values[name] for name in names):
        graph = value.graph
        assert isinstance(graph, ir.Graph)
        emitter.move_to(graph)
        filled = call("Concat", call("Shape", ref(value)), const([END] * MOST_AXES), axis=0)
        shape = emitter.emit(call("Gather", filled, const(np.arange(MOST_AXES))))
        while graph in owners:
            shape, graph = _pass_out(emitter, owners[graph], graph, shape), owners[graph].graph
        results.append(shape)
    model.graph.outputs[:] = results
    drop_unused(model)
    return model


def read(output: np.ndarray) -> tuple[int, ...] | None:
    return None if output[0] == NOT_RUN else tuple(output[output != END].tolist())


def _pass_out(emitter: Emitter, node: ir.Node, graph: ir.Graph, shape: ir.Value) -> ir.Value:
    for body in bodies(node).values():
        emitter.move_to(body)
        given = shape if body is graph else emitter.emit(const([NOT_RUN] * MOST_AXES))
        body.outputs.append(emitter.node("Identity", [given]).outputs[0])
    node.resize_outputs(len(graph.outputs) - (node.op_type == "Loop"))
    node.outputs[-1].name = emitter.fresh("shape")
    for name in node.attributes.keys() & {"scan_output_axes", "scan_output_directions"}:
        node.attributes[name] = ir.AttrInt64s(name, [*node.attributes[name].value, 0])
    if node.op_type == "If":
        return node.outputs[-1]
    assert node.graph is not None
    emitter.move_to(node.graph)
    return emitter.node("Gather", [node.outputs[-1], emitter.emit(scalar(0))]).outputs[0]
