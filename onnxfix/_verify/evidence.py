"""The one place that grades an axis. It goes by the records of the comparisons alone."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from onnxfix._results import Axis

FAR = 64  # a mask that was carried beyond the traced size needs an answer at this size at least


class Answer(enum.Enum):
    """Where an independent answer comes from."""

    TRUE = enum.auto()  # the source model, by a reference or by expected outputs
    ROWS = enum.auto()  # the original, on the same rows in another batch
    PADDED = enum.auto()  # the original, on the same input made longer
    STEPS = enum.auto()  # the model itself, called in steps with its own cache


@dataclass(frozen=True)
class Comparison:
    """The candidate's outputs for one feed were held against an answer, and not refuted."""

    answer: Answer
    source: str
    sizes: Mapping[str, int]  # of the axes for which the answer is independent
    telling: frozenset[str]  # the outputs on which it could have failed
    doubt: str | None = None  # why it came out neither as agreement nor as a difference
    against: bool = False  # the original itself contradicts this kind of answer
    flat: frozenset[str] = frozenset()  # the axes along which the input was the same throughout


@dataclass(frozen=True)
class Demands:
    """What the comparisons along one axis must come to."""

    outputs: Collection[str]  # each of these must have been telling
    maybe_traced: Collection[int] | None  # the sizes that fit the export; None if any might
    pin: int | None = None
    top: int | None = None  # the largest size that its limits and its range allow
    low: int = 1
    # The graph masks by position, so a window wider than the trace may show at longer sizes only.
    masks: bool = False
    freed: bool = False  # the original took the traced size only
    # For each stride at which a pad or a guess may round otherwise: a size's remainder, and how
    # many different ones the answers must have.
    remainders: Sequence[tuple[Callable[[int], int], int]] = ()
    # For the axis, and for each size that a stride makes of it: whether a size of the axis moves
    # that to neither 1 nor its traced value.
    moves: Sequence[Callable[[int], bool]] = ()
    # Each node whose size was a guess, and whether the other reading differs at a size of the axis.
    guesses: Sequence[tuple[str, Callable[[int], bool]]] = ()
    twins: Collection[str] = ()  # the lengths that were as long, and may be taken for this one
    no_answer: str | None = None  # why the original gives none
    doubt: str | None = None  # that only true answers can clear
    unseen: str | None = None  # what the true answers would not have shown


def grade(axis: Axis, traced: int, demands: Demands, comparisons: Sequence[Comparison]) -> Axis:
    """`axis` with its level, its compared sizes and its reason. `traced` may be a stand-in."""
    own = [c for c in comparisons if axis.name in c.sizes]
    if demands.doubt is not None:
        own = [c for c in own if c.answer is Answer.TRUE]
    voided = {c.answer for c in own if c.against}
    agreed = [c for c in own if c.doubt is None and c.answer not in voided]
    told = [c for c in agreed if (c.telling and axis.name not in c.flat) or not demands.outputs]
    outside = [c for c in told if c.answer is not Answer.STEPS]
    if agreed and all(c.answer is Answer.STEPS for c in agreed):
        reason: str | None = "that would not show a window or a branch at longer sizes"
    else:
        reason = _shortfall(axis.name, traced, demands, agreed, outside) or demands.unseen
    if reason is not None or any(c.answer is Answer.TRUE and c.doubt for c in own):
        reason = next((c.doubt for c in own if c.doubt), reason)
    return replace(
        axis,
        evidence="inferred" if reason else "verified",
        checked_against=tuple(dict.fromkeys(c.source for c in told or agreed)),
        compared=tuple(sorted({c.sizes[axis.name] for c in told})),
        reason=reason,
    )


def _shortfall(
    name: str, traced: int, demands: Demands, agreed: list[Comparison], told: list[Comparison]
) -> str | None:
    if not agreed and demands.doubt is not None:
        return f"{demands.doubt}, and only a true answer can clear it"
    if not agreed:
        return demands.no_answer or "no independent answer covers it"
    if not told and all(name in c.flat for c in agreed):
        return "the example is the same all along it, which hides most faults"
    sizes = {c.sizes[name] for c in told}
    if demands.pin is not None:
        counted = [c for c in told if c.sizes[name] == demands.pin]
        if sizes and not counted:
            return f"no answer covers {demands.pin}, its only size"
    elif len(sizes) == 1 and not _is_new(min(sizes), demands):
        return "that may be the traced size, so an answer at another is needed"
    else:
        counted = [c for c in told if demands.maybe_traced is None or c.sizes[name] != traced]
    if silent := [n for n in demands.outputs if not any(n in c.telling for c in counted)]:
        return f"the comparison could not have failed: {silent[0]!r} was empty or ignored the input"
    return None if demands.pin is not None else _gap(name, traced, demands, counted)


def _is_new(size: int, demands: Demands) -> bool:
    only_size = demands.low == demands.top == size
    return only_size or (demands.maybe_traced is not None and size not in demands.maybe_traced)


def _gap(name: str, traced: int, demands: Demands, counted: list[Comparison]) -> str | None:
    """Which sizes that the axis takes are of a kind that no comparison was at."""
    sizes = [c.sizes[name] for c in counted]
    takes_longer = demands.top is None or demands.top > traced
    only_padded = all(c.answer is Answer.PADDED for c in counted)
    only_shorter = demands.maybe_traced is not None and max(sizes, default=traced) <= traced
    if takes_longer and (only_padded or (demands.masks and only_shorter)):
        return f"no answer covers more than {traced if only_padded else max(sizes, default=traced)}"
    far = min(max(2 * traced, FAR), demands.top or math.inf)
    if demands.masks and demands.freed and takes_longer and max(sizes, default=traced) < far:
        return f"the mask may have a window beyond {max(sizes)}, so an answer at {far} is needed"
    true = [c.sizes[name] for c in counted if c.answer is Answer.TRUE]  # the original rounds alike
    for remainder, needed in demands.remainders:
        known = true if demands.maybe_traced is None else [traced, *true]
        if len(set(map(remainder, known))) < needed:
            return "a size may depend on the remainder by a stride, and not each has an answer"
    if not all(any(map(moves, sizes)) for moves in demands.moves):
        return "in every answer it is, or a stride rounds it to, 1 or what it was at export"
    for node, differs in demands.guesses:
        if not any(map(differs, sizes)):
            return f"every answer fits another reading of {node} as well"
    for twin in demands.twins:
        if all(c.sizes.get(twin) == c.sizes[name] for c in counted):
            return f"in every answer {twin} is as long, so the two may be confused"
    return None
