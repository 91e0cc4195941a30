"""One repair, from an open document to a model and its report."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxfix._errors import InputError
from onnxfix._files import Document, read_npz
from onnxfix._findings import Finding, RefusalError, listed
from onnxfix._options import Arrays, Options, unknown
from onnxfix._passes import annotate, tidy
from onnxfix._pipeline import default_batch, handover
from onnxfix._pipeline.final import Checked
from onnxfix._pipeline.job import Baseline, Job
from onnxfix._pipeline.request import Request, read_request, real_inputs
from onnxfix._pipeline.search import Search
from onnxfix._pipeline.steps import Witness
from onnxfix._pipeline.survey import STAND_INS, survey
from onnxfix._report import Report
from onnxfix._verify.compare import Tolerance
from onnxfix._verify.lab import Lab
from onnxfix._verify.runtime import RunError, Runtime

SURELY_LOADED = 10  # every supported runtime takes this IR version


def run(
    document: Document, options: Options, check_only: bool, progress: Callable[[str], None]
) -> tuple[ir.Model | None, Report]:
    """The repaired model, or None if the repair was refused or only a diagnosis was wanted."""
    original = document.model
    request = read_request(original, options)
    samples = _samples(original, request, _arrays(options.inputs))
    expected = _arrays(options.expect)
    request = _with_sample_ranks(request, samples)
    libraries = [os.fspath(path) for path in options.custom_ops]
    with Runtime(document.weights_folder, options.budget, libraries) as runtime:
        lab = Lab(document, runtime, Tolerance.for_model(original, options.rtol, options.atol))
        job = Job(options, lab, samples, expected, progress)
        try:
            model, report = _repair(job, original.clone(), request, check_only)
        except RefusalError as refusal:
            model, report = None, _refused(refusal.findings)
    if not check_only:
        return model, report
    findings = tuple(map(_unfixed, report.findings))
    return None, replace(
        report, outcome="faulty" if report.faults else "unchanged", findings=findings
    )


def _repair(
    job: Job, original: ir.Model, request: Request, check_only: bool
) -> tuple[ir.Model | None, Report]:
    options, recent = job.options, original.ir_version > SURELY_LOADED
    newest = job.lab.runtime.versions()[0] if recent else SURELY_LOADED
    notes = handover.lower_ir(
        original, options.ir_version and min(options.ir_version, newest), newest
    )
    declared = {value.name or "": annotate.dims_of(value) for value in original.graph.outputs}
    work, labelled = tidy.prepare(original)
    baseline, witness = _establish(job, work, request)
    request = baseline.request
    search, checked = Search(job, baseline, witness, declared), None
    if not (request.axes or options.shapes or options.keep_static or options.batch == "none"):
        checked, request, note = _with_default_batch(search, request, check_only)
        notes += note
    try:
        checked = handover.refix(job, checked or search.deliver(request), request, declared)
    except RefusalError as refusal:
        suggestion = () if check_only else search.suggest(request)
        return None, _refused([*refusal.findings, *baseline.findings], suggestion)
    _check_assumptions(options, (*baseline.findings, *checked.findings))
    model = checked.model
    if not (checked.edited or baseline.edited):
        model = annotate.transferred(checked.model, original)
    elif original.functions:
        notes.append(Finding("functions-inlined", None, "note", "local functions were inlined"))
    for node in (node for node in model.graph.all_nodes() if node.name in labelled):
        node.name = None
    findings = (*baseline.findings, *checked.findings, *notes)
    inputs = {value.name or "": annotate.dims_of(value) for value in real_inputs(model)}
    outputs = {value.name or "": annotate.dims_of(value) for value in model.graph.outputs}
    report = Report("unchanged", findings, checked.axes, inputs, outputs)
    freed = any(not axis.declared or axis.pin for axis in request.axes.values())
    if report.faults or freed or checked.edited or baseline.edited:
        report = replace(report, outcome="repaired")
    if report.outcome == "repaired" or handover.METADATA_KEY not in model.metadata_props:
        handover.record(model, checked.axes)
    return model, report


def _establish(job: Job, model: ir.Model, request: Request) -> tuple[Baseline, Witness | None]:
    """Survey the model and run it. Where its sizes are guesses, a failure is tried at others."""
    guessed = any(not a.traced for name, a in request.axes.items() if name != request.batch)
    refusals = []
    for stand_ins in STAND_INS if guessed else STAND_INS[:1]:
        findings: tuple[Finding, ...] = ()
        try:
            baseline = survey(job, model, request, stand_ins)
            findings, settled = baseline.findings, _settle_pins(baseline.request, baseline.baked)
            witness = Witness.of(job, baseline.model, settled.bind())
            return replace(baseline, request=settled), witness
        except RefusalError as refusal:
            refusals.append(RefusalError([*refusal.findings, *findings]))
            failed = isinstance(refusal.__cause__, RunError) and refusal.__cause__.kind == "run"
            if not failed and refusal.findings[0].code != "unknown-trace":
                break
    raise refusals[0]


def _with_default_batch(
    search: Search, request: Request, check_only: bool
) -> tuple[Checked | None, Request, list[Finding]]:
    """Free the batch of a static model. Nobody asked for that, so a failure is only a note."""
    node, why, advice = None, "no axis holds independent rows", None
    for candidate in default_batch.candidates(search.job, search.baseline):
        if check_only:
            message = f"the batch is fixed at {candidate.sizes[default_batch.NAME]}"
            return (
                None,
                request,
                [Finding("fixed-batch", None, "note", message, advice="a repair frees it")],
            )
        try:
            return search.deliver(candidate), candidate, []
        except RefusalError as refusal:
            node, why = refusal.findings[0].node, refusal.findings[0].message
            advice = (
                "--loop-batch frees it" if "--loop-batch" in search.suggest(candidate) else None
            )
    return (
        None,
        request,
        [Finding("fixed-batch", node, "note", f"the batch stays fixed: {why}", advice=advice)],
    )


def _settle_pins(request: Request, baked: frozenset[str]) -> Request:
    """Let a declared axis that works be traced at the size that it is to be pinned to."""
    working = {n: a.pin for n, a in request.axes.items() if a.pin and a.declared and n not in baked}
    return request.with_axes(stand_in=working)


def _refused(findings: list[Finding], suggestion: tuple[str, ...] = ()) -> Report:
    loop = "--loop-batch runs the model once for each row" if "--loop-batch" in suggestion else None
    advised = (
        replace(f, advice=f.advice or loop or "keep the batch at its traced size")
        if f.status == "refused"
        else f
        for f in findings
    )
    return Report("refused", tuple(map(_unfixed, advised)), suggestion=suggestion)


def _unfixed(finding: Finding) -> Finding:
    return replace(finding, status="found") if finding.status == "fixed" else finding


def _check_assumptions(options: Options, findings: tuple[Finding, ...]) -> None:
    known = [name for f in findings if f.id for name in (f.id, f.code)]
    for name in options.assume:
        if name not in known:
            raise InputError(f"--assume: {unknown('open question', name, dict.fromkeys(known))}")


def _arrays(source: Arrays | None) -> dict[str, np.ndarray]:
    if isinstance(source, str | os.PathLike):
        return read_npz(source)
    if source is not None and not isinstance(source, Mapping):
        raise InputError(
            "inputs and expect take a dict of arrays by name, or the path of a .npz file"
        )
    try:
        return {name: np.asarray(array) for name, array in (source or {}).items()}
    except ValueError as error:
        raise InputError(f"inputs and expect must hold arrays: {error}") from error


def _samples(
    model: ir.Model, request: Request, arrays: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    values = {value.name or "": value for value in real_inputs(model)}
    samples = {}
    for name, array in arrays.items():
        if name not in values:
            raise InputError(f"inputs: {unknown('input', name, values)}")
        dtype, shape = values[name].dtype, values[name].shape
        # The first axis is spared: it may be a batch that is yet to be freed.
        fixed = zip((request.inputs[name] or ())[1:], array.shape[1:], strict=False)
        misfit = any(isinstance(term, int) and term != size for term, size in fixed)
        if (shape is not None and len(shape) != array.ndim) or misfit or not array.size:
            raise InputError(
                f"inputs: {name!r} is {listed(array.shape)}, and the model takes {shape}"
            )
        if dtype is None or not np.can_cast(array.dtype, dtype.numpy(), "same_kind"):
            raise InputError(f"inputs: {name!r} holds {array.dtype}, and the model takes {dtype}")
        samples[name] = array.astype(dtype.numpy())
    return samples


def _with_sample_ranks(request: Request, samples: Mapping[str, np.ndarray]) -> Request:
    unranked = {
        n: samples[n].shape for n, terms in request.inputs.items() if terms is None and n in samples
    }
    return replace(request, inputs={**request.inputs, **unranked})
