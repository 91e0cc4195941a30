"""The shifts between scores by distance and scores by key that pad the flattened rows.

x[T,2T-1] -> Pad to [T,2T]   -> flatten -> Pad T-1 behind  -> Reshape [T+1,2T-1] -> Slice [T,T]
x[T,T]    -> Pad to [T,2T-1] -> flatten -> Pad T in front  -> Reshape [T,2T]     -> Slice [T,2T-1]

`relative_shift` has the one that needs no second Pad.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfix._idioms.relative_positions.relative_shift import leads, relate, source_of
from onnxfix._shapes.analysis import Origin
from onnxfix._shapes.facts import ByDistance, Shifted, ZeroEnds
from onnxfix._shapes.site import Site
from onnxfix._sizes.algebra import Size
from onnxfix._sizes.dims import Dim

STEPS = (("Pad",), ("Reshape",), ("Pad",), ("Reshape",), ("Slice",))


@dataclass(frozen=True)
class Skew:
    """A Pad of a shift: what the second one adds, and the axes that the rows are then cut into."""

    before: Size
    after: Size
    axes: tuple[Size, Size]
    flat: bool = False  # whether this is the second Pad


def recognise(op: Site) -> bool:
    node, skews = op.node, op.analysis.facts(Skew)
    if node.op_type not in ("MatMul", "Pad", "Reshape") or not op.tensor(0).shape:
        return False
    earlier = source_of(node)
    if node.op_type == "MatMul":
        _free_table(op)
    elif node.op_type == "Reshape":
        return earlier in skews and skews[earlier].flat and _cut(op, skews[earlier])
    elif op.tensor(0).origin is Origin.CONSTANT:
        _keep_window(op)
    elif (first := source_of(earlier)) in skews and not skews[first].flat:
        skew = skews[first]
        return _pad(op, skew.before, skew.after, Skew(skew.before, skew.after, skew.axes, True))
    elif leads(node, STEPS[1:]) and len(op.shape(0)) > 1:
        return _start(op)
    return False


def _free_table(op: Site) -> None:
    """The product's rule would take a stored matrix for a layer's weights, which cannot grow."""
    if op.tensor(1).origin is not Origin.CONSTANT or not op.tensor(1).shape:
        return
    left, right = op.shape(0), op.shape(1)
    if min(len(left), len(right)) < 2:
        return
    if leads(op.node, STEPS) and right[-1].traced == 2 * left[-2].traced - 1:
        relate(op, left[-2], right[-1])
    elif left[-1].traced == 2 * left[-2].traced - 1 and _follows_a_shift(op, op.node):
        op.note(ByDistance())


def _keep_window(op: Site) -> None:
    """Where the export has not folded the padding of a table, the table itself cannot grow."""
    pads = [size.traced for size in op.entries(1, "pads")]
    before, after = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    value = op.tensor(2).value if op.has(2) else np.array(op.attr("value", 0))
    zeros = op.attr("mode", "constant") == "constant" and value is not None and not value.any()
    if not zeros or before != after or sum(pad > 0 for pad in before) != 1:
        return
    if any(node.op_type == "MatMul" and leads(node, STEPS) for node in op.analysis.model.graph):
        op.weights(0)
        op.note(ZeroEnds())


def _follows_a_shift(op: Site, node: ir.Node) -> bool:
    return source_of(source_of(source_of(node))) in op.analysis.facts(Skew)


def _start(op: Site) -> bool:
    queries, columns = op.shape(0)[-2:]
    count, none = queries.size, Size.of(0)
    if queries.static or count.traced < 2:
        return False
    if columns.traced == count.traced:
        added, skew, wanted = count - 1, Skew(count, none, (count, count * 2)), count
    else:
        skew = Skew(none, count - 1, (count + 1, count * 2 - 1))
        added, wanted = Size.of(1), count * 2 - 1
    if columns.traced != wanted.traced or not _pad(op, none, added, skew):
        return False
    op.equal(columns, wanted)
    op.note(Shifted(queries, Dim(count * 2 - 1)))
    return True


def _pad(op: Site, before: Size, after: Size, skew: Skew) -> bool:
    """Give a Pad these amounts along the last axis, if it has them at the traced size."""
    shape, stored = op.shape(0), op.entries(1, "pads")
    others = [Size.of(0)] * (len(shape) - 1)
    required = [*others, before, *others, after]
    if op.has(3) or [size.traced for size in stored] != [size.traced for size in required]:
        return False
    op.note(skew)
    op.operand(1, stored, required, attribute=("pads", 11))
    op.output([*shape[:-1], shape[-1].size + before + after])
    return True


def _cut(op: Site, skew: Skew) -> bool:
    required, stored = [*(dim.size for dim in op.shape(0)[:-1]), *skew.axes], op.entries(1)
    pairs = zip(stored, required, strict=False)
    if len(stored) != len(required) or any(s.traced not in (r.traced, -1, 0) for s, r in pairs):
        return False
    op.operand(1, stored, required)
    op.output([*op.shape(0)[:-1], *skew.axes])
    return True
