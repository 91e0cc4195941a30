"""Choose the sizes for the final check."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from onnxfix._options import Options
from onnxfix._results import Limits
from onnxfix._shapes.analysis import ShapeAnalysis
from onnxfix._shapes.request import Request
from onnxfix._sizes.algebra import Kind, Pair, Size
from onnxfix._sizes.limits import holds
from onnxfix._sizes.solver import Condition

Sizes = dict[str, int]
SEARCHED = 4096
SMALL_STRIDE = 4  # up to which each remainder is tried
MOST_REMAINDERS = 4  # further runs, to meet the remainders of the strides
MOST_REPEATS = 64
CHEAP = 1 << 22  # elements in all tensors of a run that is made only for its length
# What an element costs in the runtime and, if it is an input or an output, in a comparison.
BYTES_INSIDE, BYTES_OUTSIDE = 32, 128


@dataclass(frozen=True)
class Prober:
    """Sizes that are unlike each other, no multiples of the traced ones, and within all limits."""

    request: Request
    analysis: ShapeAnalysis
    limits: Mapping[str, Limits]
    options: Options
    _nearby: dict[str, list[int]] = field(default_factory=dict, init=False)

    def bounds(self, name: str) -> tuple[int, int | None]:
        """The least and the largest size that both its limits and its range allow."""
        limits, (low, high) = self.limits[name], self.options.ranges.get(name, (1, None))
        return max(low, limits.min, 1), min(filter(None, (high, limits.max)), default=None)

    def fitting(self, sizes: Sizes, name: str, target: int) -> Iterator[int]:
        """The sizes that one axis can take beside the others, the nearest to `target` first."""
        limits, (low, top) = self.limits[name], self.bounds(name)
        high, binding = top or 2**62, self.analysis.reading.binding
        start = min(max(target, low), high)
        start -= (start - limits.remainder) % limits.multiple_of
        steps = (
            k * limits.multiple_of * sign
            for k in range(SEARCHED)
            for sign in (1, -1)[: 1 + (k > 0)]
        )
        inside = (start + step for step in steps if low <= start + step <= high)
        return (n for n in inside if holds(self._conditions, binding.at(sizes | {name: n})))

    def at(self, sizes: Sizes, name: str, target: int) -> Sizes:
        """`sizes` with one axis as close to `target` as it can go."""
        return sizes | {name: next(self.fitting(sizes, name, target), sizes[name])}

    def near(self, sizes: Sizes, name: str, target: int) -> Sizes:
        """The same, but at a size that hides no mistake by coincidence."""
        traced = self.request.axes[name].traced
        others = {size for other, size in sizes.items() if other != name}

        def dullness(size: int) -> tuple[bool, ...]:
            multiple = traced is not None and traced > 1 and size % traced == 0
            lone = size == 1 and name == self.request.batch
            return lone, size == traced, multiple, size in others

        options = list(itertools.islice(self.fitting(sizes, name, target), 1 if target == 1 else 5))
        return sizes | {name: min(options, key=dullness, default=sizes[name])}

    def with_rows(self, sizes: Sizes, count: int) -> Sizes:
        batch = self.request.batch
        return sizes if batch not in sizes else self.near(sizes, batch or "", count)

    @functools.cached_property
    def start(self) -> Sizes:
        """The traced sizes, with the lengths brought into their ranges."""
        sizes = self.request.sizes
        for name in self.lengths:
            sizes = self.at(sizes, name, sizes[name]) if name in self.options.ranges else sizes
        return sizes

    @functools.cached_property
    def lengths(self) -> list[str]:
        return [name for name in self.request.sizes if name != self.request.batch]

    def usual(self) -> list[Sizes]:
        """A batch of 1 and larger ones, each length shorter and longer, and the fixed sizes."""
        traced = self.request.sizes
        found = [self.with_rows(traced, 1), self.with_rows(traced, 3)]
        if self.lengths:
            for turn, count in ((0, 2), (1, 1)):
                sizes = traced
                for k, name in enumerate(self.lengths):
                    size, step = self.start[name], self.limits[name].multiple_of
                    change = max(min(size * 3 // 10, 100 + size // 50), step, 2)
                    target = max(size + (change if (k + turn) % 2 else -change), 2)
                    sizes = self.near(sizes, name, target)
                found.append(self.with_rows(sizes, count))
        found += self._other_remainders(found)
        pins = {name: axis.pin for name, axis in self.request.independent.items() if axis.pin}
        found += [traced | pins] if pins else []
        return unique(found)

    def ends(self) -> list[tuple[str, Sizes]]:
        """Each end of each range, with the other axes as traced or as near to that as they may."""
        return [
            (name, self.toward(name, end))
            for name, ends in self.options.ranges.items()
            for end in ends
            if end is not None and name in self.limits and not self.request.axes[name].pin
        ]

    def toward(self, name: str, end: int) -> Sizes:
        """One axis as near to `end` as it can go. Where a sum is limited, the others make room."""
        usual = self.with_rows(self.start, 1) if name in self.lengths else self.request.sizes
        least = usual | {other: self.bounds(other)[0] for other in self.lengths if other != name}
        options = (self.at(sizes, name, end) for sizes in (usual, least))
        at = self.analysis.reading.binding.at
        fitting = (sizes for sizes in options if holds(self._conditions, at(sizes)))
        return min(fitting, key=lambda sizes: abs(sizes[name] - end), default=usual)

    def extremes(self, name: str) -> list[list[Sizes]]:
        """For a true output to judge: the least size, far larger ones and the next, best first.

        A window, a clamp or a branch in the source may lie well beyond the traced size. The next
        size has another remainder by any number that the source may round to.
        """
        base, size = self.with_rows(self.start, 2), self.start[name]
        base = base if name in self.lengths else self.request.sizes
        most = max(CHEAP, 6 * sum(self._elements(base)))
        targets = {2 * size + 1, 4 * size + 1, *((67, 263) if name in self.lengths else (9,))}
        far = (self.near(base, name, n) for n in sorted(targets, reverse=True) if n > size)
        cheap = [s for s in far if s[name] > size and sum(self._elements(s)) <= most]
        ladders = [[self.at(base, name, 1)], [s for s in unique(cheap) if self.is_affordable(s)]]
        step = self.limits[name].multiple_of
        beside = [self.at(base, name, size + change) for change in (step, -step)]
        return [*ladders, [s for s in beside if s[name] != size and name in self.lengths]]

    def repeats(self, sizes: Sizes) -> int:
        """How many further runs at these sizes are cheap together."""
        return min(MOST_REPEATS, CHEAP // max(sum(self._elements(sizes)), 1))

    def is_affordable(self, sizes: Sizes) -> bool:
        """Whether the predicted tensors fit the budget for memory, with room to compare them."""
        graph, values = self.analysis.model.graph, self.analysis.reading.binding.at(sizes)
        shapes = (self.analysis.sizes(value) or () for value in (*graph.inputs, *graph.outputs))
        outside = sum(
            math.prod(int(size.evaluate(values)) for size in s)
            for s in shapes
            if any(d.symbols for d in s)
        )
        needed = max(BYTES_INSIDE * max(self._elements(sizes), default=0), BYTES_OUTSIDE * outside)
        return needed <= self.options.budget.check_memory * 2**30

    def divisions(self, name: str) -> list[Pair]:
        """The divisions by a stride in the sizes of tensors that follow this axis alone."""
        symbol = self.analysis.reading.binding.symbols[name]
        atoms = {atom for size in self._sizes for atom in size.atoms if isinstance(atom, Pair)}
        found = (a for a in atoms if a.stride and a.left.symbols == (symbol,))
        return sorted(found, key=lambda pair: pair.key)

    def count_remainders(self, name: str, size: Size, stride: int) -> int:
        """How many remainders `size` leaves, over the values that the axis takes."""
        symbol, sizes = self.analysis.reading.binding.symbols[name], self.request.sizes
        if name not in self._nearby:
            self._nearby[name] = list(itertools.islice(self.fitting(sizes, name, sizes[name]), 256))
        remainders = (size.evaluate({symbol: n}) % stride for n in self._nearby[name])
        return len({size.traced % stride, *remainders})

    def _other_remainders(self, chosen: list[Sizes]) -> list[Sizes]:
        """Sizes at which each stride leaves the remainders that `chosen` has not met.

        A larger stride is met just where its quotient steps, just before, and somewhere else.
        """
        found = [self.with_rows(self.start, 1) for _ in range(MOST_REMAINDERS)]
        for name in self.lengths:
            divisions = self.divisions(name)
            symbol = self.analysis.reading.binding.symbols[name]

            def met(
                size: int, pairs: list[Pair] = divisions, symbol: Any = symbol
            ) -> set[tuple[int, int]]:
                rests = (
                    (p.left.evaluate({symbol: size}) % p.right.traced, p.right.traced)
                    for p in pairs
                )
                return {
                    (k, r if d <= SMALL_STRIDE or r in (0, d - 1) else 1)
                    for k, (r, d) in enumerate(rests)
                }

            covered = set().union(*(met(sizes[name]) for sizes in chosen))
            period = min(max((pair.right.traced for pair in divisions), default=0), SEARCHED)
            for k, sizes in enumerate(found if divisions else ()):
                nearby = self.fitting(sizes, name, self.start[name])
                options = itertools.islice(nearby, period // self.limits[name].multiple_of + 2)
                best = max(options, key=lambda n: len(met(n) - covered), default=None)
                if best is None or met(best) <= covered:
                    break
                found[k], covered = sizes | {name: best}, covered | met(best)
        return [sizes for sizes in found if any(sizes[n] != self.start[n] for n in self.lengths)]

    def _elements(self, sizes: Sizes) -> list[int]:
        values = self.analysis.reading.binding.at(sizes)
        at = {size: int(size.evaluate(values)) for size in self._sizes}
        return [math.prod(at[size] for size in shape) for shape in self._shapes]

    @functools.cached_property
    def _shapes(self) -> list[tuple[Size, ...]]:
        shapes = (self.analysis.sizes(value) for value in self.analysis.tensors)
        return [shape for shape in shapes if shape and any(s.has(Kind.FREE) for s in shape)]

    @functools.cached_property
    def _sizes(self) -> set[Size]:
        return {size for shape in self._shapes for size in shape}

    @functools.cached_property
    def _conditions(self) -> list[Condition]:
        return list({(c.gap, c.equal): c for c in self.analysis.solver.conditions()}.values())


def unique(probes: list[Sizes]) -> list[Sizes]:
    return [dict(items) for items in dict.fromkeys(tuple(sizes.items()) for sizes in probes)]
