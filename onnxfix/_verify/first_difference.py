"""Find the node at which one model starts to differ from any other."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfix._graphs import downstream, real_inputs, with_bodies
from onnxfix._verify.compare import Tolerance
from onnxfix._verify.runner import Feed, Runner
from onnxfix._verify.runtime import RunError

AT_A_TIME = 64  # values that one run returns
SAMPLED = 1 << 12  # elements that are kept of each


@dataclass(frozen=True)
class Excerpt:
    """Evenly spaced elements of a tensor."""

    shape: tuple[int, ...]
    elements: np.ndarray


Excerpts = Mapping[str, Excerpt]


def excerpts_of(runner: Runner, model: ir.Model, feed: Feed) -> Excerpts:
    """Return a sample of each value in the main graph that the inputs reach."""
    reached = downstream(model, real_inputs(model))
    names = [v.name for node in model.graph for v in node.outputs if v.name and v in reached]
    found = {}
    for start in range(0, len(names), AT_A_TIME):
        some = names[start : start + AT_A_TIME]
        with contextlib.suppress(RunError):
            for name, array in zip(
                some, runner.run(runner.exposing(model, some), feed), strict=True
            ):
                if isinstance(array, np.ndarray):
                    found[name] = Excerpt(array.shape, array.flat[:: array.size // SAMPLED | 1])
    return found


def first_node(
    model: ir.Model, outputs: Collection[str], own: Excerpts, other: Excerpts, tolerance: Tolerance
) -> ir.Node | None:
    """Return the first node of `model` from which a difference runs on to one of `outputs`.

    An optimiser may give the name of a Conv's result to that of the Conv with its BatchNorm folded
    in. So the search goes back from the outputs, and stops at each value that the other model has
    too: under its name, or else under any.
    """

    def is_matched(name: str) -> bool:
        candidates = [other[name]] if name in other else other.values()
        alike = (excerpt for excerpt in candidates if excerpt.shape == own[name].shape)
        return any(not tolerance.difference(s.elements, own[name].elements) for s in alike)

    pending = [value for value in model.graph.outputs if value.name in outputs]
    seen = set(pending)
    for value in pending:
        for earlier in (v for v in _operands(value) if v not in seen):
            seen.add(earlier)
            if earlier.name in own and not is_matched(earlier.name or ""):
                pending.append(earlier)
    unmatched = set(pending)
    nodes = [node for node in model.graph if not unmatched.isdisjoint(node.outputs)]
    # A value that the other model lacks may only have been fused away.
    inner = (n for n in nodes if any(v.name in other and v.name not in outputs for v in n.outputs))
    return next(inner, None) or next(iter(nodes), None)


def _operands(value: ir.Value) -> Iterator[ir.Value]:
    source = value.producer()
    if source:
        for node in with_bodies(source):
            yield from filter(None, node.inputs)
