"""Saved shapes that are not the true ones. The runtime trusts them, and folds Shape by them.

y[1,10,9,2]  ->  y[batch,(samples-8)//8,9,2]
"""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping

import onnx_ir as ir

from onnxfix._graphs import dims_of, label
from onnxfix._passes.base import Context, Pass
from onnxfix._results import Dims, Finding, listed
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.saved_shapes import derived_values, set_dims, strip
from onnxfix._shapes.analysis import ShapeAnalysis
from onnxfix._shapes.facts import Unruled
from onnxfix._sizes.algebra import Kind, Size

MADE_UP = re.compile(r"None|unk__\d+|.*_dim_\d+")  # names that exporters generate


def find(analysis: ShapeAnalysis) -> list[Finding]:
    """A finding where an annotation of the original first contradicts the graph."""
    findings, stale = [], set[ir.Value | None]()
    meanings = {str(d.size): d.size for s in analysis.reading.inputs.values() for d in s or ()}
    if analysis.facts(Unruled):
        return []
    for node in analysis.nodes:
        for value in node.outputs:
            noted, sizes = dims_of(value), analysis.sizes(value)
            if noted is None or sizes is None or not _contradicts(noted, sizes, meanings):
                continue
            stale.add(value)
            if not stale.intersection(node.inputs):
                message = f"the saved shape of {value.name!r} is not the true one"
                shapes = listed("?" if dim is None else dim for dim in noted), listed(sizes)
                findings.append(Finding("stale-annotation", label(node), "fixed", message, *shapes))
    return findings


def _contradicts(
    noted: tuple[int | str | None, ...], sizes: tuple[Size, ...], meanings: dict[str, Size]
) -> bool:
    def clashes(dim: int | str | None, size: Size) -> bool:
        if dim is None or size.has(Kind.OPAQUE, Kind.DATA):
            return False
        if isinstance(dim, int):
            return size != dim
        return meanings.setdefault(dim, size).traced != size.traced

    return len(noted) != len(sizes) or any(map(clashes, noted, sizes))


def plan(context: Context) -> Rewrite:
    return Rewrite(
        transform=functools.partial(_annotate, context.analysis, context.goal.declared_outputs)
    )


def _annotate(
    analysis: ShapeAnalysis, declared: Mapping[str, Dims | None], model: ir.Model
) -> ir.Model:
    """Give the values of `model` their shapes from `analysis`, matched by name.

    `declared` has the outputs' old dims. Their names are kept for sizes that have no plainer one.
    """
    sizes = {value.name: analysis.sizes(value) for value in analysis.tensors}
    inputs = {
        str(d.size): d.size for shape in analysis.reading.inputs.values() for d in shape or ()
    }
    names = {size: name for name, size in inputs.items()}
    for output, dims in declared.items():
        for dim, size in zip(dims or (), sizes.get(output) or (), strict=False):
            plain = isinstance(dim, str) and dim.isidentifier() and not MADE_UP.fullmatch(dim)
            if plain and size.number is None and size not in names and dim not in names.values():
                names[size] = str(dim)

    def spell(size: Size) -> int | str | None:
        if size.number is not None:
            return size.number
        return names.get(size, None if size.has(Kind.OPAQUE, Kind.DATA) else str(size))

    strip(model)
    # Inner shapes are written only where a rule derived them all, and never in a body.
    inner = not analysis.facts(Unruled)
    for value in derived_values(model):
        shape = sizes.get(value.name) if value.graph is model.graph else None
        if shape is not None and value.type is not None and (inner or value.is_graph_output()):
            set_dims(value, tuple(map(spell, shape)))
    return model


PASS = Pass("saved-shapes", plan, changes_nodes=False)
