"""Formulas that overflow or underflow, each with its twin that does not.

Log(Sigmoid(x))                 ->  Neg(Softplus(Neg(x)))
Div(Exp(x), ReduceSum(Exp(x)))  ->  the same, of x - ReduceMax(x)

A twin is written only where an input has shown the fault; see `unstable_form`.
"""

from __future__ import annotations

import abc
from typing import Any, ClassVar

import onnx_ir as ir

from onnxfix._passes.validity.casts import stored_array
from onnxfix._rewrite.pattern import Builder, PatternRule, rewriter

ANY = {"_allow_other_inputs": True, "_allow_other_attributes": True}


class Twin(PatternRule[None], abc.ABC):
    """A pattern of several nodes. `ROOT` is the operator of its last node."""

    HAS_INNER_NODES = True
    ROOT: ClassVar[str]
    FORM: ClassVar[str]
    TWIN: ClassVar[str]

    @staticmethod
    def is_meant(**matched: Any) -> bool:
        """Whether a match has the attributes that the twin relies on."""
        return True


def _one_plus(op: Any, term: Any) -> Any:
    return rewriter().pattern.OrValue([op.Add(term, 1.0), op.Add(1.0, term)])


class LogOfSigmoid(Twin):
    ROOT, FORM, TWIN = "Log", "Log(Sigmoid(x))", "-Softplus(-x)"

    def pattern(self, op: Any, x: Any) -> Any:
        return op.Log(op.Sigmoid(x), **self.root)

    def build(self, op: Builder, node: ir.Node, _: None, /, **matched: Any) -> Any:
        return op.Neg(op.Softplus(op.Neg(matched["x"])))


class LogOfComplement(Twin):
    ROOT, FORM, TWIN = "Log", "Log(1 - Sigmoid(x))", "-Softplus(x)"

    def pattern(self, op: Any, x: Any) -> Any:
        return op.Log(op.Sub(1.0, op.Sigmoid(x)), **self.root)

    def build(self, op: Builder, node: ir.Node, _: None, /, **matched: Any) -> Any:
        return op.Neg(op.Softplus(matched["x"]))


class LogOfSoftmax(Twin):
    ROOT, FORM, TWIN = "Log", "Log(Softmax(x))", "LogSoftmax(x)"

    def pattern(self, op: Any, x: Any) -> Any:
        return op.Log(op.Softmax(x, _outputs=["shares"], **ANY), **self.root)

    def build(self, op: Builder, node: ir.Node, _: None, /, **matched: Any) -> Any:
        return op.LogSoftmax(matched["x"], **matched["shares"].producer().attributes)


class SoftplusByHand(Twin):
    ROOT, FORM, TWIN = "Log", "Log(1 + Exp(x))", "Softplus(x)"

    def pattern(self, op: Any, x: Any) -> Any:
        return op.Log(_one_plus(op, op.Exp(x)), **self.root)

    def build(self, op: Builder, node: ir.Node, _: None, /, **matched: Any) -> Any:
        return op.Softplus(matched["x"])


class SigmoidByHand(Twin):
    ROOT, FORM, TWIN = "Div", "Exp(x) / (1 + Exp(x))", "Sigmoid(x)"

    def pattern(self, op: Any, x: Any) -> Any:
        return op.Div(op.Exp(x), _one_plus(op, op.Exp(x)), **self.root)

    def build(self, op: Builder, node: ir.Node, _: None, /, **matched: Any) -> Any:
        return op.Sigmoid(matched["x"])


class TanhByHand(Twin):
    ROOT, FORM, TWIN = "Div", "(Exp(x) - Exp(-x)) / (Exp(x) + Exp(-x))", "Tanh(x)"

    def pattern(self, op: Any, x: Any) -> Any:
        above = op.Sub(op.Exp(x), op.Exp(op.Neg(x)))
        return op.Div(above, op.Add(op.Exp(x), op.Exp(op.Neg(x))), **self.root)

    def build(self, op: Builder, node: ir.Node, _: None, /, **matched: Any) -> Any:
        return op.Tanh(matched["x"])


def _axes(total: ir.Value) -> list[int] | None:
    """Return the axes of a ReduceSum, with [] for all of them. None if they are not stored."""
    node = total.producer()
    assert node is not None
    if node.attributes.get_int("noop_with_empty_axes"):
        return None
    if not any(node.inputs[1:]):
        return list(node.attributes.get_ints("axes", ()))
    axes = stored_array(node.inputs[1])
    return None if axes is None else axes.reshape(-1).tolist()


def _keeps_axes(total: ir.Value) -> int:
    node = total.producer()
    return 0 if node is None else node.attributes.get_int("keepdims", 1)


class _ShiftedByLargest(Twin, abc.ABC):
    """Subtracting the largest element first keeps every Exp at or below 1."""

    @staticmethod
    def is_meant(**matched: Any) -> bool:
        return _axes(matched["total"]) is not None

    def shift(self, op: Builder, x: ir.Value, axes: list[int] | None, keepdims: int) -> Any:
        """Return the largest element. Where that is infinite, any finite number does as well."""
        largest = op.ReduceMax(x, axes=axes, keepdims=keepdims)
        return op.Where(op.IsNaN(op.Sub(largest, largest)), op.Sign(largest), largest)

    def terms(self, op: Builder, x: ir.Value, total: ir.Value) -> tuple[Any, Any]:
        """Return `Exp(x - max)`, and its sum with the axes that `total` keeps."""
        axes = _axes(total) or None
        shifted = op.Exp(op.Sub(x, self.shift(op, x, axes, 1)))
        return shifted, op.ReduceSum(shifted, axes=axes, keepdims=_keeps_axes(total))


class SoftmaxByHand(_ShiftedByLargest):
    ROOT, FORM, TWIN = "Div", "Exp(x) / ReduceSum(Exp(x))", "the same of x - ReduceMax(x)"

    def pattern(self, op: Any, x: Any) -> Any:
        return op.Div(op.Exp(x), op.ReduceSum(op.Exp(x), _outputs=["total"], **ANY), **self.root)

    @staticmethod
    def is_meant(**matched: Any) -> bool:
        axes = _axes(matched["total"])
        return axes is not None and bool(_keeps_axes(matched["total"]) or axes in ([], [0]))

    def build(self, op: Builder, node: ir.Node, _: None, /, **matched: Any) -> Any:
        return op.Div(*self.terms(op, matched["x"], matched["total"]))


class LogSumExpByHand(_ShiftedByLargest):
    ROOT, FORM, TWIN = "Log", "Log(ReduceSum(Exp(x)))", "the same of x - ReduceMax(x), plus that"

    def pattern(self, op: Any, x: Any) -> Any:
        return op.Log(op.ReduceSum(op.Exp(x), _outputs=["total"], **ANY), **self.root)

    def build(self, op: Builder, node: ir.Node, _: None, /, **matched: Any) -> Any:
        x, total = matched["x"], matched["total"]
        largest = self.shift(op, x, _axes(total) or None, _keeps_axes(total))
        return op.Add(op.Log(self.terms(op, x, total)[1]), largest)


TWINS: tuple[type[Twin], ...] = (
    LogOfSigmoid,
    LogOfComplement,
    LogOfSoftmax,
    SoftplusByHand,
    SigmoidByHand,
    TanhByHand,
    SoftmaxByHand,
    LogSumExpByHand,
)
