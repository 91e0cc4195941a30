"""Reshape: which factor of the input lands on which axis of the output.

At the traced sizes the answer follows from strides alone. `[S, B, 16] -> [12, 4, 8]` at S=12 and
B=2 is `[S, B*2, 8]`, whatever else in the graph happens to be 12 or 2.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from onnxfix._analysis.dims import Dim, merged
from onnxfix._analysis.site import Site, UnderivableError, rule
from onnxfix._analysis.sizes import Kind, Size, product
from onnxfix._analysis.trace import Shape
from onnxfix._findings import listed


@rule("Reshape")
def reshape(op: Site) -> None:
    held = op.entries(1)
    if op.tensor(0).shape is None:
        op.output(size if size.number is None or size.number > 0 else op.unknown() for size in held)
        return
    shape = op.shape(0)
    means = [
        shape[axis].size if size == 0 and not op.attr("allowzero", 0) else size
        for axis, size in enumerate(held)
    ]
    volume = product(dim.size for dim in shape)
    if -1 in means:
        means[means.index(Size.of(-1))] = volume // -product(means)
    sized = not any(size.has(Kind.DATA) for size in (volume, *means))
    if op.repairing and sized and volume.traced == product(means).traced > 0:
        dims = _follow_strides(op, shape, held, [size.traced for size in means])
    else:
        op.solver.require(volume, product(means), True, op.node)
        dims = [Dim(size) for size in means]
    op.operand(1, held, [dim.size for dim in dims], means)
    op.output(dims)


def _follow_strides(op: Site, shape: Shape, held: list[Size], target: list[int]) -> list[Dim]:
    leaves = [leaf for dim in shape for leaf in op.solver.structured(dim).leaves()]
    if any(entry == -1 and size == 1 for entry, size in zip(held, target, strict=True)):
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
        for axis, piece in zip(cuts, _cut(op, merged(group), cuts, held), strict=True):
            axes[axis].append(piece)
        start, group = end, []
    _place_units(op, leaves, axes, edges, held)
    dims = [merged(pieces) for pieces in axes]
    for axis, size in enumerate(held):
        if size.has(Kind.FREE, Kind.OPAQUE):  # derived in the graph, so it is no baked number
            if dims[axis].size.has(Kind.OPEN):
                op.equal(dims[axis], size)
            if op.solver.size(dims[axis].size) != size and not size.has(Kind.OPEN):
                dims[axis] = op.equal(Dim(size), dims[axis])
    return dims


def _with_unit_apart(leaf: Dim) -> list[Dim]:
    """`16*h` at h=1, as its two factors."""
    unit = leaf.size.divide(leaf.traced) if leaf.traced > 1 else None
    return [Dim(unit), Dim.of(leaf.traced)] if unit is not None and unit.symbol else [leaf]


def _ranges(edges: Sequence[int]) -> list[tuple[int, tuple[int, int]]]:
    return list(enumerate(itertools.pairwise(edges)))


def _cut(op: Site, whole: Dim, cuts: dict[int, int], held: list[Size]) -> list[Dim]:
    """Cut one factor into pieces. Which of them grows is left to the consumers, if they can say."""
    if len(cuts) == 1:
        return [whole]
    if whole.static:
        return [Dim.of(count) for count in cuts.values()]
    pieces = [op.open(count) for count in cuts.values()]
    op.equal(Dim(whole.size), merged(pieces))
    inferred = [held[axis] == -1 for axis in cuts]
    op.later(1, lambda: _settle_cut(op, whole, pieces, inferred), after=whole)
    return pieces


def _settle_cut(op: Site, whole: Dim, pieces: list[Dim], inferred: list[bool]) -> None:
    size = op.solver.size(whole.size)
    loose = [i for i, p in enumerate(pieces) if op.solver.size(p.size).has(Kind.OPEN)]
    if not loose or not size.has(Kind.FREE, Kind.OPAQUE):
        return
    known = product(op.solver.size(p.size) for i, p in enumerate(pieces) if i not in loose)
    options = [[Size.of(pieces[i].traced), *op.trace.candidates(pieces[i].traced)] for i in loose]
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
        for shape in op.trace.constants.values()
        for dim in shape
        for symbol in op.solver.size(dim.size).symbols
    }
    attended = {
        symbol
        for across in op.trace.across
        if across.how == "dot"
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
    op: Site, leaves: list[Dim], axes: list[list[Dim]], edges: list[int], held: list[Size]
) -> None:
    """Place the factors that were 1 at export. They have no stride, so order has to serve."""
    offsets = itertools.accumulate((leaf.traced for leaf in leaves), lambda a, b: a * b, initial=1)
    gaps: dict[int, list[Dim]] = {}
    whole_axes = op.shape(0)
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
            named = [a for a in near if held[a].number is None and held[a].divide(unit.size)]
            is_batch = unit.size == op.trace.reading.batch
            if len(free) == len(ones) == 1 and not any(unit in d.leaves() for d in whole_axes):
                named += [axis for axis in ones if held[axis] == -1]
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
                topic = unit.size.symbols[0].name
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
