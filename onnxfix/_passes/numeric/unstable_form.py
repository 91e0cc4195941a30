"""A form that gives NaN or infinity where a twin of it is finite.

Mul(1 - mask, -inf)           ->  Mul(1 - mask, -65504)
Div(x, Clip(norm, min=0.0))   ->  Div(x, Clip(norm, min=6e-8)), where float16 lost the epsilon

The formulas of several nodes are in `twins`. A plain `x / norm(x)` has no twin: its source is NaN
at zero too.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfix._families import VIEWS
from onnxfix._graphs import key
from onnxfix._passes.base import Context, Pass
from onnxfix._passes.numeric.twins import TWINS
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.expr import Expr, const
from onnxfix._shapes.analysis import Origin

CODE = "unstable-form"
FLOORS = {"Add": (0, 1), "Max": (0, 1), "Clip": (1,)}  # the operands that may hold an epsilon
PASSING = (*VIEWS, "Expand", "Tile", "Cast", "Identity", "Sqrt")  # from an epsilon to a division
# The least float16, and the least whose reciprocal is one too.
EPSILON, INVERTIBLE = 2.0**-24, 2.0**-15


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
            if zero is None or zero.dtype != np.float16 or zero.any():
                continue
            for division, is_rooted in _divisions(context, node.outputs[0]):
                epsilon = EPSILON if is_rooted or division.op_type == "Div" else INVERTIBLE
                write = _setting(node, index, const(np.full_like(zero, epsilon)))
                yield _Site(node, division, "an epsilon of 0 in float16", f"{epsilon:.1g}", write)
                break


def _divisions(context: Context, value: ir.Value) -> Iterator[tuple[ir.Node, bool]]:
    """Yield each node that divides by `value`, and whether a square root is taken first."""
    pending = [(value, False)]
    for divisor, is_rooted in pending:
        for user, index in divisor.uses():
            power = _constant(context, user, 1) if user.op_type == "Pow" and not index else None
            if (user.op_type, index) in (("Div", 1), ("Reciprocal", 0)):
                yield user, is_rooted
            elif power is not None and power.item() < 0:
                yield user, is_rooted or power.item() >= -0.5
            elif (user.op_type in PASSING and not index) or (
                power is not None and power.item() == 0.5
            ):
                pending.append((user.outputs[0], is_rooted or user.op_type in ("Sqrt", "Pow")))


PASS = Pass(CODE, plan, repeats=True)
