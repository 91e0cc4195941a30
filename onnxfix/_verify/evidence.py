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
    """The candidate's outputs for one feed were held against an oracle, and not refuted."""

    oracle: OracleKind
    source: str  # what the report calls the oracle
    sizes: Mapping[str, int]  # of the axes for which the oracle is independent
    discriminating: frozenset[str]  # the outputs on which it could have failed
    inconclusive: str | None = None  # why it came out neither as agreement nor as a difference
    voids_oracle: bool = False  # the original itself contradicts this kind of oracle
    flat: frozenset[str] = frozenset()  # the axes along which the input was the same throughout


@dataclass(frozen=True)
class Requirements:
    """What the comparisons along one axis must come to."""

    outputs: Collection[str]  # each of these must have been able to fail
    maybe_traced: Collection[int] | None  # the sizes that fit the export; None if any might
    pin: int | None = None
    low: int = 1
    top: int | None = None  # the largest size that its limits and its range allow
    has_exports: bool = False  # whether other exports differ along it
    no_oracle: str | None = None  # why the original is no oracle for it


def grade(axis: Axis, required: Requirements, comparisons: Sequence[Comparison]) -> Axis:
    """Return `axis` with its level, its compared sizes, and how far it is verified or why not."""
    own = [c for c in comparisons if axis.name in c.sizes]
    voided = {c.oracle for c in own if c.voids_oracle}
    agreed = [c for c in own if c.inconclusive is None and c.oracle not in voided]
    counted = [c for c in agreed if _could_have_failed(c, axis.name, required)]
    reach, reason = 0, _why_none_counts(axis.name, required, agreed, counted)
    if reason is None:
        independent = [c for c in counted if c.oracle is not OracleKind.STEPS]
        reach, reason = _reach(axis, required, independent)
    reason = _why_inconclusive(own, is_verified=reason is None) or reason
    return replace(
        axis,
        evidence="inferred" if reason else "verified",
        checked_against=tuple(dict.fromkeys(c.source for c in counted or agreed)),
        compared=tuple(sorted({c.sizes[axis.name] for c in counted})),
        reason=reason,
        verified_up_to=None if reason or axis.batch else reach,
    )


def _could_have_failed(comparison: Comparison, name: str, required: Requirements) -> bool:
    """Where no output depends on the inputs' values, the original always agrees with itself."""
    if not required.outputs:
        return comparison.oracle is OracleKind.TRUE
    return bool(comparison.discriminating) and name not in comparison.flat


def _why_inconclusive(comparisons: list[Comparison], *, is_verified: bool) -> str | None:
    """Return the first such reason. Only a near miss of true outputs undoes a `verified`."""
    unclear = [c for c in comparisons if c.inconclusive]
    if is_verified and all(c.oracle is not OracleKind.TRUE for c in unclear):
        return None
    return unclear[0].inconclusive if unclear else None


def _why_none_counts(
    name: str, required: Requirements, agreed: list[Comparison], counted: list[Comparison]
) -> str | None:
    if not counted and not required.outputs:
        return "no output depends on the inputs' values, so only true outputs can verify it"
    if not agreed:
        return required.no_oracle or "its values were not compared with anything"
    if all(c.oracle is OracleKind.STEPS for c in agreed):
        return "stepping with its own cache cannot show a fault at longer sizes"
    if not counted and all(name in c.flat for c in agreed):
        return "the example is constant along this axis, which hides most faults"
    return None


def _reach(
    axis: Axis, required: Requirements, comparisons: list[Comparison]
) -> tuple[int, str | None]:
    """Return the largest size at which every output was compared, and why that is too little."""
    sizes = {c.sizes[axis.name] for c in comparisons}
    new = {size for size in sizes if _is_new(size, axis, required, has_several=len(sizes) > 1)}
    if sizes and not new and required.pin is not None:
        return 0, f"no output at {required.pin}, its only size, was compared"
    if sizes and not new:
        return 0, "that may be the traced size, so an output at another is needed"
    tops = []
    for output in required.outputs:
        own = new.intersection(
            c.sizes[axis.name] for c in comparisons if output in c.discriminating
        )
        if not own:
            return 0, f"no comparison could have failed: {output!r} was empty, NaN or constant"
        tops.append(max(own))
    return _beyond_the_trace(axis, required, min(tops, default=max(new, default=0)))


def _beyond_the_trace(axis: Axis, required: Requirements, reach: int) -> tuple[int, str | None]:
    """Return how far an axis is verified that was compared up to `reach`, or why it is not."""
    if required.pin is not None:
        return reach, None
    if axis.batch:
        return reach, None if reach > 1 or required.top == 1 else "no larger batch was compared"
    traced = axis.traced or 0
    takes_longer = required.top is None or required.top > traced
    if reach <= traced and takes_longer and not required.has_exports:
        return 0, f"it was not compared beyond the traced size, {traced}"
    return max(reach, traced), None


def _is_new(size: int, axis: Axis, required: Requirements, *, has_several: bool) -> bool:
    """Return whether a comparison at this size says more than the export itself does."""
    if required.pin is not None:
        return size == required.pin
    if required.low == required.top == size:
        return True
    if has_several:  # not all of them can be the traced one
        return size != axis.traced
    return required.maybe_traced is not None and size not in required.maybe_traced
