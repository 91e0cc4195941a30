"""Free the batch of a static BERT-base, beside `onnxsim in out 1`."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks._process import ONNXFIX, shape_options
from benchmarks.speed.figures import Figure, alternating, require_right, succeed
from benchmarks.zoo import catalog
from benchmarks.zoo.build import build

_SOURCE = replace(catalog.BERT, name="bert-128", traced={"seq": 128}, resized=())
CASE = catalog.Case(catalog.Static(_SOURCE, "export"), "batch")


def prepare(cache: Path) -> None:
    build([CASE], cache)


def measure(cache: Path, scratch: Path) -> Iterator[Figure]:
    model, out = CASE.static.path(cache), scratch / "repaired.onnx"
    commands = (
        [*ONNXFIX, model, out, *shape_options(CASE.shapes)],
        [sys.executable, "-m", "onnxsim", model, scratch / "simplified.onnx", "1"],
    )
    # Memory comes first, so that both timed runs find the model in the page cache.
    ours, theirs = (succeed(command, watch_memory=True) for command in commands)
    require_right(out, *CASE.probes[1].paths(cache))
    seconds = alternating([(0, command) for command in commands])
    yield Figure("median wall time, against onnxsim", seconds[0], seconds[1], "s", 0.3)
    what = "peak sum of {} over all processes, against onnxsim"
    yield Figure(what.format("PSS"), ours.peak_pss / 1e6, theirs.peak_pss / 1e6, "MB", 0.25)
    yield Figure(what.format("RSS"), ours.peak_rss / 1e6, theirs.peak_rss / 1e6, "MB")
