"""Which values differ from row to row."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from onnxfix._families import RANDOM
from onnxfix._graphs import bodies, with_bodies
from onnxfix._shapes.analysis import ShapeAnalysis
from onnxfix._shapes.facts import Unruled


def carried(node: ir.Node) -> Iterator[list[ir.Value | None]]:
    """The values around a control-flow node that must agree in layout, a group at a time."""
    graphs = list(bodies(node).values())
    if node.op_type == "If":
        for index, value in enumerate(node.outputs):
            yield [value, *(graph.outputs[index] for graph in graphs)]
    elif node.op_type in ("Loop", "Scan"):
        body, skip = graphs[0], 2 if node.op_type == "Loop" else 0
        scanned = node.attributes.get_int("num_scan_inputs", 0)
        results = list(body.outputs)[skip // 2 :]
        count = len(node.inputs) - skip - scanned
        for k in range(count):
            yield [
                node.inputs[skip + k],
                body.inputs[skip + k],
                results[k],
                *node.outputs[k : k + 1],
            ]
        for k in range(count, count + scanned):
            yield [node.inputs[k], body.inputs[k]]
        for k in range(count, len(node.outputs)):
            yield [results[k], node.outputs[k]]


def reach(analysis: ShapeAnalysis, inputs: Iterable[ir.Value]) -> set[ir.Value]:
    batched, before = set(inputs), -1
    loops = any(node.op_type in ("Loop", "Scan") for node in analysis.nodes)
    while len(batched) != before:
        before = len(batched) if loops else -1
        for node in analysis.nodes:
            _spread(analysis, node, batched)
        before = before if loops else len(batched)
    return batched


def _spread(analysis: ShapeAnalysis, node: ir.Node, batched: set[ir.Value]) -> None:
    kind = node.op_type
    if kind in ("If", "Loop", "Scan") and node not in analysis.facts(Unruled):
        for group in carried(node):
            if batched.intersection([*group, *node.inputs[: kind != "Scan"]]):
                # A value that starts a loop, or ends a body, is repeated where it is used.
                inner = {v for g in bodies(node).values() for v in g.inputs}
                batched.update(v for v in group if v and (v in inner or v.producer() is node))
    elif kind in RANDOM or any(
        batched.intersection(data_inputs(reader).values()) for reader in with_bodies(node)
    ):
        batched.update(node.outputs[:1] if kind == "DynamicQuantizeLinear" else node.outputs)


def data_inputs(node: ir.Node) -> dict[int, ir.Value]:
    """The inputs whose elements the node reads."""
    count = {"Shape": 0, "Size": 0, "CastLike": 1}.get(node.op_type, len(node.inputs))
    return {index: value for index, value in enumerate(node.inputs[:count]) if value is not None}
