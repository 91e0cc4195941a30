"""The general families of formulas: copies, ramps, masks by distance and sinusoids."""

from __future__ import annotations

import numpy as np

from onnxfix._families import VIEWS
from onnxfix._passes.sizes.formulas import lines, position_grid, sinusoids
from onnxfix._passes.sizes.formulas.constant import Constant, Fit, family
from onnxfix._rewrite.edits import Guard
from onnxfix._rewrite.expr import arange, call, cast, const, scalar, sizes
from onnxfix._shapes.guesses import LIMIT
from onnxfix._shapes.indices import caches, strides
from onnxfix._sizes.algebra import Size, product

STEP = "ambiguous-step"
# In half steps: PyTorch samples at the start of each new cell, and JAX at its middle.
NEAREST = {"nearest": 0, "nearest-exact": 1}


@family
def copies(constant: Constant) -> Fit | None:
    """A class token that is repeated for each sample, or a tensor that holds one number."""
    grid, dims, kinds = constant.grid, constant.dims, ["identical copies"]
    if constant.axes:
        return None
    if grid.size != 1:
        return constant.from_grid(Fit(const(grid), kinds))
    number = const(grid.reshape([1] * len(dims)))
    return Fit(call("Expand", number, sizes(dim.size for dim in dims)), kinds)


@family
def quantized_ramp(constant: Constant) -> Fit | None:
    """What follows was calibrated on these coordinates, and would clip larger ones."""
    scale, axes = constant.scale, constant.axes
    if not scale or (expr := lines.quantized_cells(constant.grid, axes, scale)) is None:
        return None
    guards = [Guard.at_most(size, size.traced) for size in axes.values()]
    return constant.from_grid(Fit(expr, ["a quantized grid"], guards))


@family
def ramp(constant: Constant) -> Fit | None:
    """`arange(seq)`, a grid of coordinates, or the offsets of the rows in a flattened tensor."""
    axes, indexed = constant.axes, constant.indexed
    if constant.scale or _indexes_by_distance(constant):
        return None

    def stride(step: int) -> Size | None:
        found = (s for dim in indexed for s in strides(dim, product(axes.values())))
        return next((size for size in found if size.traced == step), None)

    def start(first: int) -> Size | None:
        pasts = [past for past, _ in caches(constant.analysis)]
        kept = (0, 1, 2) if indexed else (0,)  # some tables keep their first rows for padding
        return next((past + k for k in kept for past in pasts if past.traced + k == first), None)

    def ask(axis: int, step: float, default: str | None) -> str:
        message = f"values rise by {step:.4g} along {axes[axis]}, which may depend on its size"
        options = ["step", "span", "cells"]
        topic = f"input{constant.index}.{axes[axis].symbols[0].name}"
        return constant.choices.ask(
            STEP, constant.node, message, options, default=default, topic=topic, along=[axes[axis]]
        )

    expr = lines.line(constant.grid, axes, stride, start, ask)
    return (
        None
        if expr is None
        else constant.from_grid(Fit(expr, ["a range or grid"], ramps=list(axes.values())))
    )


@family
def nearest_sources(constant: Constant) -> Fit | None:
    """The indices 0, 0, 1, 1, ... with which a Gather enlarges an axis to the size of another."""
    if len(constant.axes) != 1 or len(constant.indexed) != 1 or constant.varies_by_sample:
        return None
    (size,), source, grid = constant.axes.values(), constant.indexed[0].size, constant.grid
    if source.number or source.traced >= size.traced:
        return None
    halves = 2 * np.arange(size.traced)
    options = [
        name
        for name, shift in NEAREST.items()
        if np.array_equal(grid.ravel(), (halves + shift) * source.traced // (2 * size.traced))
    ]
    if not options:
        return None
    times, choice, guards = size.traced // source.traced, options[0], []
    if options[1:] and size != source * times:  # they part where the ratio is no whole number
        others = constant.analysis.others.constants(constant.node, constant.index)
        exports = [{}, *(at for at, _ in others)]
        ratio_is_whole = not any((size - source * times).evaluate(at) for at in exports)
        message = f"{source} is enlarged to {size}, from the start or the middle of each cell"
        choice = constant.choices.ask(
            "nearest-mode",
            constant.node,
            message,
            [*options, LIMIT] if ratio_is_whole else options,
            default=LIMIT if ratio_is_whole else None,
            along=[size],
        )
    if choice == LIMIT:
        guards = [Guard(size, source * times, True, f"{size} == {source * times}")]
    steps = call("Mul", arange(size, min(constant.axes), grid.ndim), scalar(2))
    places = call("Mul", call("Add", steps, scalar(NEAREST.get(choice, 0))), scalar(source))
    at = cast(call("Div", places, scalar(2 * size)), np.int64, grid.dtype)
    return constant.from_grid(Fit(at, ["indices that upsample"], guards))


@family
def band(constant: Constant) -> Fit | None:
    if constant.varies_by_sample or _indexes_by_distance(constant):
        return None
    expr = lines.band(constant.grid, constant.axes)
    return None if expr is None else constant.from_grid(Fit(expr, ["a mask or bias by distance"]))


@family
def sinusoid(constant: Constant) -> Fit | None:
    """A table from position 0 on, or its rows from where a cache ends."""
    grid, axes, kinds = constant.grid, constant.axes, ["a sinusoidal table"]
    if constant.varies_by_sample:
        return None
    expr = sinusoids.from_zero(grid, axes, constant.twins(grid))
    if expr is not None and len(axes) == 2 and _is_stretched(constant):
        expr = sinusoids.from_zero(grid, axes, constant.twins(grid), by_share=True)
    if expr is None and len(axes) == 1:
        ((axis, size),), kinds = axes.items(), ["rows of a sinusoidal table"]
        firsts = [past for past, new in caches(constant.analysis) if new == size] or [Size.of(0)]
        found = (sinusoids.rows(grid, constant.twins(grid), first, size, axis) for first in firsts)
        expr = next(filter(None, found), None)
    return None if expr is None else constant.from_grid(Fit(expr, kinds))


def _indexes_by_distance(constant: Constant) -> bool:
    """Distances that index a learned table may be bucketed further out, so no formula is safe."""
    is_square = bool(constant.indexed) and len(constant.axes) == 2
    return is_square and lines.diagonals(constant.grid, *constant.axes) is not None


def _is_stretched(constant: Constant) -> bool:
    """Over a feature map, added sinusoids mostly count cells. Rotary ones are as often scaled."""
    if not position_grid.spans_a_map(constant.analysis, constant.axes):
        return False
    message = "a sinusoidal table over an image may keep its step, or stretch with the image"
    node, topic = constant.node, f"input{constant.index}"
    user = node
    while user.op_type in (*VIEWS, "Cast", "Expand", "Tile") and len(user.successors()) == 1:
        (user,) = user.successors()
    default = "step" if user.op_type == "Add" else None
    choice = constant.choices.ask(
        STEP, node, message, ["step", "cells"], default=default, topic=topic
    )
    return choice == "cells"
