"""What the parts of the final check share: the candidate, inputs for it, and what has run."""

from __future__ import annotations

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix._findings import REPORT_IT, RefusalError
from onnxfix._graphs import last_node
from onnxfix._results import Finding, Limits
from onnxfix._shapes import roles
from onnxfix._shapes.roles import Role
from onnxfix._sizes.limits import holds
from onnxfix._verify.baseline import BaselineRun
from onnxfix._verify.candidate import Candidate
from onnxfix._verify.compare import largest_gap
from onnxfix._verify.failures import check_failed
from onnxfix._verify.feeds import GAINS, Sampler, amplified, scaled, shaken, signals
from onnxfix._verify.job import Job
from onnxfix._verify.probes import Prober, Sizes
from onnxfix._verify.runner import Feed, Outputs, StagedModel
from onnxfix._verify.runtime import RunError

FeedMaker = Callable[[Sizes], Feed]


def where(sizes: Sizes) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items()) or "the traced size"


def data_outputs(model: ir.Model) -> list[str]:
    """The outputs that a comparison must be able to fail on.

    A label may rightly be the same for all made-up inputs, so beside floats it is not needed.
    """
    values = roles.outputs_of_data(model)
    whole = [v for v in values if v.dtype is not None and not v.dtype.is_floating_point()]
    return [v.name or "" for v in values if v not in whole] or [v.name or "" for v in whole]


def _finite(outputs: Outputs) -> Iterator[np.ndarray]:
    return (np.isfinite(a) for a in outputs if isinstance(a, np.ndarray) and a.dtype.kind == "f")


@dataclass(frozen=True)
class Run:
    """The candidate's outputs for one feed."""

    sizes: Sizes
    feed: Feed
    outputs: Outputs
    expected: Sequence[Any] | None = None  # the true outputs, if an example has them
    source: str = ""  # of those
    is_export: bool = False  # whether they come from another export
    could_fail: bool = True  # False where the outputs were empty, or ignored the input


class Validation:
    """One candidate under its final check."""

    def __init__(
        self, job: Job, candidate: Candidate, baseline: BaselineRun, limits: dict[str, Limits]
    ) -> None:
        self.job, self.candidate, self.baseline, self.limits = job, candidate, baseline, limits
        self.runner, self.request, self.analysis = job.runner, candidate.request, candidate.analysis
        self.binding = self.analysis.reading.binding
        self.prober = Prober(self.request, self.analysis, limits, job.options)
        self.staged = self.runner.load(candidate.model)
        self.data_outputs = data_outputs(baseline.staged.model)
        self.tried: dict[str, set[int]] = defaultdict(set)
        self.untried: dict[str, set[int]] = defaultdict(set)
        self.no_oracle: dict[str, str] = {}  # why the original gives none for an axis
        self.confirmed: list[Run] = []  # the runs that agreed with true outputs
        self.declined: list[Sizes] = []  # extreme sizes that the reference refused
        self.notes: list[Finding] = []

    @functools.cached_property
    def sampler(self) -> Sampler:
        """The sampler of the baseline, with bounds that follow the axes which are now free."""
        sampler = self.job.sampler
        assert sampler is not None
        found = dict(sampler.roles)
        for name, role in roles.input_roles(self.analysis).items():
            old = found.get(name, Role())
            found[name] = Role((*old.below, *role.below), role.up_to or old.up_to, role.entries)
        return replace(sampler, roles=found)

    def feed(self, sizes: Sizes, seed: int = 0, sampler: Sampler | None = None) -> Feed:
        return self.job.feed(self.binding, sizes, seed, sampler or self.sampler)

    def unmasked_feed(self, sizes: Sizes, seed: int) -> dict[str, Any]:
        """With no padding, since a position that is itself masked may attend to anything."""
        feed = dict(self.feed(sizes, seed))
        masks = (value.name or "" for value in self.sampler.inputs if self.sampler.is_mask(value))
        return feed | {name: np.ones_like(feed[name]) for name in masks}

    def takes(self, sizes: Sizes) -> bool:
        """Whether the sizes are within each axis's limits, and within those on several axes."""
        shared = (c for c in self.analysis.solver.conditions() if len(c.gap.symbols) > 1)
        is_within = all(self.limits[name].accepts(size) for name, size in sizes.items())
        return is_within and bool(holds(shared, self.binding.at(sizes)))

    def run(self, feed: Feed) -> Outputs:
        return self.runner.run(self.staged, feed)

    def real_feeds(self) -> list[FeedMaker]:
        """The user's examples, cut or repeated to any sizes."""
        examples = (e.inputs for e in self.job.given if e.inputs is not self.sampler.samples)
        samplers = (replace(self.sampler, samples=inputs) for inputs in examples)
        return [functools.partial(self.feed, sampler=sampler) for sampler in samplers]

    def amplified_feeds(self) -> Iterator[FeedMaker]:
        """Inputs that may get past a threshold which the usual ones stay under."""
        names = signals(self.baseline.feed, self.sampler.inputs)
        levels: list[FeedMaker] = [
            functools.partial(self._amplified, names, level) for level in GAINS if names
        ]
        yield from (*levels[:1], *self.real_feeds(), *levels[1:])

    def _amplified(self, names: list[str], level: tuple[int, bool], sizes: Sizes) -> Feed:
        return amplified(self.feed(sizes, seed=1), names, *level)

    def has_empty_output(self, outputs: Outputs) -> bool:
        """Whether the data left an output without entries, as when nothing is detected."""
        shapes = (self.analysis.sizes(value) for value in self.analysis.model.graph.outputs)
        counts = (len(x) if isinstance(x, list) else getattr(x, "size", 1) for x in outputs)
        return any(
            not n and 0 not in (shape or ()) for n, shape in zip(counts, shapes, strict=True)
        )

    def is_unstable(self, staged: StagedModel, feed: Feed) -> bool:
        """Whether a rounding error in this feed changes a model's answers, or they overflow."""
        with contextlib.suppress(RunError):
            outputs = self.runner.run(staged, feed)
            if not self._overflows(staged, feed, outputs):
                again = self.runner.run(staged, self._shaken(feed))
                return self.runner.tolerance.compare_all(staged.names, again, outputs) is not None
        return True

    def _overflows(self, staged: StagedModel, feed: Feed, outputs: Outputs) -> bool:
        """The -inf of a mask is no overflow, since a quiet input gives it too."""
        if all(finite.all() for finite in _finite(outputs)):
            return False
        peaks = {name: np.abs(feed[name]).max() for name in signals(feed, self.sampler.inputs)}
        quiet = {name: scaled(feed[name], 1 / max(float(peak), 1)) for name, peak in peaks.items()}
        usual = self.runner.run(staged, {**feed, **quiet})
        return not all(map(np.array_equal, _finite(outputs), _finite(usual)))

    def rounding_explains(self, run: Run, want: Sequence[Any]) -> bool:
        """Whether the model is as far from itself, on an input that is a rounding error away."""
        with contextlib.suppress(RunError):
            again = self.run(self._shaken(run.feed))
            return all(
                not self.runner.tolerance.of(name).difference(got, true)
                or largest_gap(got, true) < 4 * largest_gap(got, other) < math.inf
                for name, got, true, other in zip(
                    self.staged.names, run.outputs, want, again, strict=False
                )
            )
        return False

    def _shaken(self, feed: Feed) -> Feed:
        return shaken(feed, signals(feed, self.sampler.inputs), self.runner.tolerance)

    def refusal(
        self, node: ir.Node | None, sizes: Sizes, why: str, advice: str = REPORT_IT
    ) -> RefusalError:
        node = node or last_node(self.candidate.model)
        return RefusalError([check_failed(node, f"at {where(sizes)}, {why}", advice)])
