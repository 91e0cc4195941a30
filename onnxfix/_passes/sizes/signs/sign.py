"""What a sign is."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from onnxfix._sizes.algebra import Size
from onnxfix._sizes.solver import Condition


@dataclass(frozen=True)
class Sign:
    """`node` makes sense if `size` was `traced` at export. Unless `sure`, it may also be meant."""

    node: ir.Node
    size: Size
    traced: int
    message: str
    sure: bool
    output: str | None = None  # whose declared shape is the evidence

    @property
    def equation(self) -> Condition:
        return Condition(self.size, Size.of(self.traced), True, self.node)
