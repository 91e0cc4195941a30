"""A form that gives NaN or infinity where a twin of it is finite.

Mul(1 - mask, -inf)           ->  Mul(1 - mask, -65504)
Div(x, Clip(norm, min=0.0))   ->  Div(x, Clip(norm, min=6e-8)), where float16 lost the epsilon

The formulas of several nodes are in `twins`. A plain `x / norm(x)` has no twin: its source is NaN
at zero too.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfix._families import VIEWS
from onnxfix._graphs import key
from onnxfix._passes.base import Context, Pass
from onnxfix._passes.numeric.twins import TWINS
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.emit import FIRST_OPSET
from onnxfix._rewrite.expr import Expr, const
from onnxfix._shapes.analysis import Origin

CODE = "unstable-form"
FLOORS = {"Add": (0, 1), "Max": (0, 1), "Clip": (1,)}  # the operands that may hold an epsilon
PASSING = (*VIEWS, "Expand", "Tile", "Cast", "Identity")  # from an epsilon to a division
# The least float16, and the least whose reciprocal is one too.
LEAST, INVERTIBLE = 2.0**-24, 2.0**-15


@dataclass(frozen=True)
class _Site:
    """A node that may be unstable, and the one whose result would show it."""

    node: ir.Node
    shows: ir.Node
    form: str
    twin: str
    write: Callable[[Rewrite], None]


def plan(context: Context) -> Rewrite:
    """All sites of a form are rewritten once one shows it, since its NaN hides those behind it."""
    rewrite = Rewrite()
    sites = [*_formulas(context), *_infinite_masks(context), *_lost_epsilons(context)]
    shown = context.overflowing([key(site.shows) for site in sites]) if sites else set()
    forms = {site.form for site in sites if key(site.shows) in shown}
    for site in (site for site in sites if site.form in forms):
        site.write(rewrite)
        rewrite.opset = FIRST_OPSET["Where"]
        rewrite.found(CODE, site.node, "this form gives NaN or infinity", site.form, site.twin)
    return rewrite


def _formulas(context: Context) -> Iterator[_Site]:
    for twin in TWINS:
        for node in context.nodes(twin.ROOT):
            matched = twin.bindings(context.model, node)
            if matched is not None and twin.is_meant(**matched):
                write = functools.partial(Rewrite.use, rule=twin, node=node, decision=None)
                yield _Site(node, node, twin.FORM, twin.TWIN, write)


def _constant(context: Context, node: ir.Node, index: int) -> np.ndarray | None:
    """Return an operand that is a constant of one element."""
    if index >= len(node.inputs) or node.inputs[index] is None:
        return None
    tensor = context.analysis.operand(node, index)
    is_single = (
        tensor.origin is Origin.CONSTANT and tensor.value is not None and tensor.value.size == 1
    )
    return tensor.value if is_single else None


def _setting(node: ir.Node, index: int, expr: Expr) -> Callable[[Rewrite], None]:
    return lambda rewrite: rewrite.edit(node).operands.update({index: expr})


def _infinite_masks(context: Context) -> Iterator[_Site]:
    for node in context.nodes("Mul"):
        for index in (0, 1):
            factor = _constant(context, node, index)
            if factor is not None and factor.dtype.kind == "f" and np.isinf(factor).all():
                largest = np.nan_to_num(factor)
                write = _setting(node, index, const(largest))
                yield _Site(
                    node, node, f"mask * {factor.item()}", f"mask * {largest.item():g}", write
                )


def _lost_epsilons(context: Context) -> Iterator[_Site]:
    for node in context.nodes(*FLOORS):
        for index in FLOORS[node.op_type]:
            zero = _constant(context, node, index)
            if zero is None or zero.any() or not _is_stored_in_half(node.inputs[index]):
                continue
            for division, power in itertools.islice(_divisions(context, node.outputs[0]), 1):
                epsilon = max(
                    (LEAST if division.op_type == "Div" else INVERTIBLE) ** (1 / power), LEAST
                )
                write = _setting(node, index, const(np.full_like(zero, epsilon)))
                yield _Site(node, division, "an epsilon of 0 in float16", f"{epsilon:.1g}", write)


def _is_stored_in_half(value: ir.Value | None) -> bool:
    """Whether the constant is a float16, or was one before a Cast."""
    while value is not None:
        tensor, node = ir.convenience.get_const_tensor(value), value.producer()
        if tensor is not None or node is None:
            return tensor is not None and tensor.dtype == ir.DataType.FLOAT16
        if node.attributes.get_int("to") == ir.DataType.FLOAT16:
            return True
        value = next(iter(node.inputs), None)
    return False


def _divisions(context: Context, value: ir.Value) -> Iterator[tuple[ir.Node, float]]:
    """Yield each node that divides by `value`, and the power that it is raised to on the way.

    A product, as of two norms, counts as a square.
    """
    pending = [(value, 1.0)]
    for divisor, power in pending:
        for user, index in divisor.uses():
            stated = _constant(context, user, 1) if user.op_type == "Pow" and not index else None
            exponent = (
                {"Sqrt": 0.5, "Mul": 2}.get(user.op_type, 1) if stated is None else stated.item()
            )
            if (user.op_type, index) in (("Div", 1), ("Reciprocal", 0)) or exponent < 0:
                yield user, power * abs(exponent)
            elif 0 < power * exponent <= 2 and (exponent != 1 or user.op_type in PASSING):
                pending.append((user.outputs[0], power * exponent))


PASS = Pass(CODE, plan, repeats=True)
