"""Find the declared axes that the graph holds to one size, and the sizes that were traced."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnxfix._families import BROADCASTING, UNARY
from onnxfix._graphs import downstream
from onnxfix._shapes import traced
from onnxfix._shapes.analysis import ShapeAnalysis
from onnxfix._shapes.facts import SqueezedAxes
from onnxfix._sizes.algebra import Kind, Pair, Size, Symbol, product
from onnxfix._sizes.limits import LARGEST, pinned
from onnxfix._sizes.solver import Condition

MAX_ALTERNATIVES = 2
ANY_RANK = frozenset((*UNARY, *BROADCASTING, "MatMul", "Unsqueeze"))


def pins_of(
    analysis: ShapeAnalysis, signs: Sequence[Condition] = ()
) -> dict[Condition, list[Symbol]]:
    """The conditions that hold axes to one size, each with those axes.

    `signs` are further ones, which the model runs without.
    """
    binding = analysis.reading.binding
    conditions = [*analysis.solver.conditions(), *_flattenings(analysis, binding.batch), *signs]
    by_gap = {(c.gap, c.equal): c for c in reversed(conditions)}
    pins = {c: symbols for c in by_gap.values() if (symbols := pinned(c))}
    if not any(binding.batch in symbols for symbols in pins.values()):
        pins |= {c: list(c.gap.symbols) for c in _single_row(analysis, binding.batch)}
    return pins


def traced_sizes(
    analysis: ShapeAnalysis, signs: Sequence[Condition] = ()
) -> list[dict[Symbol, int]]:
    """The likeliest traced sizes of the axes that baked numbers or stale annotations speak of."""
    pins, binding = pins_of(analysis, signs), analysis.reading.binding
    unknowns = list({s: None for symbols in pins.values() for s in symbols if not s.recorded})
    equations = [c for c, symbols in pins.items() if set(symbols) & set(unknowns)]
    # An annotation alone shows what an axis was traced at, but not that the batch is broken.
    for size, number in traced.hints(analysis):
        symbol = size.symbols[0]
        if (
            len(size.symbols) == 1
            and size.evaluate({symbol: LARGEST}) != number  # as `min(8, seq)` is, at any length
            and not symbol.recorded
            and symbol not in (*unknowns, binding.batch)
        ):
            unknowns.append(symbol)
            equations.append(Condition(size, Size.of(number), True, analysis.nodes[0]))
    return traced.solve(analysis, unknowns, equations) or [{}]


def _single_row(analysis: ShapeAnalysis, batch: Symbol | None) -> list[Condition]:
    """`batch == 1`, if the rows are lost in a way that only makes sense for a single one."""
    outputs = analysis.model.graph.outputs
    if batch is None or (batch.recorded and batch.traced > 1):
        return []
    shapes = [(value, analysis.sizes(value)) for value in outputs]
    lost = any(s is not None and Size.of(batch) not in s for _, s in shapes)
    ranks_differ = any(
        s is not None and v.shape is not None and len(s) != len(v.shape) for v, s in shapes
    )
    is_sound = not ranks_differ or _survives_squeezes(analysis, batch)
    culprits = [] if is_sound else list(analysis.facts(SqueezedAxes))
    if lost:
        culprits += [
            node
            for (node, _), operand in analysis.operands.items()
            if node.op_type == "Reshape"
            and operand.stored[:1] == [1]
            and (analysis.sizes(node.inputs[0]) or [None])[0] == Size.of(batch)
            and Size.of(batch) not in operand.required
        ]
        if (Size.of(batch), 1) in traced.hints(analysis):
            culprits += [a.node for a in analysis.across if batch in a.dim.size.atoms]
            culprits += [
                n
                for n in analysis.nodes
                if n.op_type == "Flatten" and n.attributes.get_int("axis") == 0
            ]
    return [Condition(Size.of(batch), Size.of(1), True, node) for node in culprits[:1]]


def _survives_squeezes(analysis: ShapeAnalysis, batch: Symbol) -> bool:
    """Whether the rows that a bare Squeeze keeps stay apart, on one axis of each output.

    After it, an axis that is counted from the front may have been counted without the batch.
    """
    later = downstream(analysis.model, (node.outputs[0] for node in analysis.facts(SqueezedAxes)))
    if any(batch in work.dim.size.atoms for work in analysis.across) or not all(
        _fits_any_rank(node) for node in analysis.nodes if not later.isdisjoint(node.inputs)
    ):
        return False
    shapes = (analysis.sizes(value) or () for value in analysis.model.graph.outputs)
    return all([s for s in shape if batch in s.symbols] == [Size.of(batch)] for shape in shapes)


def _fits_any_rank(node: ir.Node) -> bool:
    sources = (value.producer() for value in node.inputs if value)
    stacks = node.op_type == "Concat" and all(n and n.op_type == "Unsqueeze" for n in sources)
    return stacks or node.op_type in ANY_RANK or node.attributes.get_int("axis", 0) < 0


def _flattenings(analysis: ShapeAnalysis, batch: Symbol | None) -> list[Condition]:
    """Reshapes to `[-1, n]` that deal one sample into several rows, which no output undoes."""
    shapes = (analysis.sizes(value) for value in analysis.model.graph.outputs)
    if batch is None or not any(
        shape and batch in shape[0].atoms and shape[0].divide(Size.of(batch)) is None
        for shape in shapes
    ):
        return []
    found = []
    for (node, _), operand in analysis.operands.items():
        before = analysis.sizes(node.inputs[0]) if node.op_type == "Reshape" else None
        if before and before[0] == Size.of(batch) and operand.stored[:1] == [-1]:
            row, width = product(before[1:]), product(operand.resolved[1:])
            if row.has(Kind.FREE) and width.number and row.divide(width) is None:
                found.append(
                    _one_row_each(analysis, batch, node) or Condition(row, width, True, node)
                )
    return found[:1]


def _one_row_each(analysis: ShapeAnalysis, batch: Symbol, node: ir.Node) -> Condition | None:
    """`h*w == 64`, where an output that is declared as `batch` has `batch*h*w//64`."""
    for value, axis, size in analysis.output_demands():
        found = (analysis.sizes(value) or ())[axis]
        if size != Size.of(batch):
            continue
        for atom in found.atoms:
            if isinstance(atom, Pair) and atom.is_floor and found == Size.of(atom):
                row = atom.left.divide(size)
                return None if row is None else Condition(row, atom.right, True, node)
    return None


def distinct(
    analysis: ShapeAnalysis, best: dict[Symbol, int], alternatives: list[dict[Symbol, int]]
) -> list[dict[Symbol, int]]:
    """A few alternatives that give the tensors other shapes, with the same axes at 1."""
    sizes = list({d.size for t in analysis.tensors.values() for d in t.shape or () if not d.static})
    sizes = [size for size in sizes if not size.has(Kind.OPAQUE, Kind.DATA)]
    first = tuple(size.evaluate(best) for size in sizes)
    found = {first: best}
    for row in alternatives[:2000]:
        numbers = tuple(size.evaluate(row) for size in sizes)
        near = all(abs(a - b) < max(a, b) / 4 for a, b in zip(first, numbers, strict=True))
        if not near and all((a == 1) == (b == 1) for a, b in zip(first, numbers, strict=True)):
            found.setdefault(numbers, row)
        if len(found) > MAX_ALTERNATIVES:
            break
    return list(found.values())[1:]
