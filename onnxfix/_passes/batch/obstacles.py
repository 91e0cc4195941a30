"""The nodes through which the rows cannot run together, and the parts that a Loop must cover."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Set

import onnx_ir as ir

from onnxfix._families import RANDOM, VIEWS
from onnxfix._graphs import bodies, with_bodies
from onnxfix._passes.batch.reach import carried, data_inputs, reach
from onnxfix._shapes.analysis import Lane, ShapeAnalysis
from onnxfix._shapes.facts import Unruled
from onnxfix._shapes.registry import operator_of
from onnxfix._sizes.algebra import Kind

Batched = Set[ir.Value]


def batched_inputs(node: ir.Node, batched: Batched) -> dict[int, ir.Value]:
    return {index: value for index, value in data_inputs(node).items() if value in batched}


def batched_outputs(node: ir.Node, batched: Batched) -> list[int]:
    used = (i for i, v in enumerate(node.outputs) if i == 0 or v.uses() or v.is_graph_output())
    return [i for i in used if node.outputs[i] in batched and node.outputs[i].name]


def is_reached(node: ir.Node, batched: Batched) -> bool:
    return not batched.isdisjoint([*node.outputs, *data_inputs(node).values()])


def usable_lanes(analysis: ShapeAnalysis, node: ir.Node, batched: Batched) -> list[Lane]:
    """The lanes that run through every operand and result which has rows."""
    inputs, outputs = batched_inputs(node, batched).keys(), set(batched_outputs(node, batched))
    lanes = analysis.lanes[node]
    return [x for x in lanes if inputs <= x.inputs.keys() and x.outputs.keys() >= outputs]


def is_view(node: ir.Node, batched: Batched) -> bool:
    return node.op_type in VIEWS and list(batched_inputs(node, batched)) == [0]


def can_lift(analysis: ShapeAnalysis, node: ir.Node, batched: Batched) -> bool:
    covered = max(batched_inputs(node, batched), default=0) < operator_of(node).lifted_inputs
    return covered and node not in analysis.facts(Unruled)


def obstacle(analysis: ShapeAnalysis, node: ir.Node, batched: Batched) -> str | None:
    """Why a node that the rows reach has no batched form, if it has none."""
    if bodies(node):
        return _in_control_flow(analysis, node, batched)
    for value in (node.outputs[index] for index in batched_outputs(node, batched)):
        if why := why_ragged(analysis, value):
            return why
    is_source = node.op_type in RANDOM and not node.inputs
    if is_source or is_view(node, batched) or can_lift(analysis, node, batched):
        return None
    has_lane = usable_lanes(analysis, node, batched)
    return (
        None if has_lane else f"{node.op_type} has no axis along which it keeps the samples apart"
    )


def why_ragged(analysis: ShapeAnalysis, value: ir.Value) -> str | None:
    """Why the rows of a value may not stack."""
    shape, node = analysis.sizes(value), value.producer()
    kind = "an input" if node is None else node.op_type
    if shape is None:
        return f"the shape that {kind} gives for one sample is unknown"
    follows_data = any(size.has(Kind.DATA) for size in shape)
    return f"the size of what {kind} gives depends on each sample's data" if follows_data else None


def _in_control_flow(analysis: ShapeAnalysis, node: ir.Node, batched: Batched) -> str | None:
    body = next(iter(bodies(node).values()))
    tests = {"If": node.inputs[:1], "Loop": [*node.inputs[:2], *body.outputs[:1]], "Scan": []}
    is_known = node.op_type in tests and node not in analysis.facts(Unruled)
    if not is_known or not batched.isdisjoint(tests[node.op_type]):
        return f"each sample may take its own path through {node.op_type}"
    for group in (group for group in carried(node) if not batched.isdisjoint(group)):
        values = [value for value in group if value in analysis.tensors]
        for value in values:
            if why := why_ragged(analysis, value):
                return why
        if {len(analysis.sizes(value) or ()) for value in values} == {0, 1}:
            return (
                f"{node.op_type} passes a scalar from step to step, which has no axis for a batch"
            )
    return None


def doubtful(analysis: ShapeAnalysis, batched: Batched) -> Iterator[ir.Node]:
    """The nodes with an obstacle, and those whose lane is only a guess."""
    for node in (node for node in analysis.nodes if is_reached(node, batched)):
        if node in analysis.facts(Unruled) or obstacle(analysis, node, batched):
            yield node


def looped_parts(
    analysis: ShapeAnalysis,
    inputs: Collection[ir.Value],
    blocked: Callable[[Batched], set[ir.Node]],
) -> list[list[ir.Node]]:
    """Each `blocked` node, with what follows from it until the rows' results stack again."""
    looped: set[ir.Node] = set()
    while True:
        # All that leaves a Loop has rows, even the shape of a value, so more may be reached.
        results = (value for node in looped for value in node.outputs)
        parts = list(_parts(analysis, blocked(reach(analysis, [*inputs, *results]))))
        if looped >= (found := {node for part in parts for node in part}):
            return parts
        looped |= found


def _parts(analysis: ShapeAnalysis, blocked: set[ir.Node]) -> Iterator[list[ir.Node]]:
    graph = analysis.model.graph
    reads = {node: {v for n in with_bodies(node) for v in n.inputs if v} for node in graph}
    last_use = {value: index for index, node in enumerate(graph) for value in reads[node]}
    part: list[ir.Node] = []
    made, end = set[ir.Value](), 0
    for index, node in enumerate(graph):
        ragged = [value for value in node.outputs if why_ragged(analysis, value)]
        if blocked.intersection(with_bodies(node)) or not made.isdisjoint(reads[node]):
            part.append(node)
            made.update(node.outputs)
            end = max([end, *(last_use.get(value, 0) for value in ragged)])
        if part and index >= end:
            yield part
            part, made = [], set()
