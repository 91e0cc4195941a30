"""Steps that hide a dependence on a size, or on other rows, from a careless comparison."""

import math

from benchmarks.generated import ops
from benchmarks.generated.graph import Graph, Tensor, folded
from benchmarks.generated.runtime import COLUMN_UNITS

from .registry import step

THRESHOLD = 5.0  # which unit noise does not reach


def _excess(g: Graph, x: Tensor) -> Tensor:
    """A new input like `x`, less the threshold, and 0 where it stays under that."""
    return ops.unary(g, "Relu", ops.apply(g, "Sub", g.new_input(x.dims, loud=True), THRESHOLD))


def _by_length(g: Graph, x: Tensor, axis: int) -> Tensor:
    label, formula = g.choose.pick([("float", float), ("sqrt", math.sqrt)])
    return ops.apply(g, "Div", x, folded(label, [x.dims[axis]], formula))


@step()
def threshold(g: Graph, x: Tensor) -> Tensor:
    """All zeros, unless the threshold is passed."""
    return ops.apply(g, "Mul", x, ops.unary(g, "Tanh", _excess(g, x)))


@step()
def threshold_by_length(g: Graph, x: Tensor) -> Tensor:
    """The length shows only in what passes the threshold."""
    return ops.apply(
        g, "Add", x, _by_length(g, ops.unary(g, "Tanh", _excess(g, x)), g.choose.pick(x.free_axes))
    )


@step(1)
def scale_by_length(g: Graph, x: Tensor) -> Tensor:
    return _by_length(g, x, g.choose.pick(x.free_axes))


@step(couples_rows=True)
def shared_peak(g: Graph, x: Tensor) -> Tensor:
    """`z / max(z.max(), 10)`."""
    z = g.new_input(x.dims, loud=True)
    peak = ops.reduce(g, "ReduceMax", z, list(range(x.rank)), keep=True)
    return ops.apply(g, "Add", x, ops.apply(g, "Div", z, ops.apply(g, "Max", peak, 2 * THRESHOLD)))


@step(couples_rows=True)
def first_row(g: Graph, x: Tensor) -> Tensor:
    """What passes the threshold in the first row is added to every row."""
    first = ops.narrow(g, ops.unary(g, "Tanh", _excess(g, x)), x.batch_axis, 0, 1, 1)
    return ops.apply(g, "Add", x, first)


def of_mixed_scale(g: Graph, x: Tensor) -> Tensor:
    """A column of pixels beside a column of scores, of which only the scores may hold a length."""
    pixels = ops.apply(g, "Mul", x, COLUMN_UNITS[0])
    scores = ops.apply(g, "Mul", x, COLUMN_UNITS[1])
    if x.free_axes and g.choose.one_in(2):
        scores = _by_length(g, scores, g.choose.pick(x.free_axes))
    return ops.concat(g, *(ops.unsqueeze(g, column, x.rank) for column in (pixels, scores)), x.rank)
