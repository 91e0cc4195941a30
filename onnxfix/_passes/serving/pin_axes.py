"""Fold sizes back into constants once the inputs are fixed, as NPU compilers need.

Reshape(x, Concat(Shape(x)[:1], [-1]))  ->  Reshape(x, [8, -1])
Add(x, Resize(positions, Shape(x)))     ->  Add(x, the resized positions)
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnxfix._passes.base import Context, Pass
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.emit import Emitter
from onnxfix._rewrite.tidy import drop_unused
from onnxfix._shapes.analysis import Origin, ShapeAnalysis

LARGEST = 1 << 24  # elements of a table that is worth storing
KEPT = ("DequantizeLinear", "If", "Loop", "Scan")


def plan(context: Context) -> Rewrite:
    analysis = context.analysis
    derived = _derived(analysis, context.goal.options.verify)
    # Only what other nodes read is stored. An enlarged copy stays a node.
    ends = [v for v in derived if not all(derived.keys() >= {*n.outputs} for n in v.consumers())]
    arrays = {value.name or "": analysis.tensors[value].value for value in ends}
    tables = [name for name, array in arrays.items() if array is None]
    arrays |= context.compute(tables) if tables else {}
    return Rewrite(transform=functools.partial(_store, arrays))


def _derived(analysis: ShapeAnalysis, may_run: bool) -> dict[ir.Value, None]:
    """The constants that are computed from sizes."""
    derived: dict[ir.Value, None] = {}
    for node in analysis.nodes:
        if node.op_type not in ("Shape", "Size") and derived.keys().isdisjoint(node.inputs):
            continue
        for value in node.outputs:
            tensor = analysis.tensors[value]
            known = tensor.value is not None and tensor.sizes is None
            if known or (may_run and _is_table(analysis, node, value)):
                derived[value] = None
    return derived


def _is_table(analysis: ShapeAnalysis, node: ir.Node, value: ir.Value) -> bool:
    def count(of: ir.Value | None) -> int:
        return math.prod(size.traced for size in analysis.sizes(of) or ())

    if analysis.tensors[value].origin is not Origin.CONSTANT or analysis.sizes(value) is None:
        return False
    copies = node.op_type in ("Expand", "Tile", "ConstantOfShape")
    enlarges = copies and count(value) > count(node.inputs[0])
    last = any(analysis.tensors[n.outputs[0]].origin is Origin.DATA for n in value.consumers())
    worth = count(value) <= LARGEST and not (enlarges and last)
    return worth and node.graph is analysis.model.graph and node.op_type not in KEPT


def _store(arrays: Mapping[str, np.ndarray | None], model: ir.Model) -> ir.Model:
    emitter = Emitter(model)
    for name, array in arrays.items():
        if array is not None:
            constant = emitter.initializer(array.copy())
            for use in list(emitter.values[name].uses()):
                use.node.replace_input_with(use.idx, constant)
    drop_unused(model)
    return model


PASS = Pass("pin-axes", plan)
