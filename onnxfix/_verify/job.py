"""What the stages of one repair share."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix._graphs import key, real_inputs
from onnxfix._options import Options
from onnxfix._rewrite.saved_shapes import stripped
from onnxfix._shapes.analysis import Reading, ShapeAnalysis
from onnxfix._shapes.facts import Unruled
from onnxfix._shapes.guesses import Choices
from onnxfix._shapes.others import Counterpart
from onnxfix._shapes.registry import operator_of
from onnxfix._shapes.request import Binding, Request
from onnxfix._shapes.roles import input_roles
from onnxfix._shapes.walk import Recogniser, analyse
from onnxfix._verify import inner_shapes
from onnxfix._verify.examples import Example
from onnxfix._verify.feeds import STYLES, Sampler
from onnxfix._verify.runner import Outputs, Runner, StagedModel
from onnxfix._verify.runtime import RunError
from onnxfix._verify.support import RuntimeSupport

logger = logging.getLogger("onnxfix")


@dataclass
class Job:
    """The options, the runtime and the inputs to try."""

    options: Options
    runner: Runner
    examples: Sequence[Example]
    on_progress: Callable[[str], None]
    exports: Sequence[Counterpart] = ()  # of the same model, at other sizes
    sampler: Sampler | None = None
    # For a model that onnxfix wrote: the largest size of an axis at which its outputs are known.
    vouched: Mapping[str, int] = field(default_factory=dict)
    _observed: dict[tuple[Any, ...], dict[str, tuple[int, ...]]] = field(default_factory=dict)
    _overruled: set[str] = field(default_factory=set)
    _last: tuple[ir.Model, Request, ShapeAnalysis] | None = None

    @functools.cached_property
    def support(self) -> RuntimeSupport:
        return RuntimeSupport(self.runner)

    def progress(self, step: str) -> None:
        logger.debug("%s", step)
        self.on_progress(step)

    def feed(
        self,
        binding: Binding,
        sizes: Mapping[str, int],
        seed: int = 0,
        sampler: Sampler | None = None,
    ) -> dict[str, Any]:
        sampler = sampler or self.sampler
        assert sampler is not None
        every = {symbol.name: size for symbol, size in binding.at(sizes).items()}
        return sampler.feed(binding.shapes(sizes), every, seed)

    @property
    def given(self) -> list[Example]:
        """The examples that are the user's own."""
        return [example for example in self.examples if not example.made_up]

    @property
    def has_truth(self) -> bool:
        given = self.options.reference is not None or any(e.outputs for e in self.examples)
        return self.options.verify and given

    def analyse(
        self,
        model: ir.Model,
        request: Request,
        choices: Choices | None = None,
        recognisers: Sequence[Recogniser] = (),
    ) -> ShapeAnalysis:
        """Analyse `model`. Where no rule gives a shape, the runtime is asked for it.

        The last literal analysis is kept, since several passes in a row may change nothing.
        """
        literal = choices is None and not recognisers
        if literal and self._last and self._last[0] is model and self._last[1] == request:
            return self._last[2]
        binding = request.bind()
        observed = self._observed.setdefault((model, *binding.shapes({}).values()), {})
        reading = Reading(binding, choices, observed, frozenset(self._overruled), self.exports)
        analysis = analyse(model, reading, recognisers)
        if self.sampler is None:
            budget = self.options.budget.check_memory
            self.sampler = Sampler(real_inputs(model), input_roles(analysis), budget)
        for first_round in (True, False):
            names = _unobserved(analysis, first_round)
            if names and self.options.verify and self._observe(model, binding, names, observed):
                if choices is not None:
                    choices.clear()
                analysis = analyse(model, reading, recognisers)
                roles = input_roles(analysis) | dict(self.sampler.roles)
                self.sampler = replace(self.sampler, roles=roles)
        if literal:
            self._last = model, request, analysis
        return analysis

    def overrule(self, node: ir.Node) -> None:
        """From now on, take the shapes of this node from the runtime, and not from its rule."""
        self._overruled.add(key(node))
        self._last = None

    def _observe(
        self, model: ir.Model, binding: Binding, names: list[str], into: dict[str, tuple[int, ...]]
    ) -> bool:
        """Whether any of these values showed its shape."""
        outer = {value.name for node in model.graph for value in node.outputs}
        plain, inner = ([n for n in names if (n in outer) is side] for side in (True, False))
        known = len(into)
        with contextlib.suppress(RunError):
            results = (
                self.first_run(self.runner.exposing(model, plain), binding)[1] if plain else ()
            )
            for name, result in zip(plain, results, strict=True):
                if isinstance(result, np.ndarray):
                    into[name] = result.shape
                elif isinstance(result, list) and all(isinstance(item, dict) for item in result):
                    into[name] = (len(result),)  # ZipMap: one map for each row
        if inner:
            with contextlib.suppress(RunError):
                staged = self.runner.load(inner_shapes.exposed(model, inner))
                shapes = zip(
                    inner, map(inner_shapes.read, self.first_run(staged, binding)[1]), strict=True
                )
                into |= {name: shape for name, shape in shapes if shape is not None}
        return len(into) > known

    def compute(
        self, model: ir.Model, request: Request, names: Sequence[str]
    ) -> dict[str, np.ndarray]:
        """These values of the main graph at the traced sizes, or none if the run fails."""
        feed = self.feed(request.bind(), {})
        try:
            results = self.runner.run(self.runner.exposing(model, names), feed)
        except RunError:
            return {}
        return {n: r for n, r in zip(names, results, strict=True) if isinstance(r, np.ndarray)}

    def run_error(self, model: ir.Model, request: Request) -> RunError | None:
        """Return why the model does not load, or does not run at the traced sizes, if so."""
        self.analyse(model, request)  # which finds out how to make inputs
        try:
            self.first_run(self.runner.load(stripped(model)), request.bind())
        except RunError as error:
            return error
        return None

    def first_run(self, staged: StagedModel, binding: Binding) -> tuple[dict[str, Any], Outputs]:
        """Run at the traced sizes, and from then on use the kind of inputs that worked."""
        start, errors, with_nan = self.sampler, [], None
        for sampler in self._samplers():
            self.sampler = sampler
            try:
                feed = self.feed(binding, {})
                outputs = self.runner.run(staged, feed)
            except RunError as error:
                errors.append(error)
                if error.kind != "run":
                    break
                continue
            if not any(map(_has_nan, outputs)):
                return feed, outputs
            with_nan = with_nan or (self.sampler, feed, outputs)
        if with_nan is None:
            self.sampler = start
            raise errors[0]
        self.sampler, feed, outputs = with_nan
        return feed, outputs

    def _samplers(self) -> list[Sampler]:
        """Made-up inputs come first, so that real ones can only add to what is checked.

        Of the real ones they keep the settings, such as a sample rate, that no draw would hit.
        """
        current = self.sampler
        assert current is not None
        first = self.given[0].inputs if self.given else {}
        settings = {n: a for n, a in first.items() if current.is_setting(n, a)}
        found = [replace(current, samples=settings, style=style) for style in STYLES[:2]]
        found += [
            replace(current, samples=samples, style=style)
            for style in STYLES
            for samples in (*(example.inputs for example in self.given), {})
            if samples or settings or style not in STYLES[:2]
        ]
        return [current, *found] if current.samples or current.style != STYLES[0] else found


def _has_nan(result: Any) -> bool:
    return (
        isinstance(result, np.ndarray) and result.dtype.kind == "f" and bool(np.isnan(result).any())
    )


def _unobserved(analysis: ShapeAnalysis, causes_only: bool) -> list[str]:
    names = []
    for node in analysis.facts(Unruled):
        blind = any(v is not None and analysis.tensors[v].shape is None for v in node.inputs)
        follows = blind and operator_of(node).shape is not None
        is_listed = node.graph is not analysis.model.graph and "Sequence" in node.op_type
        if not (is_listed or (causes_only and follows)):
            names += [
                v.name for v in node.outputs if v.name and v.name not in analysis.reading.observed
            ]
    return names
