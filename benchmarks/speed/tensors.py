"""Free the batch of one node whose input and output are large."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx

from benchmarks._process import ONNXFIX
from benchmarks.speed.figures import Figure, succeed
from benchmarks.speed.graphs import Chain

ROWS = 3  # in the largest run of the checks
SHAPES = {"a Conv on a 4K image": [1, 3, 2160, 3840], "a mask of 8192 x 8192": [1, 8192, 8192]}


def prepare(cache: Path) -> None:
    """There is nothing to build."""


def _model(shape: list[int]) -> onnx.ModelProto:
    chain = Chain()
    if len(shape) == 4:
        kernel = np.random.default_rng(0).standard_normal((3, 3, 3, 3), np.float32)
        chain.add("Conv", "x", chain.constant(kernel), pads=[1, 1, 1, 1])
    else:
        chain.add("Sigmoid", "x")
    return chain.model(shape)


def measure(cache: Path, scratch: Path) -> Iterator[Figure]:
    for name, shape in SHAPES.items():
        onnx.save(_model(shape), model := scratch / "in.onnx")
        done = succeed([*ONNXFIX, model, scratch / "out.onnx"], watch_memory=True)
        own = 2 * ROWS * 4 * math.prod(shape)
        what = f"{name}: peak sum of PSS, against the input and output of the largest run"
        yield Figure(what, done.peak_pss / 1e6, own / 1e6, "MB", 4)
