"""Time the answers that need no model."""

import statistics
from collections.abc import Iterator
from pathlib import Path

from benchmarks._process import ONNXFIX
from benchmarks.speed.figures import Figure, succeed

LIMIT_SECONDS, RUNS = 0.3, 9


def prepare(cache: Path) -> None:
    """There is nothing to build."""


def measure(cache: Path, scratch: Path) -> Iterator[Figure]:
    for option, code in (("--help", 0), ("--version", 0), ("--no-such-option", 2)):
        times = [succeed([*ONNXFIX, option], code=code).seconds for _ in range(RUNS)]
        what = f"`{option}`, median of {RUNS}, against the limit"
        yield Figure(what, 1e3 * statistics.median(times), 1e3 * LIMIT_SECONDS, "ms", 1)
