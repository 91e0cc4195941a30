"""A decoder against itself: two calls, with the cache that it returned, and one longer call.

Positions that do not follow the cache, or a mask that does not, make the two differ. A window wider
than the trace does not, so this refutes a repair and never verifies one.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from onnxfix._families import DYNAMIC_QUANTIZERS
from onnxfix._sizes.algebra import Size
from onnxfix._verify.evidence import Comparison, OracleKind
from onnxfix._verify.probes import Sizes
from onnxfix._verify.runner import SEEDED
from onnxfix._verify.runtime import RunError
from onnxfix._verify.validation import Run, Validation

SOURCE = "itself, in steps with its own cache"


def compare(validation: Validation) -> list[Comparison]:
    """True outputs outrank this one, since a source need not agree with itself."""
    unsteady = any(n.op_type in (*SEEDED, *DYNAMIC_QUANTIZERS) for n in validation.analysis.nodes)
    if (
        unsteady
        or validation.job.has_truth
        or not validation.candidate.trusted
        or validation.candidate.as_it_came
    ):
        return []
    found = []
    for decoder in (_Decoder(validation, *pair) for pair in _summed_lengths(validation)):
        if decoder.extended and decoder.is_causal():
            for sizes, first in decoder.trials():
                with contextlib.suppress(RunError):
                    found += decoder.compare(sizes, first)
    return found


def _summed_lengths(validation: Validation) -> Iterator[tuple[Size, ...]]:
    """The pairs of lengths that an output is as long as together, in both orders."""
    shapes = (
        validation.analysis.sizes(value) or () for value in validation.analysis.model.graph.outputs
    )
    for size in dict.fromkeys(size for shape in shapes for size in shape):
        pair = [Size.of(s) for s in size.symbols if s.name in validation.prober.lengths]
        if len(pair) == 2 and size == pair[0] + pair[1]:
            yield from itertools.permutations(pair)


def _cut(array: np.ndarray, axis: int, start: int, stop: int | None) -> np.ndarray:
    return np.ascontiguousarray(array[(slice(None),) * axis + (slice(start, stop),)])


@dataclass(frozen=True)
class _Decoder:
    validation: Validation
    past: Size
    new: Size

    def trials(self) -> Iterator[tuple[Sizes, int]]:
        """The sizes of the one call, and how many of its tokens the first of the two takes."""
        prober, past, new = self.validation.prober, str(self.past), str(self.new)
        traced = prober.with_rows(prober.start, 2)
        total = traced[past] + traced[new]
        for sizes in (traced, prober.at(traced | {past: 0}, new, total)):
            if sizes[new] > 1:
                yield sizes, sizes[new] // 2 if sizes[past] else sizes[new] - 1

    def is_causal(self) -> bool:
        """Whether the original's outputs for the earlier tokens ignore the last one."""
        validation, count = self.validation, self.new.traced
        feed, other = (validation.unmasked_feed({}, seed) for seed in (1, 2))
        changed = {
            name: np.concatenate([_cut(feed[name], a, 0, -1), _cut(other[name], a, -1, None)], a)
            for name, a, size in self._input_axes()
            if size == self.new
        }
        with contextlib.suppress(RunError):
            feeds = feed, feed | changed
            a, b = (validation.runner.run(validation.baseline.staged, one) for one in feeds)
            return count > 1 and not any(
                validation.runner.tolerance.difference(
                    _cut(a[k], axis, 0, -1), _cut(b[k], axis, 0, -1)
                )
                for k, axis, _ in self._output_axes()
            )
        return False

    def compare(self, sizes: Sizes, first: int) -> list[Comparison]:
        validation, past, new = self.validation, str(self.past), str(self.new)
        later = sizes | {past: sizes[past] + first, new: sizes[new] - first}
        feed = validation.unmasked_feed(sizes, seed=1)
        early_feed, late_feed, extended = dict(feed), dict(feed), self.extended
        for name, axis, size in self._input_axes():
            if size == self.new:
                early_feed[name] = _cut(early_feed[name], axis, 0, first)
                late_feed[name] = _cut(late_feed[name], axis, first, None)
            elif size == self.past + self.new:
                early_feed[name] = _cut(early_feed[name], axis, 0, later[past])
            elif name not in extended:
                return []
        whole, early = validation.run(feed), validation.run(early_feed)
        late = validation.run(late_feed | {name: early[k] for name, k in extended.items()})
        stepped = list(whole)
        for k, axis, size in self._output_axes():
            stepped[k] = np.concatenate([early[k], late[k]], axis) if size == self.new else late[k]
        found = validation.runner.tolerance.compare_all(validation.staged.names, stepped, whole)
        if (
            found
            and found.certain
            and not validation.rounding_explains(Run(sizes, feed, whole), stepped)
        ):
            why = f"a step with its own cache differs from one longer call: {found.why}"
            advice = "a position may be folded into a constant; give another export with --also"
            raise validation.refusal(None, later, why, advice)
        validation.tried[past] |= {sizes[past], later[past]}
        validation.tried[new] |= {sizes[new], later[new]}
        at = [{name: one[name] for name in (past, new)} for one in (sizes, later)]
        names = frozenset(validation.staged.names)
        return [] if found else [Comparison(OracleKind.STEPS, SOURCE, one, names) for one in at]

    @functools.cached_property
    def extended(self) -> dict[str, int]:
        """For each input of the cache, the output that starts with it."""
        feed, outputs = self.validation.baseline.feed, self.validation.baseline.outputs
        longer = [(k, axis) for k, axis, size in self._output_axes() if size != self.new]
        return {
            name: k
            for name, axis, size in (self._input_axes() if longer else ())
            for k in (k for k, own in longer if size == self.past and own == axis)
            if np.array_equal(_cut(outputs[k], axis, 0, self.past.traced), feed[name])
        }

    def _input_axes(self) -> list[tuple[str, int, Size]]:
        shapes = self.validation.binding.inputs.items()
        return [
            (name, axis, dim.size)
            for name, shape in shapes
            for axis, dim in enumerate(shape or ())
            if dim.size.atoms & (self.past + self.new).atoms
        ]

    def _output_axes(self) -> Iterator[tuple[int, int, Size]]:
        """The outputs with one axis that counts the new tokens, or all of them."""
        analysis, total = self.validation.analysis, self.past + self.new
        for k, value in enumerate(analysis.model.graph.outputs):
            axes = [
                (a, s) for a, s in enumerate(analysis.sizes(value) or ()) if s.atoms & total.atoms
            ]
            if len(axes) == 1 and axes[0][1] in (self.new, total):
                yield k, *axes[0]
