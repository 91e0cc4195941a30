"""Values for the inputs that set an operator up, such as a Reshape's target or a Resize's scales.

Random numbers would stop the model there, and a healthy model could not be checked.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import onnx_ir as ir

from onnxfix._graphs import real_inputs
from onnxfix._shapes.analysis import ShapeAnalysis
from onnxfix._shapes.site import MAX_ENTRIES
from onnxfix._sizes.algebra import Size, product

# Gets the node, the shape of its first operand, and the number of entries to give.
Entries = Callable[[ir.Node, Sequence[Size], int], Sequence[Size | int]]
CLASSES = 4  # of a OneHot


def _target(node: ir.Node, shape: Sequence[Size], count: int) -> Sequence[Size | int]:
    """`[batch, 3, 4]` becomes `[batch, 12]` in two entries, and `[batch, 3, 4, 1]` in four."""
    padded = [*shape, *[Size.of(1)] * count]
    return [*padded[: count - 1], product(padded[count - 1 :])]


def _scales(node: ir.Node, shape: Sequence[Size], count: int) -> Sequence[Size | int]:
    """Double each axis after the batch and the channels."""
    axes = node.attributes.get_ints("axes") or range(count)
    return [2 if axis % len(shape) > 1 else 1 for axis in axes]


def _pieces(node: ir.Node, shape: Sequence[Size], count: int) -> Sequence[Size | int]:
    length = shape[node.attributes.get_int("axis", 0) % len(shape)]
    return [*[length // count] * (count - 1), length - length // count * (count - 1)]


SETTINGS: dict[tuple[str, int], Entries] = {  # by operator and operand
    ("Reshape", 1): _target,
    ("Resize", 2): _scales,
    ("Upsample", 1): _scales,
    ("Split", 1): _pieces,
    ("Slice", 3): lambda node, shape, count: range(len(shape) - count, len(shape)),
    ("OneHot", 1): lambda node, shape, count: [CLASSES],
}


def of_inputs(analysis: ShapeAnalysis) -> Iterator[tuple[str, tuple[Size, ...]]]:
    """Yield the name of each such input, with entries that its first reader takes."""
    for value in real_inputs(analysis.model):
        own = analysis.sizes(value)
        if own is None or not (count := product(own).number) or count > MAX_ENTRIES:
            continue
        for node, index in _readers(value):
            is_old_resize = node.op_type == "Resize" and len(node.inputs) == 2
            setting = SETTINGS.get(("Upsample" if is_old_resize else node.op_type, index))
            if setting is None or node.domain or node not in analysis.lanes:
                continue
            shape = analysis.sizes(node.inputs[0])
            if shape and len(entries := setting(node, shape, count)) == count:
                yield value.name or "", tuple(map(Size.of, entries))
                break


def _readers(value: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    for node, index in value.uses():
        if node.op_type in ("Cast", "Identity"):
            yield from _readers(node.outputs[0])
        else:
            yield node, index
