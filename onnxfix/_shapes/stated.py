"""Numbers that the user gave with `--const`. No exporter traced them, so none is a baked size."""

from __future__ import annotations

import onnx_ir as ir

from onnxfix._families import VIEWS

MARK = "given to onnxfix with --const"  # the doc string of such a tensor
HANDING_ON = (*VIEWS, "Identity", "Cast", "Concat")


def read_by(node: ir.Node) -> ir.Value | None:
    """Return a stated constant that the node reads, be it through views, casts and Concats."""
    queue = [value for value in node.inputs if value is not None]
    seen = set(queue)
    for value in queue:
        if value.const_value is not None and value.const_value.doc_string == MARK:
            return value
        source = value.producer()
        if source is not None and source.op_type in HANDING_ON:
            carried = source.inputs if source.op_type == "Concat" else source.inputs[:1]
            queue += (v for v in carried if v is not None and v not in seen)
            seen.update(v for v in carried if v is not None)
    return None
