"""Keep what a Resize of opset 10 computes, in the form that it has from opset 11 on.

It takes the nearest pixel by rounding down along an axis that grows, and up along one that shrinks.
A later Resize rounds one way along all axes, so `scales=[1, 1, 2, 0.6]` needs two, and so do
scales that are computed.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxfix._graphs import key
from onnxfix._rewrite.emit import Emitter
from onnxfix._rewrite.expr import Expr, call, const, ref

# The defaults changed with opset 11, which older converters overlook.
DEFAULTS = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
ROUNDING_UP = {"nearest_mode": "ceil"}
SCALES = 2  # the operand, in the later form


def later_form(node: ir.Node, scales: ir.Value | None) -> tuple[dict[str, str], dict[int, Expr]]:
    """Return the attributes and the operands to set. For an Upsample, `scales` is None."""
    attributes = {name: text for name, text in DEFAULTS.items() if name not in node.attributes}
    if scales is None or node.attributes.get_string("mode", "nearest") != "nearest":
        return attributes, {}
    up: Expr
    down: Expr
    if (stored := ir.convenience.get_const_tensor(scales)) is None:
        up, down = (call(part, ref(scales), const(1, np.float32)) for part in ("Max", "Min"))
    elif (factors := stored.numpy()).min(initial=1) >= 1:
        return attributes, {}
    elif factors.max() <= 1:
        return attributes | ROUNDING_UP, {}
    else:
        up, down = (const(part(factors, 1), np.float32) for part in (np.maximum, np.minimum))
    larger = call("Resize", ref(node.inputs[0]), const([], np.float32), up, **DEFAULTS)
    return attributes | ROUNDING_UP, {0: larger, SCALES: down}


def keep_meaning(original: ir.Model, model: ir.Model) -> None:
    """Change each Resize of `model`, which ONNX's converter has taken past opset 10."""
    emitter = Emitter(model)
    resizes = {key(node) for node in original.graph.all_nodes() if node.op_type == "Resize"}
    for node in [n for n in model.graph.all_nodes() if (n.domain, n.op_type) == ("", "Resize")]:
        attributes, operands = later_form(
            node, node.inputs[SCALES] if key(node) in resizes else None
        )
        assert node.graph is not None
        emitter.move_to(node.graph, node)
        for index, operand in operands.items():
            node.replace_input_with(index, emitter.emit(operand))
        for name, text in attributes.items():
            node.attributes[name] = ir.AttrString(name, text)
