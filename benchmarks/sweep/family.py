"""What the sweep knows of a family: how to make its model, and at which sizes to try it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

Sizes = Mapping[str, int]
Feed = Mapping[str, np.ndarray]
Dims = tuple[int | str, ...]
IMAGE: Dims = ("batch", 3, "height", "width")
VOCABULARY = 100


@dataclass(frozen=True)
class Input:
    """Values are normal, in 0..1, token ids, a mask, or the nodes that a graph's edges join.

    A mask pads all rows but the first, and "padded" ids have zeros in those places.
    """

    dims: Dims
    values: Literal["normal", "unit", "ids", "padded", "mask", "edges"] = "normal"

    def draw(self, sizes: Sizes, random: np.random.Generator) -> np.ndarray:
        shape = [sizes[dim] if isinstance(dim, str) else dim for dim in self.dims]
        if self.values in ("normal", "unit"):
            draw = random.random if self.values == "unit" else random.standard_normal
            return draw(shape, np.float32)
        if self.values == "edges":
            return random.integers(0, sizes["nodes"], shape)
        mask = np.arange(shape[1]) < shape[1] - 2 * np.arange(shape[0])[:, None]
        ids = random.integers(3, VOCABULARY, shape)
        return {"ids": ids, "padded": ids * mask, "mask": mask.astype(np.int64)}[self.values]


@dataclass(frozen=True)
class Family:
    """`call` gets the module and the inputs, and returns the tensors to export.

    Each length is traced at `size`, and the source is made for multiples of `step`. `assume` says
    what only the source's owner can know: how it resizes a position grid, or that it pads as SAME.
    """

    name: str
    make: Callable[[], Any]
    size: int = 64
    step: int = 32
    inputs: Mapping[str, Input] = field(default_factory=lambda: {"image": Input(IMAGE)})
    call: Callable[..., Any] = lambda module, *inputs: module(*inputs)
    assume: Mapping[str, str] = field(default_factory=dict)
    ragged: bool = False  # the lengths of its outputs depend on the data
    unordered: int | None = None  # the axis of the outputs along which near ties may swap
    columns: int | None = None  # the axis whose slices each have their own scale
    framework: Literal["torch", "keras", "jax"] = "torch"
    exporter: str | None = None  # None lets those of torch take turns
    stretch: int = 1  # a factor on the second length, as a graph has more edges than nodes

    @property
    def lengths(self) -> list[str]:
        names = (dim for x in self.inputs.values() for dim in x.dims if isinstance(dim, str))
        return [name for name in dict.fromkeys(names) if name != "batch"]

    def at(self, batch: int, *lengths: int) -> Sizes:
        stretched = (lengths[0], *(length * self.stretch for length in lengths[1:]))
        return {"batch": batch, **dict(zip(self.lengths, stretched, strict=False))}

    def feed(self, sizes: Sizes) -> Feed:
        random = np.random.default_rng(sum(sizes.values()))
        return {name: x.draw(sizes, random) for name, x in self.inputs.items()}

    @property
    def traced(self) -> Sizes:
        return self.at(1, self.size, self.size)

    def further_exports(self) -> list[Sizes]:
        """One in landscape and one in portrait, as docs/guide.md advises."""
        size, step = self.size, self.step
        return [
            self.at(1 if self.ragged else 2, size + step, size + 2 * step),
            self.at(1 if self.ragged else 3, size + 3 * step, size + step),
        ]

    def probes(self) -> list[tuple[Sizes, bool]]:
        """Sizes, and whether a repair must run there. At the others it may stop with an error.

        A sequence may stop beyond the traced length, since its table of positions may end there.
        """
        size, step = self.size, self.step
        if len(self.lengths) == 1:
            lengths = [size - step, size - 3 * step, size + 2 * step, 2 * size + 5 * step, size - 1]
            return [(self.at(2 + k % 2, n), k < 2) for k, n in enumerate(lengths)]
        return [
            (self.at(2, max(size - step, step), size + step), True),
            (self.at(1, size + 2 * step, size), True),
            (self.at(1, size + 2 * step, size + 2 * step), True),
            (self.at(1, size + 7, size + 13), False),
            (self.at(2, size + step // 2, size + 1), False),
            (self.at(1, size + step // 4, size + step // 2), False),
        ]

    def batch_probes(self) -> list[tuple[Sizes, bool]]:
        batches = (2, 3) if any("batch" in x.dims for x in self.inputs.values()) else ()
        return [(self.at(batch, self.size, self.size), True) for batch in batches]
