"""Turn inputs into constants, for `--const`. The result is the original that is repaired."""

from __future__ import annotations

import json
import os
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix._errors import InputError
from onnxfix._files import read_arrays
from onnxfix._graphs import dims_of
from onnxfix._options import Options, unknown
from onnxfix._results import Finding, listed
from onnxfix._shapes import stated

SHORT = 8  # entries that a finding spells out


def read(model: ir.Model, options: Options) -> Options:
    """Return the options with an array for each constant, which a reference is given too."""
    inputs = {value.name or "": value for value in model.graph.inputs}
    for name in options.constants:
        if name not in inputs:
            raise InputError(f"--const: {unknown('input', name, inputs)}")
    arrays = {name: _array(inputs[name], given) for name, given in options.constants.items()}
    options = replace(options, constants=arrays, stated_constants=options.constants)
    if (reference := options.reference) is not None and arrays:
        options = replace(options, reference=lambda feed: reference(feed | arrays))
    return options


def store(model: ir.Model, options: Options) -> list[Finding]:
    """Change `model`, and return a note for each input. The options have been through `read`."""
    notes = []
    for value in [value for value in model.graph.inputs if value.name in options.constants]:
        array = options.constants[value.name or ""]
        texts = ir.StringTensor(np.char.encode(array), name=value.name) if _is_text(value) else None
        value.const_value = texts or ir.tensor(array, name=value.name)
        value.const_value.doc_string = stated.MARK
        value.shape = ir.Shape(array.shape)
        model.graph.register_initializer(value)
        if model.ir_version > 3:  # before that, every constant is listed as an input
            model.graph.inputs.remove(value)
        shown = array.tolist() if array.size <= SHORT else f"a tensor of {listed(array.shape)}"
        message = f"the input {value.name!r} is now a constant"
        notes.append(Finding("constant-input", None, "note", message, after=str(shown)))
    return notes


def is_file(given: object) -> bool:
    return isinstance(given, os.PathLike) or str(given).lower().endswith((".npy", ".npz"))


def _is_text(value: ir.Value) -> bool:
    return value.dtype == ir.DataType.STRING


def _array(value: ir.Value, given: Any) -> np.ndarray:
    problem = f"--const {value.name}: "
    if not isinstance(value.type, ir.TensorType):
        raise InputError(problem + "only a tensor can become a constant")
    array, dims = _numbers(value, given), dims_of(value)
    if not _is_text(value):
        array = _exactly(array, value.type.dtype, problem)
    if dims is None:
        return array
    numbers = [dim for dim in dims if isinstance(dim, int)]
    if array.size == 1 and len(numbers) == len(dims):
        return np.full(numbers, array.ravel()[0], array.dtype)
    pairs = zip(dims, array.shape, strict=False)
    if array.ndim != len(dims) or any(isinstance(a, int) and a != b for a, b in pairs):
        shapes = f"the input is {value.shape}, and the value is {listed(array.shape)}"
        raise InputError(f"{problem}{shapes}; give a .npy file of the input's shape")
    return array


def _numbers(value: ir.Value, given: Any) -> np.ndarray:
    if isinstance(given, str | os.PathLike) and is_file(given):
        arrays = read_arrays(given)
        if value.name not in arrays and len(arrays) > 1:
            raise InputError(f"--const: {unknown('array', value.name, arrays)}")
        return arrays.get(value.name or "", next(iter(arrays.values())))
    try:
        if _is_text(value) or not isinstance(given, str):
            return np.asarray(given, str if _is_text(value) else None)
        is_listed = given.lower() in ("true", "false") or given.startswith("[")
        is_whole = given.strip().lstrip("+-").isdigit()
        return np.asarray(json.loads(given.lower()) if is_listed else (float, int)[is_whole](given))
    except ValueError:
        problem = f"{given!r:.60} is no number, no list of numbers and no .npy file"
        raise InputError(f"--const {value.name}: {problem}") from None


def _exactly(array: np.ndarray, dtype: ir.DataType, problem: str) -> np.ndarray:
    """Return the array in that type. Floats may be rounded, and nothing else may change."""
    if array.dtype.kind in "biuf" or array.dtype == dtype.numpy():
        with np.errstate(all="ignore"):
            converted = array.astype(dtype.numpy())
        if dtype.is_floating_point():
            is_kept = np.array_equal(np.isfinite(converted), np.isfinite(array))
        else:
            is_kept = converted.tolist() == array.tolist()
        if is_kept:
            return converted
    raise InputError(f"{problem}the input is {dtype}, which cannot hold that value")
