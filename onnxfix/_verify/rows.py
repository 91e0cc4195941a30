"""Take the rows of a batch apart, and put a model's answers for them together again."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxfix._verify.compare import Difference, Tolerance, varies, worst
from onnxfix._verify.runner import Feed, Outputs, Runner, StagedModel


@dataclass(frozen=True)
class Rows:
    """A model that takes `group` rows at a time, and the batch axis of each batched input."""

    runner: Runner
    staged: StagedModel
    group: int
    axes: Mapping[str, int]
    halved: Collection[str | None] = ()  # inputs that go through all the rows, and then again

    def pick(self, feed: Feed, count: int, rows: Sequence[int]) -> dict[str, Any]:
        """These rows of a feed that has `count`."""
        return dict(feed) | {
            name: _take(feed[name], count, rows, axis, 2 if name in self.halved else 1)
            for name, axis in self.axes.items()
        }

    def join(self, feed: Feed, more: Feed) -> dict[str, Any]:
        """`feed` with the rows of another after its own."""
        return dict(feed) | {n: np.concatenate([feed[n], more[n]], a) for n, a in self.axes.items()}

    def answers(self, feed: Feed, count: int) -> list[Outputs]:
        """The outputs for each row, from a group that holds nothing but copies of it."""
        feeds = (self.pick(feed, count, [row] * self.group) for row in range(count))
        return [self.runner.run(self.staged, one) for one in feeds]

    def output_axes(self, feed: Feed) -> dict[str, int] | None:
        """The batch axis of each output, or None unless each row answers as it does alone.

        `feed` holds one group.
        """
        together, answers = self.runner.run(self.staged, feed), self.answers(feed, self.group)
        found = {}
        for index, (name, got) in enumerate(zip(self.staged.names, together, strict=True)):
            tolerance = self.runner.tolerance.of(name)
            parts = [SampleOutput(answer[index], self.group) for answer in answers]
            fits = [
                axis
                for axis, size in enumerate(got.shape if isinstance(got, np.ndarray) else ())
                if size == self.group
                and not ((d := mismatch(got, parts, range(size), axis, tolerance)) and d.certain)
            ]
            if not fits or (
                len(fits) > 1 and not varies(parts[0].output, parts[-1].output, tolerance)
            ):
                return None
            found[name] = fits[0]
        return found


@dataclass(frozen=True)
class SampleOutput:
    """The answer for one row: that at `position` of an output for `group` rows."""

    output: Any
    group: int
    position: int = 0

    def alone(self, axis: int, outer: int = 1) -> np.ndarray:
        return _take(self.output, self.group, [self.position], axis, outer)


def _take(value: Any, count: int, rows: Sequence[int], axis: int, outer: int = 1) -> Any:
    """These rows of an axis that is `outer * count * inner` long."""
    if isinstance(value, list):
        return [_take(item, count, rows, axis, outer) for item in value]
    before, length, after = value.shape[:axis], value.shape[axis], value.shape[axis + 1 :]
    split = value.reshape(*before, outer, count, length // (outer * count), *after)
    picks = slice(rows[0], rows[0] + 1) if len(rows) == 1 else list(rows)  # one row needs no copy
    taken = split[(*[slice(None)] * (axis + 1), picks)]
    return np.ascontiguousarray(taken).reshape(*before, length // count * len(rows), *after)


def as_row(want: Any, got: Any) -> Any:
    """The answer for a single row, with the first axis that `got` has if it gained the batch."""
    are_arrays = isinstance(got, np.ndarray) and isinstance(want, np.ndarray | np.generic)
    return want[None] if are_arrays and got.shape == (1, *want.shape) else want


def mismatch(
    got: Any,
    parts: Sequence[SampleOutput],
    order: Sequence[int],
    axis: int | None,
    tolerance: Tolerance,
) -> Difference | None:
    """How `got` differs from the `parts`, joined in `order` along `axis`.

    With no axis, the rows share one value.
    """
    if axis is None:
        return worst(tolerance.compare(got, part.output) for part in parts)
    first = None
    if isinstance(got, np.ndarray) and got.ndim > np.ndim(parts[0].output):
        parts = [replace(part, output=np.asarray(part.output)[None]) for part in parts]
    for want in _joined(parts, order, axis):
        if (found := tolerance.compare(got, want)) is None:
            return None
        first = found if first is None or (first.certain and not found.certain) else first
    return first or Difference("the samples' outputs differ in shape")


def _joined(parts: Sequence[SampleOutput], order: Sequence[int], axis: int) -> Iterator[Any]:
    """Each way to join the rows."""
    outputs, group = [part.output for part in parts], parts[0].group
    if isinstance(outputs[0], list):
        items = [p.output[p.position * (n := len(p.output) // group) :][:n] for p in parts]
        yield [item for row in order for item in items[row]]
    elif len({np.delete(output.shape, axis).tobytes() for output in outputs}) == 1:
        if group == 1 or len({output.shape for output in outputs}) > 1:
            yield np.concatenate([outputs[row] for row in order], axis)
            return
        # The batch is usually the outermost factor of its axis, but a traced one may lie inside.
        length, rest = divmod(outputs[0].shape[axis], group)
        for outer in (n for n in range(1, max(length, 1) + 1) if length % n == rest == 0):
            shape = outputs[0].shape
            split = (*shape[:axis], outer, length // outer, *shape[axis + 1 :])
            rows = np.stack([part.alone(axis, outer).reshape(split) for part in parts], axis + 1)
            yield rows.take(order, axis + 1).reshape(
                *shape[:axis], length * len(order), *shape[axis + 1 :]
            )
