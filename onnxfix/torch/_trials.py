"""Inputs for the module and its answers: on the examples, and far from them.

The engine checks sizes close to the traced ones. Python code can also branch on a size, so these
go to the ends of each range, and across each bound that torch.export assumed.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from onnxfix._errors import InputError
from onnxfix._results import Finding
from onnxfix._verify.final import not_verified
from onnxfix.torch._arguments import Arguments
from onnxfix.torch._exporters import Draft, first_line
from onnxfix.torch._goal import Goal

# An axis may always grow fourfold, and further while the inputs stay this small.
GROWTH, LONGEST, MOST_ELEMENTS = 4, 2048, 2**16
Trial = tuple[Arguments, list[np.ndarray]]


@dataclass(frozen=True)
class Trials:
    """What every model of one export is held against."""

    answered: list[Trial]
    notes: list[Finding]

    @classmethod
    def of(cls, goal: Goal, first: Draft, examples: Sequence[Arguments]) -> Trials:
        notes: list[Finding] = []
        answered = list(_trials(goal, first, notes))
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
        return cls(answered, notes)


def _trials(goal: Goal, draft: Draft, notes: list[Finding]) -> Iterator[Trial]:
    example = goal.sizes
    try:
        expected = goal.reference.run(goal.example)
    except Exception as error:
        message = f"outside the exporter, the module fails on the example: {first_line(error)}"
        advice = "it must run in plain PyTorch for its export to be checked"
        raise not_verified(None, message, advice) from error
    yield goal.example, expected
    for name, rule in goal.roots.items():
        size, assumed = example[name], _beyond_guards(goal, draft, name)
        ends = (rule.low or 2, rule.high or size, 2 * size + 1, *assumed)
        for target in sorted(set(ends) - {size}):
            if not goal.allows(goal.with_sums(example | {name: target})):
                continue
            if not _is_affordable(goal, name, target):
                if target in assumed:
                    message = f"the exporter assumed {name} < {target}; more was too large to try"
                    notes.append(Finding("untried-guard", None, "note", message))
                continue
            for sizes in goal.moves(example, name, goal.near(name, target)):
                arguments = goal.at(sizes, fresh=True)
                if (want := goal.reference.answer(arguments)) is not None:
                    yield arguments, want
                    break


def _is_affordable(goal: Goal, name: str, size: int) -> bool:
    shapes = goal.shapes(goal.sizes | {name: size}).values()
    small = size <= LONGEST and sum(map(math.prod, shapes)) <= MOST_ELEMENTS
    return small or size <= GROWTH * goal.sizes[name]


def _beyond_guards(goal: Goal, draft: Draft, name: str) -> list[int]:
    """The first sizes outside the range for which torch.export traced the module."""
    exported = None if draft.program is None else draft.program.exported_program
    if exported is None:
        return []
    traced = {node.name: node.meta.get("val") for node in exported.graph.nodes}
    leaves = [traced.get(argument) for argument in exported.graph_signature.user_inputs]
    sizes: list[int] = []
    for (leaf, axis), rule in goal.rules.items():
        value = leaves[leaf]
        dim = value.shape[axis] if isinstance(value, torch.Tensor) else None
        if rule.name != name or not isinstance(dim, torch.SymInt):
            continue
        if (bounds := exported.range_constraints.get(dim.node.expr)) is not None:
            sizes += [rule.root(int(bounds.lower) - 1)] if bounds.lower > 2 else []
            sizes += [rule.root(int(bounds.upper)) + 1] if bounds.upper.is_Integer else []
    return sizes
