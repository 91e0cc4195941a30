"""Saved shapes that are not the true ones. The runtime trusts them, and folds Shape by them.

y[1,10,9,2]  ->  y[batch,(samples-8)//8,9,2]
"""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from onnxfix._graphs import dims_of, label
from onnxfix._passes.base import Context, Goal, Pass
from onnxfix._results import Dims, Finding, listed
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.saved_shapes import derived_values, set_dims, strip
from onnxfix._shapes.analysis import ShapeAnalysis
from onnxfix._shapes.facts import Unruled
from onnxfix._sizes.algebra import Kind, Size, Symbol
from onnxfix._sizes.limits import LARGEST, holds, limits_of, sizes_to_try

MADE_UP = re.compile(r"None|unk__\d+|.*_dim_\d+")  # names that exporters generate


def find(analysis: ShapeAnalysis, disputed: Collection[str]) -> list[Finding]:
    """A finding where an annotation of the original first contradicts the graph.

    In the outputs that are `disputed`, the graph may be what is wrong.
    """
    findings, stale = [], set[ir.Value | None]()
    meanings = {str(d.size): d.size for s in analysis.reading.inputs.values() for d in s or ()}
    if analysis.facts(Unruled):
        return []
    for node in analysis.nodes:
        for value in node.outputs:
            noted, sizes = dims_of(value), analysis.sizes(value)
            if noted is not None and _ends_a_branch(value):
                noted = tuple(dim if isinstance(dim, int) else None for dim in noted)
            if noted is None or sizes is None or not _contradicts(noted, sizes, meanings):
                continue
            stale.add(value)
            if not stale.intersection(node.inputs) and value.name not in disputed:
                message = f"the saved shape of {value.name!r} is not the true one"
                shapes = listed("?" if dim is None else dim for dim in noted), listed(sizes)
                findings.append(Finding("stale-annotation", label(node), "fixed", message, *shapes))
    return findings


def _ends_a_branch(value: ir.Value) -> bool:
    """Whether it is the result of an If or of its branch. One name may stand for both branches."""
    graph, source = value.graph, value.producer()
    is_merged = source is not None and source.op_type == "If"
    return is_merged or (value.is_graph_output() and graph is not None and not graph.inputs)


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
    return Rewrite(transform=functools.partial(annotated, context.analysis, context.goal))


def annotated(analysis: ShapeAnalysis, goal: Goal, model: ir.Model) -> ir.Model:
    """Give the values of `model` their shapes from `analysis`, matched by name."""
    declared = dict(goal.declared_outputs)
    for name in goal.request.required:
        declared[name] = tuple(None if t is None else str(t) for t in goal.request.outputs[name])
    sizes = {value.name: analysis.sizes(value) for value in analysis.tensors}
    names = _given_names(analysis, declared, sizes)
    # Inner names stay exact, since the runtime takes equal names for equal sizes.
    multiples = _multiples(analysis)
    for size in (size for value in model.graph.outputs for size in sizes.get(value.name) or ()):
        if size.symbols and not size.has(Kind.OPAQUE, Kind.DATA):
            names.setdefault(size, _simplest(multiples, size))
    strip(model)
    # Inner shapes are written only where a rule derived them all, and never in a body.
    writes_inner = not analysis.facts(Unruled)
    for value in derived_values(model):
        shape = sizes.get(value.name) if value.graph is model.graph else None
        is_wanted = value.type is not None and (writes_inner or value.is_graph_output())
        if shape is not None and is_wanted:
            set_dims(value, tuple(_spelt(size, names) for size in shape))
    for value in filter(_ends_a_branch, model.graph.outputs):
        _keep_names_of_unknown_dims(value, declared.get(value.name or "") or ())
    return model


def _given_names(
    analysis: ShapeAnalysis,
    declared: Mapping[str, Dims | None],
    sizes: Mapping[str | None, tuple[Size, ...] | None],
) -> dict[Size, str]:
    """Return the names that sizes have in the inputs, or else in the outputs.

    An output that is declared `[batch, frames]`, and is `[batch, seq//4]`, names `seq//4` "frames".
    """
    inputs = {str(d.size): d.size for s in analysis.reading.inputs.values() for d in s or ()}
    names = {size: name for name, size in inputs.items()}
    for output, dims in declared.items():
        for dim, size in zip(dims or (), sizes.get(output) or (), strict=False):
            is_new = size.number is None and size not in names and dim not in names.values()
            if is_new and _is_chosen_name(dim):
                names[size] = str(dim)
    for value, axis, size in analysis.output_demands():
        found = (sizes[value.name] or ())[axis]
        if found not in names and _agree(analysis, found, size):
            names[found] = str(size)
    return names


def _is_chosen_name(dim: int | str | None) -> bool:
    return isinstance(dim, str) and dim.isidentifier() and not MADE_UP.fullmatch(dim)


def _spelt(size: Size, names: Mapping[Size, str]) -> int | str | None:
    if size.number is not None:
        return size.number
    return names.get(size, None if size.has(Kind.OPAQUE, Kind.DATA) else str(size))


def _keep_names_of_unknown_dims(value: ir.Value, declared: Dims) -> None:
    if len(declared) == len(known := dims_of(value) or ()):
        pairs = zip(known, declared, strict=True)
        set_dims(value, tuple(b if a is None and isinstance(b, str) else a for a, b in pairs))


def _multiples(analysis: ShapeAnalysis) -> dict[Symbol, Size]:
    """Each axis that is limited to multiples, in a form that says so: `32*(height//32)`."""
    conditions, symbols = analysis.solver.conditions(), analysis.reading.binding.symbols.values()
    limits = {symbol: limits_of(symbol, conditions) for symbol in symbols}
    steps = {s: own.multiple_of for s, own in limits.items() if not own.remainder}
    return {symbol: Size.of(symbol) // step * step for symbol, step in steps.items() if step > 1}


def _simplest(multiples: Mapping[Symbol, Size], size: Size) -> str:
    """`height//8` for `(height+7)//8` or `4*((height+31)//32)`, where the limits make it so."""
    forms = [size, within := size.substitute(multiples.get)]
    if len(size.symbols) == 1 and within.traced > 0:
        share = Size.of(size.symbols[0]) // max(size.symbols[0].traced // within.traced, 1)
        forms += [share] if share.substitute(multiples.get) == within else []
    return min(map(str, forms), key=len)


def _agree(analysis: ShapeAnalysis, a: Size, b: Size) -> bool:
    """Whether two formulas over one axis are equal at every size that the model takes."""
    if a.symbols != b.symbols or len(a.symbols) != 1:
        return False
    grid = {a.symbols[0]: np.append(sizes_to_try(a.symbols[0]), LARGEST)}
    own = [c for c in analysis.solver.conditions() if c.gap.symbols == a.symbols]
    return bool(np.all((a.evaluate(grid) == b.evaluate(grid)) | ~np.asarray(holds(own, grid))))


PASS = Pass("saved-shapes", plan, changes_nodes=False)
