"""The inputs and outputs of several exports: what must be equal, and the axes that differ."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from onnxfix._errors import InputError
from onnxfix._graphs import IMAGE_CHANNELS, all_values, dims_of, real_inputs
from onnxfix._options import DimSpec
from onnxfix._shapes.request import Request

Column = tuple[int, ...]  # the size of one axis in each export
COUNTED = r"(onnx::\w+_|(input|x)\.)?\d+"


def number_alike(first: ir.Model, other: ir.Model) -> None:
    """TorchScript calls an unnamed output by a count of nodes, which may differ among exports."""
    for ours, theirs in zip(first.graph.outputs, other.graph.outputs, strict=False):
        numbered = (re.fullmatch(COUNTED, value.name or "") for value in (ours, theirs))
        if ours.name != theirs.name and all(numbered):
            for value in [value for value in all_values(other) if value.name == ours.name]:
                value.name = f"{value.name}_inner"
            theirs.name = ours.name


def check_interface(first: ir.Model, other: ir.Model, names: tuple[str, str]) -> None:
    sides = {"input": map(real_inputs, (first, other))}
    sides["output"] = map(list, (first.graph.outputs, other.graph.outputs))
    for kind, (ours, theirs) in sides.items():
        for a, b in itertools.zip_longest(
            *([_describe(v, kind) for v in vs] for vs in (ours, theirs))
        ):
            if a != b:
                difference = f"it has {b or f'no further {kind}'} where that has {a or 'none'}"
                raise InputError(f"{names[1]} is not the same model as {names[0]}: {difference}")


def _describe(value: ir.Value, kind: str) -> str:
    # The rank of an output may depend on a size, as it does after a bare Squeeze.
    rank = f" of rank {len(value.shape)}" if kind == "input" and value.shape is not None else ""
    return f"the {kind} {value.name!r} ({value.type}{rank})"


def differing_axes(models: Sequence[ir.Model]) -> dict[str, dict[int, DimSpec]]:
    """The `shapes` option that frees them. Axes that are equal in each export get one name."""
    places: dict[Column, list[tuple[ir.Value, int]]] = {}
    for values in zip(*map(real_inputs, models), strict=True):
        for axis, dims in enumerate(zip(*(dims_of(value) or () for value in values), strict=False)):
            column = tuple(dim for dim in dims if isinstance(dim, int))
            if len(column) == len(dims) and len(set(column)) > 1:
                places.setdefault(column, []).append((values[0], axis))
    names: dict[Column, str] = {}
    for column in sorted(places, key=sum):
        names[column] = _as_sum(column, names, places) or _name(*places[column][0], names)
    shapes: dict[str, dict[int, DimSpec]] = {}
    for column, found in places.items():
        for value, axis in found:
            shapes.setdefault(value.name or "", {})[axis] = names[column]
    return shapes


def _as_sum(
    column: Column, names: Mapping[Column, str], places: Mapping[Column, list[tuple[ir.Value, int]]]
) -> str | None:
    """A mask is as long as a cache and the new tokens, which are axes of other inputs."""
    own = {value for value, _ in places[column]}
    others = [c for c in names if "+" not in names[c] and own.isdisjoint(v for v, _ in places[c])]
    for other in others:
        rest = tuple(a - b for a, b in zip(column, other, strict=True))
        if rest in others or len(set(rest)) == 1:
            return f"{names[other]}+{names.get(rest, rest[0])}"
    return None


def numbered(stem: str) -> Iterator[str]:
    """`seq`, `seq2`, `seq3` and so on."""
    return itertools.chain([stem], (f"{stem}{k}" for k in itertools.count(2)))


def stem_of(value: ir.Value, axis: int) -> str:
    """What an axis of an input is likely to be."""
    dims = dims_of(value) or ()
    stem = "batch" if axis == 0 and len(dims) > 1 else "seq"
    if len(dims) == 4 and axis:
        channels_last = dims[3] in IMAGE_CHANNELS
        stem = {1: "height", 2: "width"}.get(axis - (not channels_last), stem)
        stem = "past" if "past" in (value.name or "") else stem
    return stem


def _name(value: ir.Value, axis: int, taken: Mapping[Column, str]) -> str:
    return next(name for name in numbered(stem_of(value, axis)) if name not in taken.values())


def request_for(model: ir.Model, request: Request, name: str) -> Request:
    """The request that was read from the first export, with the traced sizes of this one."""
    axes = {n: replace(axis, traced=None, declared=True) for n, axis in request.axes.items()}
    for value in real_inputs(model):
        terms = request.inputs[value.name or ""] or ()
        for position, (term, dim) in enumerate(zip(terms, dims_of(value) or (), strict=False)):
            if isinstance(term, int):
                fits = dim == term
            elif isinstance(dim, int):
                size, rest = divmod(dim, term.factor)
                fits = not rest and axes[term.name].traced in (None, size)
                axes[term.name] = replace(axes[term.name], traced=size, declared=False)
            else:
                fits = True
            if not fits:
                where = f"{name}: axis {position} of {value.name!r} is {dim} there"
                advice = "give that axis a name of its own with --shape"
                raise InputError(f"{where}, which does not fit {term}; {advice}")
    return replace(request, axes=axes)
