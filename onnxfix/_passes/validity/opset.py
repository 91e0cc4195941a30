"""Change the opset.

It is raised where the runtime does not load it or a repair needs more, and lowered where it is
newer than the runtime. `serving/older_opset.py` lowers it on request.
"""

from __future__ import annotations

from collections.abc import Mapping

import onnx
import onnx_ir as ir
from onnx import version_converter

from onnxfix._families import BROADCASTING
from onnxfix._findings import RefusalError, refused
from onnxfix._graphs import all_values, key, last_node
from onnxfix._passes.base import Context, Pass
from onnxfix._passes.definitions import body_of, inlined
from onnxfix._passes.validity import old_resize
from onnxfix._results import Finding
from onnxfix._rewrite.edits import Rewrite
from onnxfix._schemas import standard
from onnxfix._shapes.element_types import element_types

OLDEST_LOADED = 7
HIGHER = "give a higher --opset or --ir-version, or none"
HIDDEN = "onnxfix.hidden"


def plan(context: Context) -> Rewrite:
    old = context.model.opset_imports[""]
    if old >= OLDEST_LOADED:
        return Rewrite()
    message = "the runtime does not load the model's opset, which was raised"
    return Rewrite(
        transform=lambda model: _convert(model, OLDEST_LOADED),
        findings=[note(message, old, OLDEST_LOADED)],
    )


def plan_too_new(context: Context) -> Rewrite:
    """Operators that are new are written out. The next pass mends or refuses the other nodes."""
    old = context.model.opset_imports[""]
    if (newest := context.support.newest_opset(old)) == old:
        return Rewrite()
    nodes = (node for node in context.model.graph.all_nodes() if not node.domain)
    new = [node for node in nodes if standard("", node.op_type, newest) is None]
    types = element_types(context.model) if new else {}
    if bodies := {key(node): body for node in new if (body := body_of(node, old, types))}:
        return Rewrite(transform=lambda model: inlined(bodies, model))

    def relabel(model: ir.Model) -> ir.Model:
        model.opset_imports[""] = newest
        return model

    message = "the opset is newer than the runtime"
    finding = Finding("opset-too-new", None, "fixed", message, str(old), str(newest))
    return Rewrite(transform=relabel, findings=[finding])


def raised_for(context: Context, needs: Mapping[ir.Node, tuple[int, str]], code: str) -> Rewrite:
    """Return the rewrite that gives each node the opset that it needs, for the reason given."""
    old, new = context.model.opset_imports[""], max(opset for opset, _ in needs.values())
    if new > context.goal.newest_opset:
        reasons = ((node, f"{why}; it needs opset {opset}") for node, (opset, why) in needs.items())
        return Rewrite(findings=[too_old(node, reason) for node, reason in reasons])
    rewrite = Rewrite(transform=lambda model: _convert(model, new))
    for node, (_, reason) in needs.items():
        rewrite.found(code, node, reason, f"opset {old}", f"opset {new}")
    return rewrite


def raising_to(opset: int, message: str = "the repair needs a newer opset") -> Pass:
    """The pass that the loop puts in front of one whose changes need `opset`."""

    def plan(context: Context) -> Rewrite:
        old = context.model.opset_imports[""]
        if opset > context.goal.newest_opset:
            problem = f"the model needs opset {opset}"
            return Rewrite(findings=[too_old(last_node(context.model), problem)])
        findings = [note(message, old, opset)]
        return Rewrite(transform=lambda model: _convert(model, opset), findings=findings)

    return Pass("opset", plan)


def too_old(node: ir.Node | None, message: str) -> Finding:
    return refused("old-opset", node, message, HIGHER)


def note(message: str, old: int | None, new: int | None) -> Finding:
    return Finding("opset-raised", None, "note", message, str(old), str(new))


def _is_kept_as_it_is(node: ir.Node, opset: int) -> bool:
    """Whether the converter must not see the node, which already has a later opset's form.

    It turns down old broadcasts over dynamic axes, and an earlier pass has rewritten those.
    """
    if opset < OLDEST_LOADED and node.op_type in (*BROADCASTING, "Gemm"):
        return "consumed_inputs" not in node.attributes
    signature = standard("", node.op_type, opset)
    return not signature or not signature.fits(len(node.inputs), len(node.outputs), node.attributes)


def _is_withdrawn(node: ir.Node, old: int, new: int) -> bool:
    """Return whether the node's form in opset `old` is deprecated, and `new` has another."""
    before = None if node.domain else standard("", node.op_type, old)
    if before is None or not before.is_deprecated:
        return False
    after = standard("", node.op_type, new)
    return after is not None and after.since > old


def _without_withdrawn_forms(model: ir.Model, opset: int) -> ir.Model:
    """Return the model with each withdrawn node written out by its function body.

    GroupNormalization has a scale for each group in opset 18, and for each channel from 21 on.
    The converter only changes its version.
    """
    old = model.opset_imports[""]
    nodes = [node for node in model.graph.all_nodes() if _is_withdrawn(node, old, opset)]
    types = element_types(model) if nodes else {}
    bodies = {key(node): body for node in nodes if (body := body_of(node, old, types))}
    return inlined(bodies, model.clone()) if bodies else model


def _convert(model: ir.Model, opset: int) -> ir.Model:
    """A copy in another opset. The converter is shown large weights as inputs."""
    model = _without_withdrawn_forms(model, opset)
    hollow = model.clone()
    weights = {}
    for node in hollow.graph.all_nodes():
        if not node.domain and _is_kept_as_it_is(node, model.opset_imports[""]):
            node.domain, hollow.opset_imports[HIDDEN] = HIDDEN, 1
    for name, value in list(hollow.graph.initializers.items()):
        if value.const_value is not None and value.const_value.nbytes > 1024:
            weights[name] = (value.const_value, value.is_graph_input())
            value.shape = ir.Shape(value.const_value.shape.numpy())
            value.type = ir.TensorType(value.const_value.dtype)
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
        message = f"the model cannot be converted to opset {opset}: {error}"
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
    if model.opset_imports[""] < 11 <= opset:
        old_resize.keep_meaning(model, converted)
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
        node.domain = "" if node.domain == HIDDEN else node.domain
    converted.opset_imports.pop(HIDDEN, None)
    converted.metadata_props.update(model.metadata_props)
    converted.graph.metadata_props.update(model.graph.metadata_props)
    if converted.ir_version < 4:
        graph = converted.graph
        graph.inputs.extend(v for v in graph.initializers.values() if not v.is_graph_input())


PASS = Pass("opset", plan)
TOO_NEW_PASS = Pass(
    "opset-too-new", plan_too_new, repeats=True, advice="export the model at an older opset"
)
