"""Constants that may have been computed from a size.

The original holds such a number on both sides of a comparison with itself, so it cannot show it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxfix._families import BROADCASTING
from onnxfix._shapes.analysis import Origin, ShapeAnalysis
from onnxfix._sizes.algebra import Symbol

ARITHMETIC = (*BROADCASTING, "Clip")
PLAIN = (0.0, 1.0)
SHORT = 8  # entries of a list of numbers, such as the [w, h, w, h] that boxes are divided by
# The operands that an operator writes into its result.
FILLS = {"Pad": slice(2, 3), "Expand": slice(1), "Tile": slice(1), "Concat": slice(None)}


def scalar_like_size(analysis: ShapeAnalysis, symbol: Symbol) -> ir.Node | None:
    """The first node that computes with a number which is a simple function of such a size."""
    return next((node for node, _ in scalars_like_size(analysis, symbol)), None)


def scalars_like_size(analysis: ShapeAnalysis, symbol: Symbol) -> Iterator[tuple[ir.Node, float]]:
    shapes = (analysis.sizes(value) or () for value in analysis.tensors)
    counts = {size.traced for shape in shapes for size in shape if symbol in size.atoms}
    numbers = [n for count in counts if count > 0 for n in _functions(count)]
    # A division by a length that was 1 is a division by 1.
    return _computing_with(analysis, numbers, (0.0,) if symbol.traced == 1 else PLAIN)


def scalar_like_count(analysis: ShapeAnalysis, count: int) -> ir.Node | None:
    """The first node that computes with `count` or its inverse. 2 is too common to be a sign."""
    found = _computing_with(analysis, [count, 1 / count] if count > 2 else [])
    return next((node for node, _ in found), None)


def _computing_with(
    analysis: ShapeAnalysis, numbers: list[float], plain: tuple[float, ...] = PLAIN
) -> Iterator[tuple[ir.Node, float]]:
    for node in analysis.nodes:
        for number, slack in _scalars(analysis, node):
            if number not in plain and np.isclose(numbers, number, rtol=slack, atol=0).any():
                yield node, number


def _functions(count: int) -> list[float]:
    plain: list[float] = [n for n in (count - 1, count, count + 1) if n]
    plain += [
        count / 2,
        (count - 1) / 2 or 1,
        math.sqrt(count),
        math.log(count) or 1,
        count * count,
    ]
    plain += [count / (count - 1)] if count > 1 else []
    return [*plain, *(1 / number for number in plain)]


def _scalars(analysis: ShapeAnalysis, node: ir.Node) -> Iterator[tuple[float, float]]:
    """The size of each single number that a node computes with, and how exactly it is stored."""
    if node.op_type in ("Gemm", "FusedMatMul"):
        yield abs(node.attributes.get_float("alpha", 1.0)), 1e-6
    for array in numbers_of(analysis, node).values():
        if (array == array.flat[0]).all():
            yield abs(float(array.flat[0])), 2e-3 if array.itemsize == 2 else 1e-6
        elif array.size <= SHORT:
            yield from ((number, 1e-6) for number in np.unique(np.abs(array.astype(float))))


def numbers_of(analysis: ShapeAnalysis, node: ir.Node) -> dict[int, np.ndarray]:
    """The constant operands that a node computes with, fills in, or gives as an output."""
    fills, result = FILLS.get(node.op_type), next(iter(node.outputs), None)
    if result is None:
        return {}
    # Arithmetic on shapes is followed by the analysis.
    computes = node.op_type in ARITHMETIC and analysis.tensors[result].sizes is None
    if not (computes or fills or (node.op_type == "Identity" and result.is_graph_output())):
        return {}
    operands = list(enumerate(node.inputs))[fills or slice(None)]
    tensors = ((index, analysis.tensors[value]) for index, value in operands if value is not None)
    return {
        index: array
        for index, tensor in tensors
        if tensor.origin is Origin.CONSTANT and (array := tensor.value) is not None and array.size
        if array.dtype.kind == "f" or (not fills and array.dtype.kind in "iu")
    }
