"""Settle maybe-baked sizes by what they are in other exports, before any default is taken."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnxfix._results import listed
from onnxfix._shapes.analysis import ShapeAnalysis
from onnxfix._shapes.guesses import LIMIT, other_roundings
from onnxfix._sizes.algebra import Kind, Pair, Size, Symbol
from onnxfix._sizes.dims import Dim
from onnxfix._sizes.fitting import USUAL_DIVISORS, Clues, Series, differing, formulas
from onnxfix._sizes.limits import holds, sizes_to_try
from onnxfix._sizes.solver import Condition

CODE = "ambiguous-formula"


@dataclass(frozen=True)
class Observation:
    """`size`, at `node`, has these values in the exports. It cuts or pads the axis `near`."""

    node: ir.Node
    size: Size
    series: Series
    near: Size | None = None


@dataclass(frozen=True)
class Shown:
    """The fact that the exports show what a node does only where these conditions hold."""

    conditions: list[Condition]


def limit(analysis: ShapeAnalysis, condition: Condition) -> None:
    analysis.facts(Shown).setdefault(condition.node, Shown([])).conditions.append(condition)


def limits(analysis: ShapeAnalysis) -> list[Condition]:
    """The conditions that were given to `limit`, with their sizes settled."""
    size = analysis.solver.size
    conditions = (c for fact in analysis.facts(Shown).values() for c in fact.conditions)
    return [replace(c, left=size(c.left), right=size(c.right)) for c in conditions]


def settle(analysis: ShapeAnalysis, observations: Sequence[Observation]) -> None:
    """Solve maybe-baked sizes from their values in the other exports.

    Those that are equal in all exports are fixed first, since unification then gives many of the
    rest. Formulas are fitted to the remainder. An observation is usable only once it has a single
    unknown left, so both steps are repeated.
    """
    for moving in (False, False, True, False, True):
        for observation in observations:
            found = _isolated(analysis, observation)
            if found is None or found[2].moves != moving:
                continue
            symbol, size, series = found
            if moving:
                _fit(analysis, observation, symbol, size, series)
            elif not _may_follow_a_still_size(analysis, symbol, series):
                analysis.solver.unify(Dim.of(symbol), Dim.of(symbol.traced), observation.node)


def _isolated(
    analysis: ShapeAnalysis, observation: Observation
) -> tuple[Symbol, Size, Series] | None:
    """Return the one unknown of an observation, and a size of it alone, with that size's values."""
    size, series = analysis.solver.size(observation.size), observation.series
    unknowns = [symbol for symbol in size.symbols if symbol.kind is not Kind.FREE]
    if len(unknowns) != 1 or unknowns[0].kind is not Kind.MAYBE_BAKED:
        return None
    if (line := size.linear_in(symbol := unknowns[0])) is None:
        return None
    if size.symbols == (symbol,):
        return symbol, size, series
    slopes, rests = (np.array(series.of(part).values) for part in line)
    if not slopes.all() or ((series.values - rests) % slopes).any():
        return None
    values = tuple(map(int, (series.values - rests) // slopes))
    return symbol, Size.of(symbol), Series(series.points, values)


def _may_follow_a_still_size(analysis: ShapeAnalysis, symbol: Symbol, series: Series) -> bool:
    """Whether the number may belong to a size that is the same in every export."""
    gaps = (gap for gap in analysis.solver.pending(symbol) if gap.has(Kind.FREE))
    return any(not series.of(size).moves for size in (*analysis.candidates(symbol.traced), *gaps))


def _fit(
    analysis: ShapeAnalysis, observation: Observation, symbol: Symbol, size: Size, series: Series
) -> None:
    solver = analysis.solver
    near = None if observation.near is None else solver.size(observation.near)
    near = near if near and all(s.kind is Kind.FREE for s in near.symbols) else None
    block = math.gcd(*(coefficient for _, coefficient in size.terms))
    steps = [block] if block > 1 else _strides(analysis, symbol)
    # A size that was only just settled is not among those that the walk has seen.
    beside = (s for value in observation.node.inputs for s in analysis.sizes(value) or ())
    settled = [s for s in beside if s.symbols and all(x.kind is Kind.FREE for x in s.symbols)]
    clues = Clues(near, [*analysis.sizes_seen(), *settled], steps, block)
    formula = choose(analysis, observation.node, series, clues)
    analysis.see(Dim(formula))
    solver.unify(Dim(size), solver.structured(Dim(formula)), observation.node)
    limit(analysis, Condition(size, formula, True, observation.node))  # it may not divide evenly


def _strides(analysis: ShapeAnalysis, symbol: Symbol) -> list[int]:
    """The numbers that an unknown is divided by further on."""
    sizes = {dim.size for tensor in analysis.tensors.values() for dim in tensor.shape or ()}
    atoms = {atom for s in sizes for atom in analysis.solver.size(s).atoms}
    floors = (a for a in atoms if isinstance(a, Pair) and a.is_floor and symbol in a.left.atoms)
    return sorted({floor.right.number for floor in floors if floor.right.number})


def choose(analysis: ShapeAnalysis, node: ir.Node, series: Series, clues: Clues) -> Size:
    """The formula for a number that moved. If there is none, the question is left unanswered."""
    choices, traced = analysis.reading.choices, series.values[0]
    assert choices is not None
    found, confirmed = formulas(series, clues)
    found = differing(found, analysis.solver.conditions()) if len(found) > 1 else found
    if len(found) == 1 and confirmed:
        choices.keep_alternatives(
            CODE, node, found[0], _other_formulas(found[0], series, clues.near)
        )
        return found[0]
    options = {str(formula): formula for formula in found[:4]}
    agreements = [Condition(found[0], other, True, node) for other in found[1:]]
    recurs = confirmed and bool(agreements) and all(_recurs(condition) for condition in agreements)
    fits = " and ".join(options) or "no known formula"
    message = f"a size here is {listed(series.values)} in the exports, which fits {fits}"
    if agreements:
        message += f"; an export at {_parting_size(agreements[0])} would tell"
    elif found:
        message += "; a further export would confirm that"
    if not found:
        choices.refuse(CODE, node, message, "give that axis a fixed size in --shape")
        return Size.of(traced)
    default, topic = LIMIT if recurs else None, str(traced)
    options = {LIMIT: found[0], **options} if recurs else options
    choice = choices.ask(CODE, node, message, options, default=default, topic=topic)
    choices.mark_as_fitted(node, topic)
    if choice == LIMIT:
        for agreement in agreements:
            limit(analysis, agreement)
    return options[choice]


def _other_formulas(formula: Size, series: Series, near: Size | None) -> list[Size]:
    """Return the roundings that fit as well: at odd lengths only, `seq - 1` may be `seq//2*2`."""
    found = list(other_roundings(formula))
    if near is not None and (formula - near).number:
        found += [(near + up) // k * k for k in USUAL_DIVISORS for up in (0, k - 1)]
    return [size for size in found if series.is_given_by(size)]


def _recurs(condition: Condition) -> bool:
    """Whether it holds at evenly spaced sizes, so that it can be stated as a limit."""
    for symbol in condition.gap.symbols:
        grid = np.arange(symbol.traced, symbol.traced + 1024)
        found = grid[holds([condition], {symbol: grid})]
        if len(found) < 8 or found[-1] < grid[-256] or np.ptp(np.diff(found)):
            return False
    return True


def _parting_size(condition: Condition) -> str:
    for symbol in condition.gap.symbols:
        grid = sizes_to_try(symbol)
        if len(failing := grid[~holds([condition], {symbol: grid})]):
            return f"{symbol.name}={failing[np.abs(failing - symbol.traced - 0.5).argmin()]}"
    return "other sizes"
