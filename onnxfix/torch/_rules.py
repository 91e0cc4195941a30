"""What an export call asks of one axis."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.export import Dim

from onnxfix._errors import InputError
from onnxfix._options import Multiple, parse_dim

Place = tuple[int, int]  # the position of a leaf, and one of its axes
_Hint = type(Dim.AUTO)


@dataclass(frozen=True)
class DimRule:
    """The size is `scale * name + offset`, where `name` lies from `low` to `high`."""

    name: str | None
    scale: int = 1
    offset: int = 0
    low: int | None = None
    high: int | None = None
    optional: bool = False  # Dim.AUTO: free only if the module allows it

    def size(self, root: int) -> int:
        return self.scale * root + self.offset

    def root(self, size: int) -> int:
        return (size - self.offset) // self.scale

    def nearest(self, size: int) -> int:
        """The closest size that keeps the rule."""
        root = max(self.root(size + self.scale // 2), self.low or 0, self.root(0) + 1)
        return self.size(min(root, self.high or root))

    def __str__(self) -> str:
        multiple = str(Multiple(self.name or "size", self.scale))
        sign = "+" if self.offset > 0 else "-"
        return f"{multiple} {sign} {abs(self.offset)}" if self.offset else multiple

    def explain(self) -> str:
        name = self.name or "size"
        if self.low is None:
            return str(self) + (f" with {name} <= {self.high}" if self.high else "")
        if self.high is None:
            return f"{self} with {name} >= {self.low}"
        return f"{self} with {self.low} <= {name} <= {self.high}"


def is_dim(value: object) -> bool:
    return value is None or isinstance(value, int | str | Dim | _Hint)


def rule_of(dim: Any) -> DimRule | None:
    """The rule in an entry of `dynamic_shapes` or `dynamic_axes`; None if it is static."""
    if isinstance(dim, str):
        try:
            parsed = parse_dim(dim)
        except InputError:  # ONNX allows any text as the name of an axis
            return DimRule(dim)
        return DimRule(parsed.name, parsed.factor) if isinstance(parsed, Multiple) else DimRule(dim)
    if isinstance(dim, _Hint):
        if dim.type == Dim.STATIC.type:
            return None
        return DimRule(None, 1, 0, dim.min or None, dim.max, dim.type == Dim.AUTO.type)
    if not isinstance(dim, Dim):
        return None
    root, size = getattr(dim, "root", dim), getattr(dim, "fn", int)
    high = root.max if isinstance(root.max, int) else None
    return DimRule(root.__name__, size(1) - size(0), size(0), root.min or None, high)


def check_example(
    rules: Mapping[Place, DimRule], shapes: Mapping[int, tuple[int, ...]], labels: Mapping[int, str]
) -> None:
    """Raise if the example breaks its own rules, and name the nearest shapes that keep them."""
    roots: dict[object, tuple[int, Place]] = {}
    valid = {leaf: list(shape) for leaf, shape in shapes.items()}
    problems: dict[int, list[str]] = {}
    for (leaf, axis), rule in rules.items():
        size = shapes[leaf][axis]
        if size == 0 and rule == DimRule(rule.name, optional=rule.optional):
            continue  # an empty cache, say
        root, first = roots.setdefault(
            rule.name or (leaf, axis), (rule.root(rule.nearest(size)), (leaf, axis))
        )
        valid[leaf][axis] = rule.size(root)
        if valid[leaf][axis] != size:
            why = rule.explain()
            if first != (leaf, axis):
                why = f"{rule}, and axis {first[1]} of {labels[first[0]]} makes {rule.name} {root}"
            problems.setdefault(leaf, []).append(f"axis {axis} is {size} but must be {why}")
    if problems:
        raise InputError(
            ". ".join(
                f"the example {labels[leaf]} has shape {shapes[leaf]}: {'; '.join(found)}; "
                f"the nearest valid shape is {tuple(valid[leaf])}"
                for leaf, found in problems.items()
            )
        )
