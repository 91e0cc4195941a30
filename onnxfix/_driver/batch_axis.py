"""Give a batch axis to inputs that have none, where a shape asks for one more dim.

f(x[3,H,W])  ->  Unsqueeze(f(Squeeze(x[1,3,H,W])))

The result is the original that the repair frees, and that its checks compare with.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnxfix._findings import fixed
from onnxfix._graphs import dims_of, real_inputs
from onnxfix._options import Options
from onnxfix._results import Finding, listed
from onnxfix._rewrite.emit import Emitter
from onnxfix._rewrite.saved_shapes import set_dims


def add(model: ir.Model, options: Options) -> list[Finding]:
    """Change `model`, and return a finding for each input."""
    values = [value for value in real_inputs(model) if _lacks_one(value, options)]
    if not values:
        return []
    model.opset_imports.setdefault("", 13)
    emitter, findings = Emitter(model), []
    batched = any(_has_batch(value, values[0], options) for value in real_inputs(model))
    if not batched:
        for value in list(model.graph.outputs):
            dims = dims_of(value)
            if isinstance(value.type, ir.TensorType) and dims is not None and dims[:1] != (1,):
                new = emitter.node("Unsqueeze", [value], {"axes": [0]}).outputs[0]
                emitter.take_over(value, new)
                set_dims(new, (1, *dims))
    for value in values:
        dims, row = dims_of(value) or (), emitter.read_through(value, "Squeeze", {"axes": [0]})
        set_dims(value, (1, *dims))
        message, after = f"{value.name!r} had no batch axis", listed(("batch", *dims))
        findings.append(fixed("no-batch-axis", row, message, listed(dims), after))
    return findings


def _lacks_one(value: ir.Value, options: Options) -> bool:
    """A first axis of 1 that would have to change is more likely the batch, and a dim too many."""
    spec, dims = options.shapes.get(value.name or ""), dims_of(value)
    if not isinstance(spec, Sequence) or isinstance(spec, str) or dims is None:
        return False
    if len(spec) != len(dims) + 1 or value.is_graph_output():
        return False
    return not dims or ((spec[1] == dims[0] or dims[0] != 1) and dims[0] != spec[0])


def _has_batch(value: ir.Value, like: ir.Value, options: Options) -> bool:
    """Whether the input is to have the same batch on an axis that it has already."""
    spec, first = (options.shapes.get(v.name or "") for v in (value, like))
    named = spec.values() if isinstance(spec, dict) else spec or dims_of(value) or ()
    return first is not None and not _lacks_one(value, options) and first[0] in named
