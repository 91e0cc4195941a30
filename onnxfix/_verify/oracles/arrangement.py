"""Hold the outputs for one batch against those for other batches that have the same samples."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxfix._shapes.analysis import Origin
from onnxfix._sizes.algebra import Kind, Size
from onnxfix._verify.compare import Difference, Tolerance, worst
from onnxfix._verify.rows import SampleOutput, mismatch
from onnxfix._verify.runner import Outputs
from onnxfix._verify.validation import Validation


@dataclass(frozen=True)
class Arrangement:
    """A batch for the candidate, and the groups for the original that have the same samples.

    For an original that takes two at a time, `order=[0, 1, 0]` goes with `groups=[[0, 0], [1, 1]]`.
    """

    order: list[int]  # which of the distinct samples stands at each place of the batch
    groups: list[list[int]]

    def difference(
        self, validation: Validation, got: Outputs, by_group: list[Outputs], tolerance: Tolerance
    ) -> Difference | None:
        """Return the worst difference between the batch's outputs and those of the groups."""
        analysis, batch = validation.analysis, validation.binding.batch
        ragged, count = validation.candidate.ragged, len(by_group[0])
        indices, found = iter(got[count:]), []
        for index, value in enumerate(analysis.model.graph.outputs[:count]):
            samples, sizes = self._samples(by_group, index), analysis.sizes(value)
            axis = next((a for a, size in enumerate(sizes or ()) if batch in size.atoms), None)
            if value.name and value.name in ragged:
                axis = ragged[value.name]
                lengths = [samples[row].output.shape[axis] for row in self.order]
                if not np.array_equal(next(indices), np.repeat(range(len(lengths)), lengths)):
                    return Difference(f"the sample index of {value.name!r} is wrong")
            elif analysis.tensors[value].origin is Origin.SHAPES and axis is None:
                continue  # it gives a shape
            elif axis is None and not _is_derived(sizes):
                axis = _first_unequal_axis(got[index], samples[0].output)
            if own := mismatch(got[index], samples, self.order, axis, tolerance.of(value.name)):
                found.append(replace(own, why=f"{value.name!r}: {own.why}"))
        return worst(found)

    def _samples(self, by_group: Sequence[Outputs], index: int) -> list[SampleOutput]:
        places = {
            row: SampleOutput(outputs[index], len(group), group.index(row))
            for group, outputs in zip(self.groups, by_group, strict=True)
            for row in group
        }
        return [places[row] for row in sorted(places)]


def _is_derived(shape: Sequence[Size] | None) -> bool:
    return shape is not None and not any(size.has(Kind.OPAQUE, Kind.DATA) for size in shape)


def _first_unequal_axis(a: Any, b: Any) -> int | None:
    pairs = zip(np.shape(a), np.shape(b), strict=False)
    return next((axis for axis, (m, n) in enumerate(pairs) if m != n), None)
