"""The exceptions that callers may catch."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnxfix._report import Report


class OnnxfixError(Exception):
    """Base class of every error that onnxfix raises on purpose."""


class InputError(OnnxfixError):
    """The model, an option or a destination cannot be used as given."""


class RepairError(OnnxfixError):
    """The repair was refused. `report` names the nodes and says what to do."""

    def __init__(self, message: str, report: Report) -> None:
        super().__init__(message)
        self.report = report

    def __reduce__(self) -> tuple[type[RepairError], tuple[str, Report]]:
        return type(self), (str(self), self.report)
