"""The axes that an export is to have, and the sizes along them that the module takes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxfix._findings import Finding
from onnxfix._passes import annotate
from onnxfix.torch._arguments import Arguments, Shapes
from onnxfix.torch._exporters import Draft
from onnxfix.torch._reference import Reference
from onnxfix.torch._rules import Place, Rule

Sizes = dict[str, int]
STEPS = (1, 2, 4, 8, 16, 32, 64)  # what networks want their sizes to be multiples of


@dataclass(frozen=True)
class Goal:
    """Every rule here has a name."""

    example: Arguments
    rules: Mapping[Place, Rule]
    reference: Reference
    notes: tuple[Finding, ...] = ()

    @classmethod
    def of(cls, draft: Draft, rules: Mapping[Place, Rule], reference: Reference) -> Goal:
        """Name the unnamed axes, and leave out each `Dim.AUTO` that the module fixes."""
        values = {value.name: value for value in draft.model.graph.inputs}
        inputs = {leaf: values[name] for name, leaf in draft.inputs.items()}
        dims = {(k, a): (annotate.dims_of(inputs[k]) or ())[a] for k, a in rules if k in inputs}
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
            if rule.optional and isinstance(dims[place], int) and not goal._varies(rule.name or "")
        ]
        notes = (
            Finding("fixed-axis", None, "note", f"the module fixes axis {a} of {inputs[k].name!r}")
            for k, a in fixed
        )
        free = {place: rule for place, rule in named.items() if place not in fixed}
        return cls(draft.arguments, free, reference, tuple(notes))

    @property
    def roots(self) -> dict[str, Rule]:
        return {rule.name or "": rule for rule in reversed(list(self.rules.values()))}

    @property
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

    def at(self, sizes: Sizes, fresh: bool = False) -> Arguments:
        return self.example.resized(self.shapes(sizes), fresh)

    def covers(self, arguments: Arguments) -> bool:
        """Whether the shapes keep the rules."""
        sizes = self.sizes_of(arguments)
        shapes = self.shapes(sizes).items()
        return self.allows(sizes) and all(arguments.leaves[k].shape == s for k, s in shapes)

    def allows(self, sizes: Sizes) -> bool:
        wanted = ((rule, rule.size(sizes[rule.name or ""])) for rule in self.rules.values())
        return all(rule.nearest(size) == size for rule, size in wanted)

    def moves(self, start: Sizes, name: str, targets: Iterable[int]) -> Iterator[Sizes]:
        """`start` with one axis at each target: alone, then with the axes that may be tied to it."""
        example = self.sizes
        twins = [other for other in example if example[other] == example[name]]
        for target in dict.fromkeys(targets):
            for group in ([name], twins) if len(twins) > 1 else ([name],):
                sizes = start | dict.fromkeys(group, target)
                if target != start[name] and self.allows(sizes):
                    yield sizes

    def near(self, name: str, target: int) -> list[int]:
        """`target`, then sizes close to it that differ from the example by rounder steps."""
        size = self.sizes[name]
        gap = target - size
        sign = 1 if gap > 0 else -1
        return [size + sign * step * max(abs(gap) // step, 1) for step in STEPS]

    def first_taken(self, options: Iterable[Sizes]) -> Sizes | None:
        taken = (s for s in options if self.reference.answer(self.at(s)) is not None)
        return next(taken, None)

    def other(self, start: Sizes, name: str, avoid: Iterable[int] = ()) -> Sizes | None:
        """`start` with another size for one axis: above 1, and unlike the others if possible."""
        size, used = start[name], {*start.values(), *avoid}
        gaps = (max(size // 4, 2) + k for k in range(1, 4))
        targets = [n for gap in gaps for n in self.near(name, size + gap)]
        targets += [2 * size, 3 * size, *self.near(name, size - 1), size + 1, size - 2]
        targets = sorted((n for n in targets if n > 1 and n not in avoid), key=used.__contains__)
        return self.first_taken(self.moves(start, name, targets))

    def _varies(self, name: str) -> bool:
        return self.other(self.sizes, name) is not None

    def declare(self, draft: Draft) -> tuple[ir.Model, list[Finding]]:
        """A copy of the draft's model whose inputs have the axes, and which of them it lacked."""
        model, findings = draft.model.clone(), []
        for value in model.graph.inputs:
            dims = list(annotate.dims_of(value) or ())
            for axis, dim in enumerate(dims):
                rule = self.rules.get((draft.inputs.get(value.name or "", -1), axis))
                if rule is not None:
                    dims[axis] = str(rule)
                if rule is not None and isinstance(dim, int):
                    message = f"the exporter fixed axis {axis} of {value.name!r}"
                    findings.append(
                        Finding("frozen-axis", None, "fixed", message, str(dim), str(rule))
                    )
            if dims:
                annotate.set_dims(value, tuple(dims))
        if findings:
            annotate.strip(model)
        return model, findings
