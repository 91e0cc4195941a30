"""Ten times the work, in CPU time with the runtime's process, and without Python's start."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import onnx

import onnxfix
from benchmarks.speed.figures import Figure
from benchmarks.speed.graphs import Chain

BAR, RUNS = 12, 3
Work = tuple[onnx.ModelProto, dict[str, Any]]


def _relu() -> onnx.ModelProto:
    chain = Chain()
    chain.add("Relu", "x")
    return chain.model([1, 64])


def _fixed_batch(rows: int) -> Work:
    return _relu(), {"shapes": {"x": [rows, 64]}}


def _range(rows: int) -> Work:
    return _relu(), {"ranges": {"batch": (rows // 2, rows)}}


def _ragged(rows: int) -> Work:
    chain = Chain()
    model = chain.between({"x": [1, 8]}, {chain.add("NonZero", "x"): [2, "found"]})
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.INT64
    return model, {"loop_batch": True, "ranges": {"batch": (rows // 2, rows)}}


def _lengths(count: int) -> Work:
    chain, inputs = Chain(), {f"x{k}": [1, 8 + k] for k in range(count)}
    outputs = {chain.add("Relu", name): shape for name, shape in inputs.items()}
    return chain.between(inputs, outputs), {"axis": {"x*": {1: None}}}


def _concats(count: int) -> Work:
    chain, value = Chain(), "x"
    for _ in range(count):
        value = chain.add("Concat", value, "x", axis=1)
    return chain.model([1, 7, 4], [1, 7 * (count + 1), 4]), {"shapes": {"x": ["batch", "seq", 4]}}


KINDS: dict[str, tuple[Callable[[int], Work], int]] = {
    "a Relu, fixed at a batch of": (_fixed_batch, 400),
    "a Relu, with a range of batches up to": (_range, 20_000),
    "a NonZero in a Loop, with batches up to": (_ragged, 3_000),
    "free lengths:": (_lengths, 16),
    "Concats in a chain:": (_concats, 150),
}


def prepare(cache: Path) -> None:
    """There is nothing to build."""


def _cpu_seconds(work: Work) -> float:
    before = os.times()
    onnxfix.repair(work[0], **work[1])
    return sum(os.times()[:4]) - sum(before[:4])


def measure(cache: Path, scratch: Path) -> Iterator[Figure]:
    for what, (make, size) in KINDS.items():
        small, large = (min(_cpu_seconds(make(n)) for _ in range(RUNS)) for n in (size, 10 * size))
        yield Figure(f"{what} {10 * size:,}, against {size:,}", large, small, "s", BAR)
