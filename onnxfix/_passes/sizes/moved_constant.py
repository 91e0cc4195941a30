"""A constant that keeps its shape among the exports, and not its values.

Div(x, 12.0), Div(x, 17.0) and Div(x, 19.0), at those lengths  ->  Div(x, Cast(seq))
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfix._passes.base import Context, Pass
from onnxfix._passes.sizes.formulas import reals, sinusoids
from onnxfix._results import listed
from onnxfix._rewrite.edits import Guard, Rewrite
from onnxfix._rewrite.expr import Expr, call, const, ref, reshape, scalar
from onnxfix._shapes import from_exports
from onnxfix._shapes.analysis import Origin, ShapeAnalysis
from onnxfix._shapes.facts import FullLengths, TripCount
from onnxfix._sizes.algebra import Kind, Size
from onnxfix._sizes.fitting import At, Clues, Series, formulas
from onnxfix._sizes.limits import holds, sizes_to_try

CODE = "moved-constant"
MOST_ENTRIES = 16  # of a constant that is fitted entry by entry
Formula = tuple[Expr, str]


@dataclass(frozen=True)
class Moved:
    """Operand `index` of `node` in each export, stacked along a first axis."""

    node: ir.Node
    index: int
    points: Sequence[At]
    arrays: np.ndarray


def plan(context: Context) -> Rewrite:
    rewrite, analysis = Rewrite(), context.analysis
    found = list(_moved(analysis, context.earlier)) if analysis.others else []
    for moved in found:
        node, shown = moved.node, " and ".join(dict.fromkeys(map(_show, moved.arrays)))
        shown = (
            f"it is {shown}" if moved.arrays[0].size <= 4 else f"it is {shown} with other values"
        )
        message = f"a constant of this {node.op_type} differs between the exports: {shown}"
        if (formula := _formula(analysis, moved) or _rotation(analysis, moved, found)) is None:
            advice = (
                "keep the axes that it follows at one size, or check that the weights are the same"
            )
            context.choices.refuse(CODE, node, f"{message}, which fits no formula", advice)
            continue
        rewrite.edit(node).operands[moved.index] = formula[0]
        rewrite.found(CODE, node, f"{message}, which follows the sizes", after=formula[1])
    if analysis.others:
        for node in context.nodes("Gemm"):
            _rescale(analysis, rewrite, node)
    for condition in from_exports.limits(analysis):
        grids = ({symbol: sizes_to_try(symbol)} for symbol in condition.gap.symbols)
        if not all(holds([condition], grid).all() for grid in grids):
            left, right = condition.left, condition.right
            rewrite.guards.append(Guard(left, right, condition.equal, str(condition)))
    return rewrite


def _rescale(analysis: ShapeAnalysis, rewrite: Rewrite, node: ir.Node) -> None:
    """Optimisers fold a factor into the attribute `alpha`, which takes no formula."""
    found = [({}, node.attributes.get_float("alpha")), *analysis.others.attributes(node, "alpha")]
    alphas = np.array([1 if alpha is None else alpha for _, alpha in found], np.float32)
    points = [at for at, _ in found]
    if np.ptp(alphas) and (term := reals.fit(alphas, points, analysis.sizes_seen())) is not None:
        edit, first = rewrite.edit(node), ref(node.inputs[0])
        edit.operands[0] = call("Mul", first, call("CastLike", term.expr, first))
        edit.attributes["alpha"] = None
        message = f"alpha was {', '.join(map(_show, alphas))} in the exports"
        rewrite.found(CODE, node, message, _show(alphas[0]), term.text)


def _moved(analysis: ShapeAnalysis, earlier: Sequence[Rewrite]) -> Iterator[Moved]:
    """Yield the constants that reach something which varies, and that no other pass rewrites."""
    taken = _rewritten_elsewhere(analysis, earlier)
    pending = [
        (node, index)
        for node in analysis.nodes
        if not _is_settled(analysis, node.outputs[0]) and not _is_replaced(analysis, node)
        for index in range(len(node.inputs))
        if (node, index) not in taken
    ]
    for node, index in pending:
        if (value := node.inputs[index]) is None or not _may_have_moved(analysis, node, index):
            continue
        source, is_stored = value.producer(), analysis.tensors[value].stored is not None
        if source is not None and not is_stored and _is_matched(analysis, source):
            operands = [(source, i) for i in range(len(source.inputs))]
            pending += [use for use in operands if use not in pending]
        elif analysis.others.moved(node, index) and (found := _stacked(analysis, node, index)):
            yield found


def _rewritten_elsewhere(
    analysis: ShapeAnalysis, earlier: Sequence[Rewrite]
) -> set[tuple[ir.Node, int]]:
    taken = {*analysis.operands, *(use for rewrite in earlier for use in rewrite.explained)}
    for loop in analysis.facts(TripCount).values():
        if _grows(analysis, loop):
            taken.update(loop.bounds)
    for node, fact in analysis.facts(FullLengths).items():
        taken.update((node, index) for index in fact.offsets)
    return taken


def _may_have_moved(analysis: ShapeAnalysis, node: ir.Node, index: int) -> bool:
    """Return whether the operand is a constant of a fixed shape, and not seen to stay the same.

    If it stays, what it is computed from may still have moved, in parts that are not read.
    """
    tensor, shape = analysis.operand(node, index), analysis.used_shape(node, index)
    if shape is None or not all(dim.static for dim in shape):
        return False
    is_shown = tensor.value is not None and bool(analysis.others.constants(node, index))
    return tensor.origin is Origin.CONSTANT and (not is_shown or analysis.others.moved(node, index))


def _stacked(analysis: ShapeAnalysis, node: ir.Node, index: int) -> Moved | None:
    tensor, samples = analysis.operand(node, index), analysis.others.constants(node, index)
    own = tensor.value if tensor.stored is None else np.asarray(tensor.stored.numpy())
    if own is None or any(array.size != own.size for _, array in samples):
        return None
    arrays = np.stack([own, *(array.reshape(own.shape) for _, array in samples)])
    return Moved(node, index, [{}, *(at for at, _ in samples)], arrays.astype(own.dtype))


def _is_replaced(analysis: ShapeAnalysis, node: ir.Node) -> bool:
    """Whether the node only computes lists of sizes that another pass writes anew."""
    size, result = analysis.solver.size, node.outputs[0]
    operands = [
        analysis.operands.get(use) for use in result.uses() if use.node.op_type != "Reshape"
    ]
    is_only = len(operands) == len(result.uses()) > 0 and not result.is_graph_output()
    return is_only and all(
        o and [*map(size, o.required)] != [*map(size, o.stored)] for o in operands
    )


def _grows(analysis: ShapeAnalysis, loop: TripCount) -> bool:
    return analysis.solver.size(loop.trips.size).number is None


def _is_settled(analysis: ShapeAnalysis, value: ir.Value) -> bool:
    """Whether the value is a constant of a fixed shape, and so matters only where it is used."""
    shape = analysis.shape(value)
    steady = shape is not None and all(dim.static for dim in shape)
    return steady and analysis.tensors[value].origin is Origin.CONSTANT


def _is_matched(analysis: ShapeAnalysis, node: ir.Node) -> bool:
    """Whether each export computes the constant in this way, so that its operands can be read."""
    matched = len(analysis.others.attributes(node, "")) == len(analysis.others.exports)
    return matched and node.op_type not in ("Shape", "Size")


def _formula(analysis: ShapeAnalysis, moved: Moved) -> Formula | None:
    first, rows = moved.arrays[0], moved.arrays.reshape(len(moved.arrays), -1)
    if first.dtype.kind not in "iuf":
        return None
    if (rows == rows[:, :1]).all():
        found = _number(analysis, moved, rows[:, 0])
        return found and (call("Expand", found[0], const(first.shape, np.int64)), found[1])
    if first.size > MOST_ENTRIES:
        return _transformed(analysis, moved, rows)
    entries = [_number(analysis, moved, column) for column in rows.T]
    if None in entries:
        return _transformed(analysis, moved, rows)
    pieces = (call("Unsqueeze", expr, axes=[0]) for expr, _ in filter(None, entries))
    texts = listed(text for _, text in filter(None, entries))
    return reshape(call("Concat", *pieces, axis=0), first.shape), texts


def _transformed(analysis: ShapeAnalysis, moved: Moved, rows: np.ndarray) -> Formula | None:
    """The first export's constant plus a number, or times one: a scale folded into weights."""
    first, peak = moved.arrays[0], int(np.abs(rows[0]).argmax())
    if first.dtype.kind != "f":
        shifts = rows - rows[0]
        found = _number(analysis, moved, rows[:, 0]) if (shifts == shifts[:, :1]).all() else None
        return found and (call("Add", const(first - first.flat[0]), found[0]), f"from {found[1]}")
    if not rows[0, peak] or not np.allclose(
        rows, np.outer(rows[:, peak] / rows[0, peak], rows[0]), 1e-3
    ):
        return None
    found = _number(analysis, moved, rows[:, peak])
    return found and (call("Mul", const(first / rows[0, peak]), found[0]), f"scaled by {found[1]}")


def _number(analysis: ShapeAnalysis, moved: Moved, column: np.ndarray) -> Formula | None:
    if not np.ptp(column):
        return const(column[0]), f"{column[0]:g}"
    if not np.isfinite(column).all():
        return None
    series, whole = Series(moved.points, tuple(map(int, column))), not (column % 1).any()
    clues = Clues(_indexed_axis(analysis, moved), analysis.sizes_seen())
    is_count = whole and formulas(series, clues)[1]
    if column.dtype.kind == "f" and not is_count:
        term = reals.fit(column, moved.points, analysis.sizes_seen())
        if term is not None or not whole:
            return None if term is None else (term.expr, term.text)
    size = from_exports.choose(analysis, moved.node, series, clues)
    return scalar(size, column.dtype), str(size)


def _indexed_axis(analysis: ShapeAnalysis, moved: Moved) -> Size | None:
    uses = (i for i in analysis.indexings if (i.node, i.index) == (moved.node, moved.index))
    sizes = [analysis.solver.size(indexing.dim.size) for indexing in uses]
    return sizes[0] if len(sizes) == 1 and not sizes[0].has(Kind.OPAQUE, Kind.DATA) else None


def _rotation(analysis: ShapeAnalysis, moved: Moved, found: list[Moved]) -> Formula | None:
    """Return the row of a sinusoidal table, for a token whose position is the length of a cache."""
    twins = [other.arrays for other in found if other.arrays.shape == moved.arrays.shape]
    for size in (size for size in analysis.sizes_seen() if size.symbol):
        positions = np.array([size.evaluate(at) for at in moved.points])
        order = positions.argsort()
        table, *others = (arrays[order] for arrays in (moved.arrays, *twins))
        row = sinusoids.at_positions(table, others, positions[order], scalar(size))
        if np.ptp(positions) and row is not None:
            return reshape(row, moved.arrays.shape[1:]), f"sinusoids of {size}"
    return None


def _show(array: np.ndarray) -> str:
    if array.size > 4:
        return f"a tensor of {listed(array.shape)}"
    entries = [f"{entry:g}" for entry in array.ravel().tolist()]
    return listed(entries) if array.ndim else entries[0]


PASS = Pass(CODE, plan)
