"""The user's real inputs, each with its true outputs if those were given."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix._errors import InputError, OptionError
from onnxfix._files import read_arrays
from onnxfix._graphs import real_inputs
from onnxfix._options import Arrays, Options, unknown
from onnxfix._results import listed
from onnxfix._shapes.request import Request


@dataclass(frozen=True)
class Example:
    """Values for some or all of the inputs."""

    inputs: Mapping[str, Any]
    outputs: Sequence[Any] | None = None  # in the order of the model's
    source: str = ""  # of the outputs
    made_up: bool = False  # True for the inputs on which another export was run

    def sizes(self, request: Request) -> dict[str, int] | None:
        """The size of each axis here, or None if no sizes give these shapes."""
        arrays = {n: a for n, a in self.inputs.items() if isinstance(a, np.ndarray)}
        sizes = dict(request.sizes)
        for name in sizes:
            for value, position, term in request.places(name):
                if value in arrays:
                    sizes[name] = arrays[value].shape[position] // term.factor
        shapes = request.bind().shapes(sizes)
        fits = all(shapes.get(name) in (None, array.shape) for name, array in arrays.items())
        return sizes if fits else None


def read_examples(model: ir.Model, request: Request, options: Options) -> list[Example]:
    inputs, expected = named_inputs(model, options), _several(options.expect)
    if expected and len(expected) != len(inputs):
        counts = f"{len(expected)} for {len(inputs)}"
        raise OptionError("expect", f"is needed once for each example of inputs, not {counts}")
    examples = [Example(_as_inputs(model, request, arrays)) for arrays in inputs]
    for index, arrays in enumerate(expected):
        for value in real_inputs(model):
            if value.name not in inputs[index] and not isinstance(value.type, ir.OptionalType):
                raise InputError(f"to be compared with expect, inputs must hold {value.name!r}")
        names = [value.name or "" for value in model.graph.outputs]
        outputs = in_order(arrays, names, "expect")
        examples[index] = replace(examples[index], outputs=outputs, source=options.expect_name)
    return examples


def named_inputs(model: ir.Model, options: Options) -> list[Mapping[str, Any]]:
    """Return each example by the names of the inputs. Unnamed arrays go by their order."""
    names, examples = [value.name or "" for value in real_inputs(model)], []
    for arrays in _several(options.inputs):
        if list(arrays) == [f"arr_{k}" for k in range(len(arrays))] and "arr_0" not in names:
            if len(arrays) != len(names):
                raise InputError(
                    f"inputs: an example has {len(arrays)} unnamed arrays, and the model takes "
                    f"{listed(names)}; name them, as numpy.savez(file, name=array) does"
                )
            arrays = dict(zip(names, arrays.values(), strict=True))
        examples.append(_without_constants(arrays, options))
    return examples


def _without_constants(arrays: Mapping[str, Any], options: Options) -> Mapping[str, Any]:
    for name in arrays.keys() & options.constants.keys():
        stated = options.constants[name]
        if not np.array_equal(np.ravel(np.asarray(arrays[name], stated.dtype)), stated.ravel()):
            raise InputError(f"inputs: an example has another value for {name!r} than --const")
    return {name: array for name, array in arrays.items() if name not in options.constants}


def in_order(truth: Any, names: Sequence[str], source: str) -> Sequence[Any]:
    """True outputs, given by name or in order or as a lone array, as a list."""
    if isinstance(truth, Mapping):
        if list(truth) == [f"arr_{k}" for k in range(len(names))]:
            return list(truth.values())
        if missing := [name for name in names if name not in truth]:
            raise InputError(f"{source}: {unknown('array', missing[0], truth)}")
        return [truth[name] for name in names]
    truth = truth if isinstance(truth, list | tuple) else [truth]
    if len(truth) != len(names):
        raise InputError(f"{source} gave {len(truth)} outputs, and the model has {len(names)}")
    return truth


def with_example_ranks(request: Request, examples: Sequence[Example]) -> Request:
    """An input that the file gives no shape takes that of its first example."""
    unranked = {
        name: np.shape(array)
        for example in reversed(examples)
        for name, array in example.inputs.items()
        if name in request.inputs and request.inputs[name] is None and isinstance(array, np.ndarray)
    }
    return replace(request, inputs={**request.inputs, **unranked})


def _several(given: Arrays | Sequence[Arrays]) -> list[Mapping[str, Any]]:
    sources: Any = given if isinstance(given, list | tuple) else [given]
    sources = [{"arr_0": one} if hasattr(one, "__array__") else one for one in sources]
    if not all(isinstance(source, Mapping | str | os.PathLike) for source in sources):
        raise InputError(
            "inputs and expect take a dict of arrays by name, an array, the path of a .npz or "
            ".npy file, or a list of those"
        )
    return [source if isinstance(source, Mapping) else read_arrays(source) for source in sources]


def _as_inputs(model: ir.Model, request: Request, given: Mapping[str, Any]) -> dict[str, Any]:
    # From IR version 4 on, the runtime lets a caller override a weight that is also an input.
    offered = model.graph.inputs if model.ir_version > 3 else real_inputs(model)
    values = {value.name or "": value for value in offered}
    inputs: dict[str, Any] = {}
    for name, item in given.items():
        if name not in values:
            raise InputError(f"inputs: {unknown('input', name, values)}")
        value = values[name]
        if item is None and isinstance(value.type, ir.OptionalType):
            inputs[name] = None
        elif isinstance(value.type, ir.SequenceType):
            inputs[name] = [as_array(value, element) for element in item]
        else:
            inputs[name] = array = as_array(value, item)
            dims = enumerate(zip(request.inputs.get(name) or (), array.shape, strict=False))
            off = [axis for axis, (term, size) in dims if isinstance(term, int) and term != size]
            # A static model is yet to get its batch, along axis 0 or else along axis 1.
            shape = value.shape.numpy() if value.shape and value.shape.is_static() else ()
            time_first = len(shape) > 2 and shape[0] >= shape[1] and not request.axes
            misfit = off not in ([], [0], [1] if time_first else [])
            if (value.shape is not None and len(value.shape) != array.ndim) or misfit:
                shapes = f"{listed(array.shape)}, and the model takes {value.shape}"
                raise InputError(f"inputs: {name!r} is {shapes}")
    return inputs


def as_array(value: ir.Value, item: Any) -> np.ndarray:
    try:
        array = np.asarray(item)
    except ValueError as error:
        raise InputError(f"inputs must hold arrays: {error}") from error
    dtype = value.dtype
    if dtype is None or not np.can_cast(array.dtype, dtype.numpy(), "same_kind"):
        raise InputError(f"inputs: {value.name!r} holds {array.dtype}, and the model takes {dtype}")
    return array.astype(dtype.numpy())
