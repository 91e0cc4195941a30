"""One repair, from a model to another and its report."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from onnxfix._driver import (
    default_batch,
    finalisation,
    followers,
    further_export,
    layouts,
    metadata,
    patterns,
    serving,
    survey,
)
from onnxfix._driver.loop import PassLoop
from onnxfix._driver.request import read_request
from onnxfix._driver.search import Delivery, Failure, Search, Start
from onnxfix._driver.suggestion import as_called, keywords_for, suggest
from onnxfix._errors import InputError
from onnxfix._families import DYNAMIC_QUANTIZERS
from onnxfix._files import Document
from onnxfix._findings import NoVerdictError, RefusalError, SuspectError, unwritten
from onnxfix._flags import pasteable, spell
from onnxfix._graphs import dims_of, label
from onnxfix._options import Options, is_empty, unknown
from onnxfix._passes.base import Goal
from onnxfix._passes.batch import own_scale
from onnxfix._passes.sizes import dropped_default, same_padding
from onnxfix._passes.sizes.formulas import position_grid
from onnxfix._report import Report
from onnxfix._results import Finding
from onnxfix._rewrite.tidy import name_everything
from onnxfix._shapes.guesses import Guess
from onnxfix._shapes.request import Request
from onnxfix._verify.examples import read_examples, with_example_ranks
from onnxfix._verify.job import Job
from onnxfix._verify.precision import coarse_tolerance
from onnxfix._verify.runner import MEAN, OFF_CENTRE, Runner
from onnxfix._verify.runtime import Runtime

Progress = Callable[[str], None]
SURELY_LOADED = 10  # every supported runtime takes this IR version
KEEP_THE_BATCH = "keep the batch at its traced size"
ABOUT_THE_SOURCE = {
    position_grid.CODE: tuple(position_grid.INTERPOLATIONS),
    same_padding.CODE: same_padding.CHOICES,
    own_scale.CODE: (own_scale.OWN, own_scale.SHARED),
}


def quiet(step: str) -> None:
    pass


@dataclass(frozen=True)
class Outcome:
    """The repaired model, or None if the repair was refused, and what was guessed on the way."""

    model: ir.Model | None
    report: Report
    guesses: Sequence[Guess] = ()


def run(
    document: Document, options: Options, check_only: bool = False, progress: Progress = quiet
) -> tuple[ir.Model | None, Report]:
    """Return the repaired model and its report. A refusal or a check gives no model."""
    with open_loop(document, options, progress) as loop:
        outcome = repair(document.model, loop, check_only)
        report = outcome.report
        if outcome.model is None and options.suggest and not check_only:
            report = _with_other_layout(document.model, loop, report)
        return (None, as_diagnosis(report)) if check_only else (outcome.model, report)


def as_diagnosis(report: Report) -> Report:
    is_faulty = report.faults or report.outcome == "refused"
    return replace(
        report, outcome="faulty" if is_faulty else "unchanged", findings=unwritten(report.findings)
    )


def _with_other_layout(original: ir.Model, loop: PassLoop, report: Report) -> Report:
    """Say so if the refused shapes have the channels at the wrong end."""
    options = loop.goal.options
    if not (shapes := layouts.reordered(original, options.shapes)):
        return report
    name, options = next(iter(shapes)), replace(options, shapes={**options.shapes, **shapes})
    message = f"--shape has the channels of {name!r} at the other end than the model has them"
    try:
        request = read_request(original, options)
        again = repair(original, loop.fork(request=request, options=options), check_only=False)
    except InputError:  # the other order is no valid request, so it was not what was meant
        return report
    note = Finding(
        "other-layout", None, "note", message, advice=f"write {pasteable(shapes=shapes)}"
    )
    is_refused = again.model is None
    keywords = (
        again.report.keywords if is_refused else keywords_for(request, options, again.guesses)
    )
    return replace(
        report, findings=(*report.findings, note), suggestion=spell(keywords), keywords=keywords
    )


@contextlib.contextmanager
def open_loop(
    document: Document, options: Options, progress: Progress = quiet, request: Request | None = None
) -> Iterator[PassLoop]:
    """A loop over a copy of the document's model, with a runtime for its checks."""
    model = document.model.clone()
    request = request or read_request(model, options)
    examples = read_examples(model, request, options)
    libraries = [os.fspath(path) for path in options.custom_ops]
    with Runtime(
        document.weights_folder, options.budget, libraries, document.weight_files
    ) as runtime:
        has_truth = options.reference is not None or not is_empty(options.expect)
        draw = MEAN if has_truth and not options.sets_noise else OFF_CENTRE
        runner = Runner(document, runtime, coarse_tolerance(model, options), draw)
        newest = runtime.versions()[0] if model.ir_version > SURELY_LOADED else SURELY_LOADED
        declared = {value.name or "": dims_of(value) for value in model.graph.outputs}
        defaults = dropped_default.readers(model)
        goal = Goal(with_example_ranks(request, examples), options, declared, newest, defaults)
        job = Job(options, runner, examples, progress, vouched=metadata.vouched(model, request))
        model.opset_imports.setdefault("", 13)
        yield PassLoop(job, goal, model, labels=name_everything(model))


def repair(original: ir.Model, opened: PassLoop, check_only: bool) -> Outcome:
    search, loop = Search(opened), opened.fork()
    try:
        start = Start(loop, survey.establish(loop))
    except RefusalError as refusal:
        return Outcome(None, refused_report(refusal, loop.findings))
    options, request = loop.goal.options, start.survey.request
    result = (
        default_batch.free(search, start, check_only) if _lacks_a_batch(request, options) else None
    )
    notes = [result] if isinstance(result, Finding) else []
    if not isinstance(result, Delivery | Failure):
        result = search.run(start, [request])
    if isinstance(result, Failure):
        outcome = Outcome(None, _explained(search, result, check_only))
    else:
        outcome = _delivered(original, result, notes)
    return replace(outcome, report=replace(outcome.report, attempts=tuple(search.log)))


def _lacks_a_batch(request: Request, options: Options) -> bool:
    """Return whether the user left it to onnxfix to find the batch of a static model."""
    if options.keep_static or options.batch == "none":
        return False
    if options.default_batch:
        return request.batch is None
    return not (request.axes or set(options.shapes) - request.required)


def _explained(search: Search, failure: Failure, check_only: bool) -> Report:
    """Return the report of a failure, with what would succeed instead."""
    refusal, job, start = failure.refusal, search.job, failure.attempt.start
    if isinstance(refusal, SuspectError):  # the suspects say it all
        findings = unwritten([*start.loop.findings, *failure.loop.findings])
        return Report("refused", findings, passes=tuple(failure.loop.runs))
    is_wanted = job.options.suggest and not (check_only or job.exports)
    keywords = (
        suggest(search, failure, functools.partial(_succeeds, job.runner.document, search.opened))
        if is_wanted and not isinstance(refusal, NoVerdictError)
        else {}
    )
    assumed = (f for f in failure.loop.findings if f.status in ("assumed", "suspect"))
    advice = further_export.advise(refusal.findings, start.survey.request, job)
    report = refused_report(refusal, [*assumed, *start.loop.findings, *advice], keywords)
    return replace(report, passes=tuple(failure.loop.runs))


def _succeeds(document: Document, loop: PassLoop, keywords: dict[str, Any]) -> bool:
    """Whether a new call with these keywords gives a model."""
    with contextlib.suppress(InputError):
        options = patterns.expanded(document.model, as_called(loop.goal.options, keywords))
        return run(document, options, progress=loop.job.on_progress)[0] is not None
    return False


def _delivered(original: ir.Model, delivery: Delivery, notes: list[Finding]) -> Outcome:
    start, loop = delivery.attempt.start.loop, delivery.loop
    loop.findings += [*followers.notes(start.goal.request, loop.goal.request), *notes]
    try:
        loop.findings += finalisation.uncompared(delivery)
        delivery = serving.prepare(delivery)
    except RefusalError as refusal:
        return Outcome(None, refused_report(refusal, [*start.findings, *loop.findings]))
    loop.findings += _unasked(loop.job.options, loop.guesses, start.model)
    return Outcome(*finalisation.finish(original, start, delivery), loop.guesses)


def refused_report(
    refusal: RefusalError, earlier: Sequence[Finding], keywords: dict[str, Any] | None = None
) -> Report:
    keywords = keywords or {}
    loop = "--loop-batch runs the model once for each sample" if "loop_batch" in keywords else None
    advised = (
        replace(f, advice=f.advice or loop or KEEP_THE_BATCH) if f.status == "refused" else f
        for f in (*refusal.findings, *earlier)
    )
    report = Report("refused", unwritten(advised), passes=refusal.passes)
    return replace(report, suggestion=spell(keywords), keywords=keywords)


def _unasked(options: Options, guesses: Sequence[Guess], model: ir.Model) -> Iterator[Finding]:
    """Raise `InputError` for an `--assume` whose ID matches no question.

    It is only noted if it names an existing node and either says `fixed` or comes with `--also`, or
    if it describes the source model, as `position-grid=bicubic` does.
    """
    known = [name for guess in guesses for name in (guess.id or "", guess.code)]
    is_quantized = any(node.op_type in DYNAMIC_QUANTIZERS for node in model.graph.all_nodes())
    if is_quantized and options.assume.get(own_scale.CODE) in ABOUT_THE_SOURCE[own_scale.CODE]:
        known.append(own_scale.CODE)
    nodes = set(map(label, model.graph.all_nodes()))
    for name in (name for name in options.assume if name not in known):
        harmless = options.also or options.assume[name] == "fixed"
        at_node = harmless and not nodes.isdisjoint((name, name.rpartition(":")[0]))
        if not at_node and options.assume[name] not in ABOUT_THE_SOURCE.get(name, ()):
            raise InputError(f"--assume: {unknown('open question', name, dict.fromkeys(known))}")
        yield Finding("unused-assumption", None, "note", f"nothing had to be assumed for {name}")
