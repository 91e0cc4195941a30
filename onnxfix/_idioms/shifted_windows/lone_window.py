"""Attention in windows, of which the file shows less than the source does.

Sources pad a map to whole windows, and treat a map of a single window in their own ways. Where
the traced size needed neither, nothing of it is in the file. So the first gets a guard, and the
second is a question.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import onnx_ir as ir

from onnxfix._idioms.shifted_windows.shifts import shifts
from onnxfix._passes.base import Context, Pass
from onnxfix._rewrite.edits import Guard, Rewrite
from onnxfix._shapes.analysis import ShapeAnalysis
from onnxfix._shapes.ops.pieces import Cuts
from onnxfix._sizes.algebra import Size, Symbol

CODE = "lone-window"


def plan(context: Context) -> Rewrite:
    analysis = context.analysis
    attended = dict(_self_attention(analysis)) if analysis.facts(Cuts) else {}
    windowed = dict(_windowed(analysis, {size.number for size in attended.values()}))
    for node, size in attended.items():
        if size.symbols and size.traced in windowed.values() and not analysis.others.tell(size):
            message = f"attention spans {size}, which at export was one window of {size.traced}"
            context.choices.ask(CODE, node, message, ["as-written"], along=[size])
    shifted = list(shifts(analysis)) if windowed else []
    wholes = []
    for node in windowed:
        for cut in analysis.facts(Cuts)[node].cuts:
            wholes.append(whole := analysis.solver.size(cut.whole.size))
            is_shifted = any(shift.size.traced == whole.traced for shift in shifted)
            if cut.pieces[0].traced == 1 and shifted and not is_shifted:
                message = f"{whole} was one window at export, which many sources do not shift"
                topic = whole.symbols[0].name if whole.symbols else ""
                context.choices.ask(CODE, node, message, ["as-written"], topic=topic, along=[whole])
    return Rewrite(guards=list(_whole_strides(analysis, wholes)))


def _self_attention(analysis: ShapeAnalysis) -> Iterator[tuple[ir.Node, Size]]:
    for node in (node for node in analysis.nodes if node.op_type == "Softmax"):
        shape = analysis.sizes(node.outputs[0]) or ()
        if len(shape) > 2 and shape[-1] == shape[-2]:
            yield node, shape[-1]


def _windowed(analysis: ShapeAnalysis, attended: set[int | None]) -> Iterator[tuple[ir.Node, int]]:
    """The Reshapes that cut a map into windows which attention spans, with the cells of one."""
    for node, fact in analysis.facts(Cuts).items():
        sizes = [analysis.solver.size(piece.size) for cut in fact.cuts for piece in cut.pieces]
        cells = math.prod(size.number or 1 for size in sizes)
        if len(fact.cuts) > 1 and cells > 1 and cells in attended and any(s.symbols for s in sizes):
            yield node, cells


def _whole_strides(analysis: ShapeAnalysis, sizes: list[Size]) -> Iterator[Guard]:
    """The strides before a window drop a remainder here, where the source may pad it."""
    strides: dict[Symbol, int] = {}
    for size in (size for size in sizes if len(size.symbols) == 1):
        (symbol,) = size.symbols
        stride, rest = divmod(symbol.traced, size.traced)
        drops = size.evaluate({symbol: symbol.traced + 1}) == size.traced
        shown = any(at[symbol] % max(stride, 1) for at, _ in analysis.others.exports)
        if stride > 1 and drops and not (rest or shown):
            strides[symbol] = max(stride, strides.get(symbol, 1))
    for symbol, stride in strides.items():
        yield Guard(Size.of(symbol) % stride, Size.of(0), True, f"{symbol.name} % {stride} == 0")


PASS = Pass(CODE, plan)
