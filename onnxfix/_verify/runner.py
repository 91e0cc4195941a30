"""Run copies of a model so that their results can be compared."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix._families import RANDOM
from onnxfix._files import Document
from onnxfix._graphs import dims_of
from onnxfix._rewrite.tidy import drop_unused
from onnxfix._verify.compare import Tolerance
from onnxfix._verify.runtime import RunError, Runtime

Feed = Mapping[str, Any]
Outputs = list[Any]
LARGEST_EVALUATED = 1 << 30  # bytes of weights, which the evaluator is sent whole
SEEDED = ("Bernoulli", "Multinomial")


@dataclass(frozen=True)
class Draw:
    """The number that stands for every draw from N(0, 1), and for every draw from U(0, 1)."""

    normal: float
    uniform: float


# What scales the noise shows only away from the mean. A caller's true outputs are at the mean.
OFF_CENTRE, MEAN = Draw(0.7, 0.8), Draw(0.0, 0.5)


@dataclass(frozen=True)
class StagedModel:
    """A model, ready to run."""

    model: ir.Model
    data: bytes
    draws: bool  # whether it draws seeded numbers, which differ in each further run of a session

    @property
    def names(self) -> list[str]:
        return [value.name or "" for value in self.model.graph.outputs]


@dataclass
class Runner:
    """The runtime, and the tolerance for the model under repair."""

    document: Document
    runtime: Runtime
    tolerance: Tolerance
    draw: Draw  # what random operators give
    _last: tuple[tuple[bytes, bool], Feed, Outputs] | None = None
    _last_model: ir.Model | None = None

    def load(self, model: ir.Model) -> StagedModel:
        draws = any(node.op_type in SEEDED for node in _nodes(model))
        return StagedModel(model, self.document.stage(self.without_chance(model)), draws)

    def without_chance(self, model: ir.Model) -> ir.Model:
        return _without_chance(model, self.draw)

    def exposing(self, model: ir.Model, names: Sequence[str]) -> StagedModel:
        """`model` with these values of its main graph as the outputs."""
        model = model.clone()
        values = {value.name: value for node in model.graph for value in node.outputs}
        model.graph.outputs[:] = [values[name] for name in names]
        drop_unused(model)
        return self.load(model)

    def run(self, staged: StagedModel, feed: Feed, optimize: bool = False) -> Outputs:
        """The last run is remembered, since one check often starts where the other ended."""
        session = staged.data, optimize
        if self._last and self._last[0] == session and same_feed(self._last[1], feed):
            return self._last[2]
        self._last = None
        if staged.draws:
            self.runtime.unload()
        (result,) = self.runtime.run(staged.data, [feed], optimize=optimize)
        if isinstance(result, RunError):
            raise result
        self._last, self._last_model = (session, feed, result), staged.model
        return result

    def redeclare(self, before: ir.Model, staged: StagedModel) -> None:
        """Take the last run for one of `staged`, if it was of `before`, which has the same nodes.

        Without optimisation, saved shapes change no value. They only decide whether the model loads
        and takes the feed, and that is tried.
        """
        if self._last is None or self._last_model is not before or staged.draws:
            return
        (_, optimize), feed, outputs = self._last
        if optimize or not declares(staged.model, feed):
            return
        self.runtime.run(staged.data, [])
        self._last, self._last_model = ((staged.data, False), feed, outputs), staged.model

    def evaluate(self, staged: StagedModel, feed: Feed) -> Outputs:
        """Run in ONNX's reference evaluator, which is slow but knows every opset."""
        if sum(map(os.path.getsize, self._weight_paths())) > LARGEST_EVALUATED:
            raise RunError("the model is too large for ONNX's reference evaluator")
        whole = self.document.to_proto(self.without_chance(staged.model))
        return self.runtime.evaluate(whole.SerializeToString(), feed)

    def _weight_paths(self) -> Iterator[Path]:
        return (self.document.weights_folder / file for file in self.document.weight_files)


def declares(model: ir.Model, feed: Feed) -> bool:
    """Whether the shapes of the model's inputs admit this feed."""
    values = {value.name: value for value in model.graph.inputs}
    for name, array in feed.items():
        if name not in values:
            return False
        if (dims := dims_of(values[name])) is not None and isinstance(array, np.ndarray):
            pairs = zip(dims, array.shape, strict=False)
            if len(dims) != array.ndim or any(isinstance(a, int) and a != b for a, b in pairs):
                return False
    return True


def same_feed(a: Feed, b: Feed) -> bool:
    arrays = all(isinstance(item, np.ndarray) for item in (*a.values(), *b.values()))
    return arrays and a.keys() == b.keys() and all(_is_same_array(a[n], b[n]) for n in a)


def _is_same_array(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether the arrays are equal down to the sign of each zero, which a division would show."""
    if a is b:
        return True
    if not np.array_equal(a, b):
        return False
    return a.dtype.kind != "f" or np.array_equal(np.signbit(a), np.signbit(b))


def _without_chance(model: ir.Model, draw: Draw) -> ir.Model:
    """Random operators give one fixed draw, since a seed does not survive a change of shape."""
    if not any(node.op_type in (*RANDOM, "Dropout") for node in _nodes(model)):
        return model
    model = model.clone()
    for node in _nodes(model):
        number = node.attributes.get_float
        if node.op_type.startswith("RandomNormal"):
            mean = number("mean", 0.0) + draw.normal * number("scale", 1.0)
            node.attributes["mean"] = ir.AttrFloat32("mean", mean)
            node.attributes["scale"] = ir.AttrFloat32("scale", 1e-30)
        elif node.op_type.startswith("RandomUniform"):
            low, high = number("low", 0.0), number("high", 1.0)
            for name in ("low", "high"):
                node.attributes[name] = ir.AttrFloat32(name, low + draw.uniform * (high - low))
        elif node.op_type == "Dropout" and len(node.inputs) > 2:
            node.replace_input_with(2, None)
        elif node.op_type in SEEDED:
            node.attributes["seed"] = ir.AttrFloat32("seed", 1.0)
    return model


def _nodes(model: ir.Model) -> Iterator[ir.Node]:
    """The standard nodes whose attributes can be read, those of local functions too."""
    for body in (model.graph, *(function.graph for function in model.functions.values())):
        for node in body.all_nodes():
            if not node.domain and not any(a.is_ref() for a in node.attributes.values()):
                yield node
