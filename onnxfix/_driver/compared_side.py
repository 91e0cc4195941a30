"""One of the two models of `--compare`: the inputs that suit it, and what it gives for them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnxfix._driver import interfaces, survey
from onnxfix._driver.loop import PassLoop
from onnxfix._driver.request import read_request
from onnxfix._driver.run import Progress, open_loop
from onnxfix._errors import InputError
from onnxfix._files import Document
from onnxfix._findings import RefusalError
from onnxfix._graphs import dims_of, real_inputs
from onnxfix._options import Options
from onnxfix._results import Finding
from onnxfix._shapes.request import Request
from onnxfix._sizes.limits import limits_among
from onnxfix._verify.compare import Tolerance
from onnxfix._verify.examples import Example
from onnxfix._verify.feeds import GAINS, amplified, scaled, signals
from onnxfix._verify.job import Job
from onnxfix._verify.probes import Prober, unique
from onnxfix._verify.runner import Feed, Outputs, StagedModel
from onnxfix._verify.runtime import RunError
from onnxfix._verify.validation import data_outputs

FEW = 8  # a shorter list of integers may hold sizes, which must stay small


@dataclass
class ComparedSide:
    """A model as it came. The survey has worked on a copy, to find the sizes at which it runs."""

    name: str
    model: ir.Model
    loop: PassLoop
    request: Request
    obstacles: Sequence[Finding] = ()  # why the survey has found none

    @property
    def job(self) -> Job:
        return self.loop.job

    @property
    def tolerance(self) -> Tolerance:
        return self.job.runner.tolerance

    @functools.cached_property
    def staged(self) -> StagedModel:
        return self.job.runner.load(self.model)

    @functools.cached_property
    def data_outputs(self) -> list[str]:
        return data_outputs(self.model)

    def run(self, feed: Feed, optimize: bool) -> Outputs | RunError:
        try:
            return self.job.runner.run(self.staged, self.fitted(feed), optimize)
        except RunError as error:
            return error

    def fitted(self, feed: Feed) -> Feed:
        """Return the feed in this model's types, which may be float16 for the other's float32."""
        types = {value.name: value.dtype for value in self.model.graph.inputs}
        fitted = dict(feed)
        for name, array in feed.items():
            if (dtype := types.get(name)) and isinstance(array, np.ndarray):
                fitted[name] = array.astype(dtype.numpy(), copy=False)
                if dtype.is_integer() and (fitted[name] != array).any():
                    raise RunError(f"its input {name!r} is {dtype}, which cannot hold the values")
        return fitted

    def signals(self, feed: Feed) -> list[str]:
        return signals(feed, real_inputs(self.model))

    def is_asked_for(self, feed: Feed) -> bool:
        """Whether the user has named sizes that the model must take, and this feed has them."""
        sizes, ranges = Example(feed).sizes(self.request) or {}, self.job.options.ranges
        asked = [(size, *ranges[name]) for name, size in sizes.items() if name in ranges]
        return bool(asked) and all(low <= size <= (high or size) for size, low, high in asked)

    def examples(self) -> Iterator[Feed]:
        """Yield the user's examples. The inputs that one leaves out are made up."""
        names = {value.name for value in real_inputs(self.model)}
        for example in self.job.given:
            if names <= example.inputs.keys() or self.job.sampler is None:
                yield example.inputs
            else:
                made = self.job.feed(self.request.bind(), example.sizes(self.request) or {})
                yield {**made, **example.inputs}

    def feeds(self) -> Iterator[tuple[int, Feed]]:
        """Yield inputs at several sizes, and further ones at the first, each with its seed."""
        if self.obstacles:
            return
        analysis = self.job.analyse(self.loop.model, self.request)
        binding = analysis.reading.binding
        by_symbol, _ = limits_among(binding.symbols.values(), analysis.solver.conditions())
        limits = {symbol.name: own for symbol, own in by_symbol.items()}
        prober = Prober(self.request, analysis, limits, self.job.options)
        ends = (sizes for _, sizes in prober.ends() if prober.is_affordable(sizes))
        every = unique([prober.start, *prober.usual(), *ends])
        yield from ((0, self.job.feed(binding, sizes)) for sizes in every)
        usual = prober.with_rows(prober.start, 2)
        yield 1, (feed := self.job.feed(binding, usual, seed=1))
        if loud := self.signals(feed):
            yield 2, amplified(self.job.feed(binding, usual, seed=2), loud, *GAINS[0])
        for seed, changes in enumerate(self._other_settings(feed), 3):
            if not isinstance(self.run(changed := {**feed, **changes}, False), RunError):
                yield seed, changed

    def _other_settings(self, feed: Feed) -> Iterator[Feed]:
        """Yield other values for the inputs that are made up from a narrow range."""
        random, roles = np.random.default_rng(0), self.job.sampler.roles if self.job.sampler else {}
        arrays = {n: a for n, a in feed.items() if isinstance(a, np.ndarray) and n not in roles}
        for name, array in arrays.items():
            if array.dtype == bool and array.size == 1:
                yield {name: np.asarray(~array)}
            elif array.dtype.kind == "f" and array.size == 1:
                yield from ({name: scaled(array, factor)} for factor in (16, -16))
        whole = {n: a for n, a in arrays.items() if a.dtype.kind in "iu" and a.size >= FEW}
        if whole := {n: a for n, a in whole.items() if a.max() > 1}:  # which leaves out masks
            yield {n: random.integers(0, 256, a.shape).astype(a.dtype) for n, a in whole.items()}


@contextlib.contextmanager
def side_of(
    document: Document, other: ir.Model, name: str, options: Options, progress: Progress
) -> Iterator[ComparedSide]:
    """Yield the side of a document, with the axes that the `other` model fixes at its sizes."""
    request = read_request(document.model, replace(options, ranges={}))
    numbers = {value.name: dims_of(value) or () for value in real_inputs(other)}
    sizes = {}
    for axis_name, axis in request.axes.items():
        if not axis.declared and axis.pin:
            raise InputError(f"--shape: {name} does not declare that size, and nothing is repaired")
        places = ((numbers[v][at : at + 1], term) for v, at, term in request.places(axis_name))
        fixed = (
            dim // term.factor for dims, term in places for dim in dims if isinstance(dim, int)
        )
        if size := axis.pin or (None if axis.declared else axis.traced) or next(fixed, None):
            sizes[axis_name] = size
            if tuple(options.ranges.get(axis_name, (size, size))) != (size, size):
                message = f"--range asks for several sizes of {axis_name}, which is fixed at {size}"
                raise interfaces.mismatch(other, message)
    request = request.fixing(sizes)
    with open_loop(document, options, progress, request) as loop:
        try:
            found, obstacles = survey.establish(loop).request, []
        except RefusalError as refusal:
            found = survey.with_size_hints(request, survey.SIZE_HINTS[0])
            obstacles = [replace(f, message=f"in {name}, {f.message}") for f in refusal.findings]
        yield ComparedSide(name, document.model, loop, found, obstacles)
