"""A PyTorch or TensorFlow operator that the exporter passed through, and that ONNX can express.

ATen<operator="asinh">(x)  ->  Asinh(x)
Rsqrt(x)                   ->  Reciprocal(Sqrt(x))
"""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from onnxfix._passes.base import Context, Pass
from onnxfix._passes.validity import equivalents
from onnxfix._passes.validity.attributes import is_idle
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.expr import Call, descend
from onnxfix._rewrite.pattern import Builder, PatternRule
from onnxfix._schemas import history, standard
from onnxfix._shapes.element_types import Types, element_types

CODE = "fallback-operator"
DOMAINS = ("org.pytorch.aten", "aten", "prim", "ai.onnx.converters.tensorflow", "tensorflow", "tf")


class Replace(PatternRule[Call]):
    def pattern(self, op: Any, x: Any) -> Any:
        return getattr(op, self.op_type)(x, **self.root)

    def build(self, op: Builder, node: ir.Node, new: Call, /, **_: Any) -> Any:
        return op.node(new.op_type, *new.args, **dict(new.attributes))


@dataclass(frozen=True)
class _Source:
    """The operator as its framework calls it, and the attributes that may matter."""

    name: str
    attributes: dict[str, Any]

    @classmethod
    def of(cls, node: ir.Node) -> _Source:
        attributes = {a.name: a.value for a in node.attributes.values() if not is_idle(a)}
        attributes.pop("overload_name", None)
        name = attributes.pop("operator", "") if node.op_type == "ATen" else node.op_type
        return cls(str(name), attributes)


def unknown_name(node: ir.Node) -> str | None:
    """Return the name of another framework's operator, if the node is one."""
    return _Source.of(node).name if node.domain in DOMAINS else None


def is_fallback(node: ir.Node, model: ir.Model) -> bool:
    """Whether the node is another framework's, and one that has an equivalent."""
    is_unknown = not node.domain and not standard("", node.op_type, model.opset_imports[""])
    is_foreign = is_unknown or node.domain in DOMAINS
    return is_foreign and _equivalent(node, {}) is not None


def plan(context: Context) -> Rewrite:
    rewrite, model = Rewrite(), context.model
    nodes = [node for node in model.graph.all_nodes() if is_fallback(node, model)]
    if not nodes or (context.goal.options.custom_ops and not context.run_error()):
        return rewrite
    types = element_types(model, context.support.signature)
    for node in nodes:
        known = all(value in types for value in node.inputs if value is not None)
        if rewrite and not known:
            continue  # its types may follow from a node that is replaced first
        new = _equivalent(node, types)
        assert new is not None
        used = {expr.op_type for expr in descend(new) if isinstance(expr, Call)}
        rewrite.opset = max(rewrite.opset, *(equivalents.first_opset(kind) for kind in used))
        rewrite.use(Replace, node, new)
        message = "the exporter left this operator to its framework"
        rewrite.found(CODE, node, message, _Source.of(node).name, ", ".join(sorted(used)))
    return rewrite


def _equivalent(node: ir.Node, types: Types) -> Call | None:
    source = _Source.of(node)
    build = equivalents.find(source.name)
    if build is None or not node.inputs or node.inputs[0] is None or len(node.outputs) != 1:
        return None
    if not node.domain and node.attributes and history("", node.op_type):
        return None  # a standard operator of a later opset
    operands = [v and equivalents.Argument(v, types.get(v)) for v in node.inputs]
    try:
        inspect.signature(build).bind(*operands, **source.attributes)
    except TypeError:
        return None
    try:
        return build(*operands, **source.attributes)
    except equivalents.NoEquivalentError:
        return None


PASS = Pass(CODE, plan, oracle="none", repeats=True)
