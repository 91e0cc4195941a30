"""Reshape: which factor of the input lands on which axis of the output.

At the traced sizes the answer follows from strides alone. `[S, B, 16] -> [12, 4, 8]` at S=12 and
B=2 is `[S, B*2, 8]`, whatever else in the graph happens to be 12 or 2.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Sequence

import onnx_ir as ir

from onnxfix._results import listed
from onnxfix._rewrite.edits import Guard
from onnxfix._shapes.analysis import How, Shape
from onnxfix._shapes.registry import rule
from onnxfix._shapes.site import Site, Turn, UnderivableError
from onnxfix._sizes.algebra import Kind, Size, product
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
    """Follow the strides on either side of a kept axis whose size the data decides."""
    both = [dim.size for dim in shape], resolved
    found = [[a for a, size in enumerate(sizes) if size.has(Kind.DATA)] for sizes in both]
    if [len(axes) for axes in found] != [1, 1]:
        return []
    (old,), (new,) = found
    sides = [(shape[:old], slice(new)), (shape[old + 1 :], slice(new + 1, None))]
    if any(merged(dims).traced != product(resolved[part]).traced for dims, part in sides):
        return []
    before, after = (
        _follow_strides(op, dims, stored[part], [size.traced for size in resolved[part]])
        for dims, part in sides
    )
    return [*before, shape[old] if stored[new] == -1 else Dim(resolved[new]), *after]


def _read_guard(op: Site) -> bool:
    """A guard of an earlier repair passes its input on, and states a condition."""

    def step_back(node: ir.Node | None, index: int, *op_types: str) -> ir.Node | None:
        value = None if node is None else node.inputs[index]
        producer = None if value is None else value.producer()
        return producer if producer is not None and producer.op_type in op_types else None

    test = step_back(step_back(step_back(op.node, 1, "Add"), 1, "Cast"), 0, "Less", "Not")
    equal = test is not None and test.op_type == "Not"
    if (test := step_back(test, 0, "Equal") if equal else test) is None:
        return False
    tensors = [op.analysis.operand(test, index) for index in (0, 1)]
    sides = [tensor.value if tensor.sizes is None else tensor.sizes for tensor in tensors]
    if sides[0] is None or sides[1] is None:
        return False
    op.solver.require(Size.of(sides[0].item()), Size.of(sides[1].item()), equal, op.node)
    op.output(op.along(0))
    return True


def _follow_strides(op: Site, shape: Shape, stored: list[Size], target: list[int]) -> list[Dim]:
    leaves = [leaf for dim in shape for leaf in op.solver.structured(dim).leaves()]
    if any(entry == -1 and size == 1 for entry, size in zip(stored, target, strict=True)):
        leaves = [piece for leaf in leaves for piece in _with_unit_apart(leaf)]
    axes: list[list[Dim]] = [[] for _ in target]
    edges = list(itertools.accumulate(target, lambda a, b: a * b, initial=1))
    start, group = 1, []
    for leaf in (leaf for leaf in leaves if leaf.traced > 1):
        group.append(leaf)
        end = start * math.prod(member.traced for member in group)
        if any(edge % end and end % edge for edge in edges):
            continue  # no axis ends here or can be cut here, as in [6, 4] -> [4, 6]
        spans = [(axis, max(start, a), min(end, b)) for axis, (a, b) in _ranges(edges)]
        cuts = {axis: b // a for axis, a, b in spans if a < b}
        for axis, piece in zip(cuts, _cut(op, merged(group), cuts, stored), strict=True):
            axes[axis].append(piece)
        start, group = end, []
    _place_units(op, leaves, axes, edges, stored)
    dims = [merged(pieces) for pieces in axes]
    for axis, size in enumerate(stored):
        if size.has(Kind.FREE, Kind.OPAQUE):  # derived in the graph, so it is no baked number
            if dims[axis].size.has(Kind.MAYBE_BAKED):
                op.equal(dims[axis], size)
            if op.solver.size(dims[axis].size) != size and not size.has(Kind.MAYBE_BAKED):
                dims[axis] = op.equal(Dim(size), dims[axis])
    return dims


def _with_unit_apart(leaf: Dim) -> list[Dim]:
    """`16*h` at h=1, as its two factors."""
    unit = leaf.size.divide(leaf.traced) if leaf.traced > 1 else None
    return [Dim(unit), Dim.of(leaf.traced)] if unit is not None and unit.symbol else [leaf]


def _ranges(edges: Sequence[int]) -> list[tuple[int, tuple[int, int]]]:
    return list(enumerate(itertools.pairwise(edges)))


def _cut(op: Site, whole: Dim, cuts: dict[int, int], stored: list[Size]) -> list[Dim]:
    """Cut one factor into pieces. Which of them grows is left to the consumers, if they can say."""
    if len(cuts) == 1:
        return [whole]
    if whole.static:
        return [Dim.of(count) for count in cuts.values()]
    pieces = [op.maybe_baked(count) for count in cuts.values()]
    op.equal(Dim(whole.size), merged(pieces))
    inferred = [stored[axis] == -1 for axis in cuts]
    op.later(Turn.SPLITS, lambda: _settle_cut(op, whole, pieces, inferred), after=whole)
    return pieces


def _settle_cut(op: Site, whole: Dim, pieces: list[Dim], inferred: list[bool]) -> None:
    size = op.solver.size(whole.size)
    loose = [i for i, p in enumerate(pieces) if op.solver.size(p.size).has(Kind.MAYBE_BAKED)]
    if not loose or not size.has(Kind.FREE, Kind.OPAQUE):
        return
    known = product(op.solver.size(p.size) for i, p in enumerate(pieces) if i not in loose)
    options = [
        [Size.of(pieces[i].traced), *op.analysis.candidates(pieces[i].traced)] for i in loose
    ]
    exact = set()
    for sizes in itertools.islice(itertools.product(*options), 256):
        for k in range(len(loose)):
            if (rest := size.divide(known * product(sizes[:k] + sizes[k + 1 :]))) is not None:
                exact.add((*sizes[:k], rest, *sizes[k + 1 :]))
    if len(exact) > 1:  # prefer sizes that the graph already has
        exact = {e for e in exact if all(s in o for s, o in zip(e, options, strict=True))}
    if len(exact) == 1:
        for i, found in zip(loose, exact.pop(), strict=True):
            op.equal(pieces[i], found)
        return
    # A piece that a table or an attention spans is a window. Otherwise blocks usually outnumber
    # their length.
    tables = {
        symbol
        for shape in op.analysis.constants.values()
        for dim in shape
        for symbol in op.solver.size(dim.size).symbols
    }
    attended = {
        symbol
        for across in op.analysis.across
        if across.how == How.DOT
        for symbol in op.solver.size(across.dim.size).symbols
    }
    likely = [i for i in loose if not tables.intersection(op.solver.size(pieces[i].size).symbols)]
    if len(likely) != 1:
        likely = [i for i in loose if attended.isdisjoint(op.solver.size(pieces[i].size).symbols)]
    if len(likely) != 1:
        counts = [pieces[i].traced for i in loose]
        largest = [i for i in loose if sum(n >= pieces[i].traced for n in counts) == 1]
        likely = [i for i in loose if inferred[i] and i in (loose[0], *largest)]
        if not any(inferred[i] for i in loose) and largest == loose[:1]:
            likely = largest
    names = {f"piece{i}": i for i in loose}
    choice = op.choices.ask(
        "ambiguous-split",
        op.node,
        f"{size} is cut into {listed(p.traced for p in pieces)}, and one piece must grow with it",
        list(names),
        default=f"piece{likely[0]}" if len(likely) == 1 else None,
        topic=size.symbols[0].name,
    )
    for i in loose:
        if i != names[choice]:
            op.fix(pieces[i])


def _place_units(
    op: Site, leaves: list[Dim], axes: list[list[Dim]], edges: list[int], stored: list[Size]
) -> None:
    """Place the factors that were 1 at export. They have no stride, so order has to serve."""
    offsets = itertools.accumulate((leaf.traced for leaf in leaves), lambda a, b: a * b, initial=1)
    gaps: dict[int, list[Dim]] = {}
    whole_axes, asked = op.shape(0), Counter[str]()
    for offset, leaf in zip(offsets, leaves, strict=False):
        if leaf.traced == 1:
            gaps.setdefault(offset, []).append(leaf)
    for offset, units in gaps.items():
        free = [unit for unit in units if unit.size.has(Kind.FREE, Kind.OPAQUE)]
        if not free:
            continue
        if not axes:
            op.fix(merged(free))
            continue
        near = [axis for axis, (a, b) in _ranges(edges) if a <= offset <= b]
        ones = [axis for axis in near if edges[axis] == edges[axis + 1]]
        for index, unit in enumerate(free):
            named = [a for a in near if stored[a].number is None and stored[a].divide(unit.size)]
            is_batch = unit.size == op.analysis.reading.batch
            if len(free) == len(ones) == 1 and not any(unit in d.leaves() for d in whole_axes):
                named += [axis for axis in ones if stored[axis] == -1]
            if named:
                axis = named[0]
            elif len(ones) == len(units) and (is_batch or unit in whole_axes):
                axis = ones[units.index(unit)]
            elif len(ones) == len(free) and is_batch:
                axis = ones[index]
            elif len(near) == 1 or is_batch:
                axis = (ones or near[-1:])[0]
            else:
                message = f"{unit.size} was 1 at export, so the file does not show where it goes"
                options = [f"axis{a}" for a in near]
                name = unit.size.symbols[0].name
                asked[name] += 1
                topic = name if asked[name] == 1 else f"{name}.{asked[name]}"
                choice = op.choices.ask("unit-axis", op.node, message, options, topic=topic)
                axis = near[options.index(choice)]
            before = itertools.accumulate((p.traced for p in axes[axis]), lambda a, b: a * b)
            axes[axis].insert(sum(edges[axis] * n <= offset for n in before), unit)


@rule("Flatten")
def flatten(op: Site) -> None:
    shape = op.shape(0)
    axis = op.attr("axis", 1)
    if not -len(shape) <= axis <= len(shape):
        raise UnderivableError
    op.output([merged(shape[:axis]), merged(shape[axis:])])
