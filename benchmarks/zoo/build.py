"""Fill the cache with the static files and probes that it lacks."""

import sys
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import numpy as np

from benchmarks._cache import staged
from benchmarks.zoo import answers
from benchmarks.zoo.catalog import Case, Source
from benchmarks.zoo.feeds import make_feed


def build(cases: Sequence[Case], cache: Path) -> None:
    lacking = [case for case in cases if not _is_built(case, cache)]
    for source, group in groupby(lacking, lambda case: case.static.source):
        _build_source(source, list(group), cache)


def _is_built(case: Case, cache: Path) -> bool:
    files = [path for probe in [case.traced_probe, *case.probes] for path in probe.paths(cache)]
    return all(path.exists() for path in [case.static.path(cache), *files])


def _build_source(source: Source, cases: Sequence[Case], cache: Path) -> None:
    from benchmarks.zoo.sources import open_source  # A full cache needs no torch.

    print(f"building {source.name} from {source.repo}", file=sys.stderr, flush=True)
    model = open_source(source)
    for case in cases:
        for probe in [case.traced_probe, *case.probes]:
            inputs, outputs = probe.paths(cache)
            if not (inputs.exists() and outputs.exists()):
                feed = make_feed(source, probe.sizes)
                with staged(inputs) as new_inputs, staged(outputs) as new_outputs:
                    np.savez(new_inputs, **feed)
                    np.savez(new_outputs, *model.answer(feed))
        static = case.static
        if not static.path(cache).exists():
            with staged(static.path(cache)) as path:
                model.write(static.maker, make_feed(source, static.sizes), path)
                run = answers.RUNTIMES["onnxruntime"](path)
                outcome, reason = answers.check(run, *case.traced_probe.paths(cache))
                if outcome != "right":
                    raise RuntimeError(f"{static.name} does not match its source: {reason}")
