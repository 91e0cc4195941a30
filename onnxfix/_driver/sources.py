"""Open the model and any other exports of it, and repair them."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from onnxfix._driver import patterns, several
from onnxfix._driver.run import Progress, quiet, run
from onnxfix._driver.several import Result
from onnxfix._errors import InputError
from onnxfix._files import Document
from onnxfix._options import Options
from onnxfix._report import RepairError, Report

logger = logging.getLogger("onnxfix")
Path = str | os.PathLike[str]


def is_program(model: object) -> bool:
    exporter = sys.modules.get("torch.onnx")
    return exporter is not None and isinstance(model, exporter.ONNXProgram)


@contextlib.contextmanager
def attempted(
    source: Any,
    options: Options,
    check_only: bool = False,
    progress: Progress = quiet,
    destinations: Sequence[Path] = (),
) -> Iterator[Result]:
    """The result can be read within the block. No source may need one of `destinations`."""
    sources = [source, *options.also]
    names = [several.name_of(one, position) for position, one in enumerate(sources)]
    paths = {os.path.realpath(one) for one in options.also if isinstance(one, str | os.PathLike)}
    for path in (path for path in destinations if os.path.realpath(path) in paths):
        raise InputError(f"{os.fspath(path)} is one of the exports, and would be overwritten")
    with contextlib.ExitStack() as stack:
        documents = [stack.enter_context(_open(one, options)) for one in sources]
        for document in documents:
            for path in destinations:
                document.protect_weights(path)
        options = patterns.expanded(documents[0].model, options)
        if options.also:
            yield several.run(documents, names, options, check_only, progress)
        else:
            yield Result(documents[0], *run(documents[0], options, check_only, progress))


def _open(model: Any, options: Options) -> Document:
    model = model.model if is_program(model) else model
    if not isinstance(model, str | os.PathLike | onnx.ModelProto | ir.Model):
        kinds = "a ModelProto, an ir.Model, an ONNXProgram or a path"
        raise InputError(f"the model must be {kinds}, not {type(model).__name__}")
    return Document(model, options.budget)


def repaired(result: Result) -> ir.Model:
    """A refusal raises `RepairError`."""
    if result.model is None:
        raise RepairError(str(result.report), result.report)
    logger.info("%s", result.report)
    return result.model


def repair_in_memory(model: Any, options: Options) -> tuple[Any, Report]:
    """An `ir.Model` for an `ir.Model`, and a `ModelProto` for anything else."""
    with attempted(model, options) as result:
        convert = result.document.to_ir if isinstance(model, ir.Model) else result.document.to_proto
        return convert(repaired(result)), result.report
