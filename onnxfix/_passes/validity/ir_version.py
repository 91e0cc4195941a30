"""Lower the IR version, to what was asked for or to what the runtime loads."""

from __future__ import annotations

import onnx_ir as ir

from onnxfix._errors import InputError
from onnxfix._findings import refused
from onnxfix._graphs import all_values, last_node
from onnxfix._passes.base import Context, Pass
from onnxfix._results import Finding
from onnxfix._rewrite.edits import Rewrite

# The IR version in which each of the newer element types appeared.
TYPE_SINCE = {"BFLOAT16": 4, "FLOAT8E8M0": 12, "FLOAT8": 9, "INT4": 10, "UINT4": 10, "FLOAT4": 11}
TYPE_SINCE |= {"INT2": 13, "UINT2": 13, "FLOAT6": 14}


def plan(context: Context) -> Rewrite:
    wanted, newest = context.goal.options.ir_version, context.goal.newest_ir_version
    old, target = context.model.ir_version, min(wanted or newest, newest)
    if old <= target:
        return Rewrite()
    needed, reason = _newest_feature(context.model)
    if needed > target:
        message = f"IR version {target} cannot hold {reason}, which came with version {needed}"
        if wanted is None:
            raise InputError(f"{message}; a newer ONNX Runtime is needed")
        advice = f"use --ir-version {needed}"
        return Rewrite(findings=[refused("ir-version", last_node(context.model), message, advice)])

    def lower(model: ir.Model) -> ir.Model:
        model.ir_version = target
        return model

    note = Finding("ir-version", None, "note", "the IR version was lowered", str(old), str(target))
    return Rewrite(transform=lower, findings=[note])


def _newest_feature(model: ir.Model) -> tuple[int, str]:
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


PASS = Pass("ir-version", plan, changes_nodes=False)
