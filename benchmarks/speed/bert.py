"""Free the batch of a static BERT-base, beside the floor and `onnxsim in out 1`."""

import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks._process import ONNXFIX, shape_options
from benchmarks.speed import floor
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
    least = [*floor.COMMAND, model, scratch / "copy.onnx"]
    timed = [(0, commands[0]), (0, least)]
    yield Figure("BERT-base, against the floor", *alternating(timed, 5), "s", 2.5)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            yield Figure("the same with one core busy", *alternating(timed), "s")
        finally:
            busy.kill()
    what = "peak sum of PSS over all processes, against onnxsim"
    yield Figure(what, ours.peak_pss / 1e6, theirs.peak_pss / 1e6, "MB", 0.2)
