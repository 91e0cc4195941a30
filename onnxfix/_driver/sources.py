"""Open the model and any other exports of it, and repair them."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import onnx
import onnx_ir as ir

from onnxfix._budget import Budget, OutOfTimeError
from onnxfix._driver import (
    batch_axis,
    constants,
    failing_input,
    patterns,
    several,
    target_opset,
    two_models,
)
from onnxfix._driver.outputs import Outputs
from onnxfix._driver.run import Progress, quiet, refused_report, run
from onnxfix._driver.several import Result
from onnxfix._errors import InputError, OptionError
from onnxfix._files import Document
from onnxfix._findings import unwritten
from onnxfix._options import DECLARED, Options, is_empty
from onnxfix._report import RepairError, Report
from onnxfix._results import Finding, Outcome
from onnxfix._verify.failures import out_of_time

logger = logging.getLogger("onnxfix")
Path = str | os.PathLike[str]
NO_FILES = Outputs()
FOR_COMPARING = (
    "shapes",
    "axis",
    "ranges",
    "batch",
    "inputs",
    "custom_ops",
    "rtol",
    "atol",
    *vars(Budget()),
)


def is_program(model: object) -> bool:
    exporter = sys.modules.get("torch.onnx")
    return exporter is not None and isinstance(model, exporter.ONNXProgram)


@contextlib.contextmanager
def attempted(
    source: Any,
    options: Options,
    *,
    check_only: bool = False,
    progress: Progress = quiet,
    outputs: Outputs = NO_FILES,
) -> Iterator[Result]:
    """Write the `outputs` and yield the result, whose weights can be read within the block."""
    target_opset.check(options)
    sources = [source, *options.also]
    names = [
        several.name_of(one, position, options.also_name) for position, one in enumerate(sources)
    ]
    written = outputs.paths(source, options, check_only)
    with contextlib.ExitStack() as stack:
        documents = [stack.enter_context(open_document(one, options)) for one in sources]
        options, added = constants.read(documents[0].model, options), []
        for document in reversed(documents):
            for path in written:
                document.protect_weights(path)
            added = constants.store(document.model, options)
        options = failing_input.with_freed_axes(documents[0].model, options)
        options = patterns.by_name(documents[0].model, options)
        new_axes, *_ = (batch_axis.add(document.model, options) for document in documents)
        added += new_axes
        options = patterns.expanded(documents[0].model, options)
        work = functools.partial(_repair, documents, names, options, check_only, progress)
        result = _in_time(documents[0], options, check_only, work)
        result = _with_findings(result, added) if added else result
        if check_only and isinstance(source, str | os.PathLike):
            result = replace(result, report=replace(result.report, model=os.fspath(source)))
        if outputs.model is not None:
            result = _with_losses(result, outputs.model)
            progress("saving")
        outputs.write(result, options, documents)
        yield result


def compared(
    sources: Sequence[Any],
    options: Options,
    progress: Progress = quiet,
    outputs: Outputs = NO_FILES,
) -> Report:
    """Return the report of comparing two models, and write it if `outputs` asks for that."""
    for name in (n for n in DECLARED if n not in FOR_COMPARING):
        if not is_empty(given := getattr(options, name)) and _is_given(name, given):
            raise OptionError(name, "has no meaning where two models are compared")
    names = [
        os.fspath(s) if isinstance(s, str | os.PathLike) else f"the {word} model"
        for s, word in zip(sources, ("first", "second"), strict=True)
    ]
    written = outputs.paths(sources, options, True)
    with contextlib.ExitStack() as stack:
        documents = [stack.enter_context(open_document(one, options)) for one in sources]
        for document, path in itertools.product(documents, written):
            document.protect_weights(path)
        options = patterns.by_name(documents[0].model, options)
        options = patterns.expanded(documents[0].model, options)

        def work() -> Result:
            return Result(
                documents[0], None, two_models.compare(documents, names, options, progress)
            )

        result = _in_time(documents[0], options, True, work)
        outputs.write(result, options, documents)
        return result.report


def _is_given(name: str, value: object) -> bool:
    return hasattr(value, "__array__") or value != getattr(Options(), name)


def _repair(
    documents: Sequence[Document],
    names: Sequence[str],
    options: Options,
    check_only: bool,
    progress: Progress,
) -> Result:
    if options.also:
        return several.run(documents, names, options, check_only, progress)
    return Result(documents[0], *run(documents[0], options, check_only, progress))


def _in_time(
    document: Document, options: Options, check_only: bool, work: Callable[[], Result]
) -> Result:
    with contextlib.suppress(OutOfTimeError), options.budget.timed():
        return work()
    refusal = out_of_time(options.budget.max_seconds, "the checks had ended", "--max-seconds")
    report = refused_report(refusal, ())
    return Result(document, None, replace(report, outcome="faulty") if check_only else report)


def _with_findings(result: Result, added: list[Finding]) -> Result:
    """The result with what was done before the repair began."""
    report, written = result.report, result.model is not None
    findings = (*report.findings, *(added if written else unwritten(added)))
    outcome: Outcome = "repaired" if written else report.outcome
    if outcome == "unchanged" and any(finding.status == "fixed" for finding in added):
        outcome = "faulty"
    return replace(result, report=replace(report, outcome=outcome, findings=findings))


def _with_losses(result: Result, destination: Path) -> Result:
    if result.model is None or not (lost := result.document.lost_in(result.model, destination)):
        return result
    message = f"ONNX's text syntax has no place for {', '.join(lost)}, which the file goes without"
    note = Finding(
        "metadata-lost",
        None,
        "note",
        message,
        advice="write .onnx or .textproto, which keep everything",
    )
    return replace(result, report=replace(result.report, findings=(*result.report.findings, note)))


def open_document(model: Any, options: Options) -> Document:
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
