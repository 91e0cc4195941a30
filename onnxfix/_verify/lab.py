"""Run copies of a model so that their results can be compared."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from onnxfix._files import Document
from onnxfix._verify.compare import Tolerance
from onnxfix._verify.runtime import RunError, Runtime

Feed = Mapping[str, Any]
Outputs = list[Any]
SEEDED = ("Bernoulli", "Multinomial", "Dropout")


@dataclass(frozen=True)
class Subject:
    """A model, ready to run."""

    model: ir.Model
    staged: bytes

    @property
    def names(self) -> list[str]:
        return [value.name or "" for value in self.model.graph.outputs]


@dataclass(frozen=True)
class Lab:
    """The runtime, and the tolerance for the model under repair."""

    document: Document
    runtime: Runtime
    tolerance: Tolerance

    def load(self, model: ir.Model) -> Subject:
        return Subject(model, self.document.stage(_without_noise(model)))

    def exposing(self, model: ir.Model, names: Sequence[str]) -> Subject:
        """`model` with these values of its main graph as the outputs."""
        model = model.clone()
        values = {value.name: value for node in model.graph for value in node.outputs}
        model.graph.outputs[:] = [values[name] for name in names]
        return self.load(model)

    def run(self, subject: Subject, feed: Feed, optimize: bool = False) -> Outputs:
        (result,) = self.runtime.run(subject.staged, [feed], optimize=optimize)
        if isinstance(result, RunError):
            raise result
        return result


def _without_noise(model: ir.Model) -> ir.Model:
    """Random operators give their mean, since a seed does not survive a change of shape."""
    if not any(n.op_type.startswith(("Random", *SEEDED)) for n in model.graph.all_nodes()):
        return model
    model = model.clone()
    for node in (node for node in model.graph.all_nodes() if not node.domain):
        if node.op_type.startswith("RandomNormal"):
            node.attributes["scale"] = ir.AttrFloat32("scale", 1e-30)
        elif node.op_type.startswith("RandomUniform"):
            low, high = (
                node.attributes.get_float("low", 0.0),
                node.attributes.get_float("high", 1.0),
            )
            for name in ("low", "high"):
                node.attributes[name] = ir.AttrFloat32(name, (low + high) / 2)
        elif node.op_type == "Dropout" and len(node.inputs) > 2:
            node.replace_input_with(2, None)
        elif node.op_type in SEEDED[:2]:
            node.attributes["seed"] = ir.AttrFloat32("seed", 1.0)
    return model
