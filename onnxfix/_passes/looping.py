"""The last resort for a batch: run the whole model once for each row, in a Loop."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnxfix._analysis.sizes import Kind, Size
from onnxfix._analysis.trace import Trace
from onnxfix._passes.emit import Emitter
from onnxfix._passes.rewriting import rename_output
from onnxfix._plan.batch import layouts
from onnxfix._plan.expr import Expr, Ref, call, const, ref, scalar, sizes

OPSET = 11
ROW_SUFFIX = "_row"


def loop_over_rows(
    trace: Trace, batch: Size, inputs: Mapping[str, int], outputs: Mapping[str, int]
) -> tuple[ir.Model, dict[str, int]]:
    """The looped model, and the axis of each output whose length depends on the data.

    Those are concatenated, and a further output gives the row of each entry. A model that was
    traced at several rows is given copies of one, and `outputs` says where to find it again.
    """
    model = trace.model.clone()
    graph, emitter = model.graph, Emitter(model)
    nodes = list(graph)
    graph.remove(nodes)
    row, going = (
        ir.val(emitter.fresh("row"), ir.DataType.INT64, []),
        ir.val(emitter.fresh("go"), ir.DataType.BOOL, []),
    )
    body = ir.Graph([row, going], [], nodes=nodes, name="one_row")
    emitter.values[row.name] = row
    emitter.move_to(body, nodes[0])
    for value in (value for value in list(graph.inputs) if value.name in inputs):
        uses = list(value.uses())
        picks = call("Expand", ref(row), sizes([batch.traced]))
        picked = emitter.emit(call("Gather", ref(value), picks, axis=inputs[value.name or ""]))
        for use in uses:
            use.node.replace_input_with(use.idx, picked)
    emitter.move_to(body)
    ragged: dict[str, int] = {}
    stacked: dict[int, tuple[ir.Value, layouts.Row]] = {}
    carried: list[ir.Value] = []
    for position, (value, traced) in enumerate(
        zip(graph.outputs, trace.model.graph.outputs, strict=True)
    ):
        shape, name = trace.sizes(traced), value.name or ""
        if value.producer() is None:
            continue
        if shape is None or any(size.has(Kind.DATA) for size in shape):
            ragged[name] = axis = next(
                (a for a, s in enumerate(shape or ()) if s.has(Kind.DATA)), 0
            )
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
    loop = emitter.node("Loop", start, {"body": body}, outputs=len(carried) + len(stacked))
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
        layout = layouts.Layout(outputs[name]) if name in outputs else layouts.home(shape)
        expr = layouts.convert(next(results), shape, layouts.LIFTED, layout, batch)
        rename_output(emitter, graph, position, emitter.emit(expr))
    return model, ragged


def _typed(emitter: Emitter, expr: Expr, like: ir.Value) -> ir.Value:
    value = emitter.node("Identity", [emitter.emit(expr)]).outputs[0]
    value.type = like.type
    return value
