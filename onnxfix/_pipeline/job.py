"""What the stages of one repair share."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix._analysis.roles import input_roles
from onnxfix._analysis.site import RULES
from onnxfix._analysis.sizes import Size
from onnxfix._analysis.trace import Reading, Trace
from onnxfix._analysis.walk import analyse
from onnxfix._findings import Choices, Finding
from onnxfix._options import Options
from onnxfix._pipeline.request import Binding, Request, real_inputs
from onnxfix._verify.feeds import STYLES, Sampler
from onnxfix._verify.lab import Lab, Outputs, Subject
from onnxfix._verify.runtime import RunError

logger = logging.getLogger("onnxfix")


@dataclass
class Job:
    """The options, the runtime and the inputs to try."""

    options: Options
    lab: Lab
    samples: Mapping[str, np.ndarray]
    expected: Mapping[str, np.ndarray]
    on_progress: Callable[[str], None]
    sampler: Sampler | None = None
    _observed: dict[tuple[Any, ...], dict[str, tuple[int, ...]]] = field(default_factory=dict)

    def progress(self, step: str) -> None:
        logger.debug("%s", step)
        self.on_progress(step)

    def feed(self, binding: Binding, sizes: Mapping[str, int], seed: int = 0) -> dict[str, Any]:
        assert self.sampler is not None
        every = {symbol.name: size for symbol, size in binding.at(sizes).items()}
        return self.sampler.feed(binding.shapes(sizes), every, seed)

    def trace(
        self,
        model: ir.Model,
        binding: Binding,
        choices: Choices | None = None,
        realign: Callable[[ir.Node], bool] | None = None,
    ) -> Trace:
        """Analyse `model`. Where no rule gives a shape, the runtime is asked for it."""
        batch = None if binding.batch is None else Size.of(binding.batch)
        observed = self._observed.setdefault((model, *binding.shapes({}).values()), {})
        reading = Reading(binding.inputs, choices, batch, realign, observed)
        trace = analyse(model, reading)
        if self.sampler is None:
            budget = self.options.budget.check_memory
            self.sampler = Sampler(real_inputs(model), input_roles(trace), budget, self.samples)
        for first_round in (True, False):
            names = _unobserved(trace, first_round)
            if names and self.options.verify and self._observe(model, binding, names, observed):
                if choices is not None:
                    choices.findings.clear()
                trace = analyse(model, reading)
                self.sampler = replace(
                    self.sampler, roles=input_roles(trace) | dict(self.sampler.roles)
                )
        return trace

    def _observe(
        self, model: ir.Model, binding: Binding, names: list[str], into: dict[str, tuple[int, ...]]
    ) -> bool:
        try:
            results = self.first_run(self.lab.exposing(model, names), binding)[1]
        except RunError:
            return False
        for name, result in zip(names, results, strict=True):
            if isinstance(result, np.ndarray):
                into[name] = result.shape
            elif isinstance(result, list) and all(isinstance(item, dict) for item in result):
                into[name] = (len(result),)  # ZipMap: one map for each row
        return True

    def first_run(self, subject: Subject, binding: Binding) -> tuple[dict[str, Any], Outputs]:
        """Run at the traced sizes, and from then on use the kind of inputs that worked."""
        assert self.sampler is not None
        start, runs, errors = self.sampler, [], []
        for style in STYLES[STYLES.index(start.style) :]:
            self.sampler = replace(start, style=style)
            try:
                feed = self.feed(binding, {})
                runs.append((self.sampler, feed, self.lab.run(subject, feed)))
            except RunError as error:
                errors.append(error)
                if error.kind != "run":
                    break
                continue
            if len(runs) > 1 or not any(map(_has_nan, runs[-1][2])):
                break
        if not runs:
            self.sampler = start
            raise errors[0]
        self.sampler, feed, outputs = runs[0] if any(map(_has_nan, runs[-1][2])) else runs[-1]
        return feed, outputs


def _has_nan(result: Any) -> bool:
    return (
        isinstance(result, np.ndarray) and result.dtype.kind == "f" and bool(np.isnan(result).any())
    )


def _unobserved(trace: Trace, causes_only: bool) -> list[str]:
    names = []
    for node in trace.unruled:
        blind = any(v is not None and trace.tensors[v].shape is None for v in node.inputs)
        follows = blind and (node.domain, node.op_type) in RULES
        if node.graph is trace.model.graph and not (causes_only and follows):
            names += [
                v.name for v in node.outputs if v.name and v.name not in trace.reading.observed
            ]
    return names


@dataclass(frozen=True)
class Baseline:
    """The model that every pass must agree with at the traced sizes."""

    model: ir.Model
    request: Request
    findings: tuple[Finding, ...] = ()
    baked: frozenset[str] = frozenset()  # the declared axes that do not work as declared
    rivals: tuple[Mapping[str, int], ...] = ()  # other traced sizes that fit as well
    trusted: bool = True  # False once operands were realigned: the original is no witness then
    edited: bool = False
