"""Spell out the shapes that leave something to onnxfix: globs, `--axis`, and dims with no name."""

from __future__ import annotations

import fnmatch
from collections.abc import Collection, Mapping
from dataclasses import replace

import onnx_ir as ir

from onnxfix._driver.layouts import is_lone_image
from onnxfix._driver.request import ANONYMOUS, specs_by_position
from onnxfix._errors import InputError
from onnxfix._exports.inputs import numbered, stem_of
from onnxfix._graphs import dims_of, real_inputs
from onnxfix._options import ONLY_INPUT, Options, ShapeSpec, is_anonymous, unknown


def by_name(model: ir.Model, options: Options) -> Options:
    """The same request with each shape under an input's name. A name outranks a glob."""
    inputs = [value.name or "" for value in real_inputs(model)]
    known = {*inputs, *model.graph.initializers, *(value.name for value in model.graph.outputs)}
    if ONLY_INPUT in options.shapes and len(inputs) != 1:
        names = ", ".join(map(repr, inputs)) or "none"
        raise InputError(f"a shape needs the name of its input, as in NAME:1,3; there are: {names}")
    shapes: dict[str, ShapeSpec] = {}
    for pattern, spec in sorted(options.shapes.items(), key=lambda item: item[0] in known):
        matches = (
            () if pattern in known else _matches("*" if pattern == ONLY_INPUT else pattern, inputs)
        )
        shapes |= dict.fromkeys(matches or [pattern], spec)
    return replace(options, shapes=shapes)


def expanded(model: ir.Model, options: Options) -> Options:
    """The request with `--axis` in `shapes`, which it outranks, and a name for each free axis."""
    inputs = {value.name or "": dims_of(value) for value in real_inputs(model)}
    shapes = dict(options.shapes)
    for pattern, dims in sorted(options.axis.items(), key=lambda item: item[0] in inputs):
        if not (names := [pattern] if pattern in inputs else _matches(pattern, inputs)):
            raise InputError(f"--axis: {unknown('input like', pattern, inputs)}")
        for index, dim in dims.items():
            ranks = {name: len(inputs[name] or ()) for name in names}
            if not (having := [name for name in names if -ranks[name] <= index < ranks[name]]):
                raise InputError(f"--axis: no input like {pattern!r} has an axis {index}")
            for name in having:
                given = specs_by_position(name, inputs[name], shapes.get(name, {}))
                shapes[name] = given | {index % ranks[name]: dim}
    return replace(options, shapes=_named(model, shapes), axis={})


def _named(model: ir.Model, shapes: Mapping[str, ShapeSpec]) -> dict[str, ShapeSpec]:
    """An axis keeps the name that the file gives it. Like axes of several inputs get one name."""
    ends = (*real_inputs(model), *model.graph.outputs)
    values = {v.name or "": v for v in reversed(ends) if v.name in shapes}
    given = {n: specs_by_position(n, dims_of(v), shapes[n]) for n, v in reversed(values.items())}
    traced: dict[object, object] = {  # what each name stands for
        dim: (dims_of(values[name]) or specs)[axis]
        for name, specs in given.items()
        for axis, dim in specs.items()
    }
    named = dict(shapes)
    for name, specs in given.items():
        value, have = values[name], dims_of(values[name])
        for axis in (axis for axis, dim in list(specs.items()) if is_anonymous(dim)):
            size, named[name] = have[axis] if have else None, specs
            is_named = isinstance(size, str) and size not in ANONYMOUS
            if is_named or (have and not value.is_graph_input()):
                del specs[axis]
                continue
            stem = "batch" if axis == 0 and not is_lone_image(value) else stem_of(value, axis)
            unused = (n for n in numbered(stem) if n not in specs.values())
            specs[axis] = next(n for n in unused if traced.setdefault(n, size) == size)
        if have is None and named[name] is specs:
            named[name] = list(specs.values())
    return named


def _matches(pattern: object, names: Collection[str]) -> list[str]:
    return [name for name in names if fnmatch.fnmatchcase(name, str(pattern))]
