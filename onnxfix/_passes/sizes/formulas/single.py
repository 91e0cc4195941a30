"""Rebuild a constant at any size, from the values that it has in one export.

The families of formulas are tried first. What follows none of them was learned, and is cut to the
length or resized to the feature map.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

import numpy as np

from onnxfix._passes.sizes import position_table
from onnxfix._passes.sizes.formulas import position_grid, sinusoids
from onnxfix._passes.sizes.formulas.constant import (
    FAMILIES,
    Constant,
    Fit,
    NoFormulaError,
    is_uniform,
)
from onnxfix._rewrite.edits import Guard
from onnxfix._rewrite.expr import Expr, call, const, ref, sizes
from onnxfix._shapes.indices import caches
from onnxfix._sizes.algebra import Kind, Size
from onnxfix._sizes.dims import Dim

PRODUCTS = ("MatMul", "Gemm", "Einsum")


def shrunk(constant: Constant) -> Constant:
    """Return the constant with size 1 along each uniform axis that its consumer broadcasts."""
    analysis, node, index = constant.analysis, constant.node, constant.index
    array, dims = constant.array, list(constant.dims)
    for lane in analysis.lanes[node]:
        axis = lane.inputs.get(index)
        if axis is None or index not in lane.broadcasts or dims[axis].static:
            continue
        is_computed = any(analysis.operand(node, other).stored is None for other in lane.inputs)
        if is_computed and is_uniform(array, axis):
            array, dims[axis] = array.take([0], axis), Dim.of(1)
    return replace(constant, array=array, dims=tuple(dims))


def rebuild(constant: Constant) -> Fit:
    if constant.array.dtype.kind in "OSU":
        raise NoFormulaError("it holds text")
    if all(dim.static for dim in constant.dims):
        return Fit(const(constant.array))
    if constant.varies_by_sample and not (constant.indexed or constant.array.dtype.kind in "iu"):
        raise NoFormulaError("it differs from sample to sample")
    for family in (*FAMILIES, _learned_grid, _table_within_a_product):
        if (fit := family(constant)) is not None:
            return fit
    for axis, dim in enumerate(constant.dims):
        if dim.parts and any(part.factors or part.static for part in dim.parts):
            try:
                return _by_parts(constant, axis)
            except NoFormulaError:
                if any(part.factors for part in dim.parts):
                    raise
    return _table(constant)


def _by_parts(constant: Constant, axis: int) -> Fit:
    dims = constant.dims
    parts = [constant.analysis.solver.structured(part) for part in dims[axis].parts]
    pieces = np.split(
        constant.array, list(itertools.accumulate(p.traced for p in parts))[:-1], axis
    )
    has_unit = any(leaf.traced == 1 and not leaf.static for part in parts for leaf in part.leaves())
    if has_unit and not all(is_uniform(piece, axis) for piece in pieces):
        raise NoFormulaError("one of its parts was traced at size 1, where a grid does not show")
    fits = [
        rebuild(
            replace(
                constant, array=piece, dims=(*dims[:axis], part, *dims[axis + 1 :]), is_part=True
            )
        )
        for piece, part in zip(pieces, parts, strict=True)
    ]
    return Fit.joined(fits, axis)


def _learned_grid(constant: Constant) -> Fit | None:
    """With one free axis it may as well be a table by position, unless its rows are repeated."""
    grid, axes, node, choices = constant.grid, constant.axes, constant.node, constant.choices
    if constant.is_checked or constant.varies_by_sample or any(d.parts for d in constant.leaves):
        return None
    is_added = node.op_type in ("Add", "Sum", "Concat") and grid.dtype.kind == "f"
    is_added |= constant.scale is not None and grid.dtype.kind in "iu"
    has_only_channels = sum(count > 1 for count in grid.shape) <= 3
    is_stated = choices.answer(position_grid.CODE, node, position_grid.TOPIC)
    is_enlarged = any(position_grid.has_copies(grid, axis) for axis in axes)
    is_meant = len(axes) == 2 or is_stated or is_enlarged
    if not (is_added and has_only_channels and is_meant) or len(np.unique(grid)) < 3:
        return None
    if not position_grid.spans_a_map(constant.analysis, axes, rank=2 if len(axes) == 1 else 3):
        return None
    how = position_grid.INTERPOLATIONS[position_grid.ask(choices, node, axes)]
    if choices.is_open(node, position_grid.TOPIC):
        raise NoFormulaError("it is a learned grid")
    return constant.from_grid(Fit(position_grid.resized(grid, axes, how), ["a learned grid"]))


def _table_within_a_product(constant: Constant) -> Fit | None:
    """A table by position that is repeated along a merged axis, as in `[batch*heads, seq, 8]`."""
    is_merged = [len(factors) > 1 for factors in constant.factors for _ in factors]
    if not any(is_merged) or any(is_merged[axis] for axis in constant.axes):
        return None
    if any(dim.parts for dim in constant.dims):
        return None
    pairs = zip(constant.leaves, constant.grid.shape, strict=True)
    dims = tuple(leaf if count > 1 else Dim.of(1) for leaf, count in pairs)
    return constant.from_grid(_table(replace(constant, array=constant.grid, dims=dims)))


def _table(constant: Constant) -> Fit:
    """A table by position: a shorter input uses its first rows."""
    analysis, array, dims, node = constant.analysis, constant.array, constant.dims, constant.node
    axes = {a: d.size for a, d in enumerate(dims) if not d.static and not is_uniform(array, a)}
    first, size = next(iter(axes.items()))
    if any(map(analysis.reading.holds_batch, axes.values())):
        raise NoFormulaError("it differs from sample to sample")
    half = position_table.centred_on(analysis, size)
    if half and len(axes) == 1 and not constant.is_part:
        return _middle_rows(constant, first, half)
    by_position = constant.is_checked or _is_sequence(constant, dims[first])
    if len(set(axes.values())) > 1 or not by_position:
        raise NoFormulaError("it follows no known formula and is no table by sequence position")
    rows = np.moveaxis(array, first, 0).reshape(size.traced, -1)
    mirrored = np.array_equal(rows, rows[::-1]) or sinusoids.spans_periods(array, axes)
    if len(axes) == 1 and (mirrored or len(np.unique(rows, axis=0)) < min(3, size.traced)):
        raise NoFormulaError("its pattern depends on the length")
    stored = analysis.operand(node, constant.index).stored
    as_stored = stored is not None and array.shape == stored.shape
    expr: Expr = ref(node.inputs[constant.index]) if as_stored else const(array)
    cut = [axis for axis, dim in enumerate(dims) if not dim.static]
    counts = [axes.get(axis, Size.of(1)) for axis in cut]
    likely = _likely_counts_from_the_start(constant, axes)
    last = position_table.takes_last_rows(constant.choices, node, constant.index, size, likely)
    starts = [count.traced - count if last else 0 for count in counts]
    ends = [start + count for start, count in zip(starts, counts, strict=True)]
    expr = call("Slice", expr, sizes(starts), sizes(ends), sizes(cut))
    expr = call("Expand", expr, sizes(dim.size for dim in dims))
    return Fit(expr, ["a table by position"], [Guard.at_most(size, size.traced)])


def _likely_counts_from_the_start(constant: Constant, axes: dict[int, Size]) -> bool:
    """Tables of relative positions, which are multiplied into the scores, often count down.

    A single number for each position is more often a layer's bias, and one axis of a grid over an
    image is as likely resized.
    """
    array, kind = constant.array, constant.node.op_type
    if len(axes) == 1 and (kind in PRODUCTS or array.size == array.shape[min(axes)]):
        return False
    is_grid = sum(count > 1 for count in array.shape) > 2 and kind == "Add"
    return not (is_grid and position_grid.spans_a_map(constant.analysis, axes, rank=4))


def _middle_rows(constant: Constant, axis: int, half: Size) -> Fit:
    """A table by distance, with the distance 0 in its middle."""
    array = constant.array
    for other, dim in enumerate(constant.dims):
        array = array if other == axis or dim.static else array.take([0], other)
    expr = position_table.rows_around(const(array), axis, half.traced - 1, array.shape[axis], half)
    is_window = not array.take([0, -1], axis).any()  # with zeros at all further distances
    guards = [] if is_window else [Guard.at_most(half, half.traced)]
    expr = call("Expand", expr, sizes(dim.size for dim in constant.dims))
    return Fit(expr, ["a table by distance"], guards)


def _is_sequence(constant: Constant, dim: Dim) -> bool:
    """Return whether positions along `dim` count from the start of an input's only free length."""
    analysis, size = constant.analysis, dim.size
    if constant.is_part or dim.factors or [s.kind for s in size.symbols] != [Kind.FREE]:
        return False
    if any(size.symbols[0] in new.atoms for _, new in caches(analysis)):
        return False  # they start where the cache ends
    if any(size == 2 * half - 1 for half in analysis.candidates((size.traced + 1) // 2)):
        return False  # they count outward from the middle
    for shape in filter(None, analysis.reading.inputs.values()):
        lengths = {
            s for d in shape if not analysis.reading.holds_batch(d.size) for s in d.size.symbols
        }
        if size.symbols[0] in lengths and len(lengths) > 1:
            return False
    return True
