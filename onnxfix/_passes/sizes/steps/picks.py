"""The nodes that take a tensor apart, one position at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxfix._shapes.analysis import Origin, ShapeAnalysis
from onnxfix._shapes.priors import SMALL

FEWEST = 3  # with two, no step is known to be like another


@dataclass(frozen=True)
class Pick:
    """One position along an axis of the tensor named `source`."""

    source: str
    axis: int
    count: int  # the traced length of that axis
    position: int
    keeps_axis: bool

    @property
    def tensor(self) -> tuple[str, int, bool]:
        """What the picks of all the steps have in common."""
        return self.source, self.axis, self.keeps_axis


def find(analysis: ShapeAnalysis) -> dict[str, Pick]:
    """The picks that take whole axes apart, by the name of their result."""
    nodes = (n for n in analysis.model.graph if n.op_type in ("Gather", "Slice", "Split"))
    return complete({v.name or "": pick for node in nodes for v, pick in _picks(analysis, node)})


def complete(picks: Mapping[str, Pick]) -> dict[str, Pick]:
    """Those whose axis has a pick for every position."""
    positions = Counter(pick.tensor for pick in set(picks.values()))
    return {name: pick for name, pick in picks.items() if positions[pick.tensor] == pick.count}


def _picks(analysis: ShapeAnalysis, node: ir.Node) -> Iterator[tuple[ir.Value, Pick]]:
    source, shape = node.inputs[0], _traced(analysis, node.inputs[0])
    if source is None or not shape or analysis.operand(node, 0).origin is not Origin.DATA:
        return
    results = [_traced(analysis, value) for value in node.outputs]
    if node.op_type == "Slice":
        pairs = zip(shape, results[0] or (), strict=False)
        axis = next((a for a, (old, new) in enumerate(pairs) if old != new), 0)
    else:
        axis = node.attributes.get_int("axis", 0) % len(shape)
    count, kept = shape[axis], [*shape[:axis], 1, *shape[axis + 1 :]]
    dropped = [*shape[:axis], *shape[axis + 1 :]]
    if count < FEWEST or any(result not in (kept, dropped) for result in results):
        return
    if node.op_type == "Split":
        positions = list(range(len(results)))
    elif node.op_type == "Slice":
        starts = analysis.operands.get((node, 1))
        positions = [s.number for s in starts.stored if s.number is not None] if starts else []
        positions = positions if starts and len(starts.stored) == 1 else []
    else:
        index = analysis.operand(node, 1)
        known = index.origin is Origin.CONSTANT and index.value is not None
        positions = [int(index.value.item())] if known and index.value is not None else []
    if count <= SMALL and min(positions, default=0) < 0:
        return  # the last few are often meant as such
    for value, position in zip(node.outputs, positions, strict=False):
        yield value, Pick(source.name or "", axis, count, position % count, results[0] == kept)


def _traced(analysis: ShapeAnalysis, value: ir.Value | None) -> list[int] | None:
    shape = analysis.sizes(value)
    return None if shape is None else [size.traced for size in shape]
