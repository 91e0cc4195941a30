"""Choose the sizes for the final check."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnxfix._results import Limits
from onnxfix._shapes.request import Binding, Request
from onnxfix._sizes.limits import holds
from onnxfix._sizes.solver import Condition

Sizes = dict[str, int]
SEARCHED = 4096


@dataclass(frozen=True)
class Prober:
    """Sizes that are unlike each other, no multiples of the traced ones, and within all limits."""

    request: Request
    binding: Binding
    conditions: Sequence[Condition]
    limits: Mapping[str, Limits]
    ranges: Mapping[str, tuple[int, int]]

    def near(self, sizes: Sizes, name: str, target: int) -> Sizes:
        """`sizes` with one axis moved as close to `target` as it can go."""
        limits, traced = self.limits[name], self.request.axes[name].traced
        low, high = self.ranges.get(name, (1, 2**62))
        low, high = max(low, limits.min), min(high, limits.max or high)
        start = min(max(target, low), high)
        start -= (start - limits.remainder) % limits.multiple_of
        steps = (k * limits.multiple_of * sign for k in range(SEARCHED) for sign in (1, -1))
        inside = (start + step for step in steps if low <= start + step <= high)
        fitting = (n for n in inside if holds(self.conditions, self.binding.at(sizes | {name: n})))
        others = {size for other, size in sizes.items() if other != name}

        def dullness(size: int) -> tuple[bool, ...]:
            multiple = traced is not None and traced > 1 and size % traced == 0
            return size == traced, multiple, size in others

        options = list(itertools.islice(fitting, 1 if target == 1 else 6))
        return sizes | {name: min(options, key=dullness, default=sizes[name])}

    def rows(self, sizes: Sizes, count: int) -> Sizes:
        batch = self.request.batch
        return sizes if batch is None else self.near(sizes, batch, count)

    def probes(self) -> list[Sizes]:
        traced = self.request.sizes
        lengths = [name for name in traced if name != self.request.batch]
        found = [self.rows(traced, 3), self.rows(traced, 1)]
        for turn, count in ((0, 2), (1, 1)) if lengths else ():
            sizes = traced
            for k, name in enumerate(lengths):
                low, high = self.ranges.get(name, (1, traced[name]))
                size, step = min(max(traced[name], low), high), self.limits[name].multiple_of
                change = max(min(size * 3 // 10, 100 + size // 50), step, 2)
                sizes = self.near(
                    sizes, name, max(size + (change if (k + turn) % 2 else -change), 2)
                )
            found.append(self.rows(sizes, count))
        pins = {name: axis.pin for name, axis in self.request.independent.items() if axis.pin}
        found += [traced | pins] if pins else []
        return [dict(sizes) for sizes in dict.fromkeys(tuple(sizes.items()) for sizes in found)]
