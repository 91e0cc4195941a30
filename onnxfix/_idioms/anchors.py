"""The anchors of a query detector: for each cell of each level, the logits of its centre.

A logit grows without bound near 0 and 1, so sources blank the cells within a margin of the edge,
both in the anchors and in a mask beside them.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfix._passes.sizes.formulas.constant import Constant, Fit, family
from onnxfix._rewrite.edits import Guard
from onnxfix._rewrite.expr import Expr, arange, call, cast, const, reshape, scalar, sizes
from onnxfix._shapes.analysis import Shape, ShapeAnalysis
from onnxfix._shapes.guesses import Choices
from onnxfix._sizes.algebra import Size

CODE = "anchor-margin"
USUAL = 0.01
BLANK = 1e4  # a logit beyond this stands for infinity
Level = tuple[Size, Size]  # its height and width


@dataclass(frozen=True)
class Anchors:
    """A constant of anchors, at the node that takes it."""

    node: ir.Node
    levels: list[Level]
    blank: np.ndarray  # whether each cell is blanked


@family
def anchors(constant: Constant) -> Fit | None:
    """Return the formula of the anchors, or of their mask."""
    analysis, array, dims = constant.analysis, constant.array, constant.dims
    if constant.is_part or not (levels := _levels(analysis, dims)):
        return None
    rows = array.reshape(-1, array.shape[-1])
    found = next((a for a in _all_anchors(analysis) if a.levels == levels), None)
    if found is None:
        return None
    columns = _columns(rows, levels, found.blank)
    kept, blanked = rows[~found.blank], rows[found.blank]
    is_mask = len(blanked) and (kept == kept[0]).all() and (kept[0] != blanked[0]).any()
    if not (columns or is_mask) or not (blanked == blanked[:1]).all():
        return None
    margin, guards = _margin(constant.choices, found)
    expr = const(kept[0]) if is_mask else cast(_logits(levels, columns), np.float32, array.dtype)
    if len(blanked) and array.dtype.kind == "b":
        expr = call("Xor", _inside(levels, margin), const(blanked[0]))
    elif len(blanked):
        expr = call("Where", _inside(levels, margin), expr, const(blanked[0]))
    return Fit(reshape(expr, (dim.size for dim in dims)), ["anchors"], guards)


def _levels(analysis: ShapeAnalysis, dims: Shape) -> list[Level]:
    """The maps that `[1, cells, columns]` lists."""
    if len(dims) < 2 or any(dim.size != 1 for dim in dims[:-2]) or not dims[-1].static:
        return []
    cells = analysis.solver.structured(dims[-2])
    maps = [analysis.solver.structured(part).factors for part in cells.parts or (cells,)]
    return [(m[0].size, m[1].size) for m in maps] if all(len(m) == 2 for m in maps) else []


def _all_anchors(analysis: ShapeAnalysis) -> Iterator[Anchors]:
    for node, index in analysis.constants:
        stored = analysis.operand(node, index).stored
        if stored is None or not stored.dtype.is_floating_point() or stored.shape[-1] not in (2, 4):
            continue
        if levels := _levels(analysis, analysis.used_shape(node, index) or ()):
            rows = np.asarray(stored.numpy()).reshape(-1, stored.shape.numpy()[-1])
            blank = (np.abs(rows) > BLANK).all(axis=1)
            gaps = _gaps(levels)
            is_margin = not blank.all() and gaps[blank].max(initial=0) < gaps[~blank].min()
            if is_margin and _columns(rows, levels, blank):
                yield Anchors(node, levels, blank)


def _centres(level: Level) -> np.ndarray:
    counts = [size.traced for size in level]
    return (np.indices(counts).reshape(2, -1).T + 0.5) / counts


def _gaps(levels: list[Level]) -> np.ndarray:
    """How far each centre is from the nearest edge."""
    centres = np.concatenate(list(map(_centres, levels)))
    return np.minimum(centres, 1 - centres).min(axis=1)


def _columns(rows: np.ndarray, levels: list[Level], blank: np.ndarray) -> list[np.ndarray]:
    """For each level, the shares of y, of x and of a number in each column, if that fits."""
    if rows.dtype.kind != "f":
        return []
    slack, found, start = max(1e-5, 4 * float(np.finfo(rows.dtype).eps)), [], 0
    for centres in map(_centres, levels):
        own = slice(start, start := start + len(centres))
        shares = (1 + np.tanh(rows[own][~blank[own]].astype(np.float64) / 2)) / 2
        centres = centres[~blank[own]]
        follows = (np.abs(shares[:, None] - centres[..., None]) < slack).all(axis=0)
        steady = np.ptp(shares, axis=0) == 0
        if (follows.sum(axis=1) != 1).any() or (follows.sum(axis=0) + steady != 1).any():
            return []
        found.append(np.array([*follows, shares[0] * steady], np.float32))
    return found


def _margin(choices: Choices, anchors: Anchors) -> tuple[float, list[Guard]]:
    gaps = _gaps(anchors.levels)
    if not anchors.blank.any():
        message = f"no anchor is blanked, as those within {USUAL} of the edge are on larger maps"
        likely = "limit" if gaps.min() > USUAL else "none"
        choice = choices.ask(CODE, anchors.node, message, ["limit", "none"], default=likely)
        largest = [size for size in anchors.levels[0] if size.symbols and choice == "limit"]
        return 0, [Guard.at_most(size, round(0.5 / USUAL) - 1) for size in largest]
    low, high = gaps[anchors.blank].max(), gaps[~anchors.blank].min()
    fitting = (m for m in (low, USUAL, high * 0.99) if low <= m < high)
    options = list(dict.fromkeys(f"{margin:.4g}" for margin in fitting))
    message = f"anchors within {low:.3g} of the edge are blanked, and those from {high:.3g} are not"
    default = str(USUAL) if str(USUAL) in options else None
    return float(choices.ask(CODE, anchors.node, message, options, default=default)), []


def _shares(level: Level) -> list[Expr]:
    """y and x of the centres, as `[height, 1, 1]` and `[1, width, 1]`."""
    half = const(0.5, np.float32)
    cells = (cast(arange(n, axis, 3), np.int64, np.float32) for axis, n in enumerate(level))
    pairs = zip(cells, level, strict=True)
    return [call("Div", call("Add", cell, half), scalar(n, np.float32)) for cell, n in pairs]


def _logits(levels: list[Level], columns: list[np.ndarray]) -> Expr:
    maps = []
    for level, (of_y, of_x, number) in zip(levels, columns, strict=True):
        y, x = _shares(level)
        total = call("Sum", call("Mul", y, const(of_y)), call("Mul", x, const(of_x)), const(number))
        maps.append(reshape(total, [-1, len(number)]))
    shares = call("Concat", *maps, axis=0)
    return call("Log", call("Div", shares, call("Sub", const(1, np.float32), shares)))


def _inside(levels: list[Level], margin: float) -> Expr:
    low, high = const(margin, np.float32), const(1 - margin, np.float32)
    maps = []
    for y, x in map(_shares, levels):
        tests = [call(*t) for s in (y, x) for t in (("Greater", s, low), ("Less", s, high))]
        both = functools.reduce(lambda a, b: call("And", a, b), tests)
        maps.append(call("Reshape", both, sizes([-1, 1])))
    return call("Concat", *maps, axis=0)
