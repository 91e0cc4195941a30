"""With a cache, the new tokens' position may be folded into a constant at the traced length.

Mul(q, cos(11 * rates)), with 11 tokens in the cache  ->  Mul(q, Cos(past * rates))
"""

from __future__ import annotations

import cmath
import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxfix._passes.base import Context, Pass
from onnxfix._passes.sizes.formulas import sinusoids
from onnxfix._passes.sizes.formulas.constant import Constant, without_copies
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.expr import Expr, call, sizes
from onnxfix._shapes.analysis import ShapeAnalysis
from onnxfix._shapes.indices import caches
from onnxfix._sizes.algebra import Size

CODE = "folded-position"
USERS = {"Add": (0, 1), "Mul": (0, 1), "RotaryEmbedding": (1, 2)}  # with the operands that may be


def plan(context: Context) -> Rewrite:
    """Where the number of new tokens is free too, the rows must grow: see `folded_constant`."""
    rewrite, analysis, choices = Rewrite(), context.analysis, context.choices
    for past, new in (cache for cache in caches(analysis) if cache[1].number is not None):
        for node, index, table in _tables(analysis):
            if analysis.others.have(node, index) and analysis.others.tell(past):
                continue
            constant = Constant(
                analysis, choices, node, index, table, analysis.used_shape(node, index) or ()
            )
            chosen = choices.answer(CODE, node)
            if not chosen and (expr := _rebuilt(constant, past, new)) is not None:
                rewrite.edit(node).operands[index] = expr
                message = "sines and cosines of the position, folded at the traced length"
                rewrite.found(CODE, node, message, past.traced, past)
            elif _may_hold_position(constant, past):
                message = f"a constant may encode the position, which was {past}={past.traced}"
                choices.ask(CODE, node, message, ["unrelated"], along=[past])
    return rewrite


def _tables(analysis: ShapeAnalysis) -> Iterator[tuple[ir.Node, int, np.ndarray]]:
    for node in analysis.nodes:
        if node.op_type == "RotaryEmbedding" and any(node.inputs[3:]):
            continue  # it has whole tables, and positions to read them at
        for index in USERS.get(node.op_type, ()):
            stored = analysis.operand(node, index).stored
            if stored is not None and stored.dtype.is_floating_point() and stored.size:
                yield node, index, np.asarray(stored.numpy())


def _rebuilt(constant: Constant, past: Size, new: Size) -> Expr | None:
    table = constant.array
    rows = np.atleast_2d(without_copies(table))
    if new.traced not in rows.shape[:-1]:
        return None
    expr = sinusoids.rows(rows, constant.twins(rows), past, new, rows.shape.index(new.traced))
    shape = [dim.size for dim in constant.dims]
    if expr is not None and table.ndim == 1:
        return call("Reshape", expr, sizes(shape))
    return expr if expr is None or shape == list(rows.shape) else call("Expand", expr, sizes(shape))


def _may_hold_position(constant: Constant, past: Size) -> bool:
    table = constant.array
    if table.ndim < 2:
        return False
    node, rows = constant.node, without_copies(table)
    twins = list(constant.twins(rows))
    if sinusoids.has_partner(rows, twins):
        return True
    turn = cmath.exp(1j * past.traced)  # of the fastest wave, whatever it is scaled by
    for twin in twins:
        a, b = float(rows.flat[0]), float(twin.flat[0])
        if any(z and abs(z / abs(z) - turn) < 1e-3 for z in (complex(a, b), complex(b, a))):
            return True
    other = node.inputs[0 if constant.index else 1]
    source = None if other is None else other.producer()
    learned = node.op_type == "Add" and source is not None and source.op_type == "Gather"
    first = float(table.flat[0])
    return learned or any(abs(first - f(past.traced)) < 1e-3 for f in (math.cos, math.sin))


PASS = Pass(CODE, plan)
