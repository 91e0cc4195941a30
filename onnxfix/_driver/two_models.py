"""Compare two models as they are, for `--compare`. Neither is repaired."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix._driver.compared_side import ComparedSide, side_of
from onnxfix._driver.interfaces import aligned
from onnxfix._driver.run import Progress
from onnxfix._files import Document
from onnxfix._findings import RefusalError
from onnxfix._graphs import label, last_node
from onnxfix._options import Options
from onnxfix._render import AGREE, NOT_COMPARED
from onnxfix._report import Report
from onnxfix._results import Finding, listed
from onnxfix._verify import first_difference
from onnxfix._verify.compare import Tolerance, as_floats, largest_gap, scale, varies
from onnxfix._verify.failures import blamed
from onnxfix._verify.feeds import shaken
from onnxfix._verify.runner import Feed, Outputs, declares
from onnxfix._verify.runtime import RunError

DIFFER = "models-differ"


def compare(
    documents: Sequence[Document], names: Sequence[str], options: Options, progress: Progress
) -> Report:
    """Return a report whose fault, if any, is at the first node of the first model that differs."""
    try:
        renamed = aligned(documents[0].model, documents[1].model, names)
        with contextlib.ExitStack() as stack:
            first, second = (
                stack.enter_context(side_of(own, other.model, name, options, progress))
                for own, other, name in zip(documents, documents[::-1], names, strict=True)
            )
            findings = [*_Comparison(first, second, progress).findings(), *renamed]
    except RefusalError as refusal:
        findings = refusal.findings
    findings = [replace(f, status="found") if f.status == "refused" else f for f in findings]
    report = Report("unchanged", tuple(findings))
    return replace(report, outcome="faulty") if report.faults else report


def _name(node: ir.Node | None) -> str | None:
    return None if node is None else label(node)


def _shapes(feed: Feed) -> str:
    arrays = ((name, array) for name, array in feed.items() if isinstance(array, np.ndarray))
    return ", ".join(name + listed(array.shape) for name, array in arrays) or "no input"


@dataclass
class _Comparison:
    first: ComparedSide
    second: ComparedSide
    progress: Progress
    agreed: list[tuple[Feed, Outputs]] = field(default_factory=list)
    error: float = 0.0  # the largest so far

    @property
    def tolerance(self) -> Tolerance:
        """That of the less exact model, as where one is the other in float16."""
        return self.first.tolerance.or_looser(self.second.tolerance, self.first.staged.names)

    def findings(self) -> Iterator[Finding]:
        failures: dict[str, Finding] = {}
        is_given = bool(self.first.job.given)
        for feed in self._feeds():
            self.progress(f"comparing at {_shapes(feed)}")
            for optimize in (False, True):
                a, b = (side.run(feed, optimize) for side in (self.first, self.second))
                for side, result in ((self.first, a), (self.second, b)):
                    if isinstance(result, RunError):
                        is_needed = is_given or optimize or not result.is_verdict
                        failure = _failure(side, feed, result, is_needed or side.is_asked_for(feed))
                        failures.setdefault(f"{side.name} {failure.status}", failure)
                if isinstance(a, RunError) or isinstance(b, RunError):
                    break
                if found := self._difference(feed, a, b, optimize):
                    yield found
                    return
                self.agreed += [] if optimize else [(feed, a)]
        if not self.agreed:
            reasons = (*self.first.obstacles, *self.second.obstacles, *failures.values())
            yield self._not_compared("no input was found that both of them take")
            yield from (replace(reason, status="note") for reason in reasons)
            return
        yield from failures.values()
        if all(failure.status == "note" for failure in failures.values()):
            yield self._verdict(is_given)

    def _feeds(self) -> Iterator[Feed]:
        """Yield the user's examples, or else inputs at sizes that suit either model."""
        if self.first.job.given:
            yield from self.first.examples()
            return
        seen = set()
        for side, other in ((self.first, self.second), (self.second, self.first)):
            for seed, feed in side.feeds():
                if (seed, _shapes(feed)) not in seen and declares(other.model, feed):
                    seen.add((seed, _shapes(feed)))
                    yield feed

    def _difference(self, feed: Feed, a: Outputs, b: Outputs, optimize: bool) -> Finding | None:
        names, tolerance = self.first.staged.names, self.tolerance
        reasons = {n: tolerance.of(n).difference(y, x) for n, x, y in zip(names, a, b, strict=True)}
        gaps = dict(zip(names, map(largest_gap, a, b), strict=True))
        unlike = {name for name, x, y in zip(names, a, b, strict=True) if _is_unlike(x, y)}
        options = self.first.job.options
        if (unlike or any(reasons.values())) and options.rtol is None and options.atol is None:
            for name, move in self._rounding(feed, a, optimize):
                if gaps[name] < 4 * move:
                    reasons[name] = None
                elif name in unlike and not reasons[name]:
                    reasons[name] = f"the gap of {gaps[name]:.3g} is as large as the values vary"
        if not (differing := {name: why for name, why in reasons.items() if why}):
            self.error = max(self.error, *(gap for gap in gaps.values() if gap < math.inf), 0)
            return None
        worst = max(differing, key=gaps.__getitem__)
        self.progress("looking for the first node that differs")
        node = None if optimize else self._first_node(feed, list(differing))
        start = "from this node on" if node else "with the runtime's optimisation on"
        message = f"at {_shapes(feed)} the models differ {start}; in {worst!r}, {differing[worst]}"
        node = node or next(v for v in self.first.model.graph.outputs if v.name == worst).producer()
        return Finding(DIFFER, _name(node), "found", message)

    def _rounding(self, feed: Feed, a: Outputs, optimize: bool) -> Iterator[tuple[str, float]]:
        """Yield how far a rounding error in the inputs moves each output that is no noise."""
        again = self.first.run(shaken(feed, self.first.signals(feed), self.tolerance), optimize)
        moved = [] if isinstance(again, RunError) else again
        for name, x, y in zip(self.first.staged.names, a, moved, strict=False):
            if _is_float(x) and _is_smooth(x, y):
                yield name, largest_gap(x, y)

    def _first_node(self, feed: Feed, outputs: list[str]) -> ir.Node | None:
        own, other = (
            first_difference.excerpts_of(side.job.runner, side.model, side.fitted(feed))
            for side in (self.first, self.second)
        )
        tolerance = replace(self.tolerance.of(outputs[0]), by_column=False)
        node = first_difference.first_node(self.first.model, outputs, own, other, tolerance)
        return node or last_node(self.first.model)

    def _verdict(self, is_given: bool) -> Finding:
        """Outputs that are empty, NaN or the same for every input would agree with anything."""
        for k, name in enumerate(self.first.staged.names):
            results = [outputs[k] for _, outputs in self.agreed]
            if name not in self.first.data_outputs:
                continue
            if not any(map(_holds_numbers, results)):
                return self._not_compared(f"{name!r} was empty or NaN for every input")
            if not is_given and all(map(_is_flat, results)) and not _move(results, self.tolerance):
                return self._not_compared(f"{name!r} held the same number for every input")
        sizes = "; ".join(dict.fromkeys(_shapes(feed) for feed, _ in self.agreed))
        return Finding(AGREE, None, "note", f"the largest error is {self.error:.3g}, at {sizes}")

    def _not_compared(self, why: str) -> Finding:
        node = last_node(self.first.model)
        advice = "give real inputs with --inputs, or their sizes with --shape"
        return Finding(NOT_COMPARED, _name(node), "found", why, advice=advice)


def _failure(side: ComparedSide, feed: Feed, error: RunError, is_fault: bool) -> Finding:
    node, message = blamed(side.model, error), f"{side.name} fails at {_shapes(feed)}: {error}"
    return Finding("one-fails", _name(node), "found" if is_fault else "note", message)


def _is_float(result: Any) -> bool:
    return isinstance(result, np.ndarray) and result.dtype.kind == "f"


def _is_unlike(a: Any, b: Any) -> bool:
    """The tolerance passes any signal that is tiny, or that rides on a large offset."""
    is_paired = _is_float(a) and _is_float(b) and a.shape == b.shape
    with np.errstate(all="ignore"):
        return is_paired and scale(as_floats(a) - as_floats(b)) > scale(a) / 4


def _is_smooth(before: np.ndarray, after: Any) -> bool:
    """Whether a rounding error has moved an output by little, and not flipped a choice in it."""
    return largest_gap(before, after) < scale(before) / 40


def _holds_numbers(result: Any) -> bool:
    if not isinstance(result, np.ndarray):
        return bool(result)
    return bool(result.size) and not (result != result).all()


def _is_flat(result: Any) -> bool:
    return isinstance(result, np.ndarray) and bool((result == result.ravel()[:1]).all())


def _move(results: list[np.ndarray], tolerance: Tolerance) -> bool:
    first, *others = (result.ravel()[:1] for result in results if result.size)
    return any(varies(first, other, tolerance) for other in others)
