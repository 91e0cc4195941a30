"""Compare a repaired model with the module on the example, and far from it.

The engine checks sizes close to the traced ones. Python code can also branch on a size, so this
goes to the ends of each range, and across each bound that torch.export assumed.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir
import torch

from onnxfix._findings import RefusalError
from onnxfix._results import Axis, Finding
from onnxfix._verify.answers import truth
from onnxfix._verify.evidence import Answer, Comparison
from onnxfix._verify.exam import data_outputs
from onnxfix._verify.failures import check_failed
from onnxfix._verify.final import not_verified
from onnxfix._verify.runner import Runner
from onnxfix._verify.runtime import RunError
from onnxfix.torch._arguments import Arguments
from onnxfix.torch._exporters import Draft, first_line
from onnxfix.torch._goal import Goal, Sizes, spell
from onnxfix.torch._reference import Inputs, feed_of

# An axis may always grow fourfold, and further while the inputs stay this small.
GROWTH, LONGEST, MOST_ELEMENTS = 4, 2048, 2**16
SOURCE = "the module"
ADVICE = "compute with the sizes and not with Python numbers, or narrow the axis to where it holds"


@dataclass
class Sweep:
    """Where a model and the module agreed."""

    outputs: list[str]  # that a comparison must be able to fail on
    agreed: list[Comparison] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)
    whole: bool = True


class Trials:
    """Inputs with the module's answers, which every model of one export is held against."""

    def __init__(self, goal: Goal, first: Draft) -> None:
        self._goal = goal
        self._notes: list[Finding] = []
        self._trials = list(_trials(goal, first, self._notes))

    def add(self, goal: Goal, sizes: Sizes) -> None:
        arguments = goal.at(sizes, fresh=True)
        if (want := goal.reference.answer(arguments)) is not None:
            self._trials.append((self._goal.sizes_of(arguments), arguments, want))

    def sweep(self, runner: Runner, model: ir.Model, inputs: Inputs, axes: Iterable[Axis]) -> Sweep:
        """Raises `RefusalError` at a wrong answer, or at an error inside the limits of `axes`."""
        found, limits = (
            Sweep(data_outputs(model), notes=list(self._notes)),
            {axis.name: axis for axis in axes},
        )
        staged = runner.load(model)
        for sizes, arguments, want in self._trials:
            where = spell(sizes) or "the example"
            try:
                got = runner.run(staged, feed := feed_of(arguments, inputs, model))
                difference = truth.difference(runner, model, feed, got, want)
                why = difference.why if difference and difference.certain else None
            except RunError as error:
                why = str(error)
                if any(not limits[n].accepts(size) for n, size in sizes.items() if n in limits):
                    message = f"the module takes {where}, which is outside the model's limits"
                    found.notes.append(Finding("narrower-than-module", None, "note", message))
                    found.whole = False
                    continue
            if why:
                message = f"at {where}, the result differs from the module: {why}"
                raise RefusalError([check_failed(None, message, ADVICE)])
            told = truth.telling(runner.tolerance, staged.names, got, want, self._trials[0][2])
            found.agreed.append(
                Comparison(Answer.TRUE, SOURCE, sizes, told, difference.why if difference else None)
            )
        return found


def _trials(
    goal: Goal, draft: Draft, notes: list[Finding]
) -> Iterator[tuple[Sizes, Arguments, list[np.ndarray]]]:
    example = goal.sizes
    try:
        expected = goal.reference.run(goal.example)
    except Exception as error:
        message = f"outside the exporter, the module fails on the example: {first_line(error)}"
        advice = "it must run in plain PyTorch for its export to be checked"
        raise not_verified(None, message, advice) from error
    yield example, goal.example, expected
    for name, rule in goal.roots.items():
        size, assumed = example[name], _beyond_guards(goal, draft, name)
        ends = (rule.low or 2, rule.high or size, 2 * size + 1, *assumed)
        for target in sorted(set(ends) - {size}):
            if not goal.allows(example | {name: target}):
                continue
            if not _is_affordable(goal, name, target):
                if target in assumed:
                    message = f"the exporter assumed {name} < {target}; more was too large to try"
                    notes.append(Finding("untried-guard", None, "note", message))
                continue
            for sizes in goal.moves(example, name, goal.near(name, target)):
                arguments = goal.at(sizes, fresh=True)
                if (want := goal.reference.answer(arguments)) is not None:
                    yield sizes, arguments, want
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
