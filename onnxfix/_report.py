"""What a repair found, changed and checked."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from typing import Any, Literal

from onnxfix._errors import InputError
from onnxfix._findings import Finding

FORMAT_VERSION = 1
Evidence = Literal["verified", "inferred", "unchecked"]
Outcome = Literal["repaired", "unchanged", "refused", "faulty"]
Dims = tuple[int | str | None, ...]


@dataclass(frozen=True)
class Limits:
    """The sizes from `min` to `max` that leave `remainder` when divided by `multiple_of`."""

    min: int = 1
    max: int | None = None
    multiple_of: int = 1
    remainder: int = 0

    def accepts(self, size: int) -> bool:
        within = self.min <= size and (self.max is None or size <= self.max)
        return within and size % self.multiple_of == self.remainder

    def __str__(self) -> str:
        if self.min == self.max:
            return f"only {self.min}"
        parts = []
        if self.multiple_of > 1:
            plus = f" plus {self.remainder}" if self.remainder else ""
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
    tried: tuple[int, ...] = ()
    checked_against: tuple[str, ...] = ()

    def accepts(self, size: int) -> bool:
        return self.limits.accepts(size)


@dataclass(frozen=True)
class Report:
    """The result of `repair` or `diagnose`. `str(report)` is the text that the command prints."""

    outcome: Outcome
    findings: tuple[Finding, ...] = ()
    axes: tuple[Axis, ...] = ()
    inputs: dict[str, Dims | None] = dataclasses.field(default_factory=dict)
    outputs: dict[str, Dims | None] = dataclasses.field(default_factory=dict)
    suggestion: tuple[str, ...] = ()  # flags with which a refused repair succeeds

    @property
    def faults(self) -> tuple[Finding, ...]:
        """The findings other than assumptions and notes."""
        return tuple(f for f in self.findings if f.status in ("fixed", "found", "refused"))

    def to_json(self) -> str:
        return json.dumps({"version": FORMAT_VERSION, **dataclasses.asdict(self)}, indent=1)

    @classmethod
    def from_json(cls, text: str | bytes) -> Report:
        """Read a report that `--report` or `to_json` wrote, in this or an earlier release."""
        try:
            data = _tuples(json.loads(text))
            if data.pop("version") != FORMAT_VERSION:
                raise InputError("the report is in a newer format; upgrade onnxfix to read it")
            data["findings"] = tuple(Finding(**finding) for finding in data["findings"])
            data["axes"] = tuple(
                Axis(**a | {"limits": Limits(**a["limits"])}) for a in data["axes"]
            )
            return cls(**data)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"this is not an onnxfix report: {error!r}") from error

    def __str__(self) -> str:
        from onnxfix._render import lines

        return "\n".join("".join(text for text, _ in line) for line in lines(self))


def _tuples(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _tuples(value) for key, value in data.items()}
    return tuple(map(_tuples, data)) if isinstance(data, list) else data
