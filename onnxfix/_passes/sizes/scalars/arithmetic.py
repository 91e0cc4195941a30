"""Sizes that the exporter folded into a computation on shapes, and left the rest of it.

Sub(28, Shape(table)[0]), beside tokens of [N, 3+5*5, C]  ->  Sub(3 + h*w, Shape(table)[0])
Mod(99, 10), beside frames of [N, C, 99]                  ->  Mod(frames, 10)
Add(23, Shape(kept)[0]), to meet Concat(kept, loops[23])  ->  Add(nodes, Shape(kept)[0])

What follows takes its shape from the result, so this is settled during the analysis.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfix._families import VIEWS
from onnxfix._shapes import values
from onnxfix._shapes.analysis import Origin
from onnxfix._shapes.priors import LEAST_TELLING_SIZE, SMALL
from onnxfix._shapes.site import Site
from onnxfix._sizes.algebra import Kind, Size
from onnxfix._sizes.dims import Dim
from onnxfix._sizes.fitting import Series


@dataclass(frozen=True)
class FoldedSize:
    """The fact that an operand of a node stands for `size`."""

    size: Size
    index: int = 0


def add_to_a_count(op: Site) -> bool:
    """Leave it to the consumers what a number is that is added to a size which the data decides."""
    if op.node.op_type != "Add" or op.node.domain:
        return False
    for index in (0, 1):
        stored, count = op.tensor(index), op.tensor(1 - index).sizes
        if stored.origin is Origin.CONSTANT and _is_count(stored.value) and count is not None:
            (number,) = op.entries(index)
            if count.size == 1 and count.item().has(Kind.DATA) and number.traced > SMALL:
                added = op.maybe_baked(number.traced).size
                _give(op, count.item() + added, FoldedSize(added, index))
                return True
    return False


def whole_axis(op: Site) -> Dim | None:
    """Return the axis whose traced size is the first operand of a Sub or a Mod, if just one is."""
    if op.node.op_type not in ("Sub", "Mod") or op.node.domain or op.origin is Origin.DATA:
        return None
    first, second = op.tensor(0), op.tensor(1)
    if first.origin is not Origin.CONSTANT or not all(map(_is_count, (first.value, second.value))):
        return None
    (number,), (other,) = op.entries(0), op.entries(1)
    is_open = op.node.op_type == "Mod" if other.number else number.traced > other.traced
    if not is_open or number.traced < LEAST_TELLING_SIZE:
        return None
    found = {dim.size: dim for dim in _axes(op, number.traced, of_data=True) if _fits(op, dim.size)}
    if len(found) != 1:
        return None
    (whole,) = found.values()
    if op.node.op_type == "Mod":
        is_likely = not op.analysis.is_fixed(number.traced)
    else:  # what is left of a fixed length is padding, and what is left of an axis is cut from it
        is_likely = other.traced in (part.traced for part in whole.parts) and _only_cuts(op.node)
    return whole if is_likely or is_shown(op, whole.size) else None


def _only_cuts(node: ir.Node) -> bool:
    """Whether the result goes nowhere but into the bounds of a Slice or a Split."""
    users = list(node.successors())
    for user in users:
        if user.op_type in (*VIEWS, "Cast", "Concat", "Add", "Identity"):
            users += [later for later in user.successors() if later not in users]
        elif user.op_type not in ("Slice", "Split"):
            return False
    return bool(users)


def is_shown(op: Site, size: Size) -> bool:
    """Whether other exports show that the first operand follows `size`."""
    return op.analysis.others.moved(op.node, 0) and _fits(op, size)


def compute_with(op: Site, whole: Dim) -> None:
    """Give the node the result that it has with the size of `whole` as its first operand."""
    (other,) = op.entries(1)
    pieces = [part for part in whole.parts if part.traced == other.traced]
    if op.node.op_type == "Sub" and len(pieces) == 1 and other.has(Kind.MAYBE_BAKED):
        axes = (dim for dim in _axes(op, other.traced, of_data=False) if dim.size == other)
        op.equal(next(axes, Dim(other)), pieces[0])
    size = whole.size - other if op.node.op_type == "Sub" else whole.size % other
    _give(op, size, FoldedSize(whole.size))


def _give(op: Site, size: Size, fact: FoldedSize) -> None:
    shape = max(op.tensor(0).shape or (), op.tensor(1).shape or (), key=len)
    result = op.output(shape)
    result.origin = max(op.origin, Origin.SHAPES)
    values.set_sizes(result, np.full([1] * len(shape), op.solver.size(size), object))
    op.note(fact)


def _is_count(array: np.ndarray | None) -> bool:
    return array is not None and array.size == 1 and array.dtype.kind == "i" and array.item() > 0


def _axes(op: Site, traced: int, of_data: bool) -> list[Dim]:
    tensors = (t for t in op.analysis.tensors.values() if t.origin is Origin.DATA or not of_data)
    dims = (dim for t in tensors for dim in t.shape or () if dim.traced == traced)
    return [op.solver.resolve(dim) for dim in dims if not dim.static]


def _fits(op: Site, size: Size) -> bool:
    """Whether the size follows the inputs, and is the first operand in every other export too."""
    samples = op.analysis.others.constants(op.node, 0)
    is_known = size.has(Kind.FREE) and all(symbol.recorded for symbol in size.symbols)
    if not is_known or size.has(Kind.OPAQUE, Kind.DATA) or op.analysis.reading.holds_batch(size):
        return False
    series = Series([at for at, _ in samples], tuple(int(a.flat[0]) for _, a in samples))
    return series.is_given_by(size)
