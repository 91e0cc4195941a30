"""Change a model's opset or IR version."""

from __future__ import annotations

import onnx
import onnx_ir as ir
from onnx import version_converter

from onnxfix._findings import RefusalError, key, refused
from onnxfix._passes.emit import all_values

# The IR version in which each of the newer element types appeared.
TYPE_SINCE = {"BFLOAT16": 4, "FLOAT8E8M0": 12, "FLOAT8": 9, "INT4": 10, "UINT4": 10, "FLOAT4": 11}
TYPE_SINCE |= {"INT2": 13, "UINT2": 13, "FLOAT6": 14}


def raise_opset(model: ir.Model, opset: int) -> ir.Model:
    """A copy in a newer opset. The converter is shown large weights as inputs."""
    hollow = model.clone()
    weights = {}
    for name, value in list(hollow.graph.initializers.items()):
        if value.const_value is not None and value.const_value.nbytes > 1024:
            weights[name] = (value.const_value, value.is_graph_input())
            value.shape, value.type = (
                ir.Shape(value.const_value.shape.numpy()),
                ir.TensorType(value.const_value.dtype),
            )
            del hollow.graph.initializers[name]
            if not value.is_graph_input():
                hollow.graph.inputs.append(value)
    try:
        converted = ir.from_proto(version_converter.convert_version(ir.to_proto(hollow), opset))
    except (
        RuntimeError,
        version_converter.ConvertError,
        onnx.shape_inference.InferenceError,
    ) as error:
        message = f"the repair needs opset {opset}, and the model cannot be converted: {error}"
        advice = f"export the model at opset {opset} or later"
        raise RefusalError(
            [refused("old-opset", next(iter(model.graph), None), message, advice)]
        ) from error
    for value in list(converted.graph.inputs):
        if value.name in weights:
            value.const_value, listed = weights[value.name]
            converted.graph.register_initializer(value)
            if not listed:
                converted.graph.inputs.remove(value)
    _restore(model, converted)
    return converted


def _restore(model: ir.Model, converted: ir.Model) -> None:
    """Undo what the converter does besides converting."""
    before = {value.name: value for value in all_values(model)}
    names = {key(node): node for node in model.graph.all_nodes()}
    for value in all_values(converted):
        old = before.get(value.name)
        if not value.is_initializer():
            value.shape = None if old is None else old.shape
        if old is not None:
            value.metadata_props.update(old.metadata_props)
            value.type, value.doc_string = old.type or value.type, old.doc_string
            if old.const_value is not None and value.is_initializer():
                value.const_value = old.const_value
    for node in converted.graph.all_nodes():
        old_node = names.get(key(node))
        node.name = old_node.name if old_node else f"onnxfix_{node.op_type}_{key(node)}"
        if old_node is not None and node.op_type == "Constant":
            node.attributes.update(old_node.attributes)
    converted.metadata_props.update(model.metadata_props)
    converted.graph.metadata_props.update(model.graph.metadata_props)
    if converted.ir_version < 4:
        graph = converted.graph
        graph.inputs.extend(v for v in graph.initializers.values() if not v.is_graph_input())


def newest_feature(model: ir.Model) -> tuple[int, str]:
    """The least IR version that can hold the model, and the reason."""
    needs = [(3, "")]
    values = list(all_values(model))
    types = {v.const_value.dtype if v.const_value is not None else v.dtype for v in values}
    for attribute in (a for node in model.graph.all_nodes() for a in node.attributes.values()):
        if attribute.type == ir.AttributeType.TENSOR:
            types.add(attribute.value.dtype)
        elif attribute.name in ("to", "output_dtype") and attribute.type == ir.AttributeType.INT:
            types.add(ir.DataType(attribute.value))
    for dtype in types - {None}:
        since = (v for prefix, v in TYPE_SINCE.items() if dtype and dtype.name.startswith(prefix))
        needs.append((next(since, 3), f"the type {dtype}"))
    if any(value.is_initializer() and not value.is_graph_input() for value in values):
        needs.append((4, "weights that are not inputs"))
    if any(isinstance(value.type, ir.OptionalType) for value in values):
        needs.append((8, "optional values"))
    for function in model.functions.values():
        needs.append((10 if function.overload else 8, "local functions"))
    return max(needs)
