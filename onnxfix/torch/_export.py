"""`torch.onnx.export`, followed by a repair and a check against the module."""

from __future__ import annotations

import contextlib
import inspect
import logging
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import onnx_ir as ir
import torch
from torch.export import ExportedProgram
from torch.onnx import ONNXProgram, TrainingMode

from onnxfix._driver.run import KEEP_THE_BATCH
from onnxfix._errors import InputError
from onnxfix._files import check_destination
from onnxfix._findings import RefusalError, unwritten
from onnxfix._progress import spinner
from onnxfix._report import RepairError, Report
from onnxfix.torch import _saving
from onnxfix.torch._arguments import Arguments, positional, split
from onnxfix.torch._exporters import DynamoExporter, Exporter, ScriptExporter, torch_export
from onnxfix.torch._goal import DynamicAxes
from onnxfix.torch._program import repair_program
from onnxfix.torch._reference import Reference
from onnxfix.torch._reports import publish
from onnxfix.torch._routes import deliver, first_draft
from onnxfix.torch._settings import MAX_SECONDS, Settings
from onnxfix.torch._state import Snapshot

logger = logging.getLogger("onnxfix")
LOOP = f'{KEEP_THE_BATCH}, or try repair={{"loop_batch": True}}, which runs each sample alone'
_SIGNATURE = inspect.signature(torch.onnx.export)
_MODES = {TrainingMode.EVAL: False, TrainingMode.TRAINING: True}
_one_at_a_time = threading.RLock()  # torch's exporters keep their state in globals
_exporting = ContextVar("onnxfix_exporting", default=False)


def is_exporting() -> bool:
    """Whether a call of `torch.onnx.export` is our own."""
    return _exporting.get()


def export(
    model: Any,
    args: Any = (),
    f: Any = None,
    *,
    examples: Sequence[Any] = (),
    repair: Mapping[str, Any] | None = None,
    max_seconds: float = MAX_SECONDS,
    **options: Any,
) -> ONNXProgram | None:
    """Export as `torch.onnx.export` does, repair the result, and check it against `model`.

    It takes the same arguments and returns the same. The axes in `dynamic_shapes` or
    `dynamic_axes` are made to work, and no others are freed. See `reports` for the report.

    Args:
        examples: Further inputs to compare on, each in the form of `args`.
        repair: Options of `onnxfix.repair`, such as `rtol`, `custom_ops` or `ranges`.
            `{"require": None}` accepts an axis that could not be compared with the module.
        max_seconds: No further step is begun after this time.

    Raises:
        RepairError: The export cannot be made to agree with the module. `f` is not written; the
            message says where the unrepaired export was kept.
        InputError: The dynamic axes do not fit the example, `f` cannot be written, or it takes
            another exporter or opset.
    """
    _SIGNATURE.bind(model, args, f, **options)
    settings = Settings(examples, repair or {}, max_seconds)
    if _saving.is_path(f):
        check_destination(f)
    elif f is not None and not hasattr(f, "write"):
        raise InputError(f"f must be a path, a binary file or None, not {type(f).__name__}")
    with _exclusively():
        if isinstance(model, ExportedProgram):
            return _export_program(model, args, f, options, settings)
        with tempfile.TemporaryDirectory(prefix="onnxfix-", ignore_cleanup_errors=True) as folder:
            exporter = _exporter(model, args, f, options, Path(folder).resolve())
            return _export_module(exporter, f, settings)


@contextlib.contextmanager
def _exclusively() -> Iterator[None]:
    token = _exporting.set(True)
    try:
        with _one_at_a_time:
            yield
    finally:
        _exporting.reset(token)


def _exporter(module: Any, args: Any, f: Any, options: dict[str, Any], folder: Path) -> Exporter:
    kwargs = options.pop("kwargs", None)
    exportable: Any = getattr(torch.onnx, "ExportableModule", ())  # not in torch 2.9
    if isinstance(module, exportable):
        options["dynamo"] = True
        if isinstance(args, tuple) and not args and not kwargs:
            args, kwargs = module.example_arguments()
            for name in ("input_names", "output_names", "dynamic_shapes"):
                if options.get(name) is None:
                    options[name] = getattr(module, name)()
    dynamo = options.get("dynamo", True) is True
    args, kwargs = split(module, args, kwargs, dynamo)
    if dynamo:
        return DynamoExporter(module, Arguments.of(args, kwargs), options, Snapshot(module))
    if f is None:
        raise InputError("with dynamo=False nothing is returned, so f must be a path or a file")
    example = Arguments.of(positional(module, args, kwargs), None)
    return ScriptExporter(module, example, options, Snapshot(module), folder)


def _export_module(exporter: Exporter, f: Any, settings: Settings) -> ONNXProgram | None:
    options, dynamo = exporter.options, isinstance(exporter, DynamoExporter)
    draft = first_draft(exporter)
    training = None if dynamo else _MODES.get(options.get("training", TrainingMode.EVAL))
    reference = Reference(exporter.module, exporter.snapshot, training)
    try:
        with spinner(options.get("verbose") is not False) as show:
            goal = DynamicAxes.of(draft, exporter.rules(draft), reference)
            result = deliver(exporter, goal, draft, settings, settings.clock(show))
    except RefusalError as refusal:
        report = Report("refused", unwritten(refusal.findings), passes=refusal.passes)
        _refuse(report, draft.model, f, options, dynamo)
    if f is not None:
        _saving.save(result.model, f, options, dynamo)
    publish(result.report)
    program = result.draft.program
    return None if program is None else ONNXProgram(result.model, program.exported_program)


def _export_program(
    exported: ExportedProgram, args: Any, f: Any, options: dict[str, Any], settings: Settings
) -> ONNXProgram:
    """The module is gone, so the program's own axes are the goal and its graph is the truth."""
    program = torch_export(exported, args, None, **options)
    assert program is not None
    try:
        asked = {"keep_static": True, "require": "verified", **settings.repair}
        fixed, report = repair_program(program, asked, settings.examples)
    except RepairError as error:
        _refuse(error.report, program.model, f, options, True)
    if f is not None:
        _saving.save(fixed.model, f, options, True)
    publish(report)
    return fixed


def _refuse(
    report: Report, model: ir.Model, f: Any, options: Mapping[str, Any], dynamo: bool
) -> NoReturn:
    findings = (
        replace(f, advice=LOOP) if f.advice == KEEP_THE_BATCH else f for f in report.findings
    )
    publish(report := replace(report, findings=tuple(findings)))
    path = _saving.keep(model, f, options, dynamo)
    raise RepairError(f"{report}\n  The unrepaired export is {path}", report) from None
