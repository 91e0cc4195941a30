"""JAX and Flax, converted by jax2onnx."""

from pathlib import Path

import jax
import jax2onnx
import numpy as np
import onnx

from benchmarks.sweep.family import Family, Feed


class Source:
    """A family's `make` gives a function from the inputs to the output."""

    def __init__(self, family: Family) -> None:
        self._function = family.make()

    def answer(self, feed: Feed) -> list[np.ndarray] | None:
        try:
            return [np.asarray(self._function(*map(jax.numpy.asarray, feed.values())))]
        except (TypeError, ValueError):
            return None

    def export(self, exporter: str, feed: Feed, path: Path) -> None:
        shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in feed.values()]
        names = {"input_names": list(feed), "output_names": ["output"]}
        onnx.save(jax2onnx.to_onnx(self._function, shapes, **names), path)
