"""A Reshape cuts a free axis into pieces, and one of them must grow with it.

`[32, C] -> [8, 4, C]` is `[height/4, 4, C]` for windows of 4, and `[8, height/8, C]` for a grid
of 8. The consumers settle that where they can. Else the rest of the graph is asked.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from onnxfix._results import listed
from onnxfix._shapes.analysis import How, Shape, ShapeAnalysis
from onnxfix._shapes.site import Site, Turn
from onnxfix._sizes.algebra import Kind, Size, Symbol, product
from onnxfix._sizes.dims import Dim, merged

CODE = "ambiguous-split"


@dataclass(frozen=True)
class Cut:
    """`whole` is cut into `pieces`. `is_area` says that it is a flattened map."""

    whole: Dim
    pieces: list[Dim]
    inferred: list[bool]  # whether the target has -1 for the piece
    is_area: bool


@dataclass(frozen=True)
class Cuts:
    """The fact that a Reshape makes these cuts."""

    cuts: list[Cut]


def all_cuts(analysis: ShapeAnalysis) -> Iterator[Cut]:
    return (cut for fact in analysis.facts(Cuts).values() for cut in fact.cuts)


@dataclass
class _Index:
    """The cuts that Reshapes have made so far. Layers repeat, so they are listed by their kind."""

    areas: list[Cut] = field(default_factory=list)
    # By the number of pieces, one's position and its traced size, and then by the traced whole.
    alike: dict[tuple[int, int, int], dict[int, list[Cut]]] = field(default_factory=dict)


def are_areas(op: Site, shape: Shape, group: list[Dim], start: int, edges: Sequence[int]) -> bool:
    """Whether a flattened map is cut in two as a whole, as in `[h*w] -> [4, h*w/4]`.

    Such a cut may fall between two rows by chance. It counts rows only if the user says so.
    """
    whole = merged(group)
    end = start * whole.traced
    inside = [edge for edge in dict.fromkeys(edges) if start < edge < end]
    if len(group) != 2 or len(inside) != 1 or not {start, end} <= set(edges):
        return False
    holds_batch = op.analysis.reading.holds_batch
    if not all(leaf.size.has(Kind.FREE) and not holds_batch(leaf.size) for leaf in group):
        return False
    border, topic = start * group[0].traced, whole.size.symbols[0].name
    by_rows = border % inside[0] == 0 and op.choices.answer(CODE, op.node, topic) == "piece0"
    is_flat = any(op.solver.structured(dim) == whole for dim in shape)
    return is_flat and inside[0] < border and not by_rows


def with_areas_joined(
    analysis: ShapeAnalysis, leaves: list[Dim], edges: Sequence[int]
) -> list[Dim]:
    """The factors, with the height and width of a map in place of areas that are joined again."""
    for made in analysis.shared(_Index).areas:
        areas = list(map(analysis.solver.resolve, made.pieces))
        for k in (k for k in range(len(leaves) - 1) if leaves[k : k + 2] == areas):
            if merged(leaves[: k + 1]).traced not in edges:
                return [*leaves[:k], *analysis.solver.resolve(made.whole).factors, *leaves[k + 2 :]]
    return leaves


def cut(
    op: Site, whole: Dim, counts: dict[int, int], stored: list[Size], is_area: bool
) -> list[Dim]:
    """Cut one factor into pieces. `counts` has their traced sizes, by output axis."""
    if len(counts) == 1:
        return [whole]
    if whole.static:
        return [Dim.of(count) for count in counts.values()]
    pieces = [op.maybe_baked(count) for count in counts.values()]
    op.equal(Dim(whole.size), merged(pieces))
    made = note(op, whole, dict(zip(counts, pieces, strict=True)), stored, is_area)
    op.later(Turn.SPLITS, lambda: _settle(op, made), after=whole)
    return pieces


def note(
    op: Site, whole: Dim, pieces: dict[int, Dim], stored: list[Size], is_area: bool = False
) -> Cut:
    made = Cut(whole, list(pieces.values()), [stored[axis] == -1 for axis in pieces], is_area)
    op.analysis.facts(Cuts).setdefault(op.node, Cuts([])).cuts.append(made)
    cuts = op.analysis.shared(_Index)
    cuts.areas += [made] if is_area else []
    for index, piece in enumerate(made.pieces):
        stages = cuts.alike.setdefault((len(pieces), index, piece.traced), {})
        stages.setdefault(whole.traced, []).append(made)
    return made


def _settle(op: Site, cut: Cut) -> None:
    size, pieces = op.solver.size(cut.whole.size), cut.pieces
    loose = [i for i, p in enumerate(pieces) if op.solver.size(p.size).has(Kind.MAYBE_BAKED)]
    if not loose or not size.has(Kind.FREE, Kind.OPAQUE):
        return
    exact = dict(zip(loose, _as_known_sizes(op, size, pieces, loose) or (), strict=False))
    recurring = {i for i in loose if size.symbols[1:] == () and _recurs(op.analysis, cut, i, size)}
    # After windows of 4 and a stride, an axis is `2*n` by chance.
    if exact and not any(exact[i].symbols for i in recurring):
        for i, found in exact.items():
            op.equal(pieces[i], found)
        return
    names, likely = {f"piece{i}": i for i in loose}, _likely(op.analysis, cut, loose)
    choice = op.choices.ask(
        CODE,
        op.node,
        f"{size} is cut into {listed(p.traced for p in pieces)}, and one piece must grow with it",
        list(names),
        default=None if likely is None else f"piece{likely}",
        topic=size.symbols[0].name,
        along=[size],
    )
    for i in loose:
        if i != names[choice]:
            op.fix(pieces[i])


def _as_known_sizes(
    op: Site, size: Size, pieces: list[Dim], loose: list[int]
) -> tuple[Size, ...] | None:
    """The one way, if there is just one, in which the loose pieces multiply to `size` exactly."""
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
    return exact.pop() if len(exact) == 1 else None


def _likely(analysis: ShapeAnalysis, cut: Cut, loose: list[int]) -> int | None:
    """The piece that grows, by the strongest sign that leaves just one."""

    def among(dims: Iterator[Dim]) -> set[int]:
        symbols: set[Symbol] = {s for dim in dims for s in analysis.solver.size(dim.size).symbols}
        own = {i: analysis.solver.size(cut.pieces[i].size).symbols for i in loose}
        return {i for i in loose if any(s.kind is Kind.MAYBE_BAKED for s in symbols & {*own[i]})}

    tabled = among(dim for shape in analysis.constants.values() for dim in shape)
    attended = among(across.dim for across in analysis.across if across.how is How.DOT)
    last, batch = len(cut.pieces) - 1, analysis.reading.batch
    whole = analysis.solver.size(cut.whole.size)
    rows = batch.traced if batch is not None and whole.symbols == batch.symbols else None
    signs_of_a_fixed_piece: tuple[Callable[[int], bool], ...] = (
        lambda i: rows not in (None, cut.pieces[i].traced),
        lambda i: i in tabled,
        lambda i: i in tabled & attended,  # a learned bias spans it, where a mask spans more
        lambda i: _recurs(analysis, cut, i),
        lambda i: cut.is_area and i == 0,  # a fixed number of cells would be no part of a map
        lambda i: i == last and attended == {last},  # attention within blocks
    )
    for is_fixed in signs_of_a_fixed_piece:
        if len(growing := [i for i in loose if not is_fixed(i)]) == 1:
            return growing[0]
    if attended:  # across patches, which grow in number, or across a grid, which does not
        return None
    # Blocks usually outnumber their length.
    counts = [cut.pieces[i].traced for i in loose]
    largest = [i for i in loose if sum(n >= cut.pieces[i].traced for n in counts) == 1]
    growing = [i for i in loose if cut.inferred[i] and i in (loose[0], *largest)]
    if not any(cut.inferred[i] for i in loose) and largest == loose[:1]:
        growing = largest
    return growing[0] if len(growing) == 1 else None


def _recurs(analysis: ShapeAnalysis, cut: Cut, index: int, along: Size | None = None) -> bool:
    """Whether the piece is as long in a stage of another size, and is not known to grow there.

    With `along`, only the stages count that follow the same axes as that size.
    """
    size, kind = analysis.solver.size, (len(cut.pieces), index, cut.pieces[index].traced)
    stages = analysis.shared(_Index).alike[kind]
    others = (
        other for whole, cuts in stages.items() if whole != cut.whole.traced for other in cuts
    )
    return any(
        (symbols := size(other.whole.size).symbols)
        and (along is None or symbols == along.symbols)
        and not size(other.pieces[index].size).has(Kind.FREE)
        for other in others
    )
