"""The types of the keyword arguments, for type checkers. `Options` declares the options."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from onnxfix._options import Arrays, DimSpec, Range, Reference, ShapeSpec


class Keywords(TypedDict, total=False):
    """What `repair` and the other functions take. None leaves an option at its default."""

    shapes: Mapping[str, ShapeSpec] | Sequence[DimSpec] | None
    axis: Mapping[str, Mapping[int, DimSpec]] | None
    also: Sequence[Any] | None
    ranges: Mapping[str, Range] | None
    traced: Mapping[str, int] | None
    batch: str | None
    assume: Mapping[str, str] | None
    constants: Mapping[str, Any] | None
    require: Literal["verified"] | None
    keep_static: bool
    loop_batch: bool
    batch_first: bool
    portable: bool
    triton_config: str | os.PathLike[str] | None
    html: str | os.PathLike[str] | None
    inputs: Arrays | Sequence[Arrays] | None
    expect: Arrays | Sequence[Arrays] | None
    reference: Reference | None
    verify: bool
    rtol: float | None
    atol: float | None
    custom_ops: Sequence[str | os.PathLike[str]] | None
    opset: int | None
    ir_version: int | None
    rules: Any
    max_nodes: int
    max_depth: int
    max_seconds: float
    check_seconds: float
    check_memory: float
