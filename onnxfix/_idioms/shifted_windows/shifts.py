"""Find the rolls that shift windows, and say where their Slices cut."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from onnxfix._shapes.analysis import ShapeAnalysis
from onnxfix._shapes.ops.pieces import all_cuts
from onnxfix._shapes.ops.rolling import other_half, rolled_by
from onnxfix._shapes.ops.slicing import CUT_HINTS
from onnxfix._shapes.site import Site
from onnxfix._sizes.algebra import Size


@dataclass(frozen=True)
class Shift:
    """An axis of `size` is rolled by `count`, and cut into windows."""

    size: Size
    count: int
    window: int


def shifts(analysis: ShapeAnalysis) -> Iterator[Shift]:
    """The rolls that move less than a window from the start of a free axis to its end."""
    for node in analysis.nodes:
        shapes = [analysis.sizes(value) for value in node.inputs] if rolled_by(node) else []
        if shapes and shapes[0] and shapes[1]:
            rest, moved = (shape[node.attributes["axis"].value] for shape in shapes if shape)
            if rest.number is None:
                for window in window_lengths(analysis, rest + moved):
                    if 0 < (moved.number or 0) < window:
                        yield Shift(rest + moved, moved.traced, window)


def window_lengths(analysis: ShapeAnalysis, size: Size) -> set[int]:
    """Return the fixed lengths of the windows into which an axis of this size is cut anywhere."""
    resolved = analysis.solver.size
    cuts = (cut for cut in all_cuts(analysis) if is_same_stage(resolved(cut.whole.size), size))
    return {n for cut in cuts if (n := resolved(cut.pieces[-1].size).number)}


def is_same_stage(a: Size, b: Size) -> bool:
    """`height//2` and `4*(height//8)` are one size wherever the windows fit."""
    return (a.traced, a.symbols) == (b.traced, b.symbols)


def _hint(op: Site, size: Size, number: int) -> str | None:
    """A cut that lies within one window of an end keeps its distance from that end."""
    window = max(window_lengths(op.analysis, size), default=0)
    if number < 0:
        return "fixed" if -number <= window else None
    if other_half(op.node) is None or min(number, size.traced - number) >= window:
        return None
    return "start" if 2 * number < size.traced else "end"


CUT_HINTS.append(_hint)
