"""A stored grid or a pooled cell that is resized to fit the input, by scales frozen at export.

Resize(positions[1,C,4,4], scales=[1,1,1.775,1.775])  ->  scales = (height//2 + 0.1) / 4, ...
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfix._graphs import label
from onnxfix._passes.base import Context, Pass
from onnxfix._passes.sizes.formulas import lines
from onnxfix._results import listed
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.expr import call, cast, const, sizes
from onnxfix._shapes.analysis import Origin
from onnxfix._shapes.guesses import Choices
from onnxfix._shapes.site import Site
from onnxfix._sizes.algebra import Size

CODE = "frozen-scale"
SLACK = 1e-3  # of a cell; a scale in single precision is this close to the ratio that it stood for


@dataclass(frozen=True)
class FrozenScales:
    """The scales of a Resize whose lengths are left to its consumers."""

    scales: np.ndarray
    is_stored_grid: bool = True


def recognise(op: Site) -> bool:
    if op.node.op_type != "Resize" or op.opset < 11 or not op.has(2) or op.attr("axes"):
        return False
    scales = op.tensor(2).value
    if scales is None or not scales.size:
        return False
    if op.origin is not Origin.CONSTANT:
        return _recognise_pooled(op, scales)
    if _is_round(scales):  # which may well be meant, with something else that grows
        cut = any(user.op_type in ("Tile", "Slice") for user in op.node.successors())
        if cut or not _is_learned(op, scales):
            return False
        if "fixed" in (op.choices.assumed.get(name) for name in (label(op.node), CODE)):
            return _ask(op.choices, op.node) != "fixed"
    counts = [int(np.float32(d.traced) * s) for d, s in zip(op.weights(0), scales, strict=True)]
    op.note(FrozenScales(scales))
    op.output(n if s == 1 else op.maybe_baked(n) for n, s in zip(counts, scales, strict=True))
    return True


def _recognise_pooled(op: Site, scales: np.ndarray) -> bool:
    """A map of one cell is spread over as many as its consumers need, as after a global pool."""
    shape, scaled = op.shape(0), np.flatnonzero(scales != 1).tolist()
    is_stored = op.tensor(2).origin is Origin.CONSTANT and len(scales) == len(shape)
    if not (is_stored and scaled and all(shape[axis].size == 1 for axis in scaled)):
        return False
    axes = op.along(0, skip=scaled)
    for axis in scaled:
        axes[axis] = op.maybe_baked(int(scales[axis]))
    op.note(FrozenScales(scales, is_stored_grid=False))
    op.output(axes)
    return True


def _is_round(scales: np.ndarray) -> bool:
    return not np.any(scales % 1 * (1 / scales % 1))


def _ask(choices: Choices, node: ir.Node) -> str:
    message = "a stored grid is resized by a round factor, to the size of an input"
    return choices.ask(CODE, node, message, ["follows", "fixed"], default="follows")


def _is_learned(op: Site, scales: np.ndarray) -> bool:
    if (stored := op.tensor(0).stored) is None:
        return False
    array = np.asarray(stored.numpy())
    axes = {a: Size.of(n) for a, n in enumerate(array.shape) if scales[a] != 1 and n > 1}
    return bool(axes) and lines.fit_line(array, axes) is None


def plan(context: Context) -> Rewrite:
    rewrite, analysis = Rewrite(), context.analysis
    for node, fact in analysis.facts(FrozenScales).items():
        lengths = analysis.sizes(node.outputs[0]) or ()
        if all(n.number is not None for n, s in zip(lengths, fact.scales, strict=True) if s != 1):
            continue
        if fact.is_stored_grid and _is_round(fact.scales):
            _ask(context.choices, node)
        rewrite.explained.add((node, 2))
        counts = np.array([dim.traced for dim in analysis.used_shape(node, 0) or ()])
        # Models add a little to the length, so that rounding down cannot lose a cell.
        spare = np.round(fact.scales * counts - [length.traced for length in lengths], 3)
        if np.any(spare > SLACK):
            reach = cast(sizes(lengths), np.int64, np.float64)
            reach = call("Add", reach, const(np.where(spare > SLACK, spare, 0)))
            scales = call("Div", reach, const(counts, np.float64))
            rewrite.edit(node).operands[2] = cast(scales, np.float64, np.float32)
        else:
            unused = const([], np.float32) if analysis.model.opset_imports[""] < 13 else None
            rewrite.edit(node).operands |= {2: unused, 3: sizes(lengths)}
        before = listed(f"{scale:.4g}" for scale in fact.scales)
        rewrite.found(CODE, node, "the scales hold the traced size", before, listed(lengths))
    return rewrite


PASS = Pass(CODE, plan, recognise=recognise)
