"""The one place that grades an axis. It goes by the records of the comparisons alone."""

from __future__ import annotations

import enum
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from onnxfix._results import Axis


class OracleKind(enum.Enum):
    """Where an independent output comes from."""

    TRUE = enum.auto()  # the source model, by a reference or by expected outputs
    ROWS = enum.auto()  # the original, on the same rows in another batch
    PADDED = enum.auto()  # the original, on the same input made longer
    ORIGINAL = enum.auto()  # the original, at a size that it takes as it is
    STEPS = enum.auto()  # the model itself, called in steps with its own cache


@dataclass(frozen=True)
class Comparison:
    """The candidate's outputs for one feed were held against an answer, and not refuted."""

    answer: OracleKind
    source: str
    sizes: Mapping[str, int]  # of the axes for which the answer is independent
    discriminating: frozenset[str]  # the outputs on which it could have failed
    doubt: str | None = None  # why it came out neither as agreement nor as a difference
    against: bool = False  # the original itself contradicts this kind of answer
    flat: frozenset[str] = frozenset()  # the axes along which the input was the same throughout


@dataclass(frozen=True)
class Demands:
    """What the comparisons along one axis must come to."""

    outputs: Collection[str]  # each of these must have been able to fail
    maybe_traced: Collection[int] | None  # the sizes that fit the export; None if any might
    pin: int | None = None
    low: int = 1
    top: int | None = None  # the largest size that its limits and its range allow
    has_exports: bool = False  # whether other exports differ along it
    no_oracle: str | None = None  # why the original is no oracle for it


def grade(axis: Axis, demands: Demands, comparisons: Sequence[Comparison]) -> Axis:
    """Return `axis` with its level, its compared sizes, and how far it is verified or why not."""
    own = [c for c in comparisons if axis.name in c.sizes]
    voided = {c.answer for c in own if c.against}
    agreed = [c for c in own if c.doubt is None and c.answer not in voided]
    if demands.outputs:
        told = [c for c in agreed if c.discriminating and axis.name not in c.flat]
    else:  # no output depends on the inputs' values, so the original agrees with itself at any size
        told = [c for c in agreed if c.answer is OracleKind.TRUE]
    outside = [c for c in told if c.answer is not OracleKind.STEPS]
    reason = _lack(axis.name, demands, agreed, told)
    reach, reason = (0, reason) if reason else _reach(axis, demands, outside)
    if reason is not None or any(c.answer is OracleKind.TRUE and c.doubt for c in own):
        reason = next((c.doubt for c in own if c.doubt), reason)
    return replace(
        axis,
        evidence="inferred" if reason else "verified",
        checked_against=tuple(dict.fromkeys(c.source for c in told or agreed)),
        compared=tuple(sorted({c.sizes[axis.name] for c in told})),
        reason=reason,
        verified_up_to=None if reason or axis.batch else reach,
    )


def _lack(
    name: str, demands: Demands, agreed: list[Comparison], told: list[Comparison]
) -> str | None:
    """Return why no comparison counts at all, if none does."""
    if not told and not demands.outputs:
        return "no output depends on the inputs' values, so only true outputs can verify it"
    if not agreed:
        return demands.no_oracle or "its values were not compared with anything"
    if all(c.answer is OracleKind.STEPS for c in agreed):
        return "stepping with its own cache cannot show a fault at longer sizes"
    if not told and all(name in c.flat for c in agreed):
        return "the example is constant along this axis, which hides most faults"
    return None


def _reach(axis: Axis, demands: Demands, told: list[Comparison]) -> tuple[int, str | None]:
    """Return the largest size at which every output was compared, and why that is too little."""
    sizes = {c.sizes[axis.name] for c in told}
    counted = {size for size in sizes if _counts(size, axis, demands, len(sizes) > 1)}
    if sizes and not counted and demands.pin is not None:
        return 0, f"no output at {demands.pin}, its only size, was compared"
    if sizes and not counted:
        return 0, "that may be the traced size, so an output at another is needed"
    tops = []
    for output in demands.outputs:
        own = counted.intersection(c.sizes[axis.name] for c in told if output in c.discriminating)
        if not own:
            return (
                0,
                f"no comparison could have failed: {output!r} was empty, NaN or constant",
            )
        tops.append(max(own))
    reach, traced = min(tops, default=max(counted, default=0)), axis.traced or 0
    if demands.pin is not None:
        return reach, None
    if axis.batch:
        return reach, None if reach > 1 or demands.top == 1 else "no larger batch was compared"
    takes_longer = demands.top is None or demands.top > traced
    if reach <= traced and takes_longer and not demands.has_exports:
        return 0, f"it was not compared beyond the traced size, {traced}"
    return max(reach, traced), None


def _counts(size: int, axis: Axis, demands: Demands, has_several: bool) -> bool:
    """Return whether a comparison at this size says more than the export itself does."""
    if demands.pin is not None:
        return size == demands.pin
    if demands.low == demands.top == size:
        return True
    if has_several:  # not all of them can be the traced one
        return size != axis.traced
    return demands.maybe_traced is not None and size not in demands.maybe_traced
