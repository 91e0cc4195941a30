"""Run an operator on a new leading batch axis, for when none of its own axes can carry one.

Softmax(x[10], axis=0)  ->  Softmax(x[batch,10], axis=1)
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from string import ascii_letters
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix._analysis.rules.elementwise import BROADCASTING, UNARY
from onnxfix._analysis.rules.reductions import REDUCTIONS
from onnxfix._analysis.sizes import Size
from onnxfix._analysis.trace import Trace
from onnxfix._plan.batch.layouts import Row
from onnxfix._plan.expr import (
    Edit,
    Expr,
    Result,
    arange,
    call,
    cast,
    const,
    ref,
    reshape,
    scalar,
    sizes,
)


@dataclass
class Lift:
    """A node whose batched inputs already have the batch in front."""

    trace: Trace
    node: ir.Node
    edit: Edit
    batch: Size
    batched: dict[int, Expr]

    @property
    def opset(self) -> int:
        return self.trace.model.opset_imports[""]

    def row(self, index: int) -> Row:
        return self.trace.sizes(self.node.inputs[index]) or ()

    @property
    def result(self) -> Row:
        return self.trace.sizes(self.node.outputs[0]) or ()

    def attr(self, name: str, default: Any = None) -> Any:
        return self.node.attributes[name].value if name in self.node.attributes else default

    def has(self, index: int) -> bool:
        return index < len(self.node.inputs) and self.node.inputs[index] is not None

    def ints(self, index: int, attribute: str) -> list[int]:
        found = self.trace.operand(self.node, index).value if self.has(index) else None
        return np.ravel(self.attr(attribute, []) if found is None else found).tolist()

    def entries(self, index: int) -> list[Size]:
        return self.trace.operands[self.node, index].held

    def full(self, index: int) -> Expr:
        """An input with the batch in front, repeated if it has none."""
        if index in self.batched:
            return self.batched[index]
        return call("Expand", ref(self.node.inputs[index]), sizes([self.batch, *self.row(index)]))

    def widened(self, index: int, rank: int) -> Expr:
        """An input that broadcasts against rows with `rank` axes."""
        if index not in self.batched:
            return ref(self.node.inputs[index])
        added = list(range(1, 1 + rank - len(self.row(index))))
        return call("Unsqueeze", self.batched[index], axes=added) if added else self.batched[index]

    def set_list(self, index: int, attribute: str, items: list[Any]) -> None:
        if self.has(index):
            value = self.trace.operand(self.node, index).value
            dtype = np.int64 if value is None else value.dtype
            self.edit.operands[index] = cast(sizes(items), np.int64, dtype)
        else:
            self.edit.attributes[attribute] = [Size.of(item).traced for item in items]


def _shifted(axes: list[int]) -> list[int]:
    return [axis + (axis >= 0) for axis in axes]


# operator: (its rule, how many of the leading inputs may be batched)
_LIFTS: dict[str, tuple[Callable[[Lift], None], int]] = {}
ALL = 1 << 30


def _lifts(
    op_types: str, inputs: int = 1
) -> Callable[[Callable[[Lift], None]], Callable[[Lift], None]]:
    def register(function: Callable[[Lift], None]) -> Callable[[Lift], None]:
        _LIFTS.update(dict.fromkeys(op_types.split(), (function, inputs)))
        return function

    return register


def supports(node: ir.Node, batched: set[int]) -> bool:
    return not node.domain and max(batched, default=0) < _LIFTS.get(node.op_type, (None, 0))[1]


def apply(lift: Lift) -> None:
    _LIFTS[lift.node.op_type][0](lift)


@_lifts(f"{UNARY} Trilu DynamicQuantizeLinear")
def _unchanged(lift: Lift) -> None:
    lift.edit.operands[0] = lift.full(0)


@_lifts("QuantizeLinear DequantizeLinear")
def _quantize(lift: Lift) -> None:
    if any(size != 1 for size in lift.row(1)):
        lift.edit.attributes["axis"] = _shifted([lift.attr("axis", 1)])[0]


@_lifts(BROADCASTING, ALL)
def _elementwise(lift: Lift) -> None:
    for index in lift.batched:
        lift.edit.operands[index] = lift.widened(index, len(lift.result))
    if lift.node.op_type == "PRelu":
        lift.edit.operands[0] = lift.full(0)


@_lifts("Clip", 3)
def _clip(lift: Lift) -> None:
    if list(lift.batched) != [0]:
        value = lift.widened(0, len(lift.result))
        for index, op_type in ((1, "Max"), (2, "Min")):
            if lift.has(index):
                value = call(op_type, value, lift.widened(index, len(lift.result)))
        lift.edit.results[0] = value


@_lifts(REDUCTIONS)
def _reduce(lift: Lift) -> None:
    everything = [] if lift.attr("noop_with_empty_axes") else list(range(len(lift.row(0))))
    axes = lift.ints(1, "axes") or everything
    lift.edit.operands[1] = None
    lift.edit.attributes["axes"] = _shifted(axes)
    if not axes:
        lift.edit.results[0] = lift.batched[0]


@_lifts("Softmax LogSoftmax Hardmax ArgMax ArgMin TopK Split LayerNormalization RMSNormalization")
@_lifts("LpNormalization OneHot")
@_lifts("Concat", ALL)
@_lifts("GatherElements ScatterElements Scatter", 3)
def _on_axis(lift: Lift) -> None:
    kind = lift.node.op_type
    default = 0 if kind.startswith(("Arg", "Split", "Gather", "Scatter")) else -1
    default = 1 if kind.endswith("max") and lift.opset < 13 else default
    lift.edit.attributes["axis"] = _shifted([lift.attr("axis", default)])[0]
    if _LIFTS[kind][1] > 1:
        lift.edit.operands |= {index: lift.full(index) for index in range(len(lift.node.inputs))}


@_lifts("CumSum")
def _cumulative(lift: Lift) -> None:
    lift.edit.operands[1] = scalar(_shifted(lift.ints(1, ""))[0])


@_lifts("Slice")
def _slice(lift: Lift) -> None:
    axes = _shifted(lift.ints(3, "axes") or list(range(len(lift.entries(1)))))
    if lift.opset < 10:
        lift.edit.attributes["axes"] = axes
    else:
        starts = lift.trace.operand(lift.node, 1).value
        dtype = np.int64 if starts is None else starts.dtype
        lift.edit.operands[3] = cast(sizes(axes), np.int64, dtype)


@_lifts("Pad")
def _pad(lift: Lift) -> None:
    if lift.has(3):
        lift.set_list(3, "", _shifted(lift.ints(3, "")))
    else:
        pads, rank = lift.entries(1), len(lift.row(0))
        lift.set_list(1, "pads", [0, *pads[:rank], 0, *pads[rank:]])


@_lifts("Tile")
def _tile(lift: Lift) -> None:
    lift.set_list(1, "", [1, *lift.entries(1)])


@_lifts("Expand")
def _expand(lift: Lift) -> None:
    lift.edit.operands[0] = lift.widened(0, len(lift.result))
    lift.set_list(1, "", [lift.batch, *lift.result])


def _with_rows(lift: Lift, indices: Expr, shape: Row) -> Expr:
    """Index tuples, each led by the number of its row."""
    rows = arange(lift.batch, 0, len(shape) + 1)
    return call(
        "Concat", call("Expand", rows, sizes([lift.batch, *shape[:-1], 1])), indices, axis=-1
    )


@_lifts("Gather", 2)
def _gather(lift: Lift) -> None:
    rank, picks = len(lift.row(0)), len(lift.row(1))
    axis = lift.attr("axis", 0) % rank
    if 1 not in lift.batched:
        lift.edit.attributes["axis"] = axis + 1
        return
    if 0 not in lift.batched:
        order = [axis, *range(axis), *range(axis + 1, rank + picks)]
        lift.edit.results = {0: call("Transpose", Result(), perm=order)} if axis else {}
        return
    data = lift.batched[0]
    if axis:
        data = call(
            "Transpose", data, perm=[0, axis + 1, *(a + 1 for a in range(rank) if a != axis)]
        )
    indices = call("Unsqueeze", call("Cast", lift.batched[1], to=7), axes=[picks + 1])
    picked = call("GatherND", data, _with_rows(lift, indices, (*lift.row(1), Size.of(1))))
    front = range(1 + picks, 1 + picks + axis)
    order = [0, *front, *range(1, 1 + picks), *range(1 + picks + axis, rank + picks)]
    lift.edit.results[0] = (
        picked if order == sorted(order) else call("Transpose", picked, perm=order)
    )


@_lifts("GatherND ScatterND", 3)
def _by_tuples(lift: Lift) -> None:
    lift.edit.operands |= {index: lift.full(index) for index in range(len(lift.node.inputs))}
    if shared := lift.attr("batch_dims", 0):
        lift.edit.attributes["batch_dims"] = shared + 1
    else:
        lift.edit.operands[1] = _with_rows(lift, lift.full(1), lift.row(1))


@_lifts("MatMul", 2)
def _matmul(lift: Lift) -> None:
    ranks = [len(lift.row(index)) for index in (0, 1)]
    for index in (0, 1):
        row = lift.row(index)
        row = row if len(row) > 1 else (Size.of(1), *row) if index == 0 else (*row, Size.of(1))
        ones = [1] * (max(*ranks, 2) - len(row))
        if index in lift.batched:
            lift.edit.operands[index] = reshape(lift.batched[index], [lift.batch, *ones, *row])
        elif ranks[index] == 1:
            lift.edit.operands[index] = reshape(ref(lift.node.inputs[index]), row)
    if min(ranks) == 1:
        lift.edit.results[0] = reshape(Result(), [lift.batch, *lift.result])


@_lifts("Gemm", 3)
def _gemm(lift: Lift) -> None:
    def scaled(value: Expr, name: str) -> Expr:
        factor = lift.attr(name, 1.0)
        return (
            value
            if factor == 1
            else call("Mul", value, call("CastLike", const(factor, np.float32), value))
        )

    operands = [lift.widened(index, 2) for index in (0, 1)]
    for index, name in enumerate(("transA", "transB")):
        if lift.attr(name):
            order = [0, 2, 1] if index in lift.batched else [1, 0]
            operands[index] = call("Transpose", operands[index], perm=order)
    value = scaled(call("MatMul", *operands), "alpha")
    lift.edit.results[0] = (
        call("Add", value, scaled(lift.widened(2, 2), "beta")) if lift.has(2) else value
    )


@_lifts("Einsum", ALL)
def _einsum(lift: Lift) -> None:
    equation = lift.attr("equation").replace(" ", "")
    left, arrow, right = equation.partition("->")
    if not arrow:
        once = sorted(c for c in left if c.isalpha() and left.count(c) == 1)
        right = ("..." if "..." in left else "") + "".join(once)
    row = next(c for c in ascii_letters if c not in equation)
    terms = [row * (index in lift.batched) + term for index, term in enumerate(left.split(","))]
    lift.edit.attributes["equation"] = f"{','.join(terms)}->{row}{right}"
