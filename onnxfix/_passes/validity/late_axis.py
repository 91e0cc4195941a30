"""A number for each sample that meets a stored vector, and gets its batch axis only afterwards.

Unsqueeze(Sin(Mul(t[batch], rates[6])), [0])  ->  Sin(Mul(Unsqueeze(t, [1]), rates))

That is how a time step is embedded in a model that was written for one sample.
"""

from __future__ import annotations

import onnx_ir as ir

from onnxfix._families import BROADCASTING, UNARY
from onnxfix._passes.base import Context, Pass
from onnxfix._passes.validity.misaligned_operand import report
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.expr import call, ref
from onnxfix._shapes.analysis import Origin, ShapeAnalysis


def plan(context: Context) -> Rewrite:
    rewrite = Rewrite()
    for node in context.nodes("Mul", "Div"):
        analysis = context.analysis
        shapes, batch = [analysis.sizes(value) for value in node.inputs], analysis.reading.batch
        if batch is None or shapes.count((batch,)) != 1:
            continue
        index = shapes.index((batch,))
        vector, stored = shapes[1 - index] or (), analysis.operand(node, 1 - index)
        if len(vector) != 1 or (vector[0].number or 0) < 2 or stored.origin is not Origin.CONSTANT:
            continue
        if (followers := _until_the_axis_is_added(analysis, node)) is None:
            continue
        rewrite.edit(node).operands[index] = call("Unsqueeze", ref(node.inputs[index]), axes=[1])
        for follower in followers:
            if follower.op_type == "Concat":
                rewrite.edit(follower).attributes["axis"] = 1
            elif follower.op_type == "Unsqueeze":
                rewrite.edit(follower).results[0] = call("Identity", ref(follower.inputs[0]))
        report(rewrite, node, [batch], [batch, 1], [batch, *vector])
    return rewrite


def _until_the_axis_is_added(analysis: ShapeAnalysis, start: ir.Node) -> list[ir.Node] | None:
    """Return the nodes after `start`, if every path goes elementwise to an Unsqueeze at axis 0."""
    values, found = [start.outputs[0]], list[ir.Node]()
    for value in values:
        if value.is_graph_output():
            return None
        for user in (user for user in value.consumers() if user not in found):
            found.append(user)
            if user.op_type in (*UNARY, *BROADCASTING, "Concat"):
                values.append(user.outputs[0])
            elif user.op_type != "Unsqueeze" or analysis.ints(user, 1, "axes") != [0]:
                return None
    others = ((n, i) for n in found for i, v in enumerate(n.inputs) if v and v not in values)
    is_closed = all(
        n.op_type != "Concat"
        and analysis.operand(n, i).origin is Origin.CONSTANT
        and len(analysis.sizes(n.inputs[i]) or ()) < 2
        for n, i in others
    )
    return found if is_closed else None


PASS = Pass("late-axis", plan, oracle="upstream")
