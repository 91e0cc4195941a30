"""One repair from several exports. Each in turn is repaired, and the others tell it how."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from onnxfix._driver import metadata, survey
from onnxfix._driver.loop import PassLoop
from onnxfix._driver.request import read_request
from onnxfix._driver.run import Progress, as_diagnosis, open_loop, refused_report, repair
from onnxfix._errors import InputError
from onnxfix._exports import inputs
from onnxfix._exports.counterpart import counterpart, moved_attributes
from onnxfix._exports.matching import Matching, Side
from onnxfix._exports.weights import check_weights
from onnxfix._files import Document
from onnxfix._findings import RefusalError
from onnxfix._options import Options
from onnxfix._report import Report
from onnxfix._results import Finding, listed
from onnxfix._shapes.request import Request
from onnxfix._verify.examples import Example
from onnxfix._verify.feeds import GAINS, amplified, signals
from onnxfix._verify.runtime import RunError


@dataclass(frozen=True)
class Result:
    """The repaired model, if there is one, and the document that has its weights."""

    document: Document
    model: ir.Model | None
    report: Report


@dataclass(frozen=True)
class Export:
    """One of the files, with what it answers at its own sizes."""

    name: str
    document: Document
    loop: PassLoop  # that has not been used yet
    request: Request  # as the survey left it
    side: Side
    examples: list[Example]

    @property
    def shapes(self) -> dict[str, tuple[int, ...] | None]:
        return self.request.bind().shapes({})

    @property
    def merit(self) -> tuple[int, ...]:
        """No axis at 1, where it leaves no trace; no node dropped; and the longest tables."""
        sizes = self.request.sizes.values()
        return -list(sizes).count(1), len(self.side.nodes), math.prod(sizes)


def name_of(source: Any, position: int, others: str | None) -> str:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return (others or f"also[{position - 1}]") if position else "the first export"


def run(
    documents: Sequence[Document],
    names: Sequence[str],
    options: Options,
    check_only: bool,
    progress: Progress,
) -> Result:
    models = [document.model for document in documents]
    for model, name in zip(models[1:], names[1:], strict=True):
        inputs.number_alike(models[0], model)
        inputs.check_interface(models[0], model, (names[0], name))
    for model, name in zip(models, names, strict=True):
        if axis := metadata.first_unverified(model):
            problem = f"onnxfix wrote {name} and did not verify its {axis}"
            raise InputError(f"{problem}, so it cannot serve as an export")
    if not options.shapes:
        options = replace(options, shapes=inputs.differing_axes(models), default_batch=True)
    with contextlib.ExitStack() as stack:
        exports: list[Export] = []
        for position, (document, name) in enumerate(zip(documents, names, strict=True)):
            own, request = options, read_request(models[0], options)
            if position:
                own = replace(options, traced=dict(*options.also_traced[position - 1 : position]))
                request = inputs.request_for(document.model, request, name)
                request = request.with_axes(traced=own.traced)
            loop = stack.enter_context(open_loop(document, own, progress, request))
            try:
                exports.append(_surveyed(name, document, loop))
            except RefusalError as refusal:
                named = (replace(f, message=f"in {name}, {f.message}") for f in refusal.findings)
                return Result(document, None, refused_report(RefusalError(named), ()))
            _check(exports)
        return _from_the_best(exports, check_only)


def _surveyed(name: str, document: Document, loop: PassLoop) -> Export:
    job, start = loop.job, loop.fork()
    job.progress(f"reading {name}")
    request = survey.establish(start).request
    for axis_name, axis in request.independent.items():
        if axis.traced is None and axis_name != request.batch:
            problem = f"{name} does not show at which {axis_name} it was exported"
            raise InputError(f"{problem}, so it cannot serve as one of several exports")
    assert start.baseline is not None and job.sampler is not None
    feed, staged = start.baseline.feed, start.baseline.staged
    examples = [Example(feed, start.baseline.outputs, os.path.basename(name), made_up=True)]
    if loud := signals(feed, job.sampler.inputs):
        with contextlib.suppress(RunError):
            feed = amplified(job.feed(request.bind(), {}, seed=1), loud, *GAINS[0])
            examples.append(replace(examples[0], inputs=feed, outputs=job.runner.run(staged, feed)))
    side = Side(job.analyse(start.model, request.fixing(request.sizes)))
    job.runner.runtime.unload()
    return Export(name, document, loop, request, side, examples)


def _check(exports: list[Export]) -> None:
    """Hold the last export against those before it."""
    *earlier, last = exports
    for export in earlier:
        if export.shapes == last.shapes:
            shapes = ", ".join(name + listed(shape or ()) for name, shape in last.shapes.items())
            raise InputError(f"{last.name} has the same sizes as {export.name}: {shapes}")
    if earlier:
        check_weights(Matching(earlier[0].side, last.side), earlier[0].name, last.name)


def _from_the_best(exports: list[Export], check_only: bool) -> Result:
    refusals = []
    for base in sorted(exports, key=lambda export: export.merit, reverse=True):
        job, others = base.loop.job, [export for export in exports if export is not base]
        job.exports = [
            counterpart(Matching(base.side, other.side), other.name, _sizes(other, base.request))
            for other in others
        ]
        job.examples = [*job.examples, *(example for other in others for example in other.examples)]
        outcome = repair(base.document.model, base.loop, check_only)
        model = outcome.model
        report = as_diagnosis(outcome.report) if check_only else outcome.report
        job.runner.runtime.unload()
        if base is not exports[0]:
            message = f"the repair starts from {base.name}, so the nodes are those of that export"
            note = Finding("other-export", None, "note", message)
            report = replace(report, findings=(*report.findings, note))
        if model is not None:
            return Result(
                base.document, None if check_only else _described_as(model, exports[0]), report
            )
        named = {finding.node for finding in report.findings if finding.status == "found"}
        moved = (f for f in moved_attributes(base.side, job.exports) if f.node not in named)
        report = replace(report, findings=(*report.findings, *moved))
        refusals.append(Result(base.document, None, report))
    return refusals[0]


def _sizes(export: Export, request: Request) -> dict[str, int]:
    """The export's sizes along the axes of `request`."""
    places = ((name, next(request.places(name))) for name in request.independent)
    return {n: (export.shapes[value] or ())[at] // term.factor for n, (value, at, term) in places}


def _described_as(model: ir.Model, first: Export) -> ir.Model:
    original = first.document.model
    model.doc_string, model.graph.name = original.doc_string, original.graph.name
    for name, text in original.metadata_props.items():
        if name != metadata.KEY:
            model.metadata_props[name] = text
    list(metadata.refresh(original, model))
    return model
