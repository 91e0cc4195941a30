"""The numbers that take pixel coordinates to -1..1 in front of a GridSample."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from onnxfix._families import CARRIERS, MIXERS
from onnxfix._passes.sizes.scalars.forms import ONE, Form, Forms, Match, constant, is_uniform
from onnxfix._shapes.analysis import ShapeAnalysis
from onnxfix._shapes.priors import SMALL
from onnxfix._shapes.roles import REACH
from onnxfix._sizes.algebra import Kind, Size, product


def find(analysis: ShapeAnalysis) -> Iterator[Match]:
    """On a small map a match may be chance, unless a larger map is sampled in the same way."""
    samplers = [node for node in analysis.nodes if node.op_type == "GridSample"]
    images = {node: (analysis.sizes(node.inputs[0]) or ())[:1:-1] for node in samplers}
    samplers = [node for node in samplers if any(size.has(Kind.FREE) for size in images[node])]
    samplers.sort(key=lambda node: -product(images[node]).traced)
    for least in (SMALL, 1):
        shown, passed = False, set[ir.Node]()
        for node in samplers:
            for match in _behind(analysis, node.inputs[1], images[node], least, passed):
                is_sure = all(form is None or form.sure for form in match.readings[0])
                shown |= is_sure
                # A small gain that also serves a larger map, which it does not fit, is no size.
                if is_sure or match.node not in passed or abs(match.array).max() > SMALL:
                    yield match
        if not shown:
            return


def _behind(
    analysis: ShapeAnalysis,
    grid: ir.Value | None,
    extents: Sequence[Size],
    least: int,
    passed: set[ir.Node],
) -> Iterator[Match]:
    """Yield the nearest match on each path to the grid, and add the nodes on the way to `passed`.

    A path has all the grid's components, or just one.
    """
    paths = [(grid, tuple(extents))]
    for value, own in paths:
        node = None if value is None else value.producer()
        if node is None or len(paths) > REACH or node.op_type not in CARRIERS | MIXERS:
            continue
        if (match := _match(analysis, node, own, least)) is not None:
            yield match
            continue
        passed.add(node)
        inputs = node.inputs if node.op_type in MIXERS else node.inputs[:1]
        stacks = node.op_type == "Concat" and _stacks(analysis, node, len(own))
        steps = ((v, own[k : k + 1] if stacks else own) for k, v in enumerate(inputs))
        paths += [step for step in steps if step not in paths]


def _stacks(analysis: ShapeAnalysis, node: ir.Node, count: int) -> bool:
    shape = analysis.sizes(node.outputs[0])
    return (
        shape is not None and shape[node.attributes.get_int("axis", 1)] == len(node.inputs) == count
    )


def _match(
    analysis: ShapeAnalysis, node: ir.Node, extents: Sequence[Size], least: int
) -> Match | None:
    for index in {"Mul": (0, 1), "Div": (1,)}.get(node.op_type, ()):
        if (array := constant(analysis, node, index)) is None:
            continue
        readings: list[Forms] = []
        if array.size == len(extents) or (len(set(extents)) == 1 and is_uniform(array)):
            pairs = zip(array.flat, extents, strict=False)
            forms = [_form(node, number, extent, True, least) for number, extent in pairs]
            if all(f or e.number for f, e in zip(forms, extents, strict=True)) and any(forms):
                readings = [forms if array.size == len(extents) else forms[:1]]
        elif is_uniform(array):  # one number for a square image, or just a gain
            forms = [_form(node, array.flat[0], extent, False, least) for extent in extents]
            readings = [[form] for form in forms] if all(forms) else []
        if readings:
            return Match(node, index, array, readings, common=True)
    return None


def _form(node: ir.Node, number: np.generic, extent: Size, sure: bool, least: int) -> Form | None:
    if extent.number is not None or not all(symbol.recorded for symbol in extent.symbols):
        return None
    forms = (
        Form(ONE, span, sure and extent.traced > least, factor=factor)
        for span in (extent - 1, extent)
        for factor in (1, 2)
        if span.traced > (factor * 2 if least > 1 else 0)
    )
    scaling = (form if node.op_type == "Mul" else form.inverse() for form in forms)
    return next((form for form in scaling if form.gives(number, {})), None)
