"""A folded constant, a formula that gives it back, and the list of the families of formulas."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnxfix._passes.sizes.formulas import lines
from onnxfix._rewrite.edits import Guard
from onnxfix._rewrite.expr import Expr, call, reshape, sizes
from onnxfix._shapes.analysis import Shape, ShapeAnalysis
from onnxfix._shapes.guesses import Choices
from onnxfix._sizes.algebra import Size
from onnxfix._sizes.dims import Dim


class NoFormulaError(Exception):
    """The constant cannot be rebuilt at other sizes."""


@dataclass(frozen=True)
class Fit:
    """A formula for a constant, what to call it in the report, and the limits that it brings."""

    expr: Expr
    kinds: Sequence[str] = ()
    guards: Sequence[Guard] = ()
    ramps: Sequence[Size] = ()  # the lengths of the axes along which it counts

    @classmethod
    def joined(cls, fits: Sequence[Fit], axis: int) -> Fit:
        return cls(
            call("Concat", *(fit.expr for fit in fits), axis=axis),
            list(dict.fromkeys(kind for fit in fits for kind in fit.kinds)),
            [guard for fit in fits for guard in fit.guards],
            [size for fit in fits for size in fit.ramps],
        )


@dataclass(frozen=True)
class Constant:
    """Operand `index` of `node` holds `array`, and must have the shape `dims` at any size."""

    analysis: ShapeAnalysis
    choices: Choices
    node: ir.Node
    index: int
    array: np.ndarray
    dims: Shape
    indexed: Sequence[Dim] = ()  # the axes that its values end up indexing
    is_part: bool = False  # whether this is one part of a concatenated axis
    is_checked: bool = False  # whether other exports will refute a wrong formula

    @functools.cached_property
    def factors(self) -> list[tuple[Dim, ...]]:
        """The factors of each axis. One through which the values rise evenly has only itself."""
        return [
            (Dim(dim.size),) if dim.factors and self._rises(axis) else dim.factors or (dim,)
            for axis, dim in enumerate(self.dims)
        ]

    @functools.cached_property
    def leaves(self) -> list[Dim]:
        return [leaf for factors in self.factors for leaf in factors]

    @functools.cached_property
    def grid(self) -> np.ndarray:
        """The array with an axis for each factor, and without copies: `[h*w, 2]` as `[h, w, 2]`."""
        return without_copies(self.array.reshape([leaf.traced for leaf in self.leaves]))

    @functools.cached_property
    def axes(self) -> dict[int, Size]:
        """The free axes of `grid` along which the values vary, with their sizes."""
        pairs = enumerate(zip(self.leaves, self.grid.shape, strict=True))
        return {axis: leaf.size for axis, (leaf, count) in pairs if not leaf.static and count > 1}

    @property
    def varies_by_sample(self) -> bool:
        return any(map(self.analysis.reading.holds_batch, self.axes.values()))

    def from_grid(self, fit: Fit) -> Fit:
        """Return the formula for the constant, given one for `grid`."""
        expr, pairs = fit.expr, zip(self.grid.shape, self.leaves, strict=True)
        if not self.axes or any(count == 1 != leaf.size for count, leaf in pairs):
            expr = call("Expand", expr, sizes(leaf.size for leaf in self.leaves))
        if len(self.leaves) != len(self.dims):
            expr = reshape(expr, (dim.size for dim in self.dims))
        return replace(fit, expr=expr)

    @property
    def scale(self) -> float | None:
        """The quantization scale, if the constant is quantized as a whole."""
        kind = self.node.op_type
        if kind != "DequantizeLinear" and not kind.startswith("QLinear"):
            return None
        scale = self.analysis.operand(self.node, self.index + 1).value
        return None if scale is None or scale.size != 1 else float(scale.item())

    def twins(self, like: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the other constants of this shape, as a table of cosines has one of sines."""
        own = self.analysis.operand(self.node, self.index).stored
        if own is None or own.size % like.size:
            return
        stored = (self.analysis.operand(*use).stored for use in self.analysis.constants)
        for other in {id(tensor): tensor for tensor in stored if tensor}.values():
            if other is not own and other.shape == own.shape:
                array = without_copies(np.asarray(other.numpy()))
                if array.size == like.size and array.dtype == like.dtype:
                    yield array.reshape(like.shape)

    def _rises(self, axis: int) -> bool:
        count = self.array.shape[axis]
        if count < 3 or is_uniform(self.array, axis):
            return False
        return lines.fit_line(self.array, {axis: Size.of(count)}) is not None


Family = Callable[[Constant], Fit | None]
FAMILIES: list[Family] = []  # in the order in which they are tried: the general ones, then idioms


def family(function: Family) -> Family:
    """Register a family of formulas. It returns the one that gives the stored values, if any."""
    FAMILIES.append(function)
    return function


def is_uniform(array: np.ndarray, axis: int) -> bool:
    if not array.shape[axis]:
        return False
    first = array.take([0], axis)
    return bool(((array == first) | ((array != array) & (first != first))).all())


def without_copies(array: np.ndarray) -> np.ndarray:
    """Return the array with a single entry along each axis that only repeats it."""
    for axis in range(array.ndim):
        if is_uniform(array, axis):
            array = array.take([0], axis)
    return array
