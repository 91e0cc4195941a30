"""What a lift sees: it runs an operator on a new batch axis, where none of its own can serve.

Softmax(x[10], axis=0)  ->  Softmax(x[batch,10], axis=1)
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix._rewrite.edits import Edit
from onnxfix._rewrite.expr import Expr, call, cast, ref, reshape, sizes
from onnxfix._shapes.analysis import ShapeAnalysis
from onnxfix._sizes.algebra import Size

Row = tuple[Size, ...]  # the shape that a tensor has in the original, for one row


@dataclass
class Lift:
    """A node whose batched inputs already have the batch in front."""

    analysis: ShapeAnalysis
    node: ir.Node
    edit: Edit
    batch: Size
    batched: dict[int, Expr]

    @property
    def opset(self) -> int:
        return self.analysis.model.opset_imports[""]

    def row(self, index: int) -> Row:
        return self.analysis.sizes(self.node.inputs[index]) or ()

    @property
    def result(self) -> Row:
        return self.analysis.sizes(self.node.outputs[0]) or ()

    def attr(self, name: str, default: Any = None) -> Any:
        return self.node.attributes[name].value if name in self.node.attributes else default

    def has(self, index: int) -> bool:
        return index < len(self.node.inputs) and self.node.inputs[index] is not None

    def ints(self, index: int, attribute: str) -> list[int]:
        return self.analysis.ints(self.node, index, attribute)

    def entries(self, index: int) -> list[Size]:
        return self.analysis.operands[self.node, index].stored

    def full(self, index: int) -> Expr:
        """An input with the batch in front, repeated if it has none."""
        if index in self.batched:
            return self.batched[index]
        return call("Expand", ref(self.node.inputs[index]), sizes([self.batch, *self.row(index)]))

    def merged(self, index: int) -> Expr:
        """An input with the batch merged into its first axis."""
        first, *rest = self.row(index)
        return reshape(self.full(index), [self.batch * first, *rest])

    def widened(self, index: int, rank: int) -> Expr:
        """An input that broadcasts against rows with `rank` axes."""
        if index not in self.batched:
            return ref(self.node.inputs[index])
        added = list(range(1, 1 + rank - len(self.row(index))))
        return call("Unsqueeze", self.batched[index], axes=added) if added else self.batched[index]

    def shift_axis(self, default: int) -> None:
        self.edit.attributes["axis"] = shifted([self.attr("axis", default)])[0]

    def repeat_inputs(self) -> None:
        self.edit.operands |= {i: self.full(i) for i in range(len(self.node.inputs)) if self.has(i)}

    def set_list(self, index: int, attribute: str, items: list[Any]) -> None:
        if self.has(index):
            value = self.analysis.operand(self.node, index).value
            dtype = np.int64 if value is None else value.dtype
            self.edit.operands[index] = cast(sizes(items), np.int64, dtype)
        else:
            self.edit.attributes[attribute] = [Size.of(item).traced for item in items]


def shifted(axes: list[int]) -> list[int]:
    """The same axes, once a batch axis stands in front."""
    return [axis + (axis >= 0) for axis in axes]
