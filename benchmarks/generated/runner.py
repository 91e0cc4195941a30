"""Trials for many seeds, in worker processes that may die or hang."""

import faulthandler
import gc
import logging
import multiprocessing
import queue
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from benchmarks._forked import fork_runtimes

from . import asks
from .choices import Choices
from .dims import BATCH
from .export import trace
from .program import Program, draw
from .summary import Case
from .trial import Outcome, modes_of, trial

TIMEOUT_SECONDS = 120


def run_seeds(seeds: Sequence[int], modes: Sequence[str], jobs: int) -> Iterator[Case]:
    # A pool for each worker, so that a death is blamed on the one seed that caused it.
    idle: queue.SimpleQueue[ProcessPoolExecutor] = queue.SimpleQueue()
    for _ in range(jobs):
        idle.put(_worker())

    def run(seed: int) -> list[Case]:
        program, cases = draw(Choices.from_seed(seed)), []
        worker = idle.get()
        try:
            for mode in (mode for mode in modes if mode in modes_of(program)):
                try:
                    outcome, optimiser = worker.submit(_trial, seed, mode).result()
                except BrokenProcessPool:
                    worker, optimiser = _worker(), program.style.optimiser
                    outcome = Outcome("crash", reason="the process died or ran out of time")
                features = _features(program, optimiser)
                cases.append(
                    Case(
                        seed,
                        mode,
                        asks.name_of(program, mode),
                        outcome,
                        program.independent,
                        features,
                    )
                )
        finally:
            idle.put(worker)
        return cases

    threads = ThreadPoolExecutor(jobs)
    try:
        for cases in threads.map(run, seeds):
            yield from cases
    finally:
        threads.shutdown(cancel_futures=True)
        while not idle.empty():
            idle.get().shutdown()


def _worker() -> ProcessPoolExecutor:
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, _set_up)


def _set_up() -> None:
    logging.disable(logging.ERROR)
    gc.set_threshold(100_000, 10, 10)  # as the command does
    fork_runtimes()


def _trial(seed: int, mode: str) -> tuple[Outcome, str | None]:
    faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True)
    try:
        program = draw(Choices.from_seed(seed))
        model, optimiser = trace(program)
        return trial(program, model, mode), optimiser
    finally:
        faulthandler.cancel_dump_traceback_later()


def _features(program: Program, optimiser: str | None) -> frozenset[str]:
    lengths = [n for name, n in program.traced.items() if name != BATCH]
    traits = {
        f"({optimiser})": optimiser is not None,
        "(batch traced at 1)": program.traced[BATCH] == 1,
        "(a length traced at 1)": 1 in lengths,
        "(equal traced sizes)": len(set(program.traced.values())) < len(program.traced),
    }
    kinds = {step.kind for step in program.steps}
    return frozenset(kinds | {trait for trait, present in traits.items() if present})
