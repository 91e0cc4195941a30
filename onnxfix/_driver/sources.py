"""Open the model and any other exports of it, and repair them."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import onnx
import onnx_ir as ir

from onnxfix._deploy import page, triton
from onnxfix._deploy.picture import Pictures
from onnxfix._driver import batch_axis, patterns, several
from onnxfix._driver.request import read_request
from onnxfix._driver.run import Progress, quiet, run
from onnxfix._driver.several import Result
from onnxfix._errors import InputError, OptionError
from onnxfix._files import Document, check_destination, write_text
from onnxfix._findings import unwritten
from onnxfix._options import Options
from onnxfix._report import RepairError, Report
from onnxfix._results import Finding, Outcome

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
    extras = _extra_files(source, options, destinations, check_only)
    for path in (path for path in (*destinations, *extras) if os.path.realpath(path) in paths):
        raise InputError(f"{os.fspath(path)} is one of the exports, and would be overwritten")
    with contextlib.ExitStack() as stack:
        documents = [stack.enter_context(_open(one, options)) for one in sources]
        options, added = patterns.by_name(documents[0].model, options), []
        for document in reversed(documents):
            for path in (*destinations, *extras):
                document.protect_weights(path)
            added = batch_axis.add(document.model, options)
        options = patterns.expanded(documents[0].model, options)
        if options.also:
            result = several.run(documents, names, options, check_only, progress)
        else:
            result = Result(documents[0], *run(documents[0], options, check_only, progress))
        result = _with_findings(result, added) if added else result
        config = (
            result.model and options.triton_config and triton.config(result.model, result.report)
        )
        if options.html:
            write_text(
                options.html,
                _page(result, options, names[0] if isinstance(source, str | os.PathLike) else ""),
            )
        yield result
        if config and options.triton_config:
            write_text(options.triton_config, config)


def _extra_files(
    source: Any, options: Options, destinations: Sequence[Path], check_only: bool
) -> list[Path]:
    """The page and the configuration. Neither may take the place of another file of the call."""
    if options.triton_config is None and options.html is None:
        return []
    if check_only and options.triton_config:
        raise OptionError("triton_config", "describes a repaired model, and a check writes none")
    given = (options.inputs, options.expect, options.custom_ops, source, destinations)
    listed = (item for one in given for item in (one if isinstance(one, list | tuple) else [one]))
    taken = {os.path.realpath(item) for item in listed if isinstance(item, str | os.PathLike)}
    taken |= {f"{os.path.realpath(path)}.data" for path in destinations}
    extras = {name: getattr(options, name) for name in ("triton_config", "html")}
    for name, path in ((name, path) for name, path in extras.items() if path is not None):
        check_destination(path)
        if os.path.realpath(path) in taken:
            raise OptionError(name, f"would overwrite {os.fspath(path)}")
        taken.add(os.path.realpath(path))
    return list(filter(None, extras.values()))


def _with_findings(result: Result, added: list[Finding]) -> Result:
    """The result with what was done before the repair began."""
    report, written = result.report, result.model is not None
    findings = (*report.findings, *(added if written else unwritten(added)))
    outcome: Outcome = "repaired" if written else report.outcome
    outcome = "faulty" if outcome == "unchanged" else outcome
    return replace(result, report=replace(report, outcome=outcome, findings=findings))


def _page(result: Result, options: Options, title: str) -> str:
    original = result.document.model
    request = read_request(original, replace(options, traced={}, ranges={}, batch=None))
    repaired = (
        None if result.model is None else (result.model, read_request(result.model, Options()))
    )
    return page.render(
        result.report, Pictures((original, request), repaired), os.path.basename(title)
    )


def _open(model: Any, options: Options) -> Document:
    model = model.model if is_program(model) else model
    if not isinstance(model, str | os.PathLike | bytes | onnx.ModelProto | ir.Model):
        kinds = "a ModelProto, its bytes, an ir.Model, an ONNXProgram or a path"
        raise InputError(f"the model must be {kinds}, not {type(model).__name__}")
    return Document(model, options.budget)


def repaired(result: Result) -> ir.Model:
    """A refusal raises `RepairError`."""
    if result.model is None:
        raise RepairError(str(result.report), result.report)
    logger.info("%s", result.report)
    return result.model


def repair_in_memory(model: Any, options: Options) -> tuple[Any, Report]:
    """An `ir.Model` or bytes for the same, and a `ModelProto` for anything else."""
    with attempted(model, options) as result:
        convert = result.document.to_ir if isinstance(model, ir.Model) else result.document.to_proto
        fixed: Any = convert(repaired(result))
        return fixed.SerializeToString() if isinstance(model, bytes) else fixed, result.report
