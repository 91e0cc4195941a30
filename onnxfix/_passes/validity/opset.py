"""Change the opset.

It is raised where the runtime does not load it or a repair needs more, and lowered where it is
newer than the IR version that was asked for.
"""

from __future__ import annotations

import math

import onnx
import onnx_ir as ir
from onnx import version_converter

from onnxfix._families import BROADCASTING
from onnxfix._findings import RefusalError, refused
from onnxfix._graphs import all_values, key, last_node
from onnxfix._passes.base import Context, Pass
from onnxfix._results import Finding
from onnxfix._rewrite.edits import Rewrite

OLDEST_LOADED = 7
OLD_RESIZE = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
HIGHER = "give a higher --ir-version, or none"
HIDDEN = "onnxfix.hidden"


def plan(context: Context) -> Rewrite:
    old = context.model.opset_imports[""]
    if old > (newest := _newest(context)):
        if newest < 13 <= old and (node := _inner_softmax(context)) is not None:
            message = f"before opset 13, {node.op_type} also spans the axes after its own"
            return Rewrite(findings=[refused("old-opset", node, message, HIGHER)])
        message = "the opset was lowered, since it is newer than that IR version"
        findings = [Finding("opset-lowered", None, "note", message, str(old), str(newest))]
        return Rewrite(transform=lambda model: _convert(model, int(newest)), findings=findings)
    if old >= OLDEST_LOADED:
        return Rewrite()
    message = "the runtime does not load the model's opset, which was raised"
    return Rewrite(transform=_modernise, findings=[note(message, old, OLDEST_LOADED)])


def _inner_softmax(context: Context) -> ir.Node | None:
    for node in context.nodes("Softmax", "LogSoftmax", "Hardmax"):
        last = len(context.analysis.shape(node.inputs[0]) or ()) - 1
        if node.attributes.get_int("axis", -1) not in (-1, last):
            return node
    return None


def _newest(context: Context) -> float:
    """The last opset that was released with the IR version that was asked for."""
    wanted = context.goal.options.ir_version
    if wanted is None or wanted >= onnx.IR_VERSION:
        return math.inf
    return max(row[2] for row in onnx.helper.VERSION_TABLE if row[1] <= wanted)


def raising_to(opset: int) -> Pass:
    """The pass that the loop puts in front of one whose changes need `opset`."""

    def plan(context: Context) -> Rewrite:
        old = context.model.opset_imports[""]
        if opset > _newest(context):
            message = f"the repair needs opset {opset}, which is newer than that IR version"
            return Rewrite(
                findings=[refused("old-opset", last_node(context.model), message, HIGHER)]
            )
        message = "the repair cannot be written in the model's opset, which was raised"
        findings = [note(message, old, opset)]
        return Rewrite(transform=lambda model: _convert(model, opset), findings=findings)

    return Pass("opset", plan)


def note(message: str, old: int | None, new: int | None) -> Finding:
    return Finding("opset-raised", None, "note", message, str(old), str(new))


def _modernise(model: ir.Model) -> ir.Model:
    # The converter turns down broadcasts over dynamic axes, so it is not shown those nodes. The
    # pass before has already given them their present form.
    for node in model.graph.all_nodes():
        broadcasts = not node.domain and node.op_type in (*BROADCASTING, "Gemm")
        if broadcasts and "consumed_inputs" not in node.attributes:
            node.domain = HIDDEN
    model.opset_imports[HIDDEN] = 1
    model = _convert(model, OLDEST_LOADED)
    del model.opset_imports[HIDDEN]
    for node in (node for node in model.graph.all_nodes() if node.domain == HIDDEN):
        node.domain = ""
    return model


def _convert(model: ir.Model, opset: int) -> ir.Model:
    """A copy in another opset. The converter is shown large weights as inputs."""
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
        if opset < model.opset_imports[""]:
            message = (
                f"that IR version goes up to opset {opset}, which cannot hold the model: {error}"
            )
            advice = f"export the model at opset {opset}, or give a higher --ir-version"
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
        if old_node is not None:
            node.metadata_props.update(old_node.metadata_props)
        if old_node is not None and node.op_type == "Constant":
            node.attributes.update(old_node.attributes)
        if node.op_type == "Resize" and model.opset_imports[""] < 11 <= converted.opset_imports[""]:
            # The defaults changed with opset 11, which older converters overlook.
            for name, text in OLD_RESIZE.items():
                node.attributes.setdefault(name, ir.AttrString(name, text))
    converted.metadata_props.update(model.metadata_props)
    converted.graph.metadata_props.update(model.graph.metadata_props)
    if converted.ir_version < 4:
        graph = converted.graph
        graph.inputs.extend(v for v in graph.initializers.values() if not v.is_graph_input())


PASS = Pass("opset", plan)
