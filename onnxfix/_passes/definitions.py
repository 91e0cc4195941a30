"""Write an operator out by the function body with which the standard defines it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from onnxfix._graphs import key, label

DOMAIN = "onnxfix.bodies"  # of the functions, until they are inlined


def body_of(node: ir.Node, opset: int, types: Mapping[ir.Value, ir.DataType]) -> ir.Function | None:
    """Return the definition of this node in an opset, if the standard has one."""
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


def inlined(bodies: Mapping[str, ir.Function], model: ir.Model) -> ir.Model:
    """Return `model` with each body in place of the node that has its key."""
    for node in model.graph.all_nodes():
        if (body := bodies.get(key(node))) is not None:
            node.domain, node.overload = body.domain, body.overload
            model.functions[body.identifier()] = body
    return InlinePass()(model).model
