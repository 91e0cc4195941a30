"""Spell out the options that name many inputs at once: globs in `--shape`, and `--axis`."""

from __future__ import annotations

import fnmatch
from collections.abc import Collection, Mapping
from dataclasses import replace

import onnx_ir as ir

from onnxfix._driver.request import dims_by_position
from onnxfix._errors import InputError
from onnxfix._graphs import dims_of, real_inputs
from onnxfix._options import DimSpec, Options, ShapeSpec, unknown


def expanded(model: ir.Model, options: Options) -> Options:
    """The same request, as `shapes` by name. A name outranks a glob, and `--axis` outranks both."""
    inputs = {value.name or "": dims_of(value) for value in real_inputs(model)}
    known = {*inputs, *model.graph.initializers, *(value.name for value in model.graph.outputs)}
    shapes: dict[str, ShapeSpec] = {}
    for pattern, spec in sorted(options.shapes.items(), key=lambda item: item[0] in known):
        matches = () if pattern in known else _matches(pattern, inputs)
        shapes |= dict.fromkeys(matches or [pattern], spec)
    for pattern, dims in sorted(options.axis.items(), key=lambda item: item[0] in inputs):
        if not (names := [pattern] if pattern in inputs else _matches(pattern, inputs)):
            raise InputError(f"--axis: {unknown('input like', pattern, inputs)}")
        for index, dim in dims.items():
            ranks = {name: len(inputs[name] or ()) for name in names}
            if not (having := [name for name in names if -ranks[name] <= index < ranks[name]]):
                raise InputError(f"--axis: no input like {pattern!r} has an axis {index}")
            for name in having:
                given = dims_by_position(name, inputs[name], shapes.get(name, {}))
                shapes[name] = _spelt(given) | {index % ranks[name]: dim}
    return replace(options, shapes=shapes, axis={})


def _matches(pattern: object, names: Collection[str]) -> list[str]:
    return [name for name in names if fnmatch.fnmatchcase(name, str(pattern))]


def _spelt(terms: Mapping[int, object]) -> dict[int, DimSpec]:
    return {axis: term if isinstance(term, int) else str(term) for axis, term in terms.items()}
