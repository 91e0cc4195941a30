"""Numbers near a sum over an axis, or on positions along it. Marks carry that from node to node."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnxfix._families import CARRIERS, MIXERS, REDUCTIONS, VIEWS, family
from onnxfix._graphs import key
from onnxfix._passes.sizes.scalars.forms import ONE, Form, Match, constant, is_uniform
from onnxfix._shapes.analysis import How, ShapeAnalysis
from onnxfix._shapes.indices import strides
from onnxfix._shapes.priors import SMALL
from onnxfix._shapes.roles import ORDERINGS
from onnxfix._sizes.algebra import Kind, Size, product

# How many nodes a mark travels. CUT marks a stride, by which a flat position is cut into two.
REACH = {How.SUM: 6, How.MEAN: 4, How.DOT: 4, How.POSITION: 12, How.CUT: 6}
PASSES_THROUGH = CARRIERS | MIXERS | set(REDUCTIONS)
# A factor may as well be applied after these, and so belongs to a sum that follows them.
SCALING = (*VIEWS, *family("Mul Div Where Relu Cast Dropout Identity Transpose Trilu"))
AHEAD = 3  # nodes
COMPARISONS = (*ORDERINGS, "Equal")


@dataclass(frozen=True)
class Mark:
    """A value scales with `size`, or holds positions up to it."""

    size: Size
    how: How
    fits_a_fixed_axis: bool = False  # a fixed axis of the same length was summed over as well


Reaches = dict[Mark, int]  # how many more nodes each mark travels


def find(
    analysis: ShapeAnalysis, ramps: Mapping[ir.Node, list[Size]], edited: Container[str]
) -> Iterator[Match]:
    """Yield each such number. `edited` has the nodes whose matches have been taken so far."""
    sources = _sources(analysis)
    marks: dict[ir.Value, Reaches] = {}
    for node in analysis.nodes:
        own = _arriving(analysis, node, marks, ramps.get(node, ()))
        fresh = sources.get(node, [])
        if any(mark.how is How.DOT for mark in fresh) and _is_weighted_mean(node, edited):
            fresh = []
        yield from _examine(analysis, node, list(own), sources)
        if key(node) in edited and node.op_type in ("Div", "Mul"):  # a sum is divided only once
            own = {m: reach for m, reach in own.items() if m.how not in (How.SUM, How.DOT)}
        if leaving := own | {mark: REACH[mark.how] for mark in _with_nested_sums(fresh, own)}:
            # Only the indices of a TopK are positions.
            results = node.outputs[1:] if node.op_type == "TopK" else node.outputs
            marks |= dict.fromkeys(results, leaving)


def _arriving(
    analysis: ShapeAnalysis, node: ir.Node, marks: Mapping[ir.Value, Reaches], ramps: Iterable[Size]
) -> Reaches:
    """Return the marks that reach a node from its operands, and those of its own ramps."""
    found = dict.fromkeys((Mark(size, How.POSITION) for size in ramps), REACH[How.POSITION])
    if node.op_type in PASSES_THROUGH:
        for value in filter(None, node.inputs if node.op_type in MIXERS else node.inputs[:1]):
            for mark, reach in marks.get(value, {}).items():
                found[mark] = max(found.get(mark, 0), reach - 1)
    count = _count(analysis, node)
    return {
        replace(mark, fits_a_fixed_axis=True) if count == mark.size.traced else mark: reach
        for mark, reach in found.items()
        if reach > 0
    }


def _with_nested_sums(fresh: list[Mark], earlier: Iterable[Mark]) -> list[Mark]:
    """A sum over `width` of a sum over `height` is also one over `height*width`."""
    sums = [m.size for m in earlier if m.how == How.SUM and m not in fresh]
    return fresh + [Mark(m.size * s, How.SUM) for m in fresh if m.how == How.SUM for s in sums]


def _is_weighted_mean(product_: ir.Node, edited: Container[str]) -> bool:
    """Whether an operand of a product was normalised already, by a Softmax or by the length."""
    near = list(product_.predecessors())
    for _ in range(AHEAD):
        near += [p for node in near if node.op_type in SCALING for p in node.predecessors()]
    return any(node.op_type == "Softmax" or key(node) in edited for node in near)


def _count(analysis: ShapeAnalysis, node: ir.Node) -> Size | None:
    """How many elements a reduction combines."""
    if node.op_type not in REDUCTIONS:
        return None
    before, after = analysis.sizes(node.inputs[0]), analysis.sizes(node.outputs[0])
    return None if before is None or after is None else product(before).divide(product(after))


def _sources(analysis: ShapeAnalysis) -> dict[ir.Node, list[Mark]]:
    found: dict[ir.Node, list[Mark]] = {}
    for across in analysis.across:
        dim, node = analysis.solver.structured(across.dim), across.node
        if across.how not in REACH or across.how is How.CUT or not dim.size.has(Kind.FREE):
            continue
        marks = found.setdefault(node, [])
        marks += [Mark(size, How.CUT) for size in strides(dim) if across.how == How.POSITION]
        marks.append(Mark(dim.size, across.how))
        after = analysis.sizes(node.outputs[0])
        if (count := _count(analysis, node)) is not None:
            marks.insert(0, Mark(count, across.how))
        elif across.how == How.DOT and after is not None and len(after) > 1:
            marks.append(Mark(dim.size * after[-1], How.DOT))  # a Gram matrix, over C*H*W
    for node in analysis.nodes:
        length = analysis.sizes(node.outputs[0]) if node.op_type == "Range" else None
        if length and length[0].has(Kind.FREE):
            found[node] = [Mark(length[0], How.POSITION)]
    return {
        node: [m for m in dict.fromkeys(marks) if all(s.recorded for s in m.size.symbols)]
        for node, marks in found.items()
    }


def _factors(analysis: ShapeAnalysis, mark: Mark) -> Iterator[Form]:
    """What a marked value may be multiplied by, the likeliest first."""
    size, count = mark.size, mark.size.traced
    if mark.how in (How.SUM, How.CUT) or (mark.how == How.DOT and count > 2):
        yield Form(
            ONE, size, sure=not mark.fits_a_fixed_axis and (mark.how != How.DOT or count > 4)
        )
    if mark.how == How.MEAN and count > 2:
        yield Form(size, size - 1, sure=count > 3)
        yield Form(size, ONE, sure=False)
    if mark.how in (How.SUM, How.MEAN, How.DOT) and count > 3:
        yield Form(ONE, size - 1, sure=mark.how == How.SUM)
    if mark.how in (How.SUM, How.DOT) and count > 2:
        yield Form(ONE, size, sure=False, power=0.5)
    if mark.how == How.POSITION:
        for extent in _extents(analysis, mark):
            forms = (Form(ONE, extent, False, factor=factor) for factor in (1, 2))
            yield from (form for form in forms if 0 < form.traced < 0.5)


def _extents(analysis: ShapeAnalysis, mark: Mark) -> list[Size]:
    """The sizes that positions are measured against: their own axis, and the input's."""
    inputs = [Size.of(symbol) for symbol in mark.size.symbols]
    return [size - less for size in dict.fromkeys([mark.size, *inputs]) for less in (0, 1)]


def _examine(
    analysis: ShapeAnalysis, node: ir.Node, marks: list[Mark], sources: dict[ir.Node, list[Mark]]
) -> Iterator[Match]:
    """Yield each constant operand of the node that equals a function of a marked size."""
    kind, compares = node.op_type, node.op_type in COMPARISONS
    if not compares and kind not in ("Mul", "Div", "Mod", "Add", "Sub", "Min", "Clip"):
        return
    for index in range(len(node.inputs)):
        if (array := constant(analysis, node, index)) is None or not is_uniform(array):
            continue
        if kind == "Mul" or (kind in ("Div", "Mod") and index == 1):
            near, far = _as_a_factor(analysis, node, marks, sources)
        else:
            near, far = _as_a_position(analysis, node, index, marks), []
        for group, is_common in ((near, compares), (far, True)):
            if fitting := {str(form): form for form in group if form.fits(array.flat[0])}:
                readings = [
                    [replace(form, sure=form.sure or _is_unbiasing(analysis, node, form))]
                    for form in fitting.values()
                ]
                yield Match(node, index, array, readings, is_common)
                break


def _as_a_factor(
    analysis: ShapeAnalysis, node: ir.Node, marks: list[Mark], sources: dict[ir.Node, list[Mark]]
) -> tuple[list[Form], list[Form]]:
    """Return what the operand of a Mul or a Div may be: by nearby sums, and by later ones."""
    following = (m for user in node.successors() for m in sources.get(user, ()))
    sums = (f for m in following if m.how == How.SUM for f in _factors(analysis, m))
    near = [replace(form, sure=False) for form in sums if form.sure]
    near += [form for mark in marks for form in _factors(analysis, mark)]
    far = list(_means_ahead(analysis, node, sources))
    if node.op_type == "Mul":
        return near, far
    return [form.inverse() for form in near], [form.inverse() for form in far]


def _as_a_position(
    analysis: ShapeAnalysis, node: ir.Node, index: int, marks: list[Mark]
) -> list[Form]:
    """Return the lengths that positions may be compared with or moved by, as in `arange < 12`."""
    if node.op_type in ("Div", "Mod"):
        return []
    sure = node.op_type in COMPARISONS and _is_ramp(analysis, node, 1 - index)
    return [
        Form(extent, ONE, sure and extent.traced > SMALL and mark.size - extent in (0, 1))
        for mark in marks
        if mark.how == How.POSITION
        for extent in _extents(analysis, mark)
        if extent.traced > 3
    ]


def _means_ahead(
    analysis: ShapeAnalysis, node: ir.Node, sources: dict[ir.Node, list[Mark]]
) -> Iterator[Form]:
    """`1/size` for the axes of the node's result that a product or a sum is about to contract."""
    own, users = analysis.sizes(node.outputs[0]) or (), list(node.successors())
    for _ in range(AHEAD):
        for mark in (mark for user in users for mark in sources.get(user, ())):
            count = mark.size.traced
            if mark.how in (How.SUM, How.DOT) and mark.size in own and count > SMALL:
                # Attention scales by the root of a fixed width.
                yield Form(ONE, mark.size, not any(map(analysis.is_fixed, (count, count**2))))
        users = [u for user in users if user.op_type in SCALING for u in user.successors()]


def _is_ramp(analysis: ShapeAnalysis, node: ir.Node, index: int) -> bool:
    """Whether the operand is 0, 1, 2, ... itself, and no distance or other function of it."""
    tensor = analysis.operand(node, index)
    if tensor.value is not None:
        return np.array_equal(tensor.value.ravel(), np.arange(tensor.value.size))
    return tensor.peak is not None and tensor.peak + 1 in (analysis.sizes(node.inputs[index]) or ())


def _is_unbiasing(analysis: ShapeAnalysis, node: ir.Node, form: Form) -> bool:
    """Whether the node is one half of `mean * n / (n - 1)`."""
    if form.bottom != 1 or node.op_type not in ("Mul", "Div"):
        return False
    scales = node.op_type == "Mul"
    kind, number = ("Div", form.traced - 1) if scales else ("Mul", form.traced + 1)
    return any(
        (value := analysis.operand(other, index).value) is not None
        and bool(np.all(value == number))
        for other in (node.successors() if scales else node.predecessors())
        if other.op_type == kind
        for index in (0, 1)
    )
