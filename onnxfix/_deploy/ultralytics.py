"""What Ultralytics reads from a YOLO export to decide how to feed it.

It sends whole batches if `args` in the metadata has `dynamic: True`. It takes the model for one of
any image size if the first axis of the first output has a name, whatever the metadata says.
"""

from __future__ import annotations

import ast
from collections.abc import Mapping

import onnx_ir as ir

from onnxfix._graphs import all_values, dims_of, real_inputs
from onnxfix._results import Dims
from onnxfix._rewrite.saved_shapes import set_dims


def entries_for(entries: Mapping[str, str], old: Dims, new: Dims) -> dict[str, str]:
    """Return the entries of the metadata that follow the input, as they are for its `new` shape."""
    if old == new or not _is_export(entries, new):
        return {}
    values: dict[str, object] = {"batch": new[0]} if isinstance(new[0], int) else {}
    pairs = zip(_image_size(new), _image_size(old, like=new), strict=False)
    usual = [size if isinstance(size, int) else traced for size, traced in pairs]
    values |= {"imgsz": usual} if [type(size) for size in usual] == [int, int] else {}
    found = {name: str(value) for name, value in values.items()}
    try:
        arguments = dict(ast.literal_eval(entries.get("args", "")))
    except (SyntaxError, TypeError, ValueError):
        return found
    arguments |= {name: value for name, value in values.items() if name in arguments}
    if "dynamic" in arguments or not isinstance(new[0], int):
        arguments["dynamic"] = not isinstance(new[0], int)
    return found | {"args": str(arguments)}


def unname_batch(model: ir.Model) -> None:
    """Where only the batch is free, leave it without a name, or the model would get any image."""
    dims = next(map(dims_of, real_inputs(model)), None) or ()
    if not _is_export(model.metadata_props, dims) or not isinstance(dims[0], str):
        return
    if all(isinstance(size, int) for size in _image_size(dims)):
        for value in all_values(model):
            if (own := dims_of(value)) and not value.is_initializer():
                set_dims(value, tuple(None if dim == dims[0] else dim for dim in own))


def _is_export(entries: Mapping[str, str], dims: Dims) -> bool:
    return len(dims) == 4 and {"imgsz", "stride", "batch"} <= entries.keys()


def _image_size(dims: Dims, like: Dims | None = None) -> Dims:
    return dims[1:3] if (like or dims)[3] in (1, 3) else dims[2:]
