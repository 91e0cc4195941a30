"""What constants are used as indices, and into what."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxfix._shapes.analysis import Origin, ShapeAnalysis
from onnxfix._shapes.roles import behind
from onnxfix._sizes.algebra import Kind, Size, product
from onnxfix._sizes.dims import Dim

IndexUses = dict[tuple[ir.Node, int], list[Dim]]
LONGEST_PICK = 1 << 16


def index_uses(analysis: ShapeAnalysis) -> IndexUses:
    """The uses of constants whose values flow into indices, each with the axes indexed."""
    uses: IndexUses = {}
    for indexing in analysis.indexings:
        dim = analysis.solver.structured(indexing.dim)
        for use in behind(indexing.node, indexing.index):
            if analysis.operand(*use).stored is not None:
                uses.setdefault(use, []).append(dim)
    return uses


def strides(dim: Dim, count: Size | None = None) -> list[Size]:
    """The varying distances between neighbours along the factors of a flattened axis.

    One that was 1 at export is among them only if `count` steps of it span the axis.
    """
    inner = (product(f.size for f in dim.factors[k:]) for k in range(1, len(dim.factors)))
    varying = (size for size in inner if size.number is None)
    return [s for s in varying if s.traced > 1 or (count is not None and count * s == dim.size)]


def caches(analysis: ShapeAnalysis) -> list[tuple[Size, Size]]:
    """`(past, new)` for each input length to which something is appended, as to a KV cache."""
    found: dict[tuple[Size, Size], None] = {}
    for value in analysis.model.graph.outputs:
        for dim in analysis.shape(value) or ():
            past = dim.parts[0].size if len(dim.parts) == 2 else None
            if past is not None and past.symbol and past.symbol.kind is Kind.FREE:
                new = dim.parts[1].size
                found |= {} if past.symbol in new.atoms else {(past, new): None}
    return list(found)


def cache_lengths(analysis: ShapeAnalysis) -> list[Size]:
    """The `past` of each cache, for a shape rule, which has not seen the outputs yet."""
    found: dict[Size, None] = {}
    for value in analysis.model.graph.inputs:
        for node in (n for n, index in value.uses() if n.op_type == "Concat" and index == 0):
            shape = analysis.sizes(value)
            if shape and node.outputs[0].is_graph_output():
                found[shape[node.attributes["axis"].value]] = None
    return [size for size in found if size.symbol and size != analysis.reading.batch]


def fixed_picks(analysis: ShapeAnalysis, size: Size) -> dict[ir.Node, np.ndarray]:
    """The nodes that read or write constant positions from the start of an axis, with those."""
    found = {}
    for indexing in analysis.indexings:
        tensor = analysis.operand(indexing.node, indexing.index)
        if analysis.solver.size(indexing.dim.size) != size or tensor.origin is not Origin.CONSTANT:
            continue
        if (table := tensor.value) is not None:
            part = table if indexing.component is None else table[..., indexing.component]
            found[indexing.node] = np.unique(part)
    for across in analysis.across:
        node = across.node
        is_slice = node.op_type == "Slice" and (node, 2) in analysis.operands
        if is_slice and analysis.solver.size(across.dim.size) == size:
            bounds = [s.number for i in (1, 2) for s in analysis.operands[node, i].stored]
            if len(bounds) == 2 and bounds[0] is not None and 0 < (bounds[1] or 0) <= LONGEST_PICK:
                found[node] = np.arange(max(bounds[0], -1), bounds[1])
    picks = {node: found[node] for node in analysis.nodes if node in found}
    return {node: at for node, at in picks.items() if len(at) and at[0] >= 0}
