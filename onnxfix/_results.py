"""The records that a report is made of."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

Status = Literal["fixed", "found", "refused", "suspect", "assumed", "note"]
Evidence = Literal["verified", "inferred", "unchecked"]
Outcome = Literal["repaired", "unchanged", "refused", "faulty"]
# What a pass was compared with: the model before it in ONNX Runtime, the same in ONNX's reference
# evaluator, only the values upstream of the change, or nothing.
Oracle = Literal["runtime", "reference-evaluator", "upstream", "none"]
Dims = tuple[int | str | None, ...]


@dataclass(frozen=True)
class Finding:
    """One fault, assumption or remark, at the node that causes it."""

    code: str
    node: str | None
    status: Status
    message: str
    before: str | None = None
    after: str | None = None
    advice: str | None = None
    id: str | None = None
    choices: tuple[str, ...] = ()
    axes: tuple[str, ...] = ()  # those that a suspect casts doubt on


@dataclass(frozen=True)
class Limits:
    """The sizes from `min` to `max` that leave `remainder` when divided by `multiple_of`."""

    min: int = 1
    max: int | None = None
    multiple_of: int = 1
    remainder: int = 0
    other_remainders: tuple[int, ...] = ()  # that work too, as where 29..32 and 61..64 do

    def accepts(self, size: int) -> bool:
        within = self.min <= size and (self.max is None or size <= self.max)
        return within and size % self.multiple_of in (self.remainder, *self.other_remainders)

    def __str__(self) -> str:
        if self.min == self.max:
            return f"only {self.min}"
        parts = []
        if self.multiple_of > 1:
            remainders = sorted((self.remainder, *self.other_remainders))
            plus = f" plus {_runs(remainders)}" if any(remainders) else ""
            parts.append(f"a multiple of {self.multiple_of}{plus}")
        if self.min > (self.remainder or self.multiple_of):
            parts.append(f"at least {self.min}")
        if self.max is not None:
            parts.append(f"at most {self.max}")
        return ", ".join(parts) or "any size"


@dataclass(frozen=True)
class Axis:
    """A free axis, and how far the model can be trusted along it."""

    name: str
    evidence: Evidence
    batch: bool = False
    traced: int | None = None
    limits: Limits = Limits()
    tried: tuple[int, ...] = ()  # the sizes that ran
    checked_against: tuple[str, ...] = ()
    compared: tuple[int, ...] = ()  # the sizes at which values were held against those answers
    untried: tuple[int, ...] = ()  # the ends of its range that the budget did not allow
    reason: str | None = None  # why it is only inferred
    range: tuple[int, int | None] | None = None  # as it was asked for
    verified_up_to: int | None = None  # None for a batch, and where the axis is not verified

    def accepts(self, size: int) -> bool:
        return self.limits.accepts(size)


@dataclass(frozen=True)
class PassRun:
    """A pass that changed the model, and what its result was checked against."""

    name: str
    checked_against: str | None  # None if nothing was run
    kept: bool = True  # False if it was rolled back
    oracle: Oracle | None = None  # None in a report of release 0.2 or earlier


@dataclass(frozen=True)
class Results:
    """The fields of a report."""

    outcome: Outcome
    findings: tuple[Finding, ...] = ()
    axes: tuple[Axis, ...] = ()
    inputs: dict[str, Dims | None] = field(default_factory=dict)
    outputs: dict[str, Dims | None] = field(default_factory=dict)
    suggestion: tuple[str, ...] = ()  # flags with which a refused repair succeeds
    passes: tuple[PassRun, ...] = ()
    keywords: dict[str, Any] = field(default_factory=dict)  # the suggestion, for `repair`
    trtexec: tuple[str, ...] = ()  # its flags for the ranges that were asked for
    attempts: tuple[str, ...] = ()  # what was tried, and how each attempt ended
    joint_limits: tuple[str, ...] = ()  # on several axes together, such as "past+seq <= 448"
    model: str | None = None  # the path, in the report of a check

    @property
    def faults(self) -> tuple[Finding, ...]:
        """The findings other than suspects, assumptions and notes."""
        return tuple(f for f in self.findings if f.status in ("fixed", "found", "refused"))


def listed(items: Iterable[object]) -> str:
    return f"[{', '.join(map(str, items))}]"


def _runs(numbers: list[int]) -> str:
    """Return "0 or 5 to 7" for 0, 5, 6 and 7."""
    groups = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    runs = ([number for _, number in group] for _, group in groups)
    return " or ".join(f"{run[0]} to {run[-1]}" if run[1:] else str(run[0]) for run in runs)
