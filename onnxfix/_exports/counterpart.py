"""Put what another export holds under the names of the one that is repaired."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxfix._exports.matching import RESIZING, Matching, Side, attributes
from onnxfix._graphs import key, label
from onnxfix._results import Finding
from onnxfix._shapes.others import Counterpart, Use
from onnxfix._shapes.values import HUGE
from onnxfix._sizes.algebra import Kind


def counterpart(matching: Matching, name: str, sizes: Mapping[str, int]) -> Counterpart:
    ours, theirs = matching.ours, matching.theirs
    unsure = {node.outputs[0] for node in matching.dropped if node.op_type not in RESIZING}
    shapes = {
        value.name: tuple(size.traced for size in shape)
        for value, other in matching.values.items()
        if value is not None and value.name and value not in unsure
        if (shape := theirs.analysis.sizes(other)) is not None
        if not any(size.has(Kind.DATA) for size in shape)
    }
    constants: dict[Use, np.ndarray | ir.TensorProtocol] = {}
    moved = set()
    for (node, index), other in matching.operands.items():
        if theirs.digest(other) is not None:
            tensor = theirs.analysis.tensors[other]
            found = tensor.stored if tensor.value is None else tensor.value
            assert found is not None
            constants[key(node), index] = found
            if ours.digest(node.inputs[index]) != theirs.digest(other):
                moved.add((key(node), index))
    for node in matching.dropped:
        for index, own, idle in _doing_nothing(ours, node):
            constants[key(node), index] = idle
            moved |= set() if np.array_equal(own, idle) else {(key(node), index)}
    found_attributes = {key(node): attributes(other) for node, other in matching.nodes.items()}
    inputs = theirs.analysis.reading.binding.shapes({})
    return Counterpart(name, sizes, inputs, shapes, constants, frozenset(moved), found_attributes)


def _doing_nothing(side: Side, node: ir.Node) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """The operands of a node that was dropped: as they are here, and as they must have been."""
    for index, number in {"Pad": {1: 0}, "Slice": {1: 0, 2: HUGE}}.get(node.op_type, {}).items():
        own = side.analysis.operand(node, index).value if index < len(node.inputs) else None
        if own is not None:
            yield index, own, np.full_like(own, number)


def moved_attributes(side: Side, others: Sequence[Counterpart]) -> Iterator[Finding]:
    """The attributes that differ among the exports, which may be why a repair was refused."""
    for node in side.nodes:
        matched = [other.attributes[key(node)] for other in others if key(node) in other.attributes]
        for name, own in attributes(node).items():
            if any(found.get(name, own) != own for found in matched):
                shown = ", ".join(str(x) for x in (own, *(found.get(name) for found in matched)))
                message = f"the attribute {name} was {shown} in the exports"
                yield Finding("moved-attribute", label(node), "found", message)
