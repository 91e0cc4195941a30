"""Put the batch, alone, on axis 0 of every input and output.

y[seq,batch,C]  ->  y[batch,seq,C]
y[32*batch,4]   ->  y[batch,32,4]
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnxfix._findings import refused
from onnxfix._flags import pasteable
from onnxfix._graphs import dims_of, last_node, real_inputs
from onnxfix._passes.base import Context, Pass
from onnxfix._results import Finding, listed
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.emit import Emitter
from onnxfix._rewrite.expr import Expr, call, ref, reshape, sizes
from onnxfix._rewrite.saved_shapes import set_dims, strip
from onnxfix._shapes.analysis import Origin, ShapeAnalysis
from onnxfix._sizes.algebra import Size, product
from onnxfix._sizes.dims import Dim

CODE = "batch-first"


def plan(context: Context) -> Rewrite:
    rewrite, analysis = Rewrite(), context.analyse_for_repair()
    if (batch := analysis.reading.batch) is None:
        advice = "name the batch with --shape NAME:batch,... or with --batch"
        message = "no axis is a free batch, so none can be put first"
        return Rewrite(findings=[refused(CODE, last_node(context.model), message, advice)])
    moves = {}
    for value in real_inputs(context.model):
        shape = [dim.size for dim in analysis.reading.inputs[value.name or ""] or ()]
        if shape.count(batch) != 1:
            flag = pasteable(shapes={value.name: [batch, "..."]})
            advice = f"give it a batch axis with {flag}"
            rewrite.findings.append(_refusal(value, shape, advice))
        elif axis := shape.index(batch):
            moves[value.name or ""] = axis
            rewrite.findings.append(_note(value, shape, [batch, *shape[:axis], *shape[axis + 1 :]]))
    for position, value in enumerate(context.model.graph.outputs):
        dims = analysis.shape(value)
        shape = [dim.size for dim in dims or ()]
        if dims is None or (found := _in_front(analysis, value, dims, batch)) is None:
            advice = "its samples cannot be told apart, so leave out --batch-first"
            advice = advice if isinstance(value.type, ir.TensorType) else "add --portable"
            rewrite.findings.append(_refusal(value, shape, advice))
        elif found[1] != shape:
            rewrite.outputs["", "", position] = found[0]
            rewrite.findings.append(_note(value, shape, found[1]))
    if moves or rewrite.outputs:
        rewrite.transform = functools.partial(_move_inputs, moves)
    return rewrite


def _node_of(value: ir.Value) -> ir.Node | None:
    return value.producer() or next(iter(value.consumers()), None)


def _refusal(value: ir.Value, shape: Sequence[Size], advice: str) -> Finding:
    message = f"{value.name!r} is {listed(shape)}, with no axis that is or holds the batch"
    return refused(CODE, _node_of(value), message, advice)


def _note(value: ir.Value, before: Sequence[Size], after: Sequence[Size]) -> Finding:
    message = f"{value.name!r} has the batch first"
    return Finding(CODE, None, "note", message, listed(before), listed(after))


def _in_front(
    analysis: ShapeAnalysis, value: ir.Value, dims: Sequence[Dim], batch: Size
) -> tuple[Expr, list[Size]] | None:
    """The output with the batch in front, and its shape then."""
    shape = [dim.size for dim in dims]
    holding = [axis for axis, size in enumerate(shape) if size.atoms & batch.atoms]
    tensor = analysis.tensors[value]
    entries = () if tensor.sizes is None else tensor.sizes.flat
    if (value.is_graph_input() and holding != [0]) or any(s.atoms & batch.atoms for s in entries):
        return None
    if not holding and tensor.origin is not Origin.DATA:
        return call("Expand", ref(value), sizes([batch, *[1] * len(shape)])), [batch, *shape]
    if len(holding) != 1 or (each := shape[axis := holding[0]].divide(batch)) is None:
        return None
    before, after = shape[:axis], shape[axis + 1 :]
    if each == 1:
        return _to_front(ref(value), axis, len(shape)), [batch, *before, *after]
    parts, pieces = analysis.solver.structured(dims[axis]).parts or (dims[axis],), []
    edges = itertools.accumulate((part.size for part in parts), initial=Size.of(0))
    for part, ends in zip(parts, itertools.pairwise(edges), strict=True):
        factors = [factor.size for factor in analysis.solver.structured(part).factors]
        factors = factors or [batch, part.size // batch]
        if batch not in factors or product(factors) != part.size:
            return None
        at, piece = factors.index(batch), ref(value)
        cut: Expr = (
            call("Slice", piece, *(sizes([n]) for n in (*ends, axis))) if parts[1:] else piece
        )
        if axis or at:
            apart = reshape(cut, [*before, *factors, *after])
            cut = _to_front(apart, axis + at, len(shape) + len(factors) - 1)
        pieces.append(reshape(cut, [batch, *before, part.size // batch, *after]))
    joined = call("Concat", *pieces, axis=axis + 1) if pieces[1:] else pieces[0]
    return joined, [batch, *before, each, *after]


def _to_front(expr: Expr, axis: int, rank: int) -> Expr:
    return call("Transpose", expr, perm=[axis, *range(axis), *range(axis + 1, rank)])


def _move_inputs(moves: Mapping[str, int], model: ir.Model) -> ir.Model:
    emitter = Emitter(model)
    for name, axis in moves.items():
        value = emitter.values[name]
        dims = dims_of(value) or ()
        order = [*range(1, axis + 1), 0, *range(axis + 1, len(dims))]
        emitter.read_through(value, "Transpose", {"perm": order})
        set_dims(value, (dims[axis], *dims[:axis], *dims[axis + 1 :]))
    strip(model)
    for value in model.graph.outputs:
        value.shape = None
    return model


PASS = Pass(CODE, plan)
