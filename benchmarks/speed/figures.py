"""A measured figure beside its bar, and the checked runs that figures come from."""

import statistics
import sys
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from benchmarks._process import Command, Run, run
from benchmarks.zoo import answers


class MeasurementError(Exception):
    """A tool failed or wrote a wrong model, so its figures would mean nothing."""


@dataclass(frozen=True)
class Figure:
    """`value / reference` should not exceed `bar`. A figure with no bar is for information."""

    what: str
    value: float
    reference: float
    unit: str
    bar: float | None = None

    @property
    def ratio(self) -> float:
        return self.value / self.reference

    @property
    def missed(self) -> bool:
        return self.bar is not None and self.ratio > self.bar


def succeed(command: Command, *, code: int = 0, watch_memory: bool = False) -> Run:
    done = run(command, watch_memory=watch_memory)
    if done.code != code:
        words = " ".join(map(str, command))
        raise MeasurementError(f"{words} gave exit status {done.code}: {done.last_line}")
    return done


def alternating(commands: Collection[tuple[int, Command]], rounds: int = 3) -> list[float]:
    """The median time of each command, which is given after its exit status. They take turns."""
    times = [[succeed(one, code=code).seconds for code, one in commands] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def require_right(model: Path, inputs: Path, outputs: Path) -> None:
    done = succeed([sys.executable, "-m", answers.__name__, "onnxruntime", model, inputs, outputs])
    outcome, reason = answers.parse(done.stdout)[0]
    if outcome != "right":
        raise MeasurementError(f"the repaired model is not right at a new size: {reason}")
