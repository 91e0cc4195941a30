"""Reshape: which factor of the input lands on which axis of the output.

At the traced sizes the answer follows from strides alone. `[S, B, 16] -> [12, 4, 8]` at S=12 and
B=2 is `[S, B*2, 8]`, whatever else in the graph happens to be 12 or 2.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxfix._rewrite.edits import Guard
from onnxfix._shapes.analysis import Shape
from onnxfix._shapes.ops import pieces
from onnxfix._shapes.registry import rule
from onnxfix._shapes.site import Site, UnderivableError
from onnxfix._sizes.algebra import Kind, Pair, Size, product
from onnxfix._sizes.dims import Dim, merged


@rule("Reshape")
def reshape(op: Site) -> None:
    if (op.node.name or "").startswith(Guard.PREFIX) and _read_guard(op):
        return
    stored = op.entries(1)
    if op.tensor(0).shape is None:
        op.output(
            size if size.number is None or size.number > 0 else op.unknown() for size in stored
        )
        return
    shape = op.shape(0)
    resolved = [
        shape[axis].size if size == 0 and not op.attr("allowzero", 0) else size
        for axis, size in enumerate(stored)
    ]
    volume = product(dim.size for dim in shape)
    if -1 in resolved:
        resolved[resolved.index(Size.of(-1))] = volume // -product(resolved)
    sized = not any(size.has(Kind.DATA) for size in (volume, *resolved))
    if op.repairing and sized and volume.traced == product(resolved).traced > 0:
        dims = _follow_strides(op, shape, stored, [size.traced for size in resolved])
    elif op.repairing and (around := _around_data(op, shape, stored, resolved)):
        dims = around
    else:
        op.solver.require(volume, product(resolved), True, op.node)
        dims = [Dim(size) for size in resolved]
    op.operand(1, stored, [dim.size for dim in dims], resolved)
    op.output(dims)


def _around_data(op: Site, shape: Shape, stored: list[Size], resolved: list[Size]) -> list[Dim]:
    """Follow the strides on either side of an axis whose size the data decides.

    A -1 may take neighbours of that axis along, as in `[2, boxes, 4] -> [2, -1]`.
    """
    both = [dim.size for dim in shape], resolved
    found = [[a for a, size in enumerate(sizes) if size.has(Kind.DATA)] for sizes in both]
    if [len(axes) for axes in found] != [1, 1]:
        return []
    (old,), (new,) = found
    head, tail, is_inferred = slice(new), slice(new + 1, None), stored[new] == -1
    starts = range(old, -1, -1) if is_inferred else [old]
    ends = range(old + 1, len(shape) + 1) if is_inferred else [old + 1]
    in_head, in_tail = product(resolved[head]).traced, product(resolved[tail]).traced
    start = next((a for a in starts if merged(shape[:a]).traced == in_head), None)
    end = next((a for a in ends if merged(shape[a:]).traced == in_tail), None)
    if start is None or end is None:
        return []
    before, after = (
        _follow_strides(op, dims, stored[part], [size.traced for size in resolved[part]])
        for dims, part in ((shape[:start], head), (shape[end:], tail))
    )
    return [*before, merged(shape[start:end]) if is_inferred else Dim(resolved[new]), *after]


def _read_guard(op: Site) -> bool:
    """A guard of an earlier repair passes its input on, and states a condition."""

    def step_back(node: ir.Node | None, index: int, *op_types: str) -> ir.Node | None:
        value = None if node is None else node.inputs[index]
        producer = None if value is None else value.producer()
        return producer if producer is not None and producer.op_type in op_types else None

    test = step_back(step_back(step_back(op.node, 1, "Add"), 1, "Cast"), 0, "Less", "Not")
    if test is None:
        return False
    if test.op_type == "Not":  # in models that release 0.2 wrote
        equation = step_back(test, 0, "Equal")
    else:
        square = step_back(test, 1, "Mul")
        equation = step_back(square, 0, "Sub") if square and len({*square.inputs}) == 1 else None
    equal, test = equation is not None, equation or test
    if test.op_type == "Not":
        return False
    tensors = [op.analysis.operand(test, index) for index in (0, 1)]
    sides = [tensor.value if tensor.sizes is None else tensor.sizes for tensor in tensors]
    if sides[0] is not None and sides[1] is not None:  # or it tests the value of an input
        op.solver.require(Size.of(sides[0].item()), Size.of(sides[1].item()), equal, op.node)
    op.output(op.along(0) or [1])
    return True


def _follow_strides(op: Site, shape: Shape, stored: list[Size], target: list[int]) -> list[Dim]:
    """Return the output's axes: `[seq, batch, 16] -> [12, 4, 8]` gives `[seq, 2*batch, 8]`."""
    leaves = [leaf for dim in shape for leaf in op.solver.structured(dim).leaves()]
    if any(entry == -1 and size == 1 for entry, size in zip(stored, target, strict=True)):
        leaves = [piece for leaf in leaves for piece in _with_unit_apart(leaf)]
    axes: list[list[Dim]] = [[] for _ in target]
    edges = list(itertools.accumulate(target, lambda a, b: a * b, initial=1))
    start, group, leaves = 1, [], pieces.with_areas_joined(op.analysis, leaves, edges)
    strided = [leaf for leaf in leaves if leaf.traced > 1]
    for leaf, following in itertools.zip_longest(strided, strided[1:]):
        group.append(leaf)
        end = start * math.prod(member.traced for member in group)
        if any(edge % end and end % edge for edge in edges):
            continue  # no axis ends here or can be cut here, as in [6, 4] -> [4, 6]
        if following and pieces.are_areas(op, shape, [*group, following], start, edges):
            continue
        spans = [(axis, max(start, a), min(end, b)) for axis, (a, b) in _ranges(edges)]
        cuts = {axis: b // a for axis, a, b in spans if a < b}
        if len(cuts) == 1 and (lone := _lone_window(op, leaves, merged(group), min(cuts), stored)):
            for axis, piece in lone.items():
                axes[axis].append(piece)
            start, group = end, []
            continue
        is_area = len(group) > 1 and pieces.are_areas(op, shape, group, start, edges)
        for axis, piece in zip(
            cuts, pieces.cut(op, merged(group), cuts, stored, is_area), strict=True
        ):
            axes[axis].append(piece)
        start, group = end, []
    _place_units(op, leaves, axes, edges, stored)
    return [_as_computed(op, merged(a), entry) for a, entry in zip(axes, stored, strict=True)]


def _as_computed(op: Site, dim: Dim, entry: Size) -> Dim:
    """Return the output axis, held to its entry of the target if the graph computes that."""
    if not entry.has(Kind.FREE, Kind.OPAQUE) or _bakes_part(entry, op.solver.size(dim.size)):
        return dim
    if dim.size.has(Kind.MAYBE_BAKED):
        op.equal(dim, entry)
    if op.solver.size(dim.size) != entry and not entry.has(Kind.MAYBE_BAKED):
        return op.equal(Dim(entry), dim)
    return dim


def _bakes_part(entry: Size, required: Size) -> bool:
    """Whether a factor of the entry may be a traced size, as in `7*batch` for `batch*seq`."""
    factor = entry.terms[0][1]
    if len(entry.terms) > 1 or factor < 2 or entry.has(Kind.MAYBE_BAKED):
        return False
    rest = required.divide(entry // factor)
    return rest is not None and rest.traced == factor and not {*rest.symbols} & {*entry.symbols}


def _lone_window(
    op: Site, leaves: list[Dim], whole: Dim, axis: int, stored: list[Size]
) -> dict[int, Dim]:
    """The pieces by axis, where the graph itself cuts `whole` into what was one window."""
    window = stored[axis].number
    if window != whole.traced or not whole.size.has(Kind.FREE):
        return {}
    for beside in (a for a in (axis - 1, axis + 1) if 0 <= a < len(stored)):
        if (count := stored[beside]) == whole.size // window and Dim(count) not in leaves:
            op.solver.require(count * window, whole.size, True, op.node)
            found = {beside: Dim(count), axis: Dim.of(window)}
            pieces.note(op, whole, {a: found[a] for a in sorted(found)}, stored)
            return found
    return {}


def _with_unit_apart(leaf: Dim) -> list[Dim]:
    """`16*h` at h=1, as its two factors."""
    unit = leaf.size.divide(leaf.traced) if leaf.traced > 1 else None
    return [Dim(unit), Dim.of(leaf.traced)] if unit is not None and unit.symbol else [leaf]


def _ranges(edges: Sequence[int]) -> list[tuple[int, tuple[int, int]]]:
    return list(enumerate(itertools.pairwise(edges)))


def _place_units(
    op: Site, leaves: list[Dim], axes: list[list[Dim]], edges: list[int], stored: list[Size]
) -> None:
    """Add the free factors that were 1 at export to `axes`. They have no stride, so order serves.

    In `[batch, 6] -> [1, 2, 3]` at batch=1, the batch may join the 1 or the 2.
    """
    offsets = itertools.accumulate((leaf.traced for leaf in leaves), operator.mul, initial=1)
    units_at: dict[int, list[Dim]] = {}
    for offset, leaf in zip(offsets, leaves, strict=False):
        if leaf.traced == 1:
            units_at.setdefault(offset, []).append(leaf)
    asked = Counter[str]()
    for offset, units in units_at.items():
        near = [axis for axis, (a, b) in _ranges(edges) if a <= offset <= b]
        gap = _Gap(units, near, [axis for axis in near if edges[axis] == edges[axis + 1]])
        for unit in gap.free:
            if not axes:
                op.fix(unit)
                continue
            axis = _evident_axis(op, gap, unit, stored)
            axis = _ask_for_axis(op, unit, near, asked) if axis is None else axis
            before = itertools.accumulate((piece.traced for piece in axes[axis]), operator.mul)
            axes[axis].insert(sum(edges[axis] * n <= offset for n in before), unit)


@dataclass(frozen=True)
class _Gap:
    """A place between two strides of a Reshape's input, where factors of size 1 lie."""

    units: list[Dim]
    near: list[int]  # the axes of the output that touch this place
    ones: list[int]  # those of them that have size 1

    @property
    def free(self) -> list[Dim]:
        return [unit for unit in self.units if unit.size.has(Kind.FREE, Kind.OPAQUE)]


def _evident_axis(op: Site, gap: _Gap, unit: Dim, stored: list[Size]) -> int | None:
    """Return the output axis that the target or the order gives a factor of size 1, if any."""
    near, ones, source = gap.near, gap.ones, op.shape(0)
    is_batch = unit.size == op.analysis.reading.batch
    # A feature map or a count of windows that came to 1 is no axis that the author has named.
    is_inner = any(isinstance(atom, Pair) for atom in unit.size.atoms)
    named = [a for a in near if stored[a].number is None and stored[a].divide(unit.size)]
    if is_inner:
        named += [a for a in near if stored[a].symbols == unit.size.symbols]
    if len(gap.free) == len(ones) == 1 and not any(unit in dim.leaves() for dim in source):
        named += [axis for axis in ones if stored[axis] == -1]
    if named:
        return named[0]
    if len(ones) == len(gap.units) and (is_batch or unit in source):
        return ones[gap.units.index(unit)]
    if len(ones) == len(gap.free) and is_batch:
        return ones[gap.free.index(unit)]
    if is_inner and (inferred := [a for a in near if stored[a] == -1]):
        return inferred[0]
    return (ones or near[-1:])[0] if len(near) == 1 or is_batch else None


def _ask_for_axis(op: Site, unit: Dim, near: list[int], asked: Counter[str]) -> int:
    name, options = unit.size.symbols[0].name, [f"axis{axis}" for axis in near]
    asked[name] += 1
    topic = name if asked[name] == 1 else f"{name}.{asked[name]}"
    message = f"{unit.size} was 1 at export, so the file does not show where it goes"
    choice = op.choices.ask("unit-axis", op.node, message, options, topic=topic, along=[unit.size])
    return near[options.index(choice)]


@rule("Flatten")
def flatten(op: Site) -> None:
    shape = op.shape(0)
    axis = op.attr("axis", 1)
    if not -len(shape) <= axis <= len(shape):
        raise UnderivableError
    op.output([merged(shape[:axis]), merged(shape[axis:])])
