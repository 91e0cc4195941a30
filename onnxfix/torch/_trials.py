"""Inputs for the module and its answers: on the examples, and far from them.

The engine checks sizes close to the traced ones. Python code can also branch on a size, so these
go to the ends of each range, to other values of each int argument, and across each assumption of
torch.export. An assumption that no trial can clear becomes a guard.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxfix._errors import InputError
from onnxfix._graphs import dims_of
from onnxfix._results import Finding
from onnxfix._rewrite.edits import Guard
from onnxfix._sizes.algebra import Symbol
from onnxfix._verify.failures import not_verified
from onnxfix.torch._arguments import Arguments
from onnxfix.torch._assumptions import allows, assumed_by, breaking_values, holds
from onnxfix.torch._exporters import Draft, first_line
from onnxfix.torch._goal import DynamicAxes
from onnxfix.torch._reference import Inputs
from onnxfix.torch._rules import DimRule

# An axis may always grow fourfold, and further while the inputs stay this small.
GROWTH, LONGEST, MOST_ELEMENTS = 4, 2048, 2**16
Trial = tuple[Arguments, list[np.ndarray]]


@dataclass(frozen=True)
class Trials:
    """What every model of one export is held against."""

    answered: list[Trial]
    guards: list[Guard]  # the assumptions that the model must enforce
    tried: list[Guard]  # those beyond which a trial lies
    asked: list[Guard]  # the ends of the spec's own ranges, which are among the guards

    @classmethod
    def of(cls, goal: DynamicAxes, first: Draft, examples: Sequence[Arguments]) -> Trials:
        answered = list(_trials(goal, first))
        guards, tried, asked = [], [], []
        for guard in _assumptions(goal, first):
            if _ends_a_range(goal, first, guard):
                asked.append(guard)
            elif (beyond := _trials_beyond(goal, first, guard)) is None:
                guards.append(guard)
            elif beyond:
                tried.append(guard)
                answered += beyond
        for position, arguments in enumerate(examples):
            if arguments.tree != goal.example.tree or not goal.covers(arguments):
                raise InputError(
                    f"examples[{position}] differs from args other than along the dynamic axes"
                )
            try:
                answered.append((arguments, goal.reference.run(arguments)))
            except Exception as error:
                raise InputError(
                    f"the module fails on examples[{position}]: {first_line(error)}"
                ) from error
        return cls(answered, [*guards, *asked], tried, asked)

    def guarded(self) -> Trials:
        """Return the trials for a model that stops wherever torch's assumptions end."""
        return replace(self, guards=[*self.guards, *self.tried], tried=[])

    def within_guards(self, inputs: Inputs) -> list[Trial]:
        return [t for t in self.answered if all(allows(g, t[0], inputs) for g in self.guards)]

    def notes(self) -> Iterator[Finding]:
        for guard in (guard for guard in self.guards if guard not in self.asked):
            message = f"the exporter assumed {guard.rule}, so the model stops where that fails"
            advice = "to take more, write the code that tests it with tensor operations"
            yield Finding("untried-guard", None, "note", message, advice=advice)


def _trials(goal: DynamicAxes, draft: Draft) -> Iterator[Trial]:
    example = goal.sizes
    try:
        expected = goal.reference.run(goal.example)
    except Exception as error:
        message = f"outside the exporter, the module fails on the example: {first_line(error)}"
        advice = "it must run in plain PyTorch for its export to be checked"
        raise not_verified(None, message, advice) from error
    yield goal.example, expected
    for name, rule in goal.roots.items():
        size = example[name]
        for target in sorted({rule.low or 2, rule.high or size, 2 * size + 1} - {size}):
            if goal.allows(goal.with_sums(example | {name: target})) and _is_affordable(
                goal, name, target
            ):
                yield from _first_answered(goal, _near(goal, name, target))
    for leaf in draft.inputs.values():
        number = goal.example.leaves[leaf]
        if type(number) is int:
            for other in (number - 1, 2 * number + 1):
                yield from _first_answered(goal, [goal.example.replacing({leaf: other})])


def _near(goal: DynamicAxes, name: str, target: int) -> Iterator[Arguments]:
    moves = goal.moves(goal.sizes, name, goal.near(name, target))
    return (goal.at(sizes, fresh=True) for sizes in moves)


def _first_answered(goal: DynamicAxes, options: Iterable[Arguments]) -> Iterator[Trial]:
    for arguments in options:
        if (want := goal.reference.answer(arguments)) is not None:
            yield arguments, want
            return


def _is_affordable(goal: DynamicAxes, name: str, size: int) -> bool:
    shapes = goal.shapes(goal.sizes | {name: size}).values()
    small = size <= LONGEST and sum(map(math.prod, shapes)) <= MOST_ELEMENTS
    return small or size <= GROWTH * goal.sizes[name]


def _assumptions(goal: DynamicAxes, draft: Draft) -> list[Guard]:
    if draft.program is None or draft.program.exported_program is None:
        return []
    names = {value.name or "": dims_of(value) for value in goal.declare(draft)[0].graph.inputs}
    return assumed_by(draft.program.exported_program, draft.inputs, names)


def _rule(goal: DynamicAxes, draft: Draft, symbol: Symbol) -> DimRule | None:
    source = symbol.source
    assert source is not None
    return goal.rules.get((draft.inputs[source.value], source.index)) if source.of_shape else None


def _ends_a_range(goal: DynamicAxes, draft: Draft, guard: Guard) -> bool:
    """Whether the guard only repeats the `min` or the `max` of a `Dim`."""
    for side, bound in ((guard.left, guard.right), (guard.right, guard.left)):
        if side.symbol and (rule := _rule(goal, draft, side.symbol)):
            end = rule.low if side is guard.left else rule.high
            return end is not None and bound == rule.size(end)
    return False


def _trials_beyond(goal: DynamicAxes, draft: Draft, guard: Guard) -> list[Trial] | None:
    """Return the module's answers where the guard fails, or None if they cannot clear it.

    They cannot if the size is too large to try, or if above a bound the module calls other
    functions. Cutting one element off thousands hardly shows in the values.
    """
    trials: list[Trial] = []
    for symbol, value in breaking_values(guard):
        assert symbol.source is not None
        if not symbol.source.of_shape:
            options = iter([goal.example.replacing({draft.inputs[symbol.source.value]: value})])
        elif (rule := _rule(goal, draft, symbol)) is None:
            continue
        else:
            name = rule.name or ""
            root = rule.root(value + (rule.scale - 1) * (value > symbol.traced))
            if not goal.allows(goal.with_sums(goal.sizes | {name: root})):
                continue
            if not _is_affordable(goal, name, root):
                return None
            options = _near(goal, name, root)
        trials += _first_answered(goal, (a for a in options if not allows(guard, a, draft.inputs)))
        is_upper_bound = not holds(guard, {symbol: np.arange(value, 2 * value)}).any()
        if trials and is_upper_bound and value > symbol.traced:
            within, beyond = (goal.reference.traced(a)[1] for a in (goal.example, trials[-1][0]))
            if within != beyond:
                return None
    return trials
