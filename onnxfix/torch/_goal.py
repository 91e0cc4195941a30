"""The axes that an export is to have, and the sizes along them that the module takes."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir
import torch

from onnxfix._graphs import dims_of, real_inputs
from onnxfix._results import Finding
from onnxfix._rewrite.saved_shapes import set_dims, strip
from onnxfix.torch._arguments import Arguments, Shapes
from onnxfix.torch._exporters import Draft
from onnxfix.torch._reference import Reference
from onnxfix.torch._rules import DimRule, Place

Sizes = dict[str, int]
STEPS = (1, 2, 4, 8, 16, 32, 64)  # what networks want their sizes to be multiples of
MOST_SUMS = 4


def spell(sizes: Sizes) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def _ones(sizes: Sizes) -> int:
    return list(sizes.values()).count(1)


@dataclass(frozen=True)
class DynamicAxes:
    """Every rule here has a name."""

    example: Arguments
    rules: Mapping[Place, DimRule]
    reference: Reference
    notes: tuple[Finding, ...] = ()

    @classmethod
    def of(cls, draft: Draft, rules: Mapping[Place, DimRule], reference: Reference) -> DynamicAxes:
        """Name the unnamed axes, and leave out each `Dim.AUTO` that the module fixes."""
        values = {value.name: value for value in draft.model.graph.inputs}
        inputs = {leaf: values[name] for name, leaf in draft.inputs.items()}
        dims = {(k, a): (dims_of(inputs[k]) or ())[a] for k, a in rules if k in inputs}
        shared = {dims[place]: rule for place, rule in rules.items() if rule.name and place in dims}
        named = {}
        for (leaf, axis), rule in rules.items():
            dim = dims.get((leaf, axis))
            if rule.name:
                named[leaf, axis] = rule  # even an unused input must keep step with the others
            elif isinstance(dim, str) and dim.isidentifier():
                named[leaf, axis] = shared.get(dim) or replace(rule, name=dim)
            elif leaf in inputs:
                named[leaf, axis] = replace(rule, name=f"{inputs[leaf].name}_{axis}")
        goal = cls(draft.arguments, named, reference)
        fixed = [
            place
            for place, rule in named.items()
            if rule.optional
            and rule.name not in goal.sums
            and goal.other(goal.sizes, rule.name or "") is None
        ]
        notes = (
            Finding("fixed-axis", None, "note", f"the module fixes axis {a} of {inputs[k].name!r}")
            for k, a in fixed
        )
        free = {place: rule for place, rule in named.items() if place not in fixed}
        return cls(draft.arguments, free, reference, tuple(notes))

    @property
    def roots(self) -> dict[str, DimRule]:
        return {rule.name or "": rule for rule in reversed(list(self.rules.values()))}

    @functools.cached_property
    def sizes(self) -> Sizes:
        return self.sizes_of(self.example)

    def sizes_of(self, arguments: Arguments) -> Sizes:
        return {
            rule.name or "": rule.root(arguments.leaves[leaf].shape[axis])
            for (leaf, axis), rule in self.rules.items()
        }

    def shapes(self, sizes: Sizes) -> Shapes:
        shapes = {leaf: list(self.example.leaves[leaf].shape) for leaf, _ in self.rules}
        for (leaf, axis), rule in self.rules.items():
            shapes[leaf][axis] = rule.size(sizes[rule.name or ""])
        return {leaf: tuple(shape) for leaf, shape in shapes.items()}

    @functools.cached_property
    def sums(self) -> dict[str, tuple[str | int, ...]]:
        """The masks that are as long as a cache and the new tokens, with those two lengths.

        A module may take a longer mask too, and then ignores a part that its export reads.
        """
        leaves, sizes = self.example.leaves, self.sizes
        found: dict[str, tuple[str | int, ...]] = {}
        plain = {p: r.name or "" for p, r in self.rules.items() if (r.scale, r.offset) == (1, 0)}
        pasts = {n for (k, a), n in plain.items() if leaves[k].dim() == 4 and a in (1, 2)}
        rows = {k: x for k, x in enumerate(leaves) if torch.is_tensor(x) and x.dim() in (2, 3)}
        for (leaf, axis), name in plain.items():
            mask = leaves[leaf]
            if (
                axis != 1
                or mask.dim() != 2
                or name in pasts
                or not ((mask == 0) | (mask == 1)).all()
            ):
                continue
            news = [(plain.get((k, 1), x.shape[1]), x.shape[1]) for k, x in rows.items()]
            for past, (new, count) in itertools.product(sorted(pasts), news):
                if new != name and sizes[past] + count == sizes[name]:
                    found.setdefault(name, (past, new))
        return found

    def with_sums(self, sizes: Sizes) -> Sizes:
        def total(terms: tuple[str | int, ...]) -> int:
            return sum(sizes[term] if isinstance(term, str) else term for term in terms)

        return sizes | {name: total(terms) for name, terms in self.sums.items()}

    def at(self, sizes: Sizes, fresh: bool = False) -> Arguments:
        arguments = self.example.resized(self.shapes(sizes), fresh)
        frames = {
            self.example.leaves[leaf].shape[axis]: arguments.leaves[leaf].shape[axis]
            for leaf, axis in self.rules
            if self.example.leaves[leaf].dim() > 1
        }
        return arguments.with_lengths(self.example, frames)

    def covers(self, arguments: Arguments) -> bool:
        """Whether the shapes keep the rules."""
        sizes = self.sizes_of(arguments)
        shapes = self.shapes(sizes).items()
        return self.allows(sizes) and all(arguments.leaves[k].shape == s for k, s in shapes)

    def allows(self, sizes: Sizes) -> bool:
        moved = {name: size for name, size in sizes.items() if size != self.sizes[name]}
        wanted = ((r, r.size(moved[r.name])) for r in self.rules.values() if r.name in moved)
        return sizes == self.with_sums(sizes) and all(r.nearest(n) == n for r, n in wanted)

    def moves(self, start: Sizes, name: str, targets: Iterable[int]) -> Iterator[Sizes]:
        """`start` with one axis at each target: alone, then with those that may be tied to it."""
        groups = self._companies(name)
        for target, group in itertools.product(dict.fromkeys(targets), groups):
            sizes = start | {other: start[other] + target - start[name] for other in group}
            if (sizes := self.with_sums(sizes))[name] != start[name] and self.allows(sizes):
                yield sizes

    def _companies(self, name: str) -> list[tuple[str, ...]]:
        """Axes that are equal in the example, or of which one is the sum of two others."""
        sizes = self.sizes
        position = {rule.name: axis for (_, axis), rule in self.rules.items()}
        twins = tuple(other for other in sizes if sizes[other] == sizes[name])
        aligned = tuple(other for other in twins if position[other] == position[name])
        sums = (
            (name, other)
            for other in sizes
            if other != name and abs(sizes[other] - sizes[name]) in sizes.values()
        )
        return list(dict.fromkeys([(name,), aligned, twins, *itertools.islice(sums, MOST_SUMS)]))

    def tied(self) -> DynamicAxes:
        """The goal with one name for each set of axes that the module takes only as equals."""
        start = self.plain_sizes()
        names: dict[str | None, str] = {}
        for name in start:
            moved = None if name in names else self.other(start, name)
            if moved is not None:
                equal = (n for n in start if (start[n], moved[n]) == (start[name], moved[name]))
                names |= {n: name for n in equal if n != name and self.sizes[n] == self.sizes[name]}
        rules = {p: replace(r, name=names.get(r.name, r.name)) for p, r in self.rules.items()}
        notes = (
            Finding("tied-axes", None, "note", f"the module needs {old} to equal {new}")
            for old, new in names.items()
        )
        return replace(self, rules=rules, notes=(*self.notes, *notes))

    def plain_sizes(self, distinct: bool = False) -> Sizes:
        """The example's sizes with none at 1, and perhaps no two alike, as the module allows."""
        sizes = self.sizes
        for name in self.sizes:
            if sizes[name] < 2:  # with its twins, since a module may broadcast one that stays at 1
                together = self.moves(sizes, name, [3, 2])
                sizes = self.first_taken(sorted(together, key=_ones)) or sizes
        for k, name in enumerate(self.sizes):
            if sizes[name] < 2 or (distinct and sizes[name] in list(sizes.values())[:k]):
                sizes = self.other(sizes, name) or sizes
        return sizes

    def near(self, name: str, target: int) -> list[int]:
        """`target`, then sizes close to it that differ from the example by rounder steps."""
        size = self.sizes[name]
        gap = target - size
        sign = 1 if gap > 0 else -1
        return [size + sign * step * max(abs(gap) // step, 1) for step in STEPS]

    def first_taken(self, options: Iterable[Sizes]) -> Sizes | None:
        taken = (s for s in options if self.reference.answer(self.at(s)) is not None)
        return next(taken, None)

    def other(self, start: Sizes, name: str, avoid: Collection[int] = ()) -> Sizes | None:
        """`start` with another size for one axis: above 1, and unlike the others if possible."""
        size, used = start[name], {*start.values(), *avoid}
        gaps = (max(size // share, 2) + k for share in (4, 2) for k in range(1, 5))
        targets = [n for gap in gaps for n in self.near(name, size + gap)]
        targets += [2 * size, 3 * size, *self.near(name, size - 1), size + 1, size - 2]
        targets = [n for n in targets if n > 1 and n not in avoid]
        # After a step that is a multiple of a stride, rounding looks like a straight line.
        targets.sort(key=lambda n: (n in used, math.gcd(n - size, 6) > 1))
        return self.first_taken(self.moves(start, name, targets))

    def declare(self, draft: Draft) -> tuple[ir.Model, list[Finding]]:
        """A copy of the draft's model whose inputs have these axes, and which of them it lacked."""
        model, findings = draft.model.clone(), []
        for value in real_inputs(model):
            leaf, dims = draft.inputs[value.name or ""], list(dims_of(value) or ())
            for axis, dim in enumerate(dims):
                rule = self.rules.get((leaf, axis))
                if rule is not None:
                    dims[axis] = str(rule)
                elif not isinstance(dim, int):
                    dims[axis] = draft.arguments.leaves[leaf].shape[axis]
                if rule is not None and isinstance(dim, int):
                    message = f"the exporter fixed axis {axis} of {value.name!r}"
                    findings.append(
                        Finding("frozen-axis", None, "fixed", message, str(dim), str(rule))
                    )
            set_dims(value, None if value.shape is None else tuple(dims))
        if findings or self.notes:
            strip(model)
        return model, findings
