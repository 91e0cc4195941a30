"""What a repair found, changed and checked."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

from onnxfix._errors import InputError, OnnxfixError
from onnxfix._render import lines
from onnxfix._results import Axis, Finding, Limits, PassRun, Results

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Report(Results):
    """The result of `repair`, `diagnose` or `compare`. `str(report)` is its text."""

    def to_json(self, indent: int | None = 1) -> str:
        """With `indent=None` it is one line."""
        return json.dumps({"version": FORMAT_VERSION, **dataclasses.asdict(self)}, indent=indent)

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
            data["passes"] = tuple(PassRun(**run) for run in data.get("passes", ()))
            return cls(**data)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"this is not an onnxfix report: {error!r}") from error

    def __str__(self) -> str:
        return "\n".join("".join(text for text, _ in line) for line in lines(self, for_python=True))


class RepairError(OnnxfixError):
    """The repair was refused. `report` names the nodes and says what to do."""

    def __init__(self, message: str, report: Report) -> None:
        super().__init__(message)
        self.report = report

    def __reduce__(self) -> tuple[type[RepairError], tuple[str, Report]]:
        return type(self), (str(self), self.report)


def _tuples(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _tuples(value) for key, value in data.items()}
    return tuple(map(_tuples, data)) if isinstance(data, list) else data
