"""A dilated convolution as TensorFlow writes it: SpaceToBatch, a plain convolution, BatchToSpace.

The first pads the map to a multiple of the dilation, and the last crops that off again. Both
amounts were frozen at export, often as 0. So the Pad gets what the multiple lacks, and the Slice
drops it.
"""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from onnxfix._shapes.analysis import How, Lane
from onnxfix._shapes.site import Site
from onnxfix._sizes.algebra import Kind, Size, ceil_div
from onnxfix._sizes.dims import Dim

REACH = 64  # nodes between the Pad and its crops


@dataclass(frozen=True)
class Overhang:
    """The fact that a Slice has to drop this much more, along each axis, than it did at export."""

    lengths: dict[int, Size]


def recognise(op: Site) -> bool:
    if op.node.op_type == "Pad" and not op.node.domain and op.present() == [0, 1]:
        return _pad(op)
    overhang = op.analysis.facts(Overhang).get(op.node)
    return overhang is not None and _crop(op, overhang)


def _pad(op: Site) -> bool:
    blocks, shape = _blocks(op.node.outputs[0]), op.shape(0)
    crops = _crops(op.node) if blocks and len(blocks) < len(shape) else []
    if not crops or not any(dim.size.has(Kind.FREE) for dim in shape[1 : 1 + len(blocks)]):
        return False
    stored, rank = op.entries(1), len(shape)
    required, added = list(stored), {}
    axes: list[Lane | Dim] = op.along(0, skip=range(1, 1 + len(blocks)))
    for axis, block in enumerate(blocks, 1):
        padded = shape[axis].size + stored[axis] + stored[axis + rank]
        axes[axis] = Dim(ceil_div(padded, block) * block)
        added[axis] = ceil_div(padded, block) * block - padded
        required[axis + rank] += added[axis]
    for crop in crops:
        op.analysis.note(crop, Overhang(added))
    op.operand(1, stored, required)
    op.output(axes)
    return True


def _crop(op: Site, overhang: Overhang) -> bool:
    starts, ends, cut = op.entries(1), op.entries(2), op.ints(3) or []
    if op.has(4) or cut != list(overhang.lengths):
        return False
    required = [end - overhang.lengths[axis] for axis, end in zip(cut, ends, strict=True)]
    axes = op.along(0, skip=cut)
    for axis, start, end in zip(cut, starts, required, strict=True):
        axes[axis] = Dim(end - start)
    op.across((op.shape(0)[axis] for axis in cut), How.CUT)
    op.operand(2, ends, required)
    op.output(axes)
    return True


def _users(value: ir.Value, op_type: str) -> list[ir.Node]:
    return [user for user, index in value.uses() if user.op_type == op_type and not index]


def _blocks(padded: ir.Value) -> list[int]:
    """Return the dilations, by which the padded map's own shape is divided for its Reshape."""
    views = _users(padded, "Reshape")
    if not any(_users(view.outputs[0], "Transpose") for view in views):
        return []
    cuts = (cut for shape in _users(padded, "Shape") for cut in _users(shape.outputs[0], "Slice"))
    divisors = (div.inputs[1] for cut in cuts for div in _users(cut.outputs[0], "Div"))
    tensors = (ir.convenience.get_const_tensor(value) for value in divisors if value is not None)
    return next((tensor.numpy().ravel().tolist() for tensor in tensors if tensor is not None), [])


def _crops(pad: ir.Node) -> list[ir.Node]:
    """Return the Slices that end a BatchToSpace, if every path from the Pad goes through one."""
    nodes, crops = [pad], list[ir.Node]()
    for node in nodes:
        if len(nodes) > REACH or node.outputs[0].is_graph_output():
            return []
        for user in (u for u in node.successors() if u.op_type != "Shape" and u not in nodes):
            before = node.inputs[0].producer() if node.inputs[0] else None
            kinds = before and before.op_type, node.op_type, user.op_type
            is_computed = len(user.inputs) > 2 and _is_computed(user.inputs[2])
            is_crop = kinds == ("Transpose", "Reshape", "Slice") and is_computed
            (crops if is_crop else nodes).append(user)
    return crops


def _is_computed(value: ir.Value | None) -> bool:
    return value is not None and ir.convenience.get_const_tensor(value) is None
