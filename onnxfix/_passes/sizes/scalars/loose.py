"""Numbers that equal an input's traced length or volume, where nothing else speaks for a link."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import onnx_ir as ir

from onnxfix._families import BROADCASTING, REDUCTIONS
from onnxfix._passes.sizes.scalars.forms import ONE, Form, Forms, Match, constant, is_uniform
from onnxfix._shapes.analysis import Origin, ShapeAnalysis
from onnxfix._shapes.indices import IndexUses, index_uses
from onnxfix._shapes.priors import LEAST_TELLING_SIZE
from onnxfix._sizes.algebra import Size, product

ARITHMETIC = (*BROADCASTING, "Clip")
EXTREMES = ("ReduceMin", "ReduceMax")
LONGEST = 4  # elements, as in the corners of a box
PIXEL_PEAK = 255


def find(analysis: ShapeAnalysis) -> Iterator[Match]:
    binding, indices = analysis.reading.binding, index_uses(analysis)
    axes = [s for s in binding.symbols.values() if s.recorded and s is not binding.batch]
    shapes = ([dim.size for dim in shape or ()] for shape in binding.inputs.values())
    counts = (product(shape[k:]) for shape in shapes for k in range(len(shape)))
    sizes = [
        size
        for size in dict.fromkeys([*map(Size.of, axes), *counts])
        if size.symbols and set(size.symbols) <= set(axes) and size.traced >= LEAST_TELLING_SIZE
    ]
    matches = list(_matches(analysis, sizes, indices)) if sizes else []
    # Nobody takes the least of two numbers at run time, unless they were a shape. Then the model
    # computes with its size, and no other match can be left as it is.
    if any(match.node.op_type in EXTREMES and match.array.size > 1 for match in matches):
        return (_as_question(match) for match in matches)
    return iter(matches)


def _as_question(match: Match) -> Match:
    if match.node.op_type not in EXTREMES:
        return replace(match, needs_answer=True)
    in_any_order = len({frozenset(reading) for reading in match.readings}) == 1
    readings = [[f and replace(f, sure=k == 0) for f in r] for k, r in enumerate(match.readings)]
    return replace(match, needs_answer=True, readings=readings if in_any_order else match.readings)


def _matches(analysis: ShapeAnalysis, sizes: Sequence[Size], indices: IndexUses) -> Iterator[Match]:
    for node in analysis.nodes:
        for index in _operands(analysis, node):
            array = constant(analysis, node, index)
            if array is None or array.size > LONGEST or (node, index) in indices:
                continue
            sure = array.size == 1 and _advances_a_count(analysis, node, index)
            forms = [
                Form(size - less, ONE, sure and not less and not analysis.is_fixed(size.traced))
                for size in sizes
                for less in ((0, 1) if size.symbol else (0,))
                if (size - less).traced != PIXEL_PEAK or not less
            ]
            forms += [form.inverse() for form in forms if node.op_type == "Mul"]
            options = [[form for form in forms if form.fits(number)] for number in array.flat]
            if not all(options) and not (any(options) and not array.all() and array.size > 2):
                continue  # only the origin of a box may be something else
            options = options[:1] if is_uniform(array) and len(options[0]) == 1 else options
            yield Match(node, index, array, _readings(options), common=True)


def _readings(options: Sequence[Sequence[Form | None]]) -> list[Forms]:
    """`[32, 32]` is a height and a width in some order, and hardly one of them twice."""
    readings = list(itertools.product(*(fitting or [None] for fitting in options)))
    most = max(len(set(reading)) for reading in readings)
    return [reading for reading in readings if len(set(reading)) == most]


def _operands(analysis: ShapeAnalysis, node: ir.Node) -> range:
    """The operands that are computed with, unless the result is known and can be followed on."""
    if node.op_type not in (*ARITHMETIC, *REDUCTIONS):
        return range(0)
    result = analysis.tensors[node.outputs[0]]
    if result.origin is not Origin.DATA and (result.value is not None or result.sizes is not None):
        return range(0)
    return range(len(node.inputs) if node.op_type in ARITHMETIC else 1)


def _advances_a_count(analysis: ShapeAnalysis, node: ir.Node, index: int) -> bool:
    """Whether the number is added to an integer input with one element for each row."""
    other = node.inputs[1 - index] if node.op_type == "Add" else None
    shape = analysis.sizes(other)
    if other is None or shape is None or not other.is_graph_input() or other.is_initializer():
        return False
    whole = other.dtype is not None and other.dtype.is_integer()
    return whole and all(size in (1, analysis.reading.batch) for size in shape)
