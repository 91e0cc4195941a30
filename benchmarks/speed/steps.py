"""Run a loop that was rolled up into a Scan beside the unrolled original."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks._cache import staged
from benchmarks._process import ONNXFIX
from benchmarks.speed.figures import Figure, succeed
from benchmarks.speed.latency import median_pair, open_session

STEPS = 64
WIDTHS = {"lstm-256": 256, "lstm-32": 32, "selective-scan": 1024}


def _path(name: str, cache: Path) -> Path:
    return cache / "speed" / "steps" / f"{name}.onnx"


def prepare(cache: Path) -> None:
    for name, width in WIDTHS.items():
        if not _path(name, cache).exists():
            from benchmarks.speed.recurrences import export  # A full cache needs no torch.

            with staged(_path(name, cache)) as path:
                export(name.startswith("lstm"), (1, STEPS, width), path)


def measure(cache: Path, scratch: Path) -> Iterator[Figure]:
    out = scratch / "repaired.onnx"
    for name, width in WIDTHS.items():
        succeed([*ONNXFIX, _path(name, cache), out, "--shape", f"x:batch,seq,{width}"])
        feed = {"x": np.random.default_rng(0).standard_normal((1, STEPS, width), np.float32)}
        ours, theirs = median_pair([open_session(out), open_session(_path(name, cache))], feed)
        what = f"{name}, against its {STEPS} unrolled steps"
        yield Figure(what, 1e3 * ours, 1e3 * theirs, "ms", 1.03)
