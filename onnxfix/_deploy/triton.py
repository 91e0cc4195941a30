"""The model configuration for Triton Inference Server, as protobuf text."""

from __future__ import annotations

import json
from collections.abc import Iterator

import onnx_ir as ir

from onnxfix._errors import InputError
from onnxfix._graphs import dims_of, real_inputs
from onnxfix._results import Axis, Results

USUAL_BATCH = 8
LARGEST_BATCH = 2**31 - 1  # the field is an int32
TYPES = {"FLOAT": "FP32", "DOUBLE": "FP64", "FLOAT16": "FP16", "BFLOAT16": "BF16"}
TYPES |= {f"{sign}INT{bits}": f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)}
TYPES |= {"BOOL": "BOOL", "STRING": "STRING"}


def config(model: ir.Model, report: Results) -> str:
    """The model's name is left out, so it is that of its folder."""
    batch = next((axis for axis in report.axes if axis.batch), None)
    why_not = _obstacle(report, batch)
    lines = ['backend: "onnxruntime"']
    if batch is None or why_not:
        lines += [f"# Triton does not batch this model: {why_not}.", "max_batch_size: 0"]
    else:
        tops = (batch.range and batch.range[1], batch.limits.max)
        top = min(filter(None, tops), default=USUAL_BATCH)
        lines.append(f"max_batch_size: {min(top, LARGEST_BATCH)}")
    for kind, values in (("input", real_inputs(model)), ("output", model.graph.outputs)):
        for value in values:
            lines += [f"{kind} {{", *(f"  {line}" for line in _fields(value, not why_not)), "}"]
    if batch is not None and not why_not:
        apart = "# Requests are not batched together, since the batch is not verified."
        lines.append("dynamic_batching { }" if batch.evidence == "verified" else apart)
    return "\n".join(lines) + "\n"


def _obstacle(report: Results, batch: Axis | None) -> str | None:
    if batch is None or batch.limits.min > 1:
        return "it has no batch that takes any size"
    if any(finding.code == "coupled-rows" for finding in report.findings):
        return "each sample's output depends on the rest of the batch"
    firsts = {(dims or (None,))[0] for dims in (*report.inputs.values(), *report.outputs.values())}
    if batch.limits.max == 1 or (
        any(isinstance(first, int) for first in firsts) and len(firsts) == 1
    ):
        return "its batch is fixed"
    return None if firsts == {batch.name} else "the batch is not on every axis 0; see --batch-first"


def _fields(value: ir.Value, batched: bool) -> Iterator[str]:
    dims = dims_of(value)
    if not isinstance(value.type, ir.TensorType):
        raise InputError(f"Triton takes only tensors, and {value.name!r} is none; try --portable")
    if value.type.dtype.name not in TYPES or dims is None:
        lack = "of unknown rank" if dims is None else f"of type {value.type.dtype.name}"
        raise InputError(f"Triton takes no tensor {lack}, as {value.name!r} is")
    if 0 in dims:
        raise InputError(f"Triton takes no dim of 0, and {value.name!r} is {value.shape}")
    sizes = [dim if isinstance(dim, int) else -1 for dim in dims[batched:]]
    yield f"name: {json.dumps(value.name, ensure_ascii=False)}"
    yield f"data_type: TYPE_{TYPES[value.type.dtype.name]}"
    yield f"dims: {sizes or [1]}"  # a configuration has no empty dims
    if batched and not sizes:
        yield "reshape { shape: [] }"
