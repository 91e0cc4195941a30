"""What other exports of the model hold in the places of this one's values and constants."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix._graphs import key
from onnxfix._shapes.request import Binding
from onnxfix._sizes.algebra import Kind, Size
from onnxfix._sizes.fitting import At, Series

Use = tuple[str, int]  # the key of a node, and an operand


@dataclass(frozen=True)
class Counterpart:
    """Another export, in the names of the one under repair. What was not matched is left out."""

    name: str
    sizes: Mapping[str, int]
    inputs: Mapping[str, tuple[int, ...] | None]
    shapes: Mapping[str, tuple[int, ...]]
    constants: Mapping[Use, np.ndarray | ir.TensorProtocol]
    moved: frozenset[Use]  # the constants that differ
    attributes: Mapping[str, Mapping[str, Any]]


class Others:
    """The counterparts whose inputs the axes of a binding can stand for."""

    def __init__(self, binding: Binding, exports: Sequence[Counterpart]) -> None:
        fitting = (e for e in exports if binding.shapes(e.sizes) == e.inputs)
        self.exports = [(binding.at(export.sizes), export) for export in fitting]

    def __bool__(self) -> bool:
        return bool(self.exports)

    def tell(self, size: Size) -> bool:
        """Whether the size differs among the exports, so that they show what follows it."""
        derived = not size.has(Kind.MAYBE_BAKED, Kind.OPAQUE, Kind.DATA)
        return derived and any(size.evaluate(at) != size.traced for at, _ in self.exports)

    def have(self, node: ir.Node, index: int) -> bool:
        """Whether each export has a constant in the place of this operand."""
        return bool(self) and all((key(node), index) in e.constants for _, e in self.exports)

    def moved(self, node: ir.Node, index: int) -> bool:
        return any((key(node), index) in export.moved for _, export in self.exports)

    def constants(self, node: ir.Node, index: int) -> list[tuple[At, np.ndarray]]:
        found = ((at, e.constants.get((key(node), index))) for at, e in self.exports)
        return [(at, np.asarray(tensor)) for at, tensor in found if tensor is not None]

    def attributes(self, node: ir.Node, name: str) -> list[tuple[At, Any]]:
        matched = ((at, e.attributes.get(key(node))) for at, e in self.exports)
        return [(at, attributes.get(name)) for at, attributes in matched if attributes is not None]

    def axes(self, value: ir.Value | None, traced: Sequence[int]) -> list[Series]:
        """The length of each axis of a value, or nothing if no export has that value."""
        name = (value and value.name) or ""
        return _by_entry(traced, [(at, e.shapes.get(name)) for at, e in self.exports])

    def constant_axes(self, node: ir.Node, index: int, traced: Sequence[int]) -> list[Series]:
        found = ((at, e.constants.get((key(node), index))) for at, e in self.exports)
        return _by_entry(traced, [(at, t if t is None else list(t.shape)) for at, t in found])

    def entries(
        self, node: ir.Node, index: int, attribute: str, traced: Sequence[int]
    ) -> list[Series]:
        """Each element of a list of sizes, which is an operand or else an attribute."""
        given = index < len(node.inputs) and node.inputs[index] is not None
        found = self.constants(node, index) if given else self.attributes(node, attribute)
        return _by_entry(traced, [(at, x if x is None else np.ravel(x)) for at, x in found])


def _by_entry(traced: Sequence[int], found: Sequence[tuple[At, Any]]) -> list[Series]:
    rows = [({}, traced), *((at, x) for at, x in found if x is not None and len(x) == len(traced))]
    points = [at for at, _ in rows]
    columns = zip(*(row for _, row in rows), strict=True) if len(rows) > 1 else ()
    return [Series(points, tuple(map(int, column))) for column in columns]
