"""Hand drafts to the engine, with the module as its reference. The engine decides and grades."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix import _driver
from onnxfix._findings import RefusalError
from onnxfix._options import Options, Range
from onnxfix._report import Report
from onnxfix._results import Axis, Finding
from onnxfix._verify.failures import not_verified
from onnxfix.torch._exporters import Draft
from onnxfix.torch._goal import DynamicAxes
from onnxfix.torch._reference import feed_of, filled
from onnxfix.torch._rules import DimRule
from onnxfix.torch._settings import Settings
from onnxfix.torch._trials import Trials

SOURCE = "the module"
NARROWER = "narrower-than-module"


@dataclass(frozen=True)
class CheckedExport:
    """A model that agrees with the module."""

    model: ir.Model
    report: Report
    draft: Draft

    @property
    def whole(self) -> bool:
        """False if the module takes sizes at which the model stops with an error."""
        return all(finding.code != NARROWER for finding in self.report.findings)


@dataclass(frozen=True)
class ExportAttempt:
    """One draft, and any that were made at other sizes."""

    goal: DynamicAxes
    drafts: Sequence[Draft]
    trials: Trials
    settings: Settings
    progress: _driver.Progress

    def result(self) -> CheckedExport:
        """Raises `RefusalError` unless every axis was compared at a new size."""
        goal, draft = self.goal, self.drafts[0]
        frozen = goal.declare(draft)[1]
        model, report = self._repair(baked=bool(frozen or self.drafts[1:]))
        weak = [axis.name for axis in report.axes if not _was_compared(axis)]
        if weak and not self.settings.accepts_inferred:
            message = f"the module takes none of the other sizes tried for {' and '.join(weak)}"
            advice = "leave that axis static, or say which sizes it takes, such as '16*h'"
            raise not_verified(None, message, advice)
        traced = self._traced(draft)
        axes = tuple(replace(a, traced=a.traced or traced.get(a.name)) for a in report.axes)
        found = (_reworded(f) for f in report.findings if f.code != "other-export")
        own = (*draft.notes, *frozen, *found)
        report = replace(report, findings=(*own, *goal.notes, *self.trials.notes()), axes=axes)
        return CheckedExport(
            model, replace(report, outcome="repaired") if report.faults else report, draft
        )

    def _repair(self, baked: bool, open_ended: bool = True) -> tuple[ir.Model, Report]:
        """The export is first taken at its word, so that a right one costs a single check.

        With `baked`, the engine is told the traced sizes, and every number like them is in doubt.
        """
        first, *others = (self.goal.declare(draft)[0] for draft in self.drafts)
        options = replace(self._options(baked, open_ended), also=others)
        with _driver.attempted(first, options, progress=self.progress) as result:
            report = result.report
            if result.model is not None and (baked or not _holds_sizes(report)):
                return result.document.to_ir(result.model), report
        if not baked:
            return self._repair(True)
        if open_ended and any(finding.code == "outside-limits" for finding in report.findings):
            return self._repair(True, open_ended=False)
        raise RefusalError(report.findings, report.passes)

    def _traced(self, draft: Draft) -> dict[str, int]:
        roots, used = self.goal.sizes_of(draft.arguments), set(draft.inputs.values())
        rules = (rule for (leaf, _), rule in self.goal.rules.items() if leaf in used)
        sizes = {_axis_name(rule): _axis_size(rule, roots[rule.name or ""]) for rule in rules}
        return {name: size for name, size in sizes.items() if size}

    def _ranges(self, open_ended: bool) -> dict[str, Range]:
        """With `open_ended`, a range with one end given takes every size toward the other."""
        roots, ranges = self.goal.sizes_of(self.drafts[0].arguments), {}
        for (leaf, _), rule in self.goal.rules.items():
            if leaf in self.drafts[0].inputs.values() and (rule.low or rule.high):
                root = roots[rule.name or ""]
                low, high = (rule.root(rule.nearest(1)), None) if open_ended else (root, root)
                low, high = _axis_size(rule, rule.low or low), rule.high or high
                ranges[_axis_name(rule)] = (max(low, 1), high and _axis_size(rule, high))
        return ranges

    def _options(self, baked: bool, open_ended: bool) -> Options:
        goal, draft, given = self.goal, self.drafts[0], Options.of(self.settings.repair)
        names = {leaf: name for name, leaf in draft.inputs.items()}
        places = [(names[k], axis, rule) for (k, axis), rule in goal.rules.items() if k in names]

        def reference(feed: dict[str, Any]) -> list[np.ndarray]:
            sizes = {rule.name or "": rule.root(feed[name].shape[a]) for name, a, rule in places}
            arguments = filled(goal.at(goal.sizes | sizes), draft.inputs, feed)
            if not goal.covers(arguments):
                raise ValueError("these sizes were not asked for")
            return goal.reference.run(arguments)

        trials = [
            trial for trial in self.trials.within_guards(draft.inputs) if goal.covers(trial[0])
        ]
        return replace(
            given,
            traced=self._traced(draft) if baked else {},
            also_traced=[self._traced(other) for other in self.drafts[1:]],
            ranges={**self._ranges(open_ended), **given.ranges},
            follows={name: "+".join(map(str, terms)) for name, terms in goal.sums.items()},
            keep_static=True,
            suggest=False,
            inputs=[feed_of(arguments, draft.inputs, draft.model) for arguments, _ in trials],
            expect=[{f"arr_{k}": a for k, a in enumerate(answer)} for _, answer in trials],
            reference=reference,
            reference_name=SOURCE,
            expect_name=SOURCE,
            also_name="the export at another size",
            sets_noise=True,
            guards=self.trials.guards,
        )


def _axis_name(rule: DimRule) -> str:
    """The engine knows multiples. To it, `h + 1` is an axis of its own."""
    return str(rule) if rule.offset else rule.name or ""


def _axis_size(rule: DimRule, root: int) -> int:
    return rule.size(root) if rule.offset else root


def _holds_sizes(report: Report) -> bool:
    return any(finding.code != "stale-annotation" for finding in report.faults)


def _reworded(finding: Finding) -> Finding:
    if finding.code != "unused-example":
        return finding
    return Finding(NARROWER, None, "note", f"the module takes more sizes: {finding.message}")


def _was_compared(axis: Axis) -> bool:
    """An export whose outputs tell nothing, as those of an untrained detector, is not refused."""
    return axis.evidence == "verified" or (
        SOURCE in axis.checked_against and len(axis.tried) > 1 and len(axis.compared) != 1
    )
