"""A length that was traced at 1, where a causal mask, a division or a kernel leave no sign."""

from __future__ import annotations

from onnxfix._passes.base import Context, Pass
from onnxfix._rewrite.edits import Rewrite
from onnxfix._shapes.analysis import How
from onnxfix._sizes.algebra import Size


def plan(context: Context) -> Rewrite:
    analysis, choices = context.analysis, context.choices
    symbols = (
        s for shape in analysis.reading.inputs.values() for d in shape or () for s in d.size.symbols
    )
    for symbol in dict.fromkeys(symbols):
        if symbol.traced != 1 or not symbol.recorded or Size.of(symbol) == analysis.reading.batch:
            continue
        if analysis.others.tell(Size.of(symbol)):
            continue  # their answers will show what vanished
        message = (
            f"{symbol.name} was 1 at export, so a mask or a mean over it may have left no node"
        )
        for across in analysis.across:
            size = analysis.solver.size(across.dim.size)
            if symbol in size.atoms and (across.how is How.DOT or size.traced == 1):
                choices.ask(
                    "traced-at-one", across.node, message, ["as-written"], along=[Size.of(symbol)]
                )
                break
    return Rewrite()


PASS = Pass("traced-at-one", plan)
