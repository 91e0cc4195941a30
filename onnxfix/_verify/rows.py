"""The answer for a batch, put together from the original's answers for each row."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxfix._verify.compare import Tolerance, scale
from onnxfix._verify.runner import Feed, Outputs, Runner, StagedModel


@dataclass(frozen=True)
class Rows:
    """A model that takes `group` rows at a time, and the batch axis of each batched input."""

    runner: Runner
    staged: StagedModel
    group: int
    axes: Mapping[str, int]

    def pick(self, feed: Feed, count: int, rows: Sequence[int]) -> dict[str, Any]:
        """These rows of a feed that has `count`."""
        picked = dict(feed)
        for name, axis in self.axes.items():
            picked[name] = _take(feed[name], count, rows, axis)
        return picked

    def answers(self, feed: Feed, count: int) -> list[Outputs]:
        """The outputs for each row, from a group that holds nothing but copies of it."""
        feeds = (self.pick(feed, count, [row] * self.group) for row in range(count))
        return [self.runner.run(self.staged, one) for one in feeds]

    def output_axes(self, feed: Feed, tolerance: Tolerance) -> dict[str, int] | None:
        """The batch axis of each output, or None unless every row is independent of the others.

        `feed` holds one group.
        """
        together, answers = self.runner.run(self.staged, feed), self.answers(feed, self.group)
        found = {}
        for index, (name, got) in enumerate(zip(self.staged.names, together, strict=True)):
            parts = [answer[index] for answer in answers]
            if not isinstance(got, np.ndarray):
                return None
            fits = [
                axis
                for axis, size in enumerate(got.shape)
                if size == self.group and mismatch(got, parts, axis, self.group, tolerance) is None
            ]
            if not fits or (
                len(fits) > 1 and not is_telling([[part] for part in parts], tolerance)
            ):
                return None
            found[name] = fits[0]
        return found


def _take(value: Any, count: int, rows: Sequence[int], axis: int) -> Any:
    if isinstance(value, list):
        return [_take(item, count, rows, axis) for item in value]
    parts = np.split(value, count, axis)
    return np.concatenate([parts[row] for row in rows], axis)


def mismatch(
    got: Any, parts: Sequence[Any], axis: int | None, group: int, tolerance: Tolerance
) -> str | None:
    """Why `got` is not the rows' `parts` joined along `axis`. With no axis they share a value."""
    if axis is None:
        return next(filter(None, (tolerance.difference(got, part) for part in parts)), None)
    if isinstance(got, list):
        return tolerance.difference(got, [x for part in parts for x in part[: len(part) // group]])
    if np.ndim(parts[0]) == 0:
        return tolerance.difference(got, np.stack(parts))
    if len({np.delete(part.shape, axis).tobytes() for part in parts}) > 1:
        return "the rows' answers differ in shape"
    length = parts[0].shape[axis] // group
    why = None
    # The batch is usually the outermost factor of its axis, but a traced one may lie further in.
    for outer in (
        n for n in range(1, max(length, 1) + 1) if length % n == 0 and (n == 1 or group > 1)
    ):
        blocks = [np.split(part, outer, axis) for part in parts]
        firsts = [np.split(row[k], group, axis)[0] for k in range(outer) for row in blocks]
        if (found := tolerance.difference(got, np.concatenate(firsts, axis))) is None:
            return None
        why = why or found
    return why


def is_telling(answers: Sequence[Outputs], tolerance: Tolerance) -> bool:
    """Whether the rows' answers differ by enough that mixing them up would show."""
    for first, second in zip(answers[0], answers[-1], strict=True):
        if (
            not isinstance(first, np.ndarray)
            or first.dtype.kind != "f"
            or first.shape != second.shape
        ):
            if tolerance.difference(first, second) is None:
                return False
            continue
        with np.errstate(all="ignore"):
            gaps = np.abs(first.astype(np.float64) - second)
            if not np.any(gaps > 4 * tolerance.rtol * (np.abs(first) + scale(first))):
                return False
    return True
