"""Scalars that hold a traced size.

Div(ReduceSum(x[N,12], 1), 12.0)  ->  Div(ReduceSum(x, 1), Cast(seq))

A number can equal a size by chance, so each match rests on evidence: see `scalars`.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

from onnxfix._passes.base import Context, Pass
from onnxfix._passes.sizes.baked_size import shaped_like
from onnxfix._passes.sizes.scalars import arithmetic, grids, loose, marks, steps
from onnxfix._passes.sizes.scalars.forms import Match, is_uniform
from onnxfix._results import listed
from onnxfix._rewrite.edits import Rewrite
from onnxfix._shapes.analysis import ShapeAnalysis
from onnxfix._shapes.facts import TripCount
from onnxfix._shapes.guesses import FIXED, Choices, other_roundings
from onnxfix._shapes.site import Site
from onnxfix._sizes.algebra import Size

CODE, LENGTH = "size-in-scalar", "length"


def recognise(op: Site) -> bool:
    """Follow a size that was folded into a computation on shapes."""
    if (whole := arithmetic.whole_axis(op)) is None:
        return arithmetic.add_to_a_count(op)
    if not arithmetic.is_shown(op, whole.size):
        message = f"{op.node.op_type} computes a shape from {whole.traced}, the length of an axis"
        options = {LENGTH: whole.size, FIXED: Size.of(whole.traced)}
        if op.choices.ask(CODE, op.node, message, options, default=LENGTH) == FIXED:
            return False
    arithmetic.compute_with(op, whole)
    return True


def plan(context: Context) -> Rewrite:
    rewrite, analysis = Rewrite(), context.analysis
    for node, fact in analysis.facts(arithmetic.FoldedSize).items():
        if (size := analysis.solver.size(fact.size)).number is None:
            stored = analysis.operand(node, fact.index).value
            rewrite.edit(node).operands[fact.index] = shaped_like(size, stored)
            rewrite.explained.add((node, fact.index))
            rewrite.found(CODE, node, "a scalar holds the traced size", size.traced, size)
    loops = analysis.facts(TripCount).values()
    growing = (loop for loop in loops if analysis.solver.size(loop.trips.size).number is None)
    seen = {bound for loop in growing for bound in loop.bounds}  # an earlier pass rewrites those
    seen |= rewrite.explained
    # The strongest evidence comes first.
    ramps = {node: own for earlier in context.earlier for node, own in earlier.ramps.items()}
    strong = grids.find(analysis), marks.find(analysis, ramps, rewrite.edits), steps.find(analysis)
    for match in itertools.chain(*strong, loose.find(analysis)):
        if (match.node, match.index) not in seen:
            seen.add((match.node, match.index))
            if (open_ := _left_open(analysis, match)) is not None:
                _decide(context.choices, rewrite, open_)
                rewrite.explained.add((match.node, match.index))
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
    number = float(array.flat[0])
    shown = f"{number:g}" if is_uniform(array) else listed(f"{n:g}" for n in array.flat)
    choice = next(iter(readings)) if match.certain else _ask(choices, match, shown)
    if choice != FIXED:
        rewrite.edit(node).operands[match.index] = match.expr(readings[choice])
        before = number if is_uniform(array) else shown
        rewrite.found(CODE, node, "a scalar holds the traced size", before, choice)


def _ask(choices: Choices, match: Match, shown: str) -> str:
    forms = {match.name(reading): list(filter(None, reading)) for reading in match.readings}
    sure = [name for name, own in forms.items() if all(form.sure for form in own)]
    sizes = {name: [form.top * form.bottom for form in own] for name, own in forms.items()}
    topic = f"input{match.index}" if match.common and len(match.node.inputs) > 2 else ""
    names = [FIXED, *forms] if match.common else [*forms, FIXED]
    # Each reading is given by how far its size has moved from the traced one.
    moves = {FIXED: Size.of(0)} | {n: own[0] - own[0].traced for n, own in sizes.items()}
    is_single = all(len(own) == 1 for own in sizes.values())
    choice = choices.ask(
        CODE,
        match.node,
        f"the scalar {shown} equals {' and '.join(forms)} at the traced size",
        {name: moves[name] for name in names} if is_single else names,
        default=sure[0] if len(sure) == 1 else None,
        topic=topic,
        along=itertools.chain(*sizes.values()),
        is_suspect=match.common and not match.needs_answer,
    )
    choices.add_readings(match.node, topic, other_roundings(moves[choice]) if is_single else ())
    return choice


PASS = Pass(CODE, plan, recognise=recognise)
