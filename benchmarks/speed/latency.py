"""Run a repaired static export beside the same exporter's own dynamic export."""

import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnxruntime as ort

from benchmarks._cache import staged
from benchmarks._process import ONNXFIX, shape_options
from benchmarks.speed.figures import Figure, require_right, succeed
from benchmarks.zoo.build import build
from benchmarks.zoo.catalog import BERT, RESNET, VIT, Case, Static
from benchmarks.zoo.feeds import Feed, make_feed

CASES = [Case(Static(source, "export"), "batch") for source in (RESNET, VIT, BERT)]
MIN_PAIRS, MIN_SECONDS = 12, 10


def _dynamic(case: Case, cache: Path) -> Path:
    return cache / "speed" / "latency" / f"{case.static.source.name}-dynamic.onnx"


def prepare(cache: Path) -> None:
    build(CASES, cache)
    for case in CASES:
        if _dynamic(case, cache).exists():
            continue
        from benchmarks.zoo.sources import TorchSource  # A full cache needs no torch.

        source = case.static.source
        # torch.export takes an axis of size 1 for a constant.
        feed = make_feed(source, {"batch": 2, **source.traced})
        with staged(_dynamic(case, cache)) as path:
            TorchSource(source).write(case.static.maker, feed, path, free_batch=True)
            require_right(path, *case.probes[1].paths(cache))


def measure(cache: Path, scratch: Path) -> Iterator[Figure]:
    out = scratch / "repaired.onnx"
    for case in CASES:
        succeed([*ONNXFIX, case.static.path(cache), out, *shape_options(case.shapes)])
        require_right(out, *case.probes[1].paths(cache))
        sessions = [open_session(out), open_session(_dynamic(case, cache))]
        for probe in case.probes[:2]:
            with np.load(probe.paths(cache)[0]) as feed:
                ours, theirs = median_pair(sessions, dict(feed))
            name, batch = case.static.source.name, probe.sizes["batch"]
            what = f"{name} at batch {batch}, against the dynamic export"
            yield Figure(what, 1e3 * ours, 1e3 * theirs, "ms", 1.03)


def open_session(model: Path, optimize: bool = True) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def median_pair(sessions: Sequence[ort.InferenceSession], feed: Feed) -> tuple[float, float]:
    """Time both sessions back to back, many times, and return the pair with the median ratio.

    Pairing cancels drift, swapping the order cancels the benefit of going second, and the CPU time
    of the one working thread leaves out what other programs take.
    """

    def seconds(session: ort.InferenceSession) -> float:
        start = time.thread_time()
        session.run(None, feed)
        return time.thread_time() - start

    # The runtime plans its memory on the first run at a size, and allocates it on the second.
    for session in [*sessions, *sessions]:
        seconds(session)
    pairs: list[tuple[float, float, float]] = []
    deadline = time.monotonic() + MIN_SECONDS
    while len(pairs) < MIN_PAIRS or time.monotonic() < deadline:
        for order in ((0, 1), (1, 0)):
            taken = {index: seconds(sessions[index]) for index in order}
            pairs.append((taken[0] / taken[1], taken[0], taken[1]))
    return statistics.median_high(pairs)[1:]
