"""An operator with no batched form, which the standard defines by other operators that have one.

NegativeLogLikelihoodLoss(x, target)  ->  ReduceMean(Neg(GatherElements(x, target)))
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from onnxfix._graphs import key, label
from onnxfix._passes.base import Context, Pass
from onnxfix._passes.batch.obstacles import doubtful
from onnxfix._passes.batch.reach import reach
from onnxfix._results import Finding
from onnxfix._rewrite.edits import Rewrite
from onnxfix._shapes.analysis import ShapeAnalysis
from onnxfix._shapes.element_types import element_types
from onnxfix._shapes.facts import Unruled
from onnxfix._shapes.request import Request

DOMAIN = "onnxfix.bodies"  # of the functions, until they are inlined


def candidates(analysis: ShapeAnalysis, request: Request) -> dict[ir.Node, ir.Function]:
    """The nodes whose bodies may serve."""
    model, axes = analysis.model, request.batch_axes
    batched = reach(analysis, (value for value in model.graph.inputs if value.name in axes))
    buggy = {node for node, fact in analysis.facts(Unruled).items() if fact.error}  # stays loud
    nodes = [n for n in doubtful(analysis, batched) if not (n.domain or n in buggy)]
    types = element_types(model) if nodes else {}
    found = {node: _body(node, model.opset_imports[""], types) for node in nodes}
    return {node: body for node, body in found.items() if body is not None}


def plan(context: Context) -> Rewrite:
    found = candidates(context.analysis, context.goal.request)
    bodies = {key(node): body for node, body in found.items()}
    rewrite = Rewrite(transform=functools.partial(_inline, bodies) if bodies else None)
    for node in found:
        message = f"{node.op_type} has no batched form, and is written out by its definition"
        rewrite.findings.append(Finding("function-body", label(node), "note", message))
    return rewrite


def _body(node: ir.Node, opset: int, types: Mapping[ir.Value, ir.DataType]) -> ir.Function | None:
    if not onnx.defs.has(node.op_type, opset):
        return None
    schema: Any = onnx.defs.get_schema(node.op_type, opset)
    plain = [v for v in schema.function_opset_versions if v <= opset]
    typed = [v for v in schema.context_dependent_function_opset_versions if v <= opset]
    if plain:
        data = schema.get_function_with_opset_version(max(plain))
    elif typed and all(value is None or value in types for value in node.inputs):
        kinds = (
            onnx.helper.make_tensor_type_proto(types[value], None) if value else onnx.TypeProto()
            for value in node.inputs
        )
        data = schema.get_context_dependent_function_with_opset_version(
            max(typed),
            ir.serde.serialize_node(node).SerializeToString(),
            [kind.SerializeToString() for kind in kinds],
        )
    else:
        return None
    proto = onnx.FunctionProto.FromString(data)
    defaults = [a.default_value for a in schema.attributes.values() if a.default_value.name]
    proto.attribute[:] = [name for name in proto.attribute if all(name != d.name for d in defaults)]
    proto.attribute_proto.extend(defaults)
    proto.domain, proto.overload = DOMAIN, key(node)
    del proto.opset_import[:], proto.output[len(node.outputs) :]
    if not proto.node:
        return None
    defined = {name for inner in proto.node for name in inner.output}
    for name in (name for name in proto.output if name not in defined):  # the node leaves it out
        proto.node.append(onnx.helper.make_node("Constant", [], [name], value_int=0))
    for position, inner in enumerate(proto.node):
        inner.name = f"{label(node)}/{inner.op_type}_{position}"
    return ir.serde.deserialize_function(proto)


def _inline(bodies: Mapping[str, ir.Function], model: ir.Model) -> ir.Model:
    for node in model.graph.all_nodes():
        if (body := bodies.get(key(node))) is not None:
            node.domain, node.overload = body.domain, body.overload
            model.functions[body.identifier()] = body
    return InlinePass()(model).model


PASS = Pass("function-bodies", plan)
