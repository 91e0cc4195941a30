"""One repair, from a model to another and its report."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from onnxfix._driver import (
    default_batch,
    followers,
    further_export,
    handover,
    layouts,
    serving,
    survey,
)
from onnxfix._driver.loop import PassLoop
from onnxfix._driver.request import read_request
from onnxfix._driver.search import Delivery, Search, keywords_for
from onnxfix._errors import InputError
from onnxfix._files import Document
from onnxfix._findings import NoVerdictError, RefusalError, suspects, unwritten
from onnxfix._flags import pasteable, spell
from onnxfix._graphs import dims_of, label
from onnxfix._options import Options, unknown
from onnxfix._passes import caller_rules, dropped_default, hidden_trace, same_padding
from onnxfix._passes.base import Goal
from onnxfix._passes.batch import own_scale
from onnxfix._passes.formulas import position_grid
from onnxfix._report import Report
from onnxfix._results import Finding, Outcome
from onnxfix._rewrite.tidy import name_everything
from onnxfix._shapes.request import Request
from onnxfix._verify.examples import read_examples, with_example_ranks
from onnxfix._verify.job import Job
from onnxfix._verify.precision import coarse_tolerance
from onnxfix._verify.runner import MEAN, OFF_CENTRE, Runner
from onnxfix._verify.runtime import Runtime

Progress = Callable[[str], None]
SURELY_LOADED = 10  # every supported runtime takes this IR version
ABOUT_THE_SOURCE = {
    position_grid.CODE: tuple(position_grid.INTERPOLATIONS),
    same_padding.CODE: same_padding.CHOICES,
    own_scale.CODE: (own_scale.OWN, own_scale.SHARED),
}


def quiet(step: str) -> None:
    pass


def run(
    document: Document, options: Options, check_only: bool = False, progress: Progress = quiet
) -> tuple[ir.Model | None, Report]:
    """The repaired model, or None if the repair was refused or only a diagnosis was wanted."""
    with open_loop(document, options, progress) as loop:
        return run_loop(document, loop, check_only)


def run_loop(
    document: Document, loop: PassLoop, check_only: bool
) -> tuple[ir.Model | None, Report]:
    options = loop.goal.options
    model, report = _repair(document.model, loop.fork(), check_only)
    doubted = [f for f in suspects(report.findings) if f.code == hidden_trace.CODE]
    if model is None and doubted and loop.job.has_truth:  # the suspects may be what it refutes
        assume = {**options.assume, **{f.id or "": hidden_trace.TRACED for f in doubted}}
        again = loop.fork(options=replace(options, assume=assume))
        second = _repair(document.model, again, check_only)
        in_doubt = (a for a in second[1].axes if any(a.name in f.axes for f in doubted))
        is_told = all(loop.job.true_sources.intersection(a.checked_against) for a in in_doubt)
        is_told &= (
            any(
                e.outputs
                and e.sizes(loop.goal.request) != {a.name: a.traced for a in second[1].axes}
                for e in loop.job.examples
            )
            or options.reference is not None
        )
        model, report = second if second[0] is not None and is_told else (model, report)
    if model is None and options.suggest and not (check_only or options.also):
        report = _with_other_layout(document.model, loop, report)
    if not check_only:
        return model, report
    outcome: Outcome = "faulty" if report.faults or suspects(report.findings) else "unchanged"
    return None, replace(report, outcome=outcome, findings=unwritten(report.findings))


def _with_other_layout(original: ir.Model, loop: PassLoop, report: Report) -> Report:
    """Say so if the refused shapes have the channels at the wrong end."""
    options = loop.goal.options
    if not (shapes := layouts.reordered(original, options.shapes)):
        return report
    name, options = next(iter(shapes)), replace(options, shapes={**options.shapes, **shapes})
    message = f"--shape has the channels of {name!r} at the other end than the model has them"
    try:
        request = read_request(original, options)
        model, again = _repair(original, loop.fork(request=request, options=options), False)
    except InputError:  # the other order is no valid request, so it was not what was meant
        return report
    advice = pasteable(shapes=shapes)
    note = Finding("other-layout", None, "note", message, advice=f"write {advice}")
    keywords = again.keywords if model is None else keywords_for(request, options, again.findings)
    findings = (*report.findings, note)
    return replace(report, findings=findings, suggestion=spell(keywords), keywords=keywords)


@contextlib.contextmanager
def open_loop(
    document: Document, options: Options, progress: Progress = quiet, request: Request | None = None
) -> Iterator[PassLoop]:
    """A loop over a copy of the document's model, with a runtime for its checks."""
    model = document.model.clone()
    request = request or read_request(model, options)
    examples = read_examples(model, request, options)
    libraries = [os.fspath(path) for path in options.custom_ops]
    with Runtime(document.weights_folder, options.budget, libraries) as runtime:
        has_truth = options.reference is not None or options.expect is not None
        draw = MEAN if has_truth and not options.sets_noise else OFF_CENTRE
        runner = Runner(document, runtime, coarse_tolerance(model, options), draw)
        newest = runtime.versions()[0] if model.ir_version > SURELY_LOADED else SURELY_LOADED
        declared = {value.name or "": dims_of(value) for value in model.graph.outputs}
        defaults = dropped_default.readers(model)
        goal = Goal(with_example_ranks(request, examples), options, declared, newest, defaults)
        job = Job(options, runner, examples, progress)
        model.opset_imports.setdefault("", 13)
        yield PassLoop(job, goal, model, labels=name_everything(model))


def _repair(
    original: ir.Model, start: PassLoop, check_only: bool
) -> tuple[ir.Model | None, Report]:
    options = start.goal.options
    try:
        found = survey.establish(start, caller_rules.passes(options.rules))
    except RefusalError as refusal:
        return None, refused_report(refusal, start.findings)
    start.findings += found.findings
    start.goal = replace(start.goal, suspects=suspects(found.findings), disputed=found.disputed)
    search, request, delivery = Search(start, found), found.request, None
    shaped = set(options.shapes) - request.required
    open_ = request.batch is None if options.default_batch else not (request.axes or shaped)
    try:
        if open_ and not (options.keep_static or options.batch == "none"):
            delivery = default_batch.free(search, check_only)
        delivered = delivery if isinstance(delivery, Delivery) else search.deliver(request)
        delivered.loop.findings += followers.notes(start.goal.request, delivered.loop.goal.request)
    except RefusalError as refusal:
        wanted = options.suggest and not (check_only or start.job.exports)
        wanted &= not isinstance(refusal, NoVerdictError)
        keywords = search.suggest(request, refusal.findings) if wanted else {}
        earlier = [*start.findings, *further_export.advise(refusal.findings, request, start.job)]
        return None, refused_report(refusal, earlier, keywords)
    try:
        delivered = serving.prepare(delivered)
    except RefusalError as refusal:
        return None, refused_report(refusal, [*start.findings, *delivered.loop.findings])
    delivered.loop.findings += [delivery] if isinstance(delivery, Finding) else []
    delivered.loop.findings += _unasked(
        options, (*start.findings, *delivered.loop.findings), start.model
    )
    model, report = handover.finish(original, start, delivered)
    if suspects(report.findings):
        return None, Report("refused", unwritten(report.findings), passes=report.passes)
    return model, report


def refused_report(
    refusal: RefusalError, earlier: Sequence[Finding], keywords: dict[str, Any] | None = None
) -> Report:
    keywords = keywords or {}
    loop = "--loop-batch runs the model once for each row" if "loop_batch" in keywords else None
    advised = (
        replace(f, advice=f.advice or loop or "keep the batch at its traced size")
        if f.status == "refused"
        else f
        for f in (*refusal.findings, *earlier)
    )
    report = Report("refused", unwritten(advised), passes=refusal.passes)
    return replace(report, suggestion=spell(keywords), keywords=keywords)


def _unasked(options: Options, findings: Sequence[Finding], model: ir.Model) -> Iterator[Finding]:
    """An answer to no question is a mistake, unless it is `fixed` or other exports may have it.

    What the source does to a position grid or a stride may be said before the file is known.
    """
    known = [name for f in findings if f.id for name in (f.id, f.code)]
    if any(finding.code in (own_scale.CODE, "coupled-rows") for finding in findings):
        is_choice = options.assume.get(own_scale.CODE) in ABOUT_THE_SOURCE[own_scale.CODE]
        known += [own_scale.CODE] if is_choice else []
    nodes = set(map(label, model.graph.all_nodes()))
    for name in (name for name in options.assume if name not in known):
        harmless = options.also or options.assume[name] == "fixed"
        at_node = harmless and not nodes.isdisjoint((name, name.rpartition(":")[0]))
        if not at_node and options.assume[name] not in ABOUT_THE_SOURCE.get(name, ()):
            raise InputError(f"--assume: {unknown('open question', name, dict.fromkeys(known))}")
        yield Finding("unused-assumption", None, "note", f"nothing had to be assumed for {name}")
