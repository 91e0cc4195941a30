"""Seeded inputs whose rows differ from each other and whose masks are not all ones."""

import numpy as np

from benchmarks.zoo.catalog import Input, Sizes, Source

Feed = dict[str, np.ndarray]


def make_feed(source: Source, sizes: Sizes) -> Feed:
    rng = np.random.default_rng(list(sizes.values()))
    return {spec.name: _make(spec, source, sizes, rng) for spec in source.inputs}


def _make(spec: Input, source: Source, sizes: Sizes, rng: np.random.Generator) -> np.ndarray:
    shape = tuple(sizes[dim] if isinstance(dim, str) else dim for dim in spec.dims)
    match spec.content:
        case "image" | "mel" | "audio":
            return _waves(shape, 1 if spec.content == "audio" else 2, rng)
        case "tokens":
            return rng.integers(*source.vocabulary, shape, dtype=np.int64)
        case "lengths":
            return _lengths(sizes)
        case "mask":
            return (np.arange(shape[1]) < _lengths(sizes)[:, None]).astype(np.int64)
        case "segments":
            return (np.arange(shape[1]) >= _lengths(sizes)[:, None] // 2).astype(np.int64)
        case "scales":
            # Noise, speed, duration noise: without noise the voice is deterministic.
            return np.array([0, 1, 0], np.float32)


def _lengths(sizes: Sizes) -> np.ndarray:
    """Tokens in each row. The second row, if there is one, has no padding."""
    padding = np.resize(np.array([2, 0, 5, 3], np.int64), sizes["batch"])
    return sizes["seq"] - padding


def _waves(shape: tuple[int, ...], axes: int, rng: np.random.Generator) -> np.ndarray:
    """Sine waves along the last axes: a trained model answers much the same to all white noise."""
    each = shape[:-axes] + (1,) * axes
    values = rng.normal(0, 0.1, shape)
    for _ in range(4):
        phase = rng.uniform(0, 2 * np.pi, each)
        for position in np.indices(shape[-axes:], sparse=True):
            phase = phase + position * rng.normal(0, 0.1, each)
        values += 0.5 * np.sin(phase)
    return values.astype(np.float32)
