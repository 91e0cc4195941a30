"""The type in which a node computes when its operands are mixed, or not allowed.

The rules are those that NumPy and PyTorch share: a float outranks an integer, which outranks a
bool, the wider type wins, and a scalar constant takes the type of the tensor that it meets.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfix._families import family
from onnxfix._passes.validity import casts
from onnxfix._passes.validity.casts import BOOLS, FLOATS, INTEGERS, T, holds, kind
from onnxfix._schemas import Signature, history
from onnxfix._shapes.element_types import MaybeType, saved_type

INDEX_TYPES = (T.INT64, T.INT32)
# Their result on whole numbers is whole. The frameworks let the first kind wrap around in the
# operands' type, and give the totals as int64.
WRAPPING = family("Add Sub Mul Neg Abs Sign Sum Pow Range MatMul Einsum")
SUMMING = (*WRAPPING, *family("CumSum ReduceSum ReduceL1 ReduceProd ReduceSumSquare"))
DIVIDING = ("Div", "Mean")


@dataclass(frozen=True)
class Operand:
    """An operand with its position and its type."""

    index: int
    value: ir.Value
    dtype: ir.DataType

    @functools.cached_property
    def scalar(self) -> np.ndarray | None:
        """Its value, if it is a constant of one element."""
        tensor = ir.convenience.get_const_tensor(self.value)
        return casts.stored_array(self.value) if tensor is not None and tensor.size == 1 else None

    def fits(self, target: ir.DataType) -> bool:
        return holds(target, self.dtype) or casts.survives(casts.stored_array(self.value), target)

    def rounds_to(self, target: ir.DataType) -> bool:
        """Whether it is a scalar such as 0.1, which stays finite and not 0 as this float."""
        if self.scalar is None:
            return False
        with np.errstate(all="ignore"):
            new = self.scalar.astype(target.numpy())
            return math.isclose(float(new.item()), float(self.scalar.item()), rel_tol=1e-2)


@dataclass(frozen=True)
class Choice:
    """The type of the operands together, the type to compute in, and that of the result."""

    common: MaybeType
    working: MaybeType  # None if no Cast will do
    result: MaybeType = None  # None to leave it as it is computed

    @property
    def narrows(self) -> bool:
        return self.common == T.DOUBLE and self.working == T.FLOAT


def is_legal(group: Sequence[Operand], allowed: Collection[ir.DataType]) -> bool:
    return all(operand.dtype == group[0].dtype for operand in group) and group[0].dtype in allowed


def may_become(operand: Operand, target: ir.DataType) -> bool:
    """Whether a Cast to a declared type keeps the values, but for rounding and for huge ones."""
    if kind(target) == FLOATS:
        return target in casts.DIGITS and kind(operand.dtype) is not None
    return operand.fits(target) or (kind(operand.dtype) == INTEGERS and target in INDEX_TYPES)


def common_type(group: Sequence[Operand], saved: MaybeType) -> MaybeType:
    """Return the type that the operands have together. `saved` is that of their result."""
    dtypes = {operand.dtype for operand in group}
    if len(dtypes) == 1 or None in map(kind, dtypes):
        return min(dtypes) if len(dtypes) == 1 else None
    if saved in dtypes and saved and all(operand.fits(saved) for operand in group):
        return saved
    floats = [operand for operand in group if kind(operand.dtype) == FLOATS]
    if not floats:
        return next(
            (t for t in (*sorted(dtypes), *casts.WORKING[:3]) if _holds_all(t, dtypes)), None
        )
    tensors = {operand.dtype for operand in floats if operand.scalar is None}
    for target in (*(tensors or {operand.dtype for operand in floats}), T.FLOAT, T.DOUBLE):
        # As in the frameworks, any integer may become a float32.
        others = (o for o in group if kind(o.dtype) == FLOATS or target.bitwidth < 32)
        if all(holds(target, o.dtype) or o.rounds_to(target) for o in others):
            return target
    return None


def _holds_all(target: ir.DataType, dtypes: Collection[ir.DataType]) -> bool:
    return all(holds(target, dtype) for dtype in dtypes)


def choose(node: ir.Node, signature: Signature, group: Sequence[Operand]) -> Choice:
    """Return the types for the operands of one type variable."""
    parameter = signature.input(group[0].index)
    allowed, is_result = parameter.types, signature.output(0).variable == parameter.variable
    saved = saved_type(node.outputs[0]) if is_result and node.outputs else None
    if allowed == {T.BOOL}:
        return _as_truth(group)
    if allowed and allowed <= {*INDEX_TYPES} and not is_result:
        return _as_indices(group, next(t for t in INDEX_TYPES if t in allowed))
    is_fraction = node.op_type in DIVIDING and FLOATS in (kind(o.dtype) for o in group)
    common = common_type(group, None if is_fraction and saved and kind(saved) != FLOATS else saved)
    if common is None or common in allowed:
        return Choice(common, common, saved if _is_type_of_a_tensor(saved, group) else None)
    exact = casts.holders(common, allowed)
    if kind(common) == FLOATS:
        narrow = [T.FLOAT] if common == T.DOUBLE and T.FLOAT in allowed else []
        return Choice(common, next(iter(exact or narrow), None), common)
    if kind(common) is None:
        return Choice(common, None)
    nearest = next(iter(exact or {T.DOUBLE} & allowed), None)
    wraps = node.op_type in (SUMMING if saved == common else WRAPPING) and common != T.BOOL
    if wraps or _keeps_type(node, group[0].index, common):
        return Choice(common, nearest, common)
    return Choice(common, _with_room(node, common, allowed, is_result=is_result) or nearest)


def _with_room(
    node: ir.Node, whole: ir.DataType, allowed: Collection[ir.DataType], *, is_result: bool
) -> MaybeType:
    """Return a type for a sum that may outgrow `whole`, or for a fraction such as a mean."""
    order = [T.INT64, T.INT32] if node.op_type in SUMMING else []
    if is_result:
        order += [T.FLOAT, T.DOUBLE]
    return next((t for t in order if t in allowed and (holds(t, whole) or kind(t) == FLOATS)), None)


def _is_type_of_a_tensor(dtype: MaybeType, group: Sequence[Operand]) -> bool:
    """A scalar alone does not end a stretch that is computed in a wider type on purpose."""
    return dtype in casts.DIGITS and any(o.scalar is None and o.dtype == dtype for o in group)


def _keeps_type(node: ir.Node, index: int, dtype: ir.DataType) -> bool:
    """Whether the operator gives this type for it. A later opset may say so, by allowing it."""
    later = history(node.domain, node.op_type)
    is_allowed = bool(later and later[-1].inputs) and dtype in later[-1].input(index).types
    return is_allowed or node.op_type in casts.SELECTING


def _as_truth(group: Sequence[Operand]) -> Choice:
    """Any number but 0 is true."""
    is_number = all(kind(operand.dtype) is not None for operand in group)
    return Choice(None, T.BOOL if is_number else None)


def _as_indices(group: Sequence[Operand], target: ir.DataType) -> Choice:
    """An index, a size or a count. A constant that is no whole number was never one."""

    def is_usable(operand: Operand) -> bool:
        if casts.stored_array(operand.value) is not None:
            return operand.fits(target)
        return kind(operand.dtype) in (INTEGERS, FLOATS) and operand.dtype != T.UINT64

    # A bool may be a mask that picks elements, and not the indices 0 and 1.
    is_mask = BOOLS in (kind(operand.dtype) for operand in group)
    return Choice(None, target if all(map(is_usable, group)) and not is_mask else None)
