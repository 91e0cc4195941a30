"""Signs that the graph stops at the traced length of an axis, or computes with it."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxfix._passes.sizes import unrolled_frames
from onnxfix._passes.sizes.signs.sign import Sign
from onnxfix._shapes import roles
from onnxfix._shapes.analysis import How, Origin, ShapeAnalysis, Tensor
from onnxfix._shapes.facts import Stepped
from onnxfix._shapes.indices import fixed_picks
from onnxfix._shapes.priors import NEAR, SMALL
from onnxfix._sizes.algebra import Kind, Pair, product
from onnxfix._sizes.limits import LARGEST

SCALINGS = (("Div", 0), ("Mul", 0), ("Mul", 1))


def find(analysis: ShapeAnalysis, required: frozenset[str]) -> Iterator[Sign]:
    """`required` has the outputs whose shapes the user gave."""
    yield from _trimmed_outputs(analysis, required)
    yield from _constant_outputs(analysis)
    yield from _frames(analysis)
    yield from _numbered_steps(analysis)
    yield from _counted_steps(analysis)
    yield from _views(analysis)
    yield from _means(analysis)


def _trimmed_outputs(analysis: ShapeAnalysis, required: frozenset[str]) -> Iterator[Sign]:
    """An output is declared as long as an input, and a Slice ends it at a number."""
    for value, axis, wanted in analysis.output_demands():
        size, symbol = (analysis.sizes(value) or ())[axis], wanted.symbol
        if symbol is None or size.symbols != (symbol,):
            continue
        most = int(size.evaluate({symbol: LARGEST}))
        if most != size.evaluate({symbol: 2 * LARGEST}) or size.evaluate({symbol: most}) != most:
            continue
        clamps = {atom for atom in size.atoms if isinstance(atom, Pair) and not atom.is_floor}
        for across in analysis.across:
            node, uncut = across.node, analysis.solver.size(across.dim.size)
            if node.op_type != "Slice" or analysis.operand(node, 0).origin is not Origin.DATA:
                continue
            if any(clamps & (s.atoms - uncut.atoms) for s in analysis.sizes(node.outputs[0]) or ()):
                # To cut what already has the input's length may be to truncate it on purpose.
                sure = uncut != wanted or value.name in required
                message = f"{value.name!r} should be as long as {wanted}, and is cut to {most}"
                yield Sign(node, wanted, most, message, sure, value.name)
                break


def _constant_outputs(analysis: ShapeAnalysis) -> Iterator[Sign]:
    """An output is declared as long as an input, and a node gives it a length of its own."""
    for value, axis, wanted in analysis.output_demands():
        count = (analysis.sizes(value) or ())[axis].number or 0
        if count > 1 and wanted.symbol and wanted != analysis.reading.batch:
            node = roles.axis_origin(analysis, value, axis)
            if node is not None and _spells_out(analysis, node, count):
                message = f"{value.name!r} should be as long as {wanted}, and is always {count}"
                yield Sign(node, wanted, count, message, True, value.name)


def _spells_out(analysis: ShapeAnalysis, node: ir.Node, count: int) -> bool:
    """Whether a node is told this length. That of a layer, or of learned tokens, is their own."""
    stored = (t.stored for t in analysis.tensors.values() if t.stored is not None)
    if count <= SMALL or any(t.dtype.is_floating_point() and count in t.shape for t in stored):
        return False
    if node.op_type == "Gather":
        picks = analysis.operand(node, 1).value
        is_counted = picks is not None and np.array_equal(picks.ravel(), np.arange(count))
        return is_counted and analysis.operand(node, 0).origin is Origin.DATA
    is_new = count not in (analysis.sizes(next(iter(node.inputs), None)) or ())
    return is_new and node.op_type in ("Resize", "Expand", "Tile", "ConstantOfShape")


def _frames(analysis: ShapeAnalysis) -> Iterator[Sign]:
    for node in analysis.nodes:
        framing = unrolled_frames.framing(analysis, node) if node.op_type == "Concat" else None
        if framing is not None and framing.cut.length > 1:
            size = (analysis.sizes(framing.cut.signal) or ())[framing.cut.axis]
            message = f"{len(node.inputs)} frames are cut from {size}, and the rest is not read"
            yield Sign(node, size, framing.end, message, sure=True)


def _numbered_steps(analysis: ShapeAnalysis) -> Iterator[Sign]:
    """A node for each step of a Python loop, or a lone index that may have been the last."""
    cuts = (a.dim for a in analysis.across if a.how is How.CUT and not a.dim.parts)
    for size in dict.fromkeys(analysis.solver.size(dim.size) for dim in cuts):
        picks = {n: int(at[0]) for n, at in fixed_picks(analysis, size).items() if len(at) == 1}
        steps = np.unique([*picks.values()])
        late = {step: node for node, step in picks.items() if step > NEAR}
        if len(steps) > NEAR and len(steps) == steps[-1] + 1:
            message = f"steps 0 to {steps[-1]} of {size} are picked by number, and no later one"
            yield Sign(list(picks)[-1], size, len(steps), message, sure=len(steps) > SMALL)
        elif len(late) == 1 and (step := max(late)) > SMALL:
            message = f"position {step} of {size} is picked, which may have been the last"
            yield Sign(late[step], size, step + 1, message, sure=False)


def _counted_steps(analysis: ShapeAnalysis) -> Iterator[Sign]:
    for node, fact in analysis.facts(Stepped).items():
        message = f"a Loop reads {fact.length} up to step {fact.end - 1}, and no later one"
        yield Sign(node, fact.length, fact.end, message, sure=True)


def _views(analysis: ShapeAnalysis) -> Iterator[Sign]:
    """`[batch, seq, 8]` is reshaped to `[batch, 12, -1]`."""
    for (node, _), operand in analysis.operands.items():
        before = analysis.sizes(node.inputs[0]) if node.op_type == "Reshape" else None
        if not before or not 1 < len(before) == len(operand.stored) or operand.stored[-1] != -1:
            continue
        (*outer, size, width), count = before, operand.stored[-2].number or 0
        kept = product(outer) == product(operand.resolved[:-2])
        if kept and count > SMALL and width.number not in (None, 1):
            message = f"Reshape has a {count} in place of {size}, and its -1 may have been {width}"
            yield Sign(node, size, count, message, sure=False)


def _means(analysis: ShapeAnalysis) -> Iterator[Sign]:
    """A sum over the axis is divided by a whole number that no fixed axis explains."""
    for node in dict.fromkeys(a.node for a in analysis.across if a.node.op_type == "ReduceSum"):
        before, after = (analysis.sizes(v) for v in (node.inputs[0], node.outputs[0]))
        count = product(before).divide(product(after)) if before and after is not None else None
        if not count or not count.has(Kind.FREE):
            continue
        for scaling, index in _scalings_around(node):
            whole = _whole_divisor(scaling, analysis.operand(scaling, 1 - index))
            if whole and not analysis.is_fixed(whole):
                message = f"a sum over {count} is divided by {whole}"
                yield Sign(scaling, count, whole, message, sure=False)


def _scalings_around(total: ir.Node) -> Iterator[tuple[ir.Node, int]]:
    """Yield each Div or Mul just before or after a sum, with the operand that it scales."""
    uses: list[tuple[ir.Node, int]] = list(total.outputs[0].uses())
    for user, _ in uses:
        uses += user.outputs[0].uses() if user.op_type in ("Cast", "Identity") else ()
    term = total.inputs[0]
    if term is not None and len(term.uses()) == 1 and (source := term.producer()):
        uses += [(source, 0), (source, 1)]
    yield from ((node, index) for node, index in uses if (node.op_type, index) in SCALINGS)


def _whole_divisor(scaling: ir.Node, other: Tensor) -> int:
    """Return 12 for a division by 12 or a product with 1/12, and 0 for no such number."""
    factors = other.value if other.origin is Origin.CONSTANT else None
    if factors is None or len(np.unique(factors)) != 1 or not (factor := float(factors.flat[0])):
        return 0
    number = factor if scaling.op_type == "Div" else 1 / factor
    whole = round(number) if SMALL < number < LARGEST else 0
    rounding = 1e-6 if factors.itemsize > 2 else 1e-3
    return whole if whole and abs(number / whole - 1) < rounding else 0
