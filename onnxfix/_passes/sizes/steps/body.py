"""Prove that one body gives a series of values, step after step.

Where the first value of a series is unlike the others, the series is a state: it starts as that
value, and each step computes what the next one needs. So a first step whose zero state was folded
away needs no case of its own.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import onnx_ir as ir

from onnxfix._passes.sizes.steps.matching import Series, Steps
from onnxfix._passes.sizes.steps.picks import Pick
from onnxfix._rewrite.expr import Expr, Ref

Key = tuple[ir.Value, ...]  # the first two values of a series


@dataclass(frozen=True)
class Outer:
    """The same value in every step."""

    value: ir.Value


@dataclass(frozen=True)
class Read:
    """The step's own position of a tensor, or the next step's."""

    pick: Pick
    ahead: int
    source: Expr  # that of the pick, or something computed from it for all positions at once


@dataclass(frozen=True)
class Computed:
    """The result of a node like that of `sample`."""

    sample: ir.Value
    operands: tuple[Key | None, ...]


@dataclass(frozen=True)
class State:
    """`start` in the first step, and then what `following` was in the step before."""

    start: ir.Value
    following: Key


Term = Outer | Read | Computed | State


def key_of(series: Series) -> Key:
    return series[:2]


def derive(steps: Steps, results: Iterable[Series]) -> dict[Key, Term] | None:
    """A term for each series that the results need, or None if the steps differ."""
    terms: dict[Key, Term] = {}
    proved: dict[Key, Series] = {}
    pending = list(results)
    while pending:
        series = pending.pop()
        known = proved.get(key := key_of(series), ())
        if len(series) < 2 or series[: len(known)] != known[: len(series)]:
            return None
        if len(series) <= len(known):
            continue
        proved[key] = series
        term, needs = _term(steps, series, carried=key_of(series[1:]) in proved)
        # A pattern that starts later than in the second step may start at a share of the length.
        if len(series) < steps.count - 1 and not isinstance(term, State):
            return None
        terms[key] = term
        pending += needs
    return terms


def _term(steps: Steps, series: Series, carried: bool) -> tuple[Term, list[Series]]:
    """`carried` says that the body already computes each value of the series a step earlier."""
    first, last, graph = series[0], series[-1], steps.graph
    if len(set(series)) == 1:
        return Outer(first), []
    if all(value in steps.picks for value in series):
        tensors = {steps.picks[value].tensor for value in series}
        ahead = {steps.step(value) - k for k, value in enumerate(series)}
        if len(tensors) == len(ahead) == 1:
            pick = steps.picks[first]
            return Read(pick, ahead.pop(), Ref(pick.source)), []
    nodes = [node for value in series if (node := value.producer()) and value not in steps.picks]
    alike = {(graph.form(value), steps.shapes.get(value.name)) for value in series}
    if carried or len(alike) > 1 or len(nodes) < len(series):
        return State(first, key_of(series[1:])), [series[1:]]
    columns = [tuple(filter(None, c)) for c in zip(*map(graph.operands, nodes), strict=True)]
    operands = tuple(key_of(column) if column else None for column in columns)
    return Computed(last, operands), [column for column in columns if column]


def has_state(terms: dict[Key, Term]) -> bool:
    return any(isinstance(term, State) for term in terms.values())
