"""Scalars that hold a traced size.

Div(ReduceSum(x[N,12], 1), 12.0)  ->  Div(ReduceSum(x, 1), Cast(seq))

A number can equal a size by chance, so each match rests on evidence: see `scalars`.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

from onnxfix._findings import Choices
from onnxfix._passes.base import Context, Pass
from onnxfix._passes.scalars import grids, loose, marks, steps
from onnxfix._passes.scalars.forms import Match, is_uniform
from onnxfix._results import listed
from onnxfix._rewrite.edits import Rewrite
from onnxfix._shapes.analysis import ShapeAnalysis

CODE, FIXED = "size-in-scalar", "fixed"


def plan(context: Context) -> Rewrite:
    rewrite, analysis, seen = Rewrite(), context.analysis, set()
    # The strongest evidence comes first.
    strong = (grids.find(analysis), marks.find(analysis, rewrite.edits), steps.find(analysis))
    for match in itertools.chain(*strong, loose.find(analysis)):
        if (match.node, match.index) not in seen:
            seen.add((match.node, match.index))
            if (open_ := _left_open(analysis, match)) is not None:
                _decide(context.choices, rewrite, open_)
                analysis.explained.add((match.node, match.index))
    return rewrite


def _left_open(analysis: ShapeAnalysis, match: Match) -> Match | None:
    """The match with the readings that other exports allow, or None if they allow none."""
    samples = analysis.others.constants(match.node, match.index)
    readings = [
        reading
        for reading in match.readings
        if all(
            form is None or form.gives(number, at)
            for at, array in samples
            for form, number in zip(reading, array.flat, strict=False)
        )
    ]
    if analysis.others.moved(match.node, match.index):
        # With several readings or none, a formula is fitted like any other.
        return replace(match, readings=readings, certain=True) if len(readings) == 1 else None
    return replace(match, readings=readings) if readings else None


def _decide(choices: Choices, rewrite: Rewrite, match: Match) -> None:
    node, array = match.node, match.array
    readings = {match.name(reading): reading for reading in match.readings}
    forms = {name: [form for form in reading if form] for name, reading in readings.items()}
    sure = [name for name in readings if all(form.sure for form in forms[name])]
    number = float(array.flat[0])
    shown = f"{number:g}" if is_uniform(array) else listed(f"{n:g}" for n in array.flat)
    symbols = (s for f in itertools.chain(*forms.values()) for s in (f.top * f.bottom).symbols)
    may_stay = match.common and not match.needs_answer
    choice = (
        next(iter(readings))
        if match.certain
        else choices.ask(
            CODE,
            node,
            f"the scalar {shown} equals {' and '.join(readings)} at the traced size",
            [FIXED, *readings] if match.common else [*readings, FIXED],
            default=sure[0] if len(sure) == 1 else None,
            topic=f"input{match.index}" if match.common and len(node.inputs) > 2 else "",
            suspects=dict.fromkeys(symbol.name for symbol in symbols) if may_stay else None,
        )
    )
    if choice != FIXED:
        rewrite.edit(node).operands[match.index] = match.expr(readings[choice])
        before = number if is_uniform(array) else shown
        rewrite.found(CODE, node, "a scalar holds the traced size", before, choice)


PASS = Pass(CODE, plan)
