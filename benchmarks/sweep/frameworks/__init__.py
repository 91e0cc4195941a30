"""One module for each framework. Each has a class `Source`, and needs its own environment."""

import importlib
from pathlib import Path
from typing import Protocol

import numpy as np

from benchmarks.sweep.family import Family, Feed


class Source(Protocol):
    """A family's model, with random weights."""

    def answer(self, feed: Feed) -> list[np.ndarray] | None:
        """Return its outputs, or None where it rejects these sizes."""

    def export(self, exporter: str, feed: Feed, path: Path) -> None:
        """Write a static export with the shapes of `feed`."""


def source_of(family: Family) -> Source:
    return importlib.import_module(f"{__name__}.{family.framework}").Source(family)
