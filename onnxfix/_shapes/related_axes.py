"""Input axes whose size must follow from others."""

from __future__ import annotations

from collections.abc import Iterator

from onnxfix._shapes.analysis import Origin, ShapeAnalysis
from onnxfix._shapes.indices import caches
from onnxfix._shapes.roles import behind, is_mask
from onnxfix._sizes.algebra import Size, Symbol
from onnxfix._sizes.limits import tie


def ties(analysis: ShapeAnalysis) -> Iterator[tuple[Symbol, Size]]:
    """Each such axis, with the size that it must have."""
    yield from filter(None, map(tie, analysis.solver.conditions()))
    yield from _masks_over_a_cache(analysis)


def _masks_over_a_cache(analysis: ShapeAnalysis) -> Iterator[tuple[Symbol, Size]]:
    """A mask that is read at each position of a cache and the new tokens is as long as those.

    It is read by index, so no operator equates the two.
    """
    totals = [past + new for past, new in caches(analysis)]
    for indexing in analysis.indexings if totals else ():
        node = indexing.node
        if analysis.operand(node, indexing.index).origin is Origin.DATA:
            continue
        read = [
            size for size in analysis.sizes(node.inputs[indexing.index]) or () if size in totals
        ]
        for value in (owner.inputs[index] for owner, index in behind(node, 0)):
            if read and value is not None and value.is_graph_input() and is_mask(value):
                symbol = (analysis.sizes(value) or (read[0],))[-1].symbol
                if symbol is not None and symbol not in read[0].atoms:
                    yield symbol, read[0]
