"""A learned embedding for each cell of a map, resized as `F.interpolate` would.

Add(x, positions[1,14*14,C])  ->  Add(x, Resize(positions, [height/16, width/16]))
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix._passes.sizes.formulas.lines import Axes
from onnxfix._rewrite.expr import Expr, arange, call, cast, const, reshape, scalar, sizes
from onnxfix._shapes.analysis import ShapeAnalysis
from onnxfix._shapes.guesses import Choices

CODE, TOPIC = "position-grid", "grid"
INTERPOLATIONS: dict[str, dict[str, Any]] = {
    "bicubic": {"mode": "cubic"},
    "bilinear": {"mode": "linear"},
    "bicubic-antialias": {
        "mode": "cubic",
        "antialias": 1,
        "cubic_coeff_a": -0.5,
        "exclude_outside": 1,
    },
    "bilinear-antialias": {"mode": "linear", "antialias": 1, "exclude_outside": 1},
    "nearest": {"mode": "nearest", "offset": 0.0},
    "nearest-exact": {"mode": "nearest", "offset": 0.5},
}


def spans_a_map(analysis: ShapeAnalysis, axes: Axes, rank: int = 3) -> bool:
    """Whether the axes are the free ones of an image, as opposed to pairs of positions."""
    batch = analysis.reading.batch
    own = sorted(symbol.key for size in axes.values() for symbol in size.symbols)
    for shape in analysis.reading.inputs.values():
        lengths = (dim.size for dim in shape or () if dim.size != batch)
        if len(shape or ()) >= rank and own == sorted(s.key for n in lengths for s in n.symbols):
            return 0 < len(own) == len(axes) <= 2
    return False


def ask(choices: Choices, node: ir.Node, axes: Axes) -> str:
    cells = " by ".join(str(size.traced) for size in axes.values())
    message = (
        f"a learned table fits a grid of {cells} cells only; if the source resizes it,"
        f" say how, as with --assume {CODE}=bicubic"
    )
    return choices.ask(CODE, node, message, list(INTERPOLATIONS), topic=TOPIC)


def resized(grid: np.ndarray, axes: Axes, attributes: Mapping[str, Any]) -> Expr:
    """`grid` with one or two of its axes resized to `axes`."""
    if attributes["mode"] == "nearest":
        return _nearest(grid, axes, attributes["offset"])
    order: Sequence[int] = [axis for axis in range(grid.ndim) if axis not in axes] + list(axes)
    planes = [1, -1, *[1] * (2 - len(axes))]
    maps = grid.transpose(order).reshape([*planes, *(grid.shape[axis] for axis in axes)])
    target, unused = sizes([*maps.shape[: len(planes)], *axes.values()]), const([], np.float32)
    expr: Expr = call("Resize", const(maps, np.float32), unused, unused, target, **attributes)
    if grid.dtype.kind != "f":  # quantized
        bounds = (
            const(n, np.float32) for n in (np.iinfo(grid.dtype).min, np.iinfo(grid.dtype).max)
        )
        expr = call("Clip", call("Round", expr), *bounds)
    expr = reshape(cast(expr, np.float32, grid.dtype), (axes.get(a, grid.shape[a]) for a in order))
    return call("Transpose", expr, perm=np.argsort(order).tolist())


def has_copies(grid: np.ndarray, axis: int) -> bool:
    """Whether the grid looks enlarged by `nearest` along an axis."""
    return any(_learned_rows(grid, axis, offset).shape != grid.shape for offset in (0, 0.5))


def _learned_rows(grid: np.ndarray, axis: int, offset: float) -> np.ndarray:
    """Return the grid without the copies that enlarging it by `nearest` has made along an axis."""
    rows = np.moveaxis(grid, axis, 0).reshape(length := grid.shape[axis], -1)
    is_new = np.append(True, (rows[1:] != rows[:-1]).any(axis=1))
    sources = (np.arange(length, dtype=np.float32) + offset) * np.float32(is_new.sum() / length)
    fits = np.array_equal(np.cumsum(is_new) - 1, sources.astype(np.int64))
    return grid.compress(is_new, axis) if fits else grid


def _nearest(grid: np.ndarray, axes: Axes, offset: float) -> Expr:
    """Resize divides where torch multiplies, and so picks another row now and then."""
    for axis in axes:
        grid = _learned_rows(grid, axis, offset)
    expr: Expr = const(grid)
    for axis, size in axes.items():
        step = call("Div", const(grid.shape[axis], np.float32), scalar(size, np.float32))
        at = call("Add", cast(arange(size), np.int64, np.float32), const(offset, np.float32))
        expr = call("Gather", expr, cast(call("Mul", at, step), np.float32, np.int64), axis=axis)
    return expr
