"""With no `--shape`, free the axes along which the user's examples differ from the model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from onnxfix._driver.layouts import is_lone_image, reordered
from onnxfix._exports.inputs import numbered, stem_of
from onnxfix._graphs import dims_of, real_inputs
from onnxfix._options import DimSpec, Options
from onnxfix._verify.examples import as_array, named_inputs

BATCH = "batch"
Column = tuple[int, ...]  # the size of one axis in the model, and in each example


def with_freed_axes(model: ir.Model, options: Options) -> Options:
    """An example of `[1,3,48,40]` for `x[1,3,32,32]` asks for `x:1,3,height,width`."""
    if options.shapes or options.axis or options.also or options.keep_static:
        return options
    examples = named_inputs(model, options)
    places = list(_differences(model, examples))
    rows = {column for value, axis, column in places if _stem(value, axis) == BATCH}
    # First axes that differ from each other, as those of queries and keys do, are not one batch.
    rows = rows if len(rows) == 1 and options.batch != "none" else set()
    declared = {dim for value in real_inputs(model) for dim in dims_of(value) or ()}
    names: dict[tuple[str, Column], str] = {}
    shapes: dict[str, dict[int, DimSpec]] = {}
    for value, axis, column in places:
        stem = _stem(value, axis)
        own = shapes.setdefault(value.name or "", {})
        is_batch = column in rows and BATCH not in own.values()
        stem = BATCH if is_batch else "seq" if stem == BATCH else stem
        unused = (n for n in numbered(stem) if n not in names.values() and n not in declared)
        own[axis] = names.setdefault((stem, column), next(unused))
    if not shapes:
        return options
    is_partial = any(v.name not in example for v in real_inputs(model) for example in examples)
    if is_partial and set(names.values()) == {BATCH}:  # the default finds the other inputs' batch
        shapes = {}
    return replace(options, shapes=shapes, default_batch=True, must_take_inputs=True)


def _differences(
    model: ir.Model, examples: Sequence[Mapping[str, Any]]
) -> Iterator[tuple[ir.Value, int, Column]]:
    """An example of another rank, or with its channels at the other end, is an error later on."""
    for value in (v for v in real_inputs(model) if isinstance(v.type, ir.TensorType)):
        name, dims = value.name or "", dims_of(value) or ()
        shapes = [as_array(value, e[name]).shape for e in examples if name in e]
        if any(len(shape) != len(dims) or reordered(model, {name: shape}) for shape in shapes):
            continue
        for axis, dim in enumerate(dims):
            if isinstance(dim, int) and any(shape[axis] != dim for shape in shapes):
                yield value, axis, (dim, *(shape[axis] for shape in shapes))


def _stem(value: ir.Value, axis: int) -> str:
    dims = dims_of(value) or ()
    if is_lone_image(value):
        return ("height", "width", "channels")[axis]
    is_time_first = len(dims) == 3 and dims[1] == 1 and dims[0] != 1
    return ("seq", BATCH, "seq")[axis] if is_time_first else stem_of(value, axis)
