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
    yield from _masks_read_by_index(analysis)


def _masks_read_by_index(analysis: ShapeAnalysis) -> Iterator[tuple[Symbol, Size]]:
    """A mask that is read at each position of a cache and the new tokens is as long as those.

    It is read by index, so no operator equates the two. Where the traced sizes show that it is read
    to its end, that holds without a cache too.
    """
    totals, binding = [past + new for past, new in caches(analysis)], analysis.reading.binding
    lengths = [Size.of(s) for s in binding.symbols.values() if s.recorded and s != binding.batch]
    for indexing in analysis.indexings:
        node = indexing.node
        if analysis.operand(node, indexing.index).origin is Origin.DATA:
            continue
        read = [dim.size for dim in analysis.used_shape(node, indexing.index) or ()]
        for value in (owner.inputs[index] for owner, index in behind(node, 0)):
            if value is None or not (value.is_graph_input() and is_mask(value)):
                continue
            own = (analysis.sizes(value) or (Size.of(1),))[-1]
            alike = [size for size in lengths if own in lengths and size.traced == own.traced]
            for size in (size for size in read if size in totals or size in alike):
                if own.symbol is not None and own.symbol not in size.atoms:
                    yield own.symbol, size
