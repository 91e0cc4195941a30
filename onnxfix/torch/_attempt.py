"""Repair one draft toward the goal, and hold the result against the module."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix import _driver
from onnxfix._budget import Budget
from onnxfix._driver import handover
from onnxfix._files import Document
from onnxfix._findings import RefusalError
from onnxfix._options import Options
from onnxfix._report import Report
from onnxfix._results import Axis
from onnxfix._verify.compare import Tolerance
from onnxfix._verify.evidence import Comparison, Demands, grade
from onnxfix._verify.final import not_verified
from onnxfix._verify.runner import Runner
from onnxfix._verify.runtime import Runtime
from onnxfix.torch._exporters import Draft
from onnxfix.torch._goal import Goal
from onnxfix.torch._reference import feed_of, filled
from onnxfix.torch._rules import DimRule
from onnxfix.torch._sweep import SOURCE, Sweep, Trials


@dataclass(frozen=True)
class Result:
    """A model that agrees with the module."""

    model: ir.Model
    report: Report
    draft: Draft
    whole: bool  # False if the module takes sizes at which the model stops with an error


@dataclass(frozen=True)
class _Guesses:
    """What the engine is told. Each guess is taken back if it may be why the engine refused."""

    baked: bool  # the traced sizes are given, which makes every number like them a suspect
    real_data: bool = False  # the example is the only source of inputs
    open_ended: bool = True  # a range with one end given takes every size toward the other

    def after(self, codes: set[str]) -> _Guesses:
        if not self.baked:
            return replace(self, baked=True)
        if "cannot-run" in codes:
            return replace(self, real_data=True)
        return replace(self, open_ended=False) if "outside-limits" in codes else self


def attempt(goal: Goal, draft: Draft, trials: Trials) -> Result:
    """Raises `RefusalError` unless every axis was compared at a new size."""
    declared, frozen = goal.declare(draft)
    with (
        Document(declared, Budget()) as document,
        Runtime(document.weights_folder, Budget(), []) as runtime,
    ):
        runner = Runner(document, runtime, Tolerance.for_model(document.model, None, None))
        sound = bool(goal.rules) and not frozen and _is_sound(runner, draft, trials)
        model, report = _repair(document, goal, draft, _Guesses(baked=not sound))
        swept = trials.sweep(runner, model, draft.inputs, report.axes)
        axes = tuple(_credited(axis, goal, swept) for axis in report.axes)
        if weak := [axis.name for axis in axes if not _was_compared(axis)]:
            message = f"the module takes none of the other sizes tried for {' and '.join(weak)}"
            advice = "leave that axis static, or say which sizes it takes, such as '16*h'"
            raise not_verified(None, message, advice)
        handover.record(model, axes)
        findings = (*draft.notes, *frozen, *report.findings, *goal.notes, *swept.notes)
        report = replace(
            report, findings=findings, axes=axes, passes=(*draft.passes, *report.passes)
        )
        if report.faults:
            report = replace(report, outcome="repaired")
        return Result(document.to_ir(model), report, draft, swept.whole)


def _is_sound(runner: Runner, draft: Draft, trials: Trials) -> bool:
    try:
        return len(trials.sweep(runner, runner.document.model, draft.inputs, ()).agreed) > 1
    except RefusalError:
        return False


def _axis_name(rule: DimRule) -> str:
    """The engine knows multiples. To it, `h + 1` is an axis of its own."""
    return str(rule) if rule.offset else rule.name or ""


def _credited(axis: Axis, goal: Goal, swept: Sweep) -> Axis:
    rule = next((rule for rule in goal.rules.values() if _axis_name(rule) == axis.name), None)
    if rule is None:
        return axis
    if axis.traced is None:
        root = goal.sizes[rule.name or ""]
        axis = replace(axis, traced=rule.size(root) if rule.offset else root)

    def along(comparison: Comparison) -> Comparison:
        root = comparison.sizes[rule.name or ""]
        return replace(comparison, sizes={axis.name: rule.size(root) if rule.offset else root})

    records = list(map(along, swept.agreed))
    sizes = {record.sizes[axis.name] for record in records}
    if len(sizes) < 2 or axis.traced is None:
        return axis
    graded = grade(axis, axis.traced, Demands(swept.outputs, {axis.traced}), records)
    better = graded if graded.evidence == "verified" and len(axis.compared) < 2 else axis
    return replace(
        better,
        tried=tuple(sorted({*axis.tried, *sizes})),
        compared=tuple(sorted({*axis.compared, *graded.compared})),
        checked_against=tuple(dict.fromkeys([SOURCE, *axis.checked_against])),
    )


def _was_compared(axis: Axis) -> bool:
    """An export whose outputs tell nothing, as those of an untrained detector, is not refused."""
    return axis.evidence == "verified" or (
        SOURCE in axis.checked_against and len(axis.tried) > 1 and axis.compared != (axis.traced,)
    )


def _repair(
    document: Document, goal: Goal, draft: Draft, guesses: _Guesses
) -> tuple[ir.Model, Report]:
    options = _options(goal, draft, guesses)
    model, report = _driver.run(document, options)
    if model is not None:
        return model, report
    revised = guesses.after({f.code for f in report.findings if f.status == "refused"})
    if revised == guesses:
        raise RefusalError(report.findings, report.passes)
    return _repair(document, goal, draft, revised)


def _options(goal: Goal, draft: Draft, guesses: _Guesses) -> Options:
    def reference(feed: dict[str, Any]) -> list[np.ndarray]:
        sizes = {rule.name or "": rule.root(feed[name].shape[a]) for name, a, rule in places}
        arguments = filled(goal.at(goal.sizes | sizes), draft.inputs, feed)
        if not goal.covers(arguments):
            raise ValueError("these sizes were not asked for")
        return goal.reference.run(arguments)

    names = {leaf: name for name, leaf in draft.inputs.items()}
    places = [(names[k], axis, rule) for (k, axis), rule in goal.rules.items() if k in names]
    roots, traced, ranges = goal.sizes_of(draft.arguments), {}, {}
    for _, _, rule in places:
        name, root = _axis_name(rule), roots[rule.name or ""]
        low, high = (rule.root(rule.nearest(1)), None) if guesses.open_ended else (root, root)
        scale = rule.size if rule.offset else int
        size, low, high = scale(root), scale(rule.low or low), rule.high or high
        if size and guesses.baked:
            traced[name] = size
        if rule.low or rule.high:
            ranges[name] = (max(low, 1), high and scale(high))
    example = feed_of(draft.arguments, draft.inputs, draft.model)
    samples = {n: a for n, a in example.items() if a.size and (guesses.real_data or not a.ndim)}
    return Options(
        traced=traced,
        ranges=ranges,
        keep_static=True,
        inputs=samples,
        reference=reference,
        reference_name=SOURCE,
    )
