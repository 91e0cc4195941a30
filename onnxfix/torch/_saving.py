"""Write a model where, and in the way that, the export call asked."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir
from torch.onnx import ONNXProgram

from onnxfix._budget import Budget
from onnxfix._files import Document


def is_path(f: object) -> bool:
    return isinstance(f, str | os.PathLike)


def save(model: ir.Model, f: Any, options: Mapping[str, Any], dynamo: bool) -> None:
    weights = options.get("export_params", True)
    if dynamo and is_path(f):
        ONNXProgram(model, None).save(
            f,
            include_initializers=weights,
            keep_initializers_as_inputs=options.get("keep_initializers_as_inputs", False),
            external_data=options.get("external_data", True),
        )
        return
    with Document(model, Budget()) as document:
        graph = document.model.graph
        for value in [] if weights or dynamo else graph.inputs:
            graph.initializers.pop(value.name or "", None)
        if is_path(f):
            document.save(document.model, f)
        else:
            f.write(document.to_proto(document.model).SerializeToString())


def keep(model: ir.Model, f: Any, options: Mapping[str, Any], dynamo: bool) -> Path:
    """Save an unrepaired export beside `f`, and never as `f`, where it would pass for checked."""
    wanted = Path(f) if is_path(f) else Path(tempfile.mkdtemp(prefix="onnxfix-")) / "model.onnx"
    path = wanted.with_name(f"{wanted.stem}.unrepaired{wanted.suffix}")
    save(model, path, options, dynamo)
    return path
