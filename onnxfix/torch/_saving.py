"""Write a model where, and in the way that, the export call asked."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxfix._budget import Budget
from onnxfix._files import Document
from onnxfix._files.audience import Audience
from onnxfix._files.weight_files import Destination


def is_path(f: object) -> bool:
    return isinstance(f, str | os.PathLike)


def save(model: ir.Model, f: Any, options: Mapping[str, Any], dynamo: bool) -> None:
    with Document(model, Budget()) as document:
        if dynamo and not is_path(f):
            options = {}  # torch's own exporter takes no open file
        _arrange_weights(document.model.graph, options, dynamo)
        if is_path(f):
            suffix = ".data" if dynamo and options.get("external_data", True) else None
            with _open_handles_updated(f):
                document.save(document.model, Destination(Path(f), Audience(), suffix=suffix))
        else:
            f.write(document.to_proto(document.model).SerializeToString())


@contextlib.contextmanager
def _open_handles_updated(path: str | os.PathLike[str]) -> Iterator[None]:
    """Copy the model into the file that its rename has replaced, once the block has succeeded.

    torch writes into that very file, so a caller may be holding it open, as a temporary one.
    """
    if os.name == "nt" or not os.path.isfile(path) or os.path.islink(path):
        yield
        return
    with open(path, "r+b") as old:
        yield
        if not os.fstat(old.fileno()).st_nlink:  # under another name it is another model
            with open(path, "rb") as new, contextlib.suppress(OSError):  # the path has the model
                shutil.copyfileobj(new, old)
                old.truncate()


def _arrange_weights(graph: ir.Graph, options: Mapping[str, Any], dynamo: bool) -> None:
    """List the weights as inputs, or leave them out, as each of torch's exporters would."""
    if dynamo and options.get("keep_initializers_as_inputs"):
        graph.inputs.extend([v for v in graph.initializers.values() if not v.is_graph_input()])
    if not options.get("export_params", True):
        for value in list(graph.initializers.values() if dynamo else graph.inputs):
            graph.initializers.pop(value.name or "", None)


def keep(model: ir.Model, f: Any, options: Mapping[str, Any], dynamo: bool) -> Path:
    """Save an unrepaired export under a new name beside `f`, where it cannot pass for checked."""
    wanted = Path(f) if is_path(f) else Path(tempfile.mkdtemp(prefix="onnxfix-")) / "model.onnx"
    marks = (f"unrepaired{number if number > 1 else ''}" for number in itertools.count(1))
    paths = (wanted.with_name(f"{wanted.stem}.{mark}{wanted.suffix}") for mark in marks)
    path = next(path for path in paths if not os.path.lexists(path))
    save(model, path, options, dynamo)
    return path
