"""Fold sizes back into constants once the inputs are fixed, as NPU compilers need.

Reshape(x, Concat(Shape(x)[:1], [-1]))  ->  Reshape(x, [8, -1])
"""

from __future__ import annotations

import functools

import onnx_ir as ir

from onnxfix._passes.base import Context, Pass
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.emit import Emitter
from onnxfix._rewrite.tidy import drop_unused
from onnxfix._shapes.analysis import ShapeAnalysis


def plan(context: Context) -> Rewrite:
    return Rewrite(transform=functools.partial(_fold_sizes, context.analysis))


def _fold_sizes(analysis: ShapeAnalysis, model: ir.Model) -> ir.Model:
    emitter = Emitter(model)
    derived: set[ir.Value | None] = set()
    for node in analysis.nodes:
        if node.op_type not in ("Shape", "Size") and not derived.intersection(node.inputs):
            continue
        for value in node.outputs:
            tensor = analysis.tensors[value]
            if tensor.value is not None and tensor.sizes is None:
                derived.add(value)
    for old in sorted(filter(None, derived), key=lambda value: value.name or ""):
        array, value = analysis.tensors[old].value, emitter.values[old.name]
        if array is not None and not all(derived.issuperset(n.outputs) for n in old.consumers()):
            constant = emitter.initializer(array.copy())
            for use in list(value.uses()):
                use.node.replace_input_with(use.idx, constant)
    drop_unused(model)
    return model


PASS = Pass("pin-axes", plan)
