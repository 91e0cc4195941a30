"""The Python functions."""

from __future__ import annotations

import os
from typing import Any, TypeVar, overload

import onnx
from typing_extensions import Unpack

from onnxfix import _driver
from onnxfix._errors import InputError
from onnxfix._keywords import Keywords
from onnxfix._options import DECLARED, Options
from onnxfix._report import Report

Path = str | os.PathLike[str]
Model = TypeVar("Model")


@overload
def repair(model: Path, **options: Unpack[Keywords]) -> onnx.ModelProto: ...
@overload
def repair(model: Model, **options: Unpack[Keywords]) -> Model: ...
def repair(model: Any, **options: Unpack[Keywords]) -> Any:
    """Return a repaired copy of `model`.

    Args:
        model: A `ModelProto`, its bytes, an `ir.Model` or an `ONNXProgram`, which gives the
            same type back; or a path, which gives a `ModelProto`.
        **options: `shapes={"x": ["batch", 3, "16*h", 224]}` or `{"x": {0: "batch"}}` says what
            the inputs should accept. Without it, every axis that is declared dynamic is made to
            work, and a static model gets a free batch. All the options are listed below.

    Raises:
        RepairError: The repair was refused. Its `report` names the nodes.
        InputError: The model or an option cannot be used.
    """
    return repair_with_report(model, **options)[0]


@overload
def repair_with_report(
    model: Path, **options: Unpack[Keywords]
) -> tuple[onnx.ModelProto, Report]: ...
@overload
def repair_with_report(model: Model, **options: Unpack[Keywords]) -> tuple[Model, Report]: ...
def repair_with_report(model: Any, **options: Unpack[Keywords]) -> tuple[Any, Report]:
    """Like `repair`, and also return what was found, changed and checked."""
    if _driver.is_program(model):
        from onnxfix.torch._program import repair_program

        return repair_program(model, options)
    return _driver.repair_in_memory(model, Options.of(options))


def repair_file(source: Path, destination: Path, **options: Unpack[Keywords]) -> Report:
    """Repair a file of any size. `destination` is written whole or not at all."""
    if not isinstance(destination, str | os.PathLike):
        raise InputError(f"the destination must be a path, not {type(destination).__name__}")
    outputs = _driver.Outputs(destination)
    with _driver.attempted(source, Options.of(options), outputs=outputs) as result:
        _driver.repaired(result)
    return result.report


def diagnose(model: Any, **options: Unpack[Keywords]) -> Report:
    """Report every fault of `model`, and change nothing. Faults are no error here."""
    with _driver.attempted(model, Options.of(options), check_only=True) as result:
        return result.report


def compare(first: Any, second: Any, **options: Unpack[Keywords]) -> Report:
    """Report whether two models agree, as they are. A difference is no error, but a fault.

    They are compared at several sizes that both take, or on `inputs`. The fault is at the first
    node of `first` that differs. The options are `shapes`, `axis`, `ranges`, `batch`, `inputs`,
    `custom_ops`, `rtol`, `atol` and the budgets.
    """
    return _driver.compared([first, second], Options.of(options))


if repair.__doc__ is not None:  # it is None under `python -OO`
    repair.__doc__ += "\n    Options:\n" + "".join(
        f"        {n}: {d.help}{d.example and f', as in {n}={d.example}'}\n"
        for n, d in DECLARED.items()
    )
