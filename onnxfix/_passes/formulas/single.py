"""Rebuild a constant at any size, from the values that it has in one export."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from onnxfix._findings import Choices
from onnxfix._passes import position_table, relative_shift
from onnxfix._passes.formulas import (
    anchors,
    envelopes,
    lines,
    position_grid,
    rotary,
    waves,
    window_masks,
)
from onnxfix._rewrite.edits import Guard
from onnxfix._rewrite.expr import (
    Expr,
    call,
    const,
    ref,
    reshape,
    sizes,
)
from onnxfix._shapes.analysis import Shape, ShapeAnalysis
from onnxfix._shapes.indices import caches, strides
from onnxfix._shapes.ops.rolling import shifts
from onnxfix._shapes.roles import overlap_add_behind
from onnxfix._sizes.algebra import Kind, Size, product
from onnxfix._sizes.dims import Dim

PRODUCTS = ("MatMul", "Gemm", "Einsum")


class NoFormulaError(Exception):
    """The constant cannot be rebuilt at other sizes."""


@dataclass
class Use:
    """One use of a constant, and what rebuilding it turned out to need."""

    analysis: ShapeAnalysis
    choices: Choices
    node: ir.Node
    index: int
    indexed: list[Dim]  # the axes that its values end up indexing
    kinds: dict[str, None] = field(default_factory=dict)
    guards: list[Guard] = field(default_factory=list)
    ramps: list[Size] = field(default_factory=list)
    whole: bool = True  # False for one part of a concatenated axis
    checked: bool = False  # whether other exports will refute a wrong reading

    def is_batch(self, size: Size) -> bool:
        return self.analysis.reading.holds_batch(size)


def is_uniform(array: np.ndarray, axis: int) -> bool:
    if not array.shape[axis]:
        return False
    first = array.take([0], axis)
    return bool(((array == first) | ((array != array) & (first != first))).all())


def without_copies(array: np.ndarray) -> np.ndarray:
    """The array with a single entry along each axis that only repeats it."""
    for axis in range(array.ndim):
        if is_uniform(array, axis):
            array = array.take([0], axis)
    return array


def shrunk(use: Use, array: np.ndarray, dims: Shape) -> tuple[np.ndarray, Shape]:
    """Shrink each uniform axis that the consumer broadcasts against a computed operand."""
    kept = list(dims)
    for lane in use.analysis.lanes[use.node]:
        axis = lane.inputs.get(use.index)
        partners = (use.analysis.operand(use.node, index) for index in lane.inputs)
        if axis is None or use.index not in lane.broadcasts or dims[axis].static:
            continue
        if any(partner.stored is None for partner in partners) and is_uniform(array, axis):
            array, kept[axis] = array.take([0], axis), Dim.of(1)
    return array, tuple(kept)


def rebuild(use: Use, array: np.ndarray, dims: Shape) -> Expr:
    if array.dtype.kind in "OSU":
        raise NoFormulaError("it holds text")
    if all(dim.static for dim in dims):
        return const(array)
    if use.whole and (found := anchors.rebuild(use.analysis, use.choices, array, dims)):
        use.kinds["anchors"] = None
        use.guards += found[1]
        return found[0]
    if (expr := _grid(use, array, dims)) is not None:
        return expr
    for axis, dim in enumerate(dims):
        if dim.parts and any(part.factors or part.static for part in dim.parts):
            try:
                return _by_parts(use, array, dims, axis)
            except NoFormulaError:
                if any(part.factors for part in dim.parts):
                    raise
    return _table(use, array, dims)


def _by_parts(use: Use, array: np.ndarray, dims: Shape, axis: int) -> Expr:
    parts = [use.analysis.solver.structured(part) for part in dims[axis].parts]
    pieces = np.split(array, list(itertools.accumulate(p.traced for p in parts))[:-1], axis)
    varying = [not is_uniform(piece, axis) for piece in pieces]
    if any(varying) and any(
        leaf.traced == 1 and not leaf.static for part in parts for leaf in part.leaves()
    ):
        raise NoFormulaError("one of its parts was traced at size 1, where a grid does not show")
    exprs = [
        rebuild(replace(use, whole=False), piece, (*dims[:axis], part, *dims[axis + 1 :]))
        for piece, part in zip(pieces, parts, strict=True)
    ]
    return call("Concat", *exprs, axis=axis)


def _grid(use: Use, array: np.ndarray, dims: Shape) -> Expr | None:
    """Rebuild the constant with one axis for each factor, and then merge those again."""
    dims = tuple(Dim(d.size) if d.factors and _counts(array, a) else d for a, d in enumerate(dims))
    leaves = [leaf for dim in dims for leaf in dim.factors or (dim,)]
    grid = without_copies(array.reshape([leaf.traced for leaf in leaves]))
    axes = {a: leaf.size for a, leaf in enumerate(leaves) if not leaf.static and grid.shape[a] > 1}
    expr = _formula(use, grid, axes) if axes else const(grid)
    if expr is None and not any(leaf.parts for leaf in leaves):
        expr = _learned_grid(use, grid, axes)
    in_product = [bool(dim.factors) for dim in dims for _ in dim.factors or (dim,)]
    if expr is None and any(in_product) and not any(in_product[axis] for axis in axes):
        kept = [leaf if grid.shape[a] > 1 else Dim.of(1) for a, leaf in enumerate(leaves)]
        expr = None if any(dim.parts for dim in dims) else _table(use, grid, tuple(kept))
    if expr is None:
        return None
    if not axes:
        use.kinds["identical copies"] = None
    if grid.size == 1:
        return call("Expand", const(grid.reshape([1] * len(dims))), sizes(dim.size for dim in dims))
    if not axes or any(n == 1 != leaf.size for n, leaf in zip(grid.shape, leaves, strict=True)):
        expr = call("Expand", expr, sizes(leaf.size for leaf in leaves))
    return expr if len(leaves) == len(dims) else reshape(expr, (dim.size for dim in dims))


def _counts(array: np.ndarray, axis: int) -> bool:
    """Whether values rise evenly through an axis, whatever it was merged from."""
    if array.shape[axis] < 3 or is_uniform(array, axis):
        return False
    return lines.fit_line(array, {axis: Size.of(array.shape[axis])}) is not None


def _formula(use: Use, grid: np.ndarray, axes: dict[int, Size]) -> Expr | None:
    if any(map(use.is_batch, axes.values())) and not (use.indexed or grid.dtype.kind in "iu"):
        raise NoFormulaError("its rows differ")
    if use.indexed and len(axes) == 2 and lines.diagonals(grid, *axes) is not None:
        return None  # distances that index a learned table may be bucketed further out

    def stride(step: int) -> Size | None:
        found = (s for dim in use.indexed for s in strides(dim, product(axes.values())))
        return next((size for size in found if size.traced == step), None)

    def start(first: int) -> Size | None:
        pasts = [past for past, _ in caches(use.analysis)]
        kept = (0, 1, 2) if use.indexed else (0,)  # some tables keep their first rows for padding
        return next((past + k for k in kept for past in pasts if past.traced + k == first), None)

    def ask(axis: int, step: float, default: str | None) -> str:
        message = f"values rise by {step:.4g} along {axes[axis]}, which may depend on its size"
        options, topic = ["step", "span", "cells"], f"input{use.index}.{axes[axis].symbols[0].name}"
        return use.choices.ask(
            "ambiguous-step", use.node, message, options, default=default, topic=topic
        )

    scale = _quantized_by(use)
    if scale and (expr := lines.quantized_cells(grid, axes, scale)) is not None:
        # What follows was calibrated on these coordinates, and would clip larger ones.
        use.kinds["a quantized grid"] = None
        use.guards += [Guard.at_most(size, size.traced) for size in axes.values()]
    elif not scale and (expr := lines.line(grid, axes, stride, start, ask)) is not None:
        use.kinds["a range or grid"] = None
        use.ramps += axes.values()
    elif any(map(use.is_batch, axes.values())):
        raise NoFormulaError("its rows differ")
    elif (expr := lines.band(grid, axes)) is not None:
        use.kinds["a mask or bias by distance"] = None
    elif (found := envelopes.envelope(grid, axes, _hop(use))) is not None:
        expr, use.kinds["the envelope of an overlap-add"] = found[0], None
        use.guards.append(found[1])
    elif (expr := waves.wave(grid, axes, twins(use, grid))) is not None:
        use.kinds["a sinusoidal table"] = None
        if len(axes) == 2 and position_grid.spans_a_map(use.analysis, axes) and _by_share(use):
            expr = waves.wave(grid, axes, twins(use, grid), by_share=True)
    elif len(axes) == 1 and (expr := _rotary(use, grid, *axes.items())) is not None:
        use.kinds["rows of a sinusoidal table"] = None
    elif (masks := window_masks.mask(grid, axes, shifts(use.analysis))) is not None:
        expr, use.kinds["the mask of shifted windows"] = masks[0], None
        use.guards += masks[1]
    return expr


def _by_share(use: Use) -> bool:
    """Over a map, added waves mostly count cells. Rotary ones are as often scaled to the map."""
    message = "waves over a map may keep their step from cell to cell, or be stretched with it"
    default, topic = "step" if use.node.op_type == "Add" else None, f"input{use.index}"
    options = ["step", "cells"]
    choice = use.choices.ask(
        "ambiguous-step", use.node, message, options, default=default, topic=topic
    )
    return choice == "cells"


def _learned_grid(use: Use, grid: np.ndarray, axes: dict[int, Size]) -> Expr | None:
    """With one free axis it may as well be a table by position, so there the user must say so."""
    added = use.node.op_type in ("Add", "Sum", "Concat") and grid.dtype.kind == "f"
    added |= _quantized_by(use) is not None and grid.dtype.kind in "iu"
    has_only_channels = sum(count > 1 for count in grid.shape) <= 3
    meant = len(axes) == 2 or use.choices.answer(position_grid.CODE, use.node, position_grid.TOPIC)
    if use.checked or not (added and has_only_channels and meant):
        return None
    if not position_grid.spans_a_map(use.analysis, axes) or len(np.unique(grid)) < 3:
        return None
    how = position_grid.ask(use.choices, use.node, axes)
    if use.choices.is_open(use.node, position_grid.TOPIC):
        raise NoFormulaError("it is a learned grid")
    use.kinds["a learned grid"] = None
    return position_grid.resized(grid, axes, position_grid.INTERPOLATIONS[how])


def _quantized_by(use: Use) -> float | None:
    """The scale, if the constant is an operand that is quantized as a whole."""
    node, following = use.node, use.index + 1
    is_quantized = node.op_type == "DequantizeLinear" or node.op_type.startswith("QLinear")
    scale = use.analysis.operand(node, following).value if is_quantized else None
    return None if scale is None or scale.size != 1 else float(scale.item())


def _rotary(use: Use, grid: np.ndarray, along: tuple[int, Size]) -> Expr | None:
    axis, size = along
    firsts = [past for past, new in caches(use.analysis) if new == size] or [Size.of(0)]
    found = (rotary.rows(grid, twins(use, grid), first, size, axis) for first in firsts)
    return next(filter(None, found), None)


def _hop(use: Use) -> int | None:
    """The stride of the overlap-add whose result the constant scales, if it does."""
    scales = use.node.op_type in ("Div", "Mul")
    source = overlap_add_behind(use.node, 1 - use.index) if scales else None
    return None if source is None else source.attributes.get_ints("strides", [1])[-1]


def twins(use: Use, grid: np.ndarray) -> Iterator[np.ndarray]:
    """The other constants of the same shape, as a table of cosines has one of sines."""
    own = use.analysis.operand(use.node, use.index).stored
    others = {id(t): t for u in use.analysis.constants if (t := use.analysis.operand(*u).stored)}
    for other in others.values() if own is not None and own.size % grid.size == 0 else ():
        if other is not own and own is not None and other.shape == own.shape:
            array = without_copies(np.asarray(other.numpy()))
            if array.size == grid.size and array.dtype == grid.dtype:
                yield array.reshape(grid.shape)


def _table(use: Use, array: np.ndarray, dims: Shape) -> Expr:
    """A table by position: a shorter input uses its first rows."""
    varying = {a: d for a, d in enumerate(dims) if not d.static and not is_uniform(array, a)}
    axes = {axis: dim.size for axis, dim in varying.items()}
    size = next(iter(axes.values()))
    if any(map(use.is_batch, axes.values())):
        raise NoFormulaError("its rows differ")
    if len(axes) == 1 and use.whole and (half := relative_shift.centred_on(use.analysis, size)):
        return _middle_rows(use, array, dims, min(axes), half)
    by_position = use.checked or (use.whole and _is_sequence(use, varying[min(varying)]))
    if len(set(axes.values())) > 1 or not by_position:
        raise NoFormulaError("it follows no known formula and is no table by sequence position")
    rows = np.moveaxis(array, min(axes), 0).reshape(size.traced, -1)
    mirrored = np.array_equal(rows, rows[::-1]) or waves.spans_periods(array, axes)
    if len(axes) == 1 and (mirrored or len(np.unique(rows, axis=0)) < min(3, size.traced)):
        raise NoFormulaError("its pattern depends on the length")
    stored = use.analysis.operand(use.node, use.index).stored
    as_stored = stored is not None and array.shape == stored.shape
    expr: Expr = ref(use.node.inputs[use.index]) if as_stored else const(array)
    cut = [axis for axis, dim in enumerate(dims) if not dim.static]
    counts = [dims[axis].size if axis in axes else Size.of(1) for axis in cut]
    # Tables of relative positions, which are multiplied into the scores, often count down. A
    # single number for each position is more often a layer's bias.
    doubtful = len(axes) == 1 and (use.node.op_type in PRODUCTS or array.size == size.traced)
    # One axis of a grid over an image is as likely resized.
    is_grid = sum(count > 1 for count in array.shape) > 2 and use.node.op_type == "Add"
    doubtful |= is_grid and position_grid.spans_a_map(use.analysis, axes, rank=4)
    last = position_table.takes_last_rows(use.choices, use.node, use.index, size, not doubtful)
    starts = [count.traced - count if last else 0 for count in counts]
    ends = [start + count for start, count in zip(starts, counts, strict=True)]
    expr = call("Slice", expr, sizes(starts), sizes(ends), sizes(cut))
    use.kinds["a table by position"] = None
    use.guards.append(Guard.at_most(size, size.traced))
    return call("Expand", expr, sizes(dim.size for dim in dims))


def _middle_rows(use: Use, array: np.ndarray, dims: Shape, axis: int, half: Size) -> Expr:
    """A table by distance, with the distance 0 in its middle."""
    for other, dim in enumerate(dims):
        array = array if other == axis or dim.static else array.take([0], other)
    use.kinds["a table by distance"] = None
    expr = relative_shift.rows_around(const(array), axis, half.traced - 1, array.shape[axis], half)
    if array.take([0, -1], axis).any():  # else it is a window, with zeros at all further distances
        use.guards.append(Guard.at_most(half, half.traced))
    return call("Expand", expr, sizes(dim.size for dim in dims))


def _is_sequence(use: Use, dim: Dim) -> bool:
    """Whether positions along `dim` count from the start of an input's only free length."""
    size = dim.size
    if dim.factors or len(size.symbols) != 1 or size.symbols[0].kind is not Kind.FREE:
        return False
    if any(size.symbols[0] in new.atoms for _, new in caches(use.analysis)):
        return False  # they start where the cache ends
    if any(size == 2 * half - 1 for half in use.analysis.candidates((size.traced + 1) // 2)):
        return False  # they count outward from the middle
    for shape in use.analysis.reading.inputs.values():
        lengths = {s for d in shape or () if not use.is_batch(d.size) for s in d.size.symbols}
        if size.symbols[0] in lengths and len(lengths) > 1:
            return False
    return True
