"""Operands that list sizes.

Reshape(x, [1, 64, 8])  ->  Reshape(x, Concat(batch, height*width, [8]))
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxfix._analysis.sizes import Kind, Size
from onnxfix._analysis.trace import Operand, Trace
from onnxfix._findings import listed
from onnxfix._plan.expr import Expr, Repair, call, cast, const, scalar, sizes

SCALAR_OPERANDS = ("Range", "DFT", "OneHot")


def plan(trace: Trace) -> Repair:
    repair, size = Repair("sizes"), trace.solver.size
    for operand in trace.operands.values():
        wanted = [size(entry) for entry in operand.wanted]
        if operand.node.op_type == "Reshape":
            shape = trace.used_shape(operand.node, 0) or ()
            held = [size(entry) for entry in operand.held]
            intact = spells(held, wanted, [dim.size for dim in shape])
        else:
            intact = wanted == [size(entry) for entry in operand.held]
        if not intact:
            rewrite(repair, trace, operand, wanted)
    for node, (trips, bounds) in trace.noted("trips").items():
        if (count := size(trips.size)).number is None:
            repair.found("baked-size", node, "the number of trips is baked", count.traced, count)
            for owner, index in bounds:
                held_value = trace.operand(owner, index).value
                repair.edit(owner).operands[index] = shaped_like(count, held_value)
    for node, dims in trace.noted("random").items():
        if any((wanted := [size(dim.size) for dim in dims])[a].symbols for a in range(len(dims))):
            repair.found("baked-size", node, "the shape is baked", after=listed(wanted))
            random_like(repair, node, wanted)
    for node, parts in trace.noted("even-split").items():
        if len(set(wanted := [size(part.size) for part in parts])) > 1:
            message = "the parts were equal only at export"
            repair.found("baked-size", node, message, after=listed(wanted))
            repair.edit(node).operands[1] = sizes(wanted)
            repair.edit(node).attributes["num_outputs"] = None
            repair.opset = max(repair.opset, 13)
    return repair


def spells(held: Sequence[Size], wanted: Sequence[Size], source: Sequence[Size]) -> bool:
    """Whether a Reshape target, with its 0 and -1, gives the shape `wanted`."""
    return len(held) == len(wanted) and all(
        entry in (size, -1) or (entry == 0 and axis < len(source) and source[axis] == size)
        for axis, (entry, size) in enumerate(zip(held, wanted, strict=True))
    )


def rewrite(
    repair: Repair, trace: Trace, operand: Operand, wanted: Sequence[Size], report: bool = True
) -> None:
    node, index = operand.node, operand.index
    if report:
        code = "baked-reshape" if node.op_type == "Reshape" else "baked-size"
        held = listed(map(trace.solver.size, operand.held))
        repair.found(code, node, f"{node.op_type} holds the traced size", held, listed(wanted))
    if operand.attribute is not None:
        repair.opset = max(repair.opset, operand.attribute[1])
        repair.edit(node).attributes[operand.attribute[0]] = None
        repair.edit(node).operands[index] = sizes(wanted)
        return
    if node.op_type == "Reshape":  # -1 serves for one size that cannot be read anywhere
        unread = [any(not s.source and s.kind is not Kind.FREE for s in w.symbols) for w in wanted]
        wanted = [Size.of(-1) if hidden else w for w, hidden in zip(wanted, unread, strict=True)]
    value = trace.operand(node, index).value
    if node.op_type in SCALAR_OPERANDS:
        repair.edit(node).operands[index] = shaped_like(wanted[0], value)
    else:
        dtype = value.dtype if value is not None and node.op_type == "Slice" else np.int64
        repair.edit(node).operands[index] = cast(sizes(wanted), np.int64, dtype)


def shaped_like(size: Size, value: np.ndarray | None) -> Expr:
    """`size` with the type and rank of the one-element constant that it replaces."""
    if value is None:
        return scalar(size)
    expr = scalar(size, value.dtype)
    return call("Unsqueeze", expr, axes=list(range(value.ndim))) if value.ndim else expr


def random_like(repair: Repair, node: ir.Node, shape: Sequence[Size]) -> None:
    """RandomNormal holds its shape in an attribute. RandomNormalLike takes it from a tensor."""
    edit = repair.edit(node)
    edit.op_type = f"{node.op_type}Like"
    edit.attributes["shape"] = None
    edit.operands[0] = call("Expand", const(0, np.float32), sizes(shape))
