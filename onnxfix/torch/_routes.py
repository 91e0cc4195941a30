"""The ways to a right model, from the cheapest on."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from onnxfix._errors import InputError, OnnxfixError
from onnxfix._findings import Finding, RefusalError
from onnxfix.torch._arguments import Arguments
from onnxfix.torch._attempt import Result, attempt
from onnxfix.torch._exporters import (
    Draft,
    DynamoExporter,
    Exporter,
    ScriptExporter,
    first_line,
)
from onnxfix.torch._goal import Goal, Sizes
from onnxfix.torch._refit import refit

logger = logging.getLogger("onnxfix")


def first_draft(exporter: Exporter) -> Draft:
    """If the export fails, say which other would succeed. Where none does, torch's error stands."""
    try:
        return exporter.first()
    except OnnxfixError:
        raise
    except RuntimeError as error:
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


NEWEST_SCRIPT_OPSET = 20


def deliver(exporter: Exporter, goal: Goal, first: Draft) -> Result:
    """The first repair that agrees with the module. A refusal is that of the first draft."""
    refusals: list[RefusalError] = []
    narrow: list[Result] = []
    remarks: list[Finding] = []
    for draft in _drafts(exporter, goal, first, remarks):
        try:
            result = attempt(goal, draft)
        except RefusalError as refusal:
            logger.debug("this draft is refused: %s", refusal)
            refusals.append(refusal)
            continue
        if result.whole:
            return result
        narrow.append(result)
    if narrow:
        logger.warning("the model takes fewer sizes than the module:\n%s", narrow[0].report)
        return narrow[0]
    raise RefusalError([*refusals[0].findings, *first.notes, *remarks])


def _drafts(
    exporter: Exporter, goal: Goal, first: Draft, remarks: list[Finding]
) -> Iterator[Draft]:
    """The export as it came; one from a plainer example; one with formulas for its constants."""
    yield first
    if not goal.rules:
        return
    try:
        start, draft = _plain_sizes(goal), first
        if start != goal.sizes:
            draft = _noted(_again(exporter, goal.at(start)), first, f"at {_spell(start)}")
            yield draft
        others = _other_sizes(goal, start)
        if isinstance(exporter, ScriptExporter):
            draft = _again(exporter, goal.at(start), unfolded=True)
        drafts = [_again(exporter, goal.at(sizes), unfolded=True) for sizes in others]
        where = f"at {'; '.join(map(_spell, others))}"
        yield refit([_noted(replace(draft, notes=()), first, where), *drafts], remarks)
    except RefusalError as refusal:
        remarks += refusal.findings


def _again(exporter: Exporter, arguments: Arguments, unfolded: bool = False) -> Draft:
    try:
        return exporter.again(arguments, unfolded)
    except Exception as error:
        message = f"the export fails at another size: {first_line(error)}"
        raise RefusalError([Finding("re-exported", None, "note", message)]) from error


def _noted(draft: Draft, first: Draft, where: str) -> Draft:
    note = Finding("re-exported", None, "note", f"the module was exported again, {where}")
    return replace(draft, notes=tuple(dict.fromkeys([*first.notes, *draft.notes, note])))


def _spell(sizes: Sizes) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def _plain_sizes(goal: Goal) -> Sizes:
    """The example's sizes, with none at 1 and no two alike, as far as the module allows."""
    sizes = goal.sizes
    for k, name in enumerate(goal.sizes):
        if sizes[name] < 2 or sizes[name] in list(sizes.values())[:k]:
            sizes = goal.other(sizes, name) or sizes
    return sizes


def _other_sizes(goal: Goal, start: Sizes) -> list[Sizes]:
    """Each axis moved by itself, to see what follows it, and then all at once, to confirm that."""
    found, last = [], start
    for name in start:
        if (moved := goal.other(start, name)) is not None:
            found.append(moved)
            last = goal.other(last, name, avoid={start[name], moved[name]}) or last
    if last == start:
        message = "the module does not take enough other sizes to be exported again"
        raise RefusalError([Finding("re-exported", None, "note", message)])
    return [dict(items) for items in dict.fromkeys(tuple(s.items()) for s in (*found, last))]
