"""Repair exported ONNX models that do not load, give NaN, or work at one size only."""

import importlib
from typing import TYPE_CHECKING, Any

from onnxfix._errors import InputError, OnnxfixError
from onnxfix._report import RepairError, Report
from onnxfix._results import Axis, Finding, Limits

if TYPE_CHECKING:
    from onnxfix._api import compare, diagnose, repair, repair_file, repair_with_report

__version__ = "0.3.0"
__all__ = [
    "Axis",
    "Finding",
    "InputError",
    "Limits",
    "OnnxfixError",
    "RepairError",
    "Report",
    "compare",
    "diagnose",
    "repair",
    "repair_file",
    "repair_with_report",
]


def __getattr__(name: str) -> Any:
    # onnx takes a second to import, which `onnxfix --help` should not wait for.
    if name == "torch":
        return importlib.import_module("onnxfix.torch")
    if name in __all__:
        return getattr(importlib.import_module("onnxfix._api"), name)
    raise AttributeError(f"module 'onnxfix' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
