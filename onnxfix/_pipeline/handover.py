"""Make the checked model ready to be handed over: pin it, date it and label it."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping

import onnx_ir as ir

from onnxfix._errors import InputError
from onnxfix._findings import Finding, RefusalError, refused
from onnxfix._passes import annotate, pin, versions
from onnxfix._pipeline.final import Checked
from onnxfix._pipeline.job import Job
from onnxfix._pipeline.request import Request
from onnxfix._pipeline.steps import Steps, Witness, last_node
from onnxfix._report import Axis, Dims

METADATA_KEY, METADATA_VERSION = "onnxfix", 1


def refix(
    job: Job, checked: Checked, request: Request, declared: Mapping[str, Dims | None]
) -> Checked:
    """Fix the axes that were given as numbers, and check the result against the free model."""
    pins = {name: axis.pin for name, axis in request.axes.items() if axis.pin}
    if not pins:
        return checked
    fixed = request.fixing(pins)
    model = checked.model.clone()
    annotate.strip(model)
    steps = Steps(job, model, Witness.of(job, model, fixed.bind()))

    def make() -> ir.Model:
        pinned = model.clone()
        annotate.set_inputs(pinned, fixed.dims())
        folded = pin.fold_sizes(job.trace(pinned, fixed.bind()))
        annotate.annotate(folded, job.trace(folded, fixed.bind()), declared)
        return folded

    steps.replace("pin", make)
    axes = tuple(
        dataclasses.replace(a, limits=type(a.limits)(pins[a.name], pins[a.name]))
        if a.name in pins
        else a
        for a in checked.axes
    )
    return Checked(steps.model, checked.findings, axes, True)


def lower_ir(model: ir.Model, wanted: int | None, newest: int) -> list[Finding]:
    """Lower the IR version in place, to what was asked for or to what the runtime loads."""
    old, target = model.ir_version, wanted or newest
    if old <= target:
        return []
    needed, reason = versions.newest_feature(model)
    if needed > target:
        message = f"IR version {target} cannot hold {reason}, which came with version {needed}"
        if wanted is None:
            raise InputError(f"{message}; a newer ONNX Runtime is needed")
        raise RefusalError(
            [refused("ir-version", last_node(model), message, f"use --ir-version {needed}")]
        )
    model.ir_version = target
    return [
        Finding("ir-version", None, "note", "the IR version was lowered", str(old), str(target))
    ]


def record(model: ir.Model, axes: tuple[Axis, ...]) -> None:
    """Leave the limits in the model, for whoever gets it without the report."""
    entries = [
        {"name": axis.name, "evidence": axis.evidence, "limits": dataclasses.asdict(axis.limits)}
        for axis in axes
    ]
    model.metadata_props[METADATA_KEY] = json.dumps({"version": METADATA_VERSION, "axes": entries})
