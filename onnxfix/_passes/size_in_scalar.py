"""Scalars that hold a traced size.

Div(ReduceSum(x[N,12], 1), 12.0)  ->  Div(ReduceSum(x, 1), Cast(seq))

A number can equal a size by chance, so each match rests on evidence: see `scalars`.
"""

from __future__ import annotations

import itertools

from onnxfix._findings import Choices
from onnxfix._passes.base import Context, Pass
from onnxfix._passes.scalars import grids, loose, marks
from onnxfix._passes.scalars.forms import Match, is_uniform
from onnxfix._results import listed
from onnxfix._rewrite.edits import Rewrite

CODE, FIXED = "size-in-scalar", "fixed"


def plan(context: Context) -> Rewrite:
    rewrite, analysis, seen = Rewrite(), context.analysis, set()
    # The strongest evidence comes first.
    found = (grids.find(analysis), marks.find(analysis, rewrite.edits), loose.find(analysis))
    for match in itertools.chain(*found):
        if (match.node, match.index) not in seen:
            seen.add((match.node, match.index))
            _decide(context.choices, rewrite, match)
    return rewrite


def _decide(choices: Choices, rewrite: Rewrite, match: Match) -> None:
    node, array = match.node, match.array
    readings = {match.name(reading): reading for reading in match.readings}
    forms = {name: [form for form in reading if form] for name, reading in readings.items()}
    sure = [name for name in readings if all(form.sure for form in forms[name])]
    number = float(array.flat[0])
    shown = f"{number:g}" if is_uniform(array) else listed(f"{n:g}" for n in array.flat)
    symbols = (s for f in itertools.chain(*forms.values()) for s in (f.top * f.bottom).symbols)
    choice = choices.ask(
        CODE,
        node,
        f"the scalar {shown} equals {' and '.join(readings)} at the traced size",
        [FIXED, *readings] if match.common else [*readings, FIXED],
        default=sure[0] if len(sure) == 1 else None,
        topic=f"input{match.index}" if match.common and len(node.inputs) > 2 else "",
        suspects=dict.fromkeys(symbol.name for symbol in symbols) if match.common else None,
    )
    if choice != FIXED:
        rewrite.edit(node).operands[match.index] = match.expr(readings[choice])
        before = number if is_uniform(array) else shown
        rewrite.found(CODE, node, "a scalar holds the traced size", before, choice)


PASS = Pass(CODE, plan)
