"""Numbers that may depend on the remainder of a length, so that one remainder shows too little."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Iterator

import onnx_ir as ir

from onnxfix._graphs import label
from onnxfix._passes import size_in_scalar
from onnxfix._passes.same_padding import doubtful_sizes
from onnxfix._shapes.analysis import Origin, ShapeAnalysis
from onnxfix._shapes.ops import resize, slicing
from onnxfix._shapes.ops.windows import Sliding
from onnxfix._sizes.algebra import Pair, Size, Symbol
from onnxfix._verify.exam import Exam
from onnxfix._verify.probes import SMALL_STRIDE

LARGEST_BLOCK = 1024
# `8 - n % 8` adds a whole block to a multiple. Less than this is taken as plain padding.
LEAST_WHOLE_BLOCK = 4

Division = tuple[Size, int]  # a size, and the number that it may be rounded to a multiple of
Change = tuple[Size, int]  # a size, and the number that is added to it


def needed(exam: Exam, name: str) -> Iterator[tuple[Callable[[int], int], int]]:
    """The remainders that a size may depend on, each with how many the answers must have."""
    analysis, symbol, single = exam.analysis, exam.binding.symbols[name], not exam.job.exports
    counts = dict.fromkeys(_roundings(exam), 2)
    if exam.request.axes[name].needs_work:
        changes = [*_paddings(analysis), *_fused_paddings(analysis), *_guessed_cuts(exam)]
        counts |= dict.fromkeys(_to_multiples(c for c in changes if symbol in c[0].symbols), 2)
    for size, stride in doubtful_sizes(analysis):
        counts[size, stride] = stride if stride <= SMALL_STRIDE and single else 2
    for (size, stride), count in counts.items():
        if size.symbols == (symbol,):
            taken = exam.prober.count_remainders(name, size, stride)
            yield functools.partial(_remainder, size, stride, symbol), min(taken, count)


def _remainder(size: Size, stride: int, symbol: Symbol, at: int) -> int:
    return int(size.evaluate({symbol: at})) % stride


def _to_multiples(changes: Iterable[Change]) -> Iterator[Division]:
    """Each block to whose nearest multiple a change takes the traced size."""
    for size, added in dict.fromkeys(changes):
        new = size.traced + added
        least = added if added >= LEAST_WHOLE_BLOCK else abs(added) + 1
        blocks = range(least, min(new, LARGEST_BLOCK) + 1) if added else ()
        yield from ((size, block) for block in blocks if new % block == 0)


def _changes(analysis: ShapeAnalysis, before: ir.Value | None, node: ir.Node) -> Iterator[Change]:
    shapes = (analysis.sizes(value) or () for value in (before, node.outputs[0]))
    return ((old, (new - old).number or 0) for old, new in zip(*shapes, strict=False))


def _paddings(analysis: ShapeAnalysis) -> Iterator[Change]:
    """A Pad, or a Concat of one tensor with constants that hold a single number."""

    def is_filler(value: ir.Value) -> bool:
        tensor = analysis.tensors[value]
        values = tensor.value if tensor.origin is not Origin.DATA else None
        return values is not None and bool((values == values.flat[:1]).all())

    for node in analysis.nodes:
        if node.op_type == "Pad" and not _serves_a_window(analysis, node):
            yield from (c for c in _changes(analysis, node.inputs[0], node) if c[1] > 0)
        elif node.op_type == "Concat" and analysis.tensors[node.outputs[0]].origin is Origin.DATA:
            others = [value for value in node.inputs if value and not is_filler(value)]
            yield from _changes(analysis, others[0], node) if len(others) == 1 else ()


def undone_paddings(exam: Exam, name: str) -> Iterator[tuple[ir.Node, Size, int]]:
    """Each Pad that a later Slice takes off again, with the size and the multiple that it makes.

    The layers between the two see only so far into it, so most remainders look alike.
    """
    analysis, symbol = exam.analysis, exam.binding.symbols[name]
    pads = [n for n in analysis.nodes if n.op_type == "Pad" and not _serves_a_window(analysis, n)]
    slices = [n for n in analysis.nodes if pads and n.op_type == "Slice"]
    for pad in pads if exam.request.axes[name].needs_work and not exam.job.exports else ():
        for size, added in _changes(analysis, pad.inputs[0], pad):
            if added > 0 and size.symbols == (symbol,):
                later = (n for n in slices if n.inputs[0] is not pad.outputs[0])
                cuts = (c for node in later for c in _changes(analysis, node.inputs[0], node))
                if (size + added, -added) in cuts:
                    yield pad, size, size.traced + added


def _serves_a_window(analysis: ShapeAnalysis, pad: ir.Node) -> bool:
    """Whether a Pad starts in front, and the windows after it take off just what it adds."""
    operand, users = analysis.operands.get((pad, 1)), pad.successors()
    if operand is None or all(size == 0 for size in operand.stored[: len(operand.stored) // 2]):
        return False
    lengths = (analysis.sizes(pad.inputs[0]) or ())[2:]
    return bool(users) and all(
        user in analysis.facts(Sliding) and (analysis.sizes(user.outputs[0]) or ())[2:] == lengths
        for user in users
    )


def _fused_paddings(analysis: ShapeAnalysis) -> Iterator[Change]:
    """What an optimiser may have added to a window's pads, if they are unusual for its span."""
    for window in (w for fact in analysis.facts(Sliding).values() for w in fact.windows):
        pads = window.before, window.after
        spare = sum(pads) + 1 - window.span.traced
        if spare > 0 or (spare and pads[0] != pads[1] and pads != window.same_padding):
            yield from ((window.dim.size, sum(pads) - 2 * own) for own in range(min(pads) + 1))


def _guessed(exam: Exam, codes: Collection[str]) -> Iterator[ir.Node]:
    names = {f.node for f in exam.candidate.findings if f.status == "assumed" and f.code in codes}
    return (node for node in exam.analysis.nodes if names and label(node) in names)


def _guessed_cuts(exam: Exam) -> Iterator[Change]:
    for node in _guessed(exam, [slicing.CUT]):
        yield from _changes(exam.analysis, node.inputs[0], node)


def _roundings(exam: Exam) -> Iterator[Division]:
    """Each division in a guessed scalar, cut or Resize. The source may round it the other way."""
    analysis = exam.analysis
    whole = list(_guessed(exam, [slicing.WHOLE]))  # as `x[: n // 2]` is, after a stride of 2
    for node in (*whole, *_guessed(exam, [size_in_scalar.CODE, resize.CODE, slicing.CUT])):
        operands = [value for value in node.inputs if value is not None]
        held = (analysis.tensors[value].sizes for value in operands)
        written = [Size.of(size) for sizes in held if sizes is not None for size in sizes.flat]
        shapes = (analysis.sizes(value) or () for value in operands if node not in whole)
        given = {atom for shape in shapes for size in shape for atom in size.atoms}
        for atom in {atom for size in written for atom in size.atoms} - given:
            if isinstance(atom, Pair) and atom.stride:
                yield atom.left, atom.stride
