"""The last resort for a batch: run the whole model once for each row, in a Loop."""

from __future__ import annotations

import functools
import itertools

import numpy as np
import onnx_ir as ir

from onnxfix._passes.base import Context, Goal, Pass
from onnxfix._passes.batch import layouts
from onnxfix._passes.batch.rows import declare_as_vectors
from onnxfix._results import Finding
from onnxfix._rewrite.apply import rename_output
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.emit import Emitter
from onnxfix._rewrite.expr import (
    Expr,
    Ref,
    call,
    const,
    ref,
    scalar,
    sizes,
)
from onnxfix._shapes.analysis import ShapeAnalysis
from onnxfix._shapes.lift import Row
from onnxfix._sizes.algebra import Kind, Size

OPSET = 11
ROW_SUFFIX = "_row"


def plan(context: Context) -> Rewrite:
    analysis, ragged = context.analysis, ragged_outputs(context.analysis)
    message = "the model runs once for each row" + "".join(
        f"; {name + ROW_SUFFIX!r} gives the row of each entry of {name!r}" for name in ragged
    )
    taken = {node.name for node in context.model.graph.all_nodes()}
    name = next(n for k in itertools.count() if (n := f"onnxfix_loop_{k}") not in taken)
    return Rewrite(
        transform=functools.partial(_loop_over_rows, analysis, context.goal, name),
        findings=[Finding("looped-batch", name, "fixed", message)],
        opset=OPSET,
    )


def ragged_outputs(analysis: ShapeAnalysis) -> dict[str, int]:
    """The outputs whose length depends on the data, each with that axis.

    The rows' answers are concatenated there, and a further output gives the row of each entry.
    """
    found = {}
    for value in analysis.model.graph.outputs:
        shape = analysis.sizes(value)
        axes = [0] if shape is None else [a for a, s in enumerate(shape) if s.has(Kind.DATA)]
        if axes and value.producer() is not None:
            found[value.name or ""] = axes[0]
    return found


def _loop_over_rows(analysis: ShapeAnalysis, goal: Goal, title: str, model: ir.Model) -> ir.Model:
    """A model that was traced at several rows is given copies of one."""
    symbol, inputs, outputs = goal.request.bind().batch, goal.request.batch_axes, goal.batch_outputs
    assert symbol is not None
    batch, ragged = Size.of(symbol), ragged_outputs(analysis)
    graph, emitter = model.graph, Emitter(model)
    nodes = list(graph)
    graph.remove(nodes)
    row, going = (
        ir.val(emitter.fresh("row"), ir.DataType.INT64, []),
        ir.val(emitter.fresh("go"), ir.DataType.BOOL, []),
    )
    body = ir.Graph([row, going], [], nodes=nodes, name="one_row")
    emitter.values[row.name] = row
    emitter.move_to(body, nodes[0] if nodes else None)
    for value in (value for value in list(graph.inputs) if value.name in inputs):
        uses = list(value.uses())
        picks = call("Expand", ref(row), sizes([batch.traced]))
        picked = emitter.emit(call("Gather", ref(value), picks, axis=inputs[value.name or ""]))
        for use in uses:
            use.node.replace_input_with(use.idx, picked)
    emitter.move_to(body)
    stacked: dict[int, tuple[ir.Value, Row]] = {}
    carried: list[ir.Value] = []
    for position, (value, traced) in enumerate(
        zip(graph.outputs, analysis.model.graph.outputs, strict=True)
    ):
        shape, name = analysis.sizes(traced), value.name or ""
        if value.producer() is None:
            continue
        if shape is None or name in ragged:
            axis = ragged[name]
            count = call("Gather", call("Shape", ref(value)), sizes([axis]))
            carried += [
                _typed(emitter, ref(value), value),
                emitter.emit(call("Expand", ref(row), count)),
            ]
            carried[-1].dtype = ir.DataType.INT64
        elif batch.traced == 1:
            stacked[position] = _typed(emitter, ref(value), value), shape
        else:
            first = call("Gather", ref(value), sizes([0]), axis=outputs[name])
            shape = tuple(Size.of(1) if a == outputs[name] else s for a, s in enumerate(shape))
            stacked[position] = _typed(emitter, first, value), shape
    body.outputs.append(_typed(emitter, const(True), going))
    for value in carried:
        assert value.type is not None
        body.inputs.append(ir.Value(name=emitter.fresh("list"), type=ir.SequenceType(value.type)))
        body.outputs.append(emitter.node("SequenceInsert", [body.inputs[-1], value]).outputs[0])
        body.outputs[-1].type = body.inputs[-1].type
    body.outputs.extend(value for value, _ in stacked.values())
    emitter.move_to(graph)
    empty = [
        emitter.node("SequenceEmpty", [], {"dtype": int(v.dtype or 0)}).outputs[0] for v in carried
    ]
    start = [emitter.emit(scalar(batch)), emitter.emit(const(np.True_)), *empty]
    results_count = len(carried) + len(stacked)
    loop = emitter.node("Loop", start, {"body": body}, name=title, outputs=results_count)
    emitter.values |= {value.name: value for value in loop.outputs}
    results = (Ref(value.name or "") for value in loop.outputs)
    positions = {value.name: position for position, value in enumerate(graph.outputs)}
    for name, axis in ragged.items():
        joined = emitter.emit(call("ConcatFromSequence", next(results), axis=axis))
        rename_output(emitter, graph, positions[name], joined)
        index = emitter.emit(call("ConcatFromSequence", next(results), axis=0))
        index.name = name + ROW_SUFFIX if name + ROW_SUFFIX not in emitter.values else index.name
        index.dtype, index.shape = ir.DataType.INT64, ir.Shape([None])
        graph.outputs.append(index)
    for position, (_, shape) in stacked.items():
        name = graph.outputs[position].name or ""
        layout = layouts.for_output(shape, (row for _, row in stacked.values()))
        layout = layouts.Layout(outputs[name]) if name in outputs else layout
        expr = layouts.convert(next(results), shape, layouts.LIFTED, layout, batch)
        rename_output(emitter, graph, position, emitter.emit(expr))
    scalars = [graph.outputs[k].name for k, (_, shape) in stacked.items() if not shape]
    return declare_as_vectors(scalars, model)


def _typed(emitter: Emitter, expr: Expr, like: ir.Value) -> ir.Value:
    value = emitter.node("Identity", [emitter.emit(expr)]).outputs[0]
    value.type = like.type
    return value


PASS = Pass("looped-batch", plan)
