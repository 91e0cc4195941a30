"""Run an expression by itself, to see whether it gives a stored constant."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxfix._graphs import all_values
from onnxfix._rewrite.emit import Emitter
from onnxfix._rewrite.expr import Call, Expr, Ref, SizeVector, call, const
from onnxfix._sizes.algebra import Size
from onnxfix._sizes.fitting import At
from onnxfix._verify.runtime import RunError, Runtime


def evaluate(runtime: Runtime, model: ir.Model, expr: Expr, at: At) -> np.ndarray | None:
    """The value at these sizes. The expression may refer to the constants of `model`."""
    graph = ir.Graph([], [], nodes=[], opset_imports={"": 18}, name="expression")
    alone = ir.Model(graph, ir_version=8)
    try:
        graph.outputs.append(Emitter(alone).emit(call("Identity", _closed(model, expr, at))))
        (result,) = runtime.run(ir.serde.serialize_model(alone).SerializeToString(), [{}])
    except RunError:
        return None
    return None if isinstance(result, RunError) else np.asarray(result[0])


def _closed(model: ir.Model, expr: Expr, at: At) -> Expr:
    if isinstance(expr, Call):
        return replace(expr, args=tuple(_closed(model, arg, at) for arg in expr.args))
    if isinstance(expr, SizeVector):
        return replace(expr, items=tuple(Size.of(size.evaluate(at)) for size in expr.items))
    if isinstance(expr, Ref):
        value = next(value for value in all_values(model) if value.name == expr.name)
        tensor = ir.convenience.get_const_tensor(value)
        if tensor is None:
            raise RunError(f"{expr.name!r} is computed, and not stored")
        return const(tensor.numpy())
    return expr
