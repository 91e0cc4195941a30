"""Make the checked model ready to be handed over: pin it, and give it back its names."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnxfix._deploy import trtexec, ultralytics
from onnxfix._driver import followers, merged_axes, metadata
from onnxfix._driver.loop import PassLoop
from onnxfix._driver.search import Delivery
from onnxfix._findings import RefusalError, cleared
from onnxfix._graphs import dims_of, last_node, real_inputs
from onnxfix._options import Range
from onnxfix._passes import Stage
from onnxfix._passes.sizes import stale_annotation
from onnxfix._passes.validity import inline_functions
from onnxfix._report import Report
from onnxfix._results import Axis, Finding, Limits
from onnxfix._rewrite.saved_shapes import transferred
from onnxfix._verify.failures import check_failed, not_verified


def pin_axes(delivery: Delivery) -> Delivery:
    """Fix the axes that were given as numbers, and check the result against the free model."""
    loop, request = delivery.loop, delivery.loop.goal.request
    pins = {name: axis.pin for name, axis in request.axes.items() if axis.pin}
    if not pins:
        return delivery
    loop.goal = dataclasses.replace(loop.goal, request=followers.fixing(request, pins))
    loop.start_checks(loop.goal.request, "the free model")
    loop.run(Stage.PIN)
    _meet_checker(loop)
    axes = (
        dataclasses.replace(a, limits=Limits(pins[a.name], pins[a.name])) if a.name in pins else a
        for a in delivery.grades.axes
    )
    shared = (c for c in delivery.grades.joint_limits if {s.name for s in c.gap.symbols} - {*pins})
    grades = dataclasses.replace(delivery.grades, axes=tuple(axes), joint_limits=tuple(shared))
    return dataclasses.replace(delivery, grades=grades)


def uncompared(delivery: Delivery) -> list[Finding]:
    """Return a note on the changes that had no oracle. `--require verified` refuses them."""
    loop, options = delivery.loop, delivery.loop.job.options
    if not loop.uncompared or delivery.grades.meets_truth:
        return []
    why = "the original gives no outputs there" if options.verify else "nothing was run"
    message = (
        f"the changes of {', '.join(dict.fromkeys(loop.uncompared))} were not compared, since {why}"
    )
    advice = "true outputs would cover them; give some with --inputs and --expect"
    if options.require:
        raise not_verified(last_node(loop.model), message, advice)
    return [
        Finding("not-compared", None, "note", message, advice=advice if options.verify else None)
    ]


def annotate(loop: PassLoop) -> None:
    """Write the shapes again, after a late change."""
    loop.apply([stale_annotation.PASS])
    _meet_checker(loop)


def _meet_checker(loop: PassLoop) -> None:
    if loop.baseline and (complaint := loop.baseline.last_complaint(loop.job, loop.model)):
        raise RefusalError([check_failed(last_node(loop.model), complaint)], loop.runs)


def finish(original: ir.Model, start: PassLoop, delivery: Delivery) -> tuple[ir.Model, Report]:
    """The model and its report. `start` is the loop as it stood at the baseline."""
    loop, model = delivery.loop, delivery.loop.model
    findings = [*cleared([*start.findings, *loop.findings]), *merged_axes.notes(loop)]
    edited = loop.edited or start.edited
    if not edited:
        model = transferred(model, original.clone())
        model.ir_version = loop.model.ir_version
        loop.runs = [run for run in loop.runs if run.name != inline_functions.PASS.name]
    elif original.functions:
        findings.append(inline_functions.note())
    _describe_changes(model, findings)
    findings += metadata.refresh(original, model)
    for node in (node for node in model.graph.all_nodes() if node.name in loop.labels):
        node.name = None
    inputs = {value.name or "": dims_of(value) for value in real_inputs(model)}
    outputs = {value.name or "": dims_of(value) for value in model.graph.outputs}
    axes = tuple(
        map(functools.partial(_with_range, loop.goal.options.ranges), delivery.grades.axes)
    )
    report = Report("unchanged", tuple(findings), axes, inputs, outputs, passes=tuple(loop.runs))
    shared = delivery.grades.joint_limits
    flags = trtexec.flags(loop.goal.request, axes, shared)
    report = dataclasses.replace(report, trtexec=flags, joint_limits=tuple(map(str, shared)))
    freed = any(not axis.declared or axis.pin for axis in loop.goal.request.axes.values())
    narrowed = any(
        isinstance(new, int) and not isinstance(old, int)
        for value in real_inputs(original)
        for old, new in zip(dims_of(value) or (), inputs[value.name or ""] or (), strict=False)
    )
    if report.faults or freed or narrowed or edited:
        report = dataclasses.replace(report, outcome="repaired")
    is_new = report.outcome == "repaired" or bool(loop.goal.options.ranges)
    metadata.record(model, original, report, is_new)
    ultralytics.unname_batch(model)
    return model, report


def _with_range(ranges: Mapping[str, Range], axis: Axis) -> Axis:
    low, high = ranges.get(axis.name, (None, None))
    return axis if low is None else dataclasses.replace(axis, range=(int(low), high and int(high)))


def _describe_changes(model: ir.Model, findings: Sequence[Finding]) -> None:
    """Say in each changed node what was done to it, where Netron shows it."""
    nodes = {node.name: node for node in model.graph.all_nodes()}
    for finding in findings:
        if (
            finding.status == "fixed"
            and finding.node in nodes
            and finding.code != "stale-annotation"
        ):
            change = " -> ".join(filter(None, (finding.before, finding.after)))
            text = f"onnxfix, {finding.code}: {finding.message}{': ' * bool(change)}{change}"
            node = nodes[finding.node]
            node.doc_string = "\n".join(filter(None, (node.doc_string, text)))
