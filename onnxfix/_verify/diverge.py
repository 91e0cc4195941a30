"""Compare inner tensors, to find the node where two models differ or where samples mix."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix._shapes.analysis import Origin, ShapeAnalysis
from onnxfix._verify.compare import Tolerance
from onnxfix._verify.runner import Feed, Runner
from onnxfix._verify.runtime import RunError

CHUNK = 1 << 24  # elements fetched from the runtime at a time


def first_divergence(
    runner: Runner,
    analysis: ShapeAnalysis,
    model: ir.Model,
    feed: Feed,
    feeds: Sequence[Feed],
    group: int = 1,
    tolerance: Tolerance | None = None,
    sparse: bool = False,
) -> ir.Node | None:
    """Compare `model` on `feed` with the model of `analysis` on `feeds`, which split it into rows.

    The batch may lie anywhere in an inner tensor, so values are compared in sorted order. With
    `sparse`, only as many tensors are looked at as one run can return.
    """
    present = {value.name for node in model.graph for value in node.outputs}
    values = [
        value
        for node in analysis.model.graph
        for value in node.outputs[:1]
        if value.name and value.name in present and analysis.tensors[value].origin is Origin.DATA
    ]

    weight = functools.partial(_weight, analysis, len(feeds))
    if sparse:
        values = values[:: 1 + sum(map(weight, values)) // CHUNK]
    for chunk in _chunks(values, weight):
        names = [value.name or "" for value in chunk]
        try:
            got = runner.run(runner.exposing(model, names), feed)
            reference = runner.exposing(analysis.model, names)
            parts = [runner.run(reference, one) for one in feeds]
        except RunError:
            return None
        for value, tensor, *rows in zip(chunk, got, *parts, strict=True):
            if _differs(tensor, rows, group, tolerance or runner.tolerance):
                return value.producer()
    return None


def first_mixing(
    runner: Runner, analysis: ShapeAnalysis, feed: Feed, changed: Sequence[Feed]
) -> ir.Node | None:
    """The first node with an element that moves in each of the `changed` feeds.

    Each of those changes other rows of `feed`. This shows that they mix before a threshold further
    on can hide it, as in `x / max(peak, 10)`.
    """
    tensors = ((v, analysis.tensors[v]) for node in analysis.model.graph for v in node.outputs[:1])
    values = [value for value, tensor in tensors if value.name and tensor.origin is Origin.DATA]
    for chunk in _chunks(values, functools.partial(_weight, analysis, 1 + len(changed))):
        staged = runner.exposing(analysis.model, [value.name or "" for value in chunk])
        results = [runner.run(staged, one) for one in (feed, *changed)]
        for value, before, *afters in zip(chunk, *results, strict=True):
            if isinstance(before, np.ndarray) and all(a.shape == before.shape for a in afters):
                moved = [(a != before) & ((a == a) | (before == before)) for a in afters]
                if np.logical_and.reduce(moved).any():
                    return value.producer()
    return None


def _weight(analysis: ShapeAnalysis, runs: int, value: ir.Value) -> int:
    return math.prod(size.traced for size in analysis.sizes(value) or ()) * runs


def _chunks(values: list[ir.Value], weight: Callable[[ir.Value], int]) -> Iterator[list[ir.Value]]:
    start, total = 0, 0
    for index, value in enumerate(values, 1):
        total += weight(value)
        if total > CHUNK or index == len(values):
            yield values[start:index]
            start, total = index, 0


def _differs(got: Any, rows: list[Any], group: int, tolerance: Tolerance) -> bool:
    if not isinstance(got, np.ndarray) or got.dtype.kind != "f":
        return False  # integers may be indices, which rightly change with the batch
    want = np.sort(np.concatenate([row.ravel() for row in rows]))[::group]
    if got.size != want.size:
        return False  # shared by all rows, or padded
    return replace(tolerance, by_column=False).difference(np.sort(got.ravel()), want) is not None
