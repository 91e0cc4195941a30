"""Visit the parts of a ModelProto."""

from collections.abc import Iterator

import onnx

Body = onnx.GraphProto | onnx.FunctionProto


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.type == onnx.AttributeProto.GRAPH and not attribute.ref_attr_name:
            yield attribute.g
        elif attribute.type == onnx.AttributeProto.GRAPHS:
            yield from attribute.graphs


def bodies(model: onnx.ModelProto) -> list[Body]:
    """Every graph and function, nested ones included."""
    found: list[Body] = [model.graph, *model.functions]
    for training in model.training_info:
        found += [training.initialization, training.algorithm]
    for function in model.functions:
        found += [default.g for default in function.attribute_proto if default.HasField("g")]
    for body in found:
        for node in body.node:
            found.extend(subgraphs(node))
    return found


def attributes(body: Body) -> Iterator[tuple[bool, onnx.AttributeProto]]:
    """Each attribute in `body` itself, and whether it belongs to a Constant node."""
    for node in body.node:
        for attribute in node.attribute:
            yield node.op_type == "Constant" and node.domain in ("", "ai.onnx"), attribute
    if isinstance(body, onnx.FunctionProto):
        for attribute in body.attribute_proto:
            yield False, attribute


def tensors(parts: list[Body]) -> Iterator[tuple[onnx.TensorProto, bool]]:
    """Each tensor, and whether the runtime can take it from a weight file."""
    # Before opset 11, shape inference reads the indices of a OneHot, and cannot if they are away.
    one_hot = any(node.op_type == "OneHot" for body in parts for node in body.node)
    pinned = (onnx.TensorProto.INT32, onnx.TensorProto.INT64) if one_hot else ()
    for body in parts:
        sparse: list[onnx.SparseTensorProto] = []
        if isinstance(body, onnx.GraphProto):
            yield from ((tensor, tensor.data_type not in pinned) for tensor in body.initializer)
            sparse.extend(body.sparse_initializer)
        for constant, attribute in attributes(body):
            if attribute.HasField("t"):
                yield attribute.t, constant and attribute.t.data_type not in pinned
            elif attribute.HasField("sparse_tensor"):
                sparse.append(attribute.sparse_tensor)
            elif attribute.type == onnx.AttributeProto.TENSORS:
                yield from ((tensor, False) for tensor in attribute.tensors)
            elif attribute.type == onnx.AttributeProto.SPARSE_TENSORS:
                sparse.extend(attribute.sparse_tensors)
        for entry in sparse:
            yield entry.values, False
            if entry.HasField("indices"):
                yield entry.indices, False


def annotations(body: Body) -> list[onnx.ValueInfoProto]:
    if isinstance(body, onnx.FunctionProto):
        return list(body.value_info)
    return [*body.input, *body.output, *body.value_info]
