"""ZipMap, whose list of maps no compiler or server takes.

y = ZipMap<classlabels=[a, b]>(scores)  ->  y = scores, and the labels in the metadata
"""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

from onnxfix._graphs import label
from onnxfix._passes.base import Context, Pass
from onnxfix._results import Finding
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.expr import call, ref
from onnxfix._rewrite.saved_shapes import set_dims

KEY = "onnxfix.labels."  # and the name of the output


def zipped(model: ir.Model) -> Iterator[tuple[int, ir.Node, list[Any]]]:
    """The position of each output that is a list of maps, with its ZipMap and the labels."""
    for position, value in enumerate(model.graph.outputs):
        node = value.producer()
        while node is not None and node.op_type == "Identity" and node.inputs[0] is not None:
            node = node.inputs[0].producer()
        if node is not None and node.op_type == "ZipMap":
            names = (f"classlabels_{kind}" for kind in ("strings", "int64s"))
            lists = (node.attributes[name].value for name in names if name in node.attributes)
            yield position, node, [entry for labels in lists for entry in labels]


def plan(context: Context) -> Rewrite:
    rewrite, found = Rewrite(), {}
    for position, node, labels in zipped(context.model):
        name = context.model.graph.outputs[position].name
        rewrite.outputs["", "", position] = call("Identity", ref(node.inputs[0]))
        found[position] = labels, len(context.analysis.shape(node.inputs[0]) or "..")
        message = f"{name!r} is the tensor of scores, and the metadata has {KEY}{name}"
        rewrite.findings.append(Finding("class-maps", label(node), "note", message))
    rewrite.transform = functools.partial(_declare, found) if found else None
    return rewrite


def _declare(found: dict[int, tuple[list[Any], int]], model: ir.Model) -> ir.Model:
    for position, (labels, rank) in found.items():
        value = model.graph.outputs[position]
        value.type = ir.TensorType(ir.DataType.FLOAT)
        value.metadata_props.clear()
        set_dims(value, (None,) * rank)
        model.metadata_props[f"{KEY}{value.name}"] = json.dumps(labels)
    return model


PASS = Pass("class-maps", plan)
