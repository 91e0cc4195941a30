"""A refusal, with its search for flags that succeed, beside the repair with those flags."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx

from benchmarks._process import ONNXFIX
from benchmarks.speed.figures import Figure, MeasurementError, alternating, succeed
from benchmarks.speed.graphs import Chain
from benchmarks.speed.nodes import TOKENS, WIDTH, block

NODES, ROWS = 2_000, 3


def prepare(cache: Path) -> None:
    """There is nothing to build."""


def _model() -> onnx.ModelProto:
    """A transformer over a map, with a dense layer over all of it, which takes one size only."""
    chain, rng = Chain(), np.random.default_rng(0)
    value = chain.reshape("x", 1, TOKENS, WIDTH)
    while len(chain.nodes) < NODES:
        value = block(chain, value, rng)
    weights = chain.constant(rng.standard_normal((TOKENS * WIDTH, 10), np.float32))
    chain.add("MatMul", chain.reshape(value, 1, TOKENS * WIDTH), weights)
    return chain.model([1, ROWS, TOKENS // ROWS, WIDTH], [1, 10])


def measure(cache: Path, scratch: Path) -> Iterator[Figure]:
    onnx.save(_model(), model := scratch / "in.onnx")
    command = [*ONNXFIX, model, scratch / "out.onnx", "--report", "-"]
    refused = [*command, "--shape", f"x:batch,height,width,{WIDTH}"]
    if not (flags := json.loads(succeed(refused, code=1).stdout)["suggestion"]):
        raise MeasurementError("the refusal suggests nothing")
    seconds = alternating([(1, refused), (0, [*command, *flags])])
    yield Figure(f"wall time at {NODES:,} nodes, against the suggested repair", *seconds, "s", 2)
