"""An operand that broadcasts along the wrong axis.

Add(x[N,3,H,W], bias[3])  ->  Add(x, Unsqueeze(bias, [0, 2, 3]))
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix._families import BROADCASTING
from onnxfix._passes.base import Context, Pass
from onnxfix._results import listed
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.pattern import Builder, PatternRule
from onnxfix._shapes.analysis import Shape, ShapeAnalysis
from onnxfix._shapes.baked_axes import traced_sizes
from onnxfix._shapes.guesses import Choices
from onnxfix._shapes.ops.elementwise import broadcast
from onnxfix._shapes.site import Site
from onnxfix._sizes.algebra import Kind, Size
from onnxfix._sizes.dims import Dim

AxisMap = tuple[int, ...]  # for each axis of an operand, the axis of the result that it belongs on
Sizes = Sequence[Size | int]
LEGACY_ATTRIBUTES = ("broadcast", "axis", "consumed_inputs")


@dataclass(frozen=True)
class Misaligned:
    """The operands of a node that do not fit on the right, each with the places where it does."""

    fits: dict[int, list[AxisMap]]


class Realign(PatternRule[dict[int, list[int]]]):
    """Gives each operand in the decision the axes of size 1 that are listed for it."""

    def pattern(self, op: Any, a: Any, b: Any) -> Any:
        return getattr(op, self.op_type)(a, b, **self.root)

    def build(self, op: Builder, node: ir.Node, added: dict[int, list[int]], /, **_: Any) -> Any:
        operands = {i: op.Unsqueeze(node.inputs[i], axes=axes) for i, axes in added.items()}
        return op.like(node, operands, **dict.fromkeys(LEGACY_ATTRIBUTES))


def plan(context: Context) -> Rewrite:
    rewrite = Rewrite()
    conditions = context.analysis.solver.conditions()
    if not any(condition.node.op_type in BROADCASTING for condition in conditions):
        return rewrite
    analysis = context.analyse([functools.partial(_recognise, ())])
    # An operand that fits at the traced size is not misaligned but folded at that size.
    if folded := _fitting_as_traced(analysis):
        analysis = context.analyse([functools.partial(_recognise, folded)])
    for node, fact in analysis.facts(Misaligned).items():
        result, added = analysis.sizes(node.outputs[0]) or (), {}
        for index, fits in fact.fits.items():
            shape = analysis.sizes(node.inputs[index]) or ()
            axes = _choose(context.choices, node, fits, shape, result)
            added[index] = [axis for axis in range(len(result)) if axis not in axes]
            placed = [shape[axes.index(a)] if a in axes else 1 for a in range(len(result))]
            report(rewrite, node, shape, placed, result)
        rewrite.use(Realign, node, added)
    return rewrite


def report(rewrite: Rewrite, node: ir.Node, old: Sizes, new: Sizes, result: Sizes) -> None:
    message = f"an operand is aligned with the wrong axis of {listed(result)}"
    rewrite.found("misaligned-operand", node, message, listed(old), listed(new))


def is_legacy(node: ir.Node) -> bool:
    is_binary = node.op_type == "Gemm" or (node.op_type in BROADCASTING and len(node.inputs) == 2)
    return is_binary and not node.domain and "broadcast" in node.attributes


def plan_legacy(context: Context) -> Rewrite:
    """Before opset 7, `axis` said where the second operand goes."""
    rewrite = Rewrite()
    for node in context.model.graph.all_nodes():
        if not is_legacy(node):
            continue
        rewrite.use(Realign, node, {})
        if "axis" not in node.attributes:
            continue
        first, second = (context.analysis.sizes(value) for value in node.inputs)
        if first is None or second is None:
            continue
        end = node.attributes["axis"].value % len(first) + len(second)
        if added := list(range(len(second), len(second) + len(first) - end)):
            rewrite.use(Realign, node, {1: added})
            placed = listed([*second, *[1] * len(added)])
            message = "the operand is placed by `axis`, which the runtime no longer takes"
            rewrite.found("misaligned-operand", node, message, listed(second), placed)
    return rewrite


def _choose(
    choices: Choices,
    node: ir.Node,
    fits: list[AxisMap],
    shape: Sequence[Size],
    result: Sequence[Size],
) -> AxisMap:
    if len(fits) == 1:
        return fits[0]
    names = [
        "axis" + "+".join(str(a) for a, size in zip(axes, shape, strict=True) if size != 1)
        for axes in fits
    ]
    message = f"an operand of shape {listed(shape)} fits several axes of {listed(result)}"
    return fits[names.index(choices.ask("ambiguous-axis", node, message, names))]


def _fitting_as_traced(analysis: ShapeAnalysis) -> set[ir.Node]:
    if not analysis.facts(Misaligned):
        return set()
    symbols = analysis.reading.binding.symbols.values()
    known = traced_sizes(analysis)[0] | {s: s.traced for s in symbols if s.recorded}

    def fits(node: ir.Node, index: int) -> bool:
        operand, result = (analysis.sizes(v) or () for v in (node.inputs[index], node.outputs[0]))
        pairs = zip(operand[::-1], result[::-1], strict=False)
        gaps = [a - b for a, b in pairs if 1 not in (a, b)]
        return all(set(gap.symbols) <= set(known) and gap.evaluate(known) == 0 for gap in gaps)

    found = analysis.facts(Misaligned).items()
    return {node for node, fact in found if any(fits(node, index) for index in fact.fits)}


def _recognise(spared: Collection[ir.Node], op: Site) -> bool:
    """Derive the result without the operands that do not fit on the right but fit elsewhere."""
    if op.node.domain or op.node.op_type not in BROADCASTING or op.node in spared:
        return False
    operands = op.present()
    rank = max(len(op.shape(index)) for index in operands)
    full = [op.shape(index) for index in operands if len(op.shape(index)) == rank]
    target = [next((d for d in dims if d.size != 1), dims[0]) for dims in zip(*full, strict=True)]
    found = {}
    for index in operands:
        shape = op.shape(index)
        tail = target[rank - len(shape) :]
        if len(shape) == rank or not any(map(_clash, shape, tail)):
            continue
        varies = any(not d.static for d in tail)
        if not (varies and _repeats_itself(op, index)) and (fits := _placements(shape, target)):
            found[index] = fits
    if found:
        op.note(Misaligned(found))
        op.output(broadcast(op, [index for index in operands if index not in found]))
    return bool(found)


def _clash(a: Dim, b: Dim) -> bool:
    if 1 in (a.size, b.size) or (a.size - b.size).has(Kind.OPAQUE, Kind.DATA):
        return False
    # Two formulas over the same axes may well agree at the sizes that the model takes.
    return a.size != b.size and (a.static or b.static or a.size.symbols != b.size.symbols)


def _repeats_itself(op: Site, index: int) -> bool:
    """Whether the operand is more simply explained as a size that was baked."""
    value, tensor = op.node.inputs[index], op.tensor(index)
    producer = value.producer() if value is not None else None
    if producer is not None and producer.op_type in ("Tile", "Expand", "ConstantOfShape", "Range"):
        return True
    array = tensor.stored.numpy() if tensor.stored is not None else tensor.value
    if array is None or not array.size:
        return False
    counting = array.size > 3 and np.array_equal(array.ravel(), np.arange(array.size))
    return counting or bool((array == array.flat[0]).all())


def _placements(shape: Shape, target: Sequence[Dim]) -> list[AxisMap]:
    """Each way to spread the operand's axes, in order, over axes of the same size."""
    found: dict[AxisMap, AxisMap] = {}
    for axes in itertools.combinations(range(len(target)), len(shape)):
        pairs = [(dim, axis) for dim, axis in zip(shape, axes, strict=True) if dim.size != 1]
        if all(dim.size == target[axis].size for dim, axis in pairs):
            found.setdefault(tuple(axis for _, axis in pairs), axes)
    return list(found.values())


PASS = Pass("misaligned-operand", plan, oracle="upstream")
LEGACY_PASS = Pass("legacy-broadcast", plan_legacy, oracle="none")  # the evaluator ignores `axis`
