"""The ways to a right model, from the cheapest on."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from onnxfix._budget import OutOfTimeError
from onnxfix._driver import Progress
from onnxfix._errors import InputError, OnnxfixError
from onnxfix._findings import RefusalError
from onnxfix._results import Finding, listed
from onnxfix._verify.failures import out_of_time
from onnxfix.torch._arguments import Arguments
from onnxfix.torch._attempt import CheckedExport, ExportAttempt
from onnxfix.torch._exporters import (
    Draft,
    DynamoExporter,
    Exporter,
    ScriptExporter,
    first_line,
)
from onnxfix.torch._goal import DynamicAxes, Sizes, spell
from onnxfix.torch._settings import Settings
from onnxfix.torch._trials import Trials

logger = logging.getLogger("onnxfix")
NEWEST_SCRIPT_OPSET = 20
MOVED = ("moved-constant", "moved-attribute", "ambiguous-formula")


def first_draft(exporter: Exporter) -> Draft:
    """If the export fails, say which other would succeed. Where none does, torch's error stands."""
    try:
        return exporter.first()
    except OnnxfixError:
        raise
    except (RuntimeError, TypeError) as error:
        for change, succeeds in _other_exports(exporter):
            try:
                succeeds()
            except Exception as other:
                logger.debug("the export fails with %s too: %r", change, other)
                continue
            message = f"this export fails, and with {change} it succeeds: {first_line(error)}"
            raise InputError(message) from error
        raise


def _other_exports(exporter: Exporter) -> Iterator[tuple[str, Callable[[], Any]]]:
    module, example, options = exporter.module, exporter.example, exporter.options
    if not isinstance(exporter, ScriptExporter):
        return
    if (options.get("opset_version") or NEWEST_SCRIPT_OPSET) < NEWEST_SCRIPT_OPSET:
        newer = replace(exporter, options={**options, "opset_version": NEWEST_SCRIPT_OPSET})
        yield f"opset_version={NEWEST_SCRIPT_OPSET}", lambda: newer.again(example)
    modern = {**options, "dynamo": True, "opset_version": None}
    yield (
        "dynamo=True",
        lambda: DynamoExporter(module, example, modern, exporter.snapshot).again(example),
    )


def deliver(
    exporter: Exporter, goal: DynamicAxes, first: Draft, settings: Settings, progress: Progress
) -> CheckedExport:
    """The first repair that agrees with the module. A refusal is that of the first draft."""
    refusals: list[RefusalError] = []
    narrow: list[CheckedExport] = []
    remarks: list[Finding] = []
    trials = Trials.of(goal, first, [exporter.read(example) for example in settings.examples])
    try:
        for aim, drafts in _drafts(exporter, goal, first, progress):
            try:
                result = ExportAttempt(aim, drafts, trials, settings, progress).result()
            except RefusalError as refusal:
                logger.debug("this draft is refused: %s", refusal)
                refusals.append(refusal)
                remarks += _differences(drafts, refusal)
                continue
            if result.whole:
                for note in trials.notes():
                    logger.warning("%s", note.message)
                return result
            narrow.append(result)
    except RefusalError as refusal:
        remarks += refusal.findings
    except OutOfTimeError as step:
        refusals.insert(0, out_of_time(settings.max_seconds, str(step), "max_seconds"))
    if trials.tried and not narrow:  # the graph is right only as far as torch's assumptions hold
        with contextlib.suppress(RefusalError, OutOfTimeError):
            narrow.append(
                ExportAttempt(goal, [first], trials.guarded(), settings, progress).result()
            )
    if narrow:
        logger.warning("the model takes fewer sizes than the module:\n%s", narrow[0].report)
        return narrow[0]
    findings = (f for f in refusals[0].findings if f.code != "further-export")
    raise RefusalError([*findings, *first.notes, *remarks], refusals[0].passes)


def _drafts(
    exporter: Exporter, goal: DynamicAxes, first: Draft, progress: Progress
) -> Iterator[tuple[DynamicAxes, list[Draft]]]:
    """The export as it came; one from a plainer example; and several, at different sizes."""
    yield goal, [first]
    if not goal.rules:
        return
    if (tied := goal.tied()).rules != goal.rules:
        goal = tied
        yield goal, [first]

    def again(sizes: Sizes, unfolded: bool) -> Draft:
        progress(f"exporting at {spell(sizes)}")
        return _again(exporter, goal.at(sizes), unfolded)

    start = goal.plain_sizes(distinct=True)
    if start != goal.sizes:
        yield goal, [_noted(again(start, False), first, f"at {spell(start)}")]
    every = [start, *_other_sizes(goal, start)]
    base, *others = (again(sizes, True) for sizes in every)
    yield goal, [_noted(base, first, f"at {'; '.join(map(spell, every))}"), *others]


def _differences(drafts: list[Draft], refusal: RefusalError) -> Iterator[Finding]:
    """What differs among several exports that could not be made into one."""
    if len(drafts) > 1:
        yield from (replace(f, status="found") for f in refusal.findings if f.code in MOVED)
    if len(set(counts := [len(draft.model.graph) for draft in drafts])) > 1:
        message = f"at other sizes the exporter writes other nodes ({listed(counts)} of them)"
        advice = "if a Python loop or branch follows a size, write it with tensor operations"
        yield Finding("graph-varies", None, "found", message, advice=advice)


def _again(exporter: Exporter, arguments: Arguments, unfolded: bool = False) -> Draft:
    try:
        return exporter.again(arguments, unfolded)
    except Exception as error:
        message = f"the export fails at another size: {first_line(error)}"
        raise RefusalError([Finding("re-exported", None, "note", message)]) from error


def _noted(draft: Draft, first: Draft, where: str) -> Draft:
    note = Finding("re-exported", None, "note", f"the module was exported again, {where}")
    return replace(draft, notes=tuple(dict.fromkeys([*first.notes, *draft.notes, note])))


def _other_sizes(goal: DynamicAxes, start: Sizes) -> list[Sizes]:
    """Each axis moved by itself, to see what follows it, and then all at once, to confirm that."""
    found, last = [], start
    for name in start:
        if (moved := goal.other(start, name)) is not None:
            found.append(moved)
            size, tried = start[name], moved[name]
            nearby = range(min(size, tried), max(size, tried) + size // 8 + 1)
            last = goal.other(last, name, nearby) or goal.other(last, name, (size, tried)) or last
    if last == start:
        message = "the module does not take enough other sizes to be exported again"
        raise RefusalError([Finding("re-exported", None, "note", message)])
    return [dict(items) for items in dict.fromkeys(tuple(s.items()) for s in (*found, last))]
