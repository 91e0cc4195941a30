"""The last resorts for a batch: a Loop over the rows, around some nodes or around the model.

Gather(boxes, NonMaxSuppression(boxes, Conv(x)))  ->  the Conv for all rows, and the rest in a Loop
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping

import onnx_ir as ir

from onnxfix._graphs import key, with_bodies
from onnxfix._passes.base import Context, Pass
from onnxfix._passes.batch import layouts, own_scale, squeezed
from onnxfix._passes.batch.looping import LoopedNodes, Ragged, RowAxis, loop_over
from onnxfix._passes.batch.obstacles import Batched, doubtful, looped_parts, why_ragged
from onnxfix._passes.batch.placement import no_batch_rule
from onnxfix._passes.batch.rows import Batcher
from onnxfix._results import Finding
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.expr import Expr, call, ref, sizes
from onnxfix._shapes.analysis import ShapeAnalysis
from onnxfix._sizes.algebra import Kind, Size

OPSET = 11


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


def _joinable_outputs(analysis: ShapeAnalysis) -> dict[str, Ragged]:
    """The ragged outputs. None may have two such axes, as the overlaps of kept boxes do."""
    for value in analysis.model.graph.outputs:
        if sum(size.has(Kind.DATA) for size in analysis.sizes(value) or ()) > 1:
            why = f"two axes of {value.name!r} depend on the data, so its samples cannot be joined"
            raise no_batch_rule(value.producer(), why)
    taken, found = {value.name for value in analysis.tensors}, {}
    for name, axis in ragged_outputs(analysis).items():
        names = (f"{name}_row{k or ''}" for k in itertools.count())
        found[name] = Ragged(axis, next(index for index in names if index not in taken))
    return found


def plan_parts(context: Context) -> Rewrite:
    """Batch a model that was traced at one row, with a Loop around each part that has no lane."""
    analysis, axes, batch = context.analysis, context.goal.request.batch_axes, _batch(context)
    inputs = [value for value in context.model.graph.inputs if value.name in axes]
    groups = looped_parts(analysis, inputs, functools.partial(_blocked, context))
    looped = {inner for nodes in groups for node in nodes for inner in with_bodies(node)}
    batcher = Batcher(analysis, batch, axes, context.goal.batch_outputs, looped)
    rewrite, ragged, parts = batcher.run(), _joinable_outputs(analysis), []
    for name, nodes in zip(_names(context.model), groups, strict=False):
        inside = dict.fromkeys(inner for node in nodes for inner in with_bodies(node))
        reads = {
            value.name or "": RowAxis(batcher.in_layout(value, layouts.LIFTED))
            for node in inside
            for value in node.inputs
            if value in batcher.placement.layouts and value.producer() not in inside
        }
        parts.append(LoopedNodes(name, [key(node) for node in nodes], reads))
        own = {v.name or "": ragged[v.name] for n in nodes for v in n.outputs if v.name in ragged}
        more = f", with {len(nodes) - 1} of the nodes after it," if nodes[1:] else ""
        rewrite.findings.append(_finding(name, nodes[0].op_type + more, own))
    types = _unstated_types(context, [node for nodes in groups for node in nodes])
    rewrite.regroup = functools.partial(loop_over, parts, batch, ragged, types)
    rewrite.opset = OPSET
    return rewrite


def _unstated_types(context: Context, nodes: list[ir.Node]) -> dict[str, ir.DataType]:
    """Return the types of the nodes' results, where the checker could not infer them in a body."""
    if not context.goal.options.verify or not any(node.domain for node in context.model.graph):
        return {}
    names = [v.name for node in nodes for v in node.outputs if v.name and v.type is None]
    arrays = context.compute(names) if names else {}
    return {name: ir.DataType.from_numpy(array.dtype) for name, array in arrays.items()}


def _blocked(context: Context, batched: Batched) -> set[ir.Node]:
    """Return the nodes at which a Loop starts. Only a quantizer gets one without `--loop-batch`."""
    analysis, options, nodes = context.analysis, context.goal.options, set()
    if own_scale.is_wanted(context.goal.request, options.assume):
        nodes |= set(own_scale.needing_a_loop(analysis, batched))
    if options.loop_batch:
        ragged = (value for value in analysis.model.graph.outputs if why_ragged(analysis, value))
        nodes |= {*doubtful(analysis, batched), *filter(None, (v.producer() for v in ragged))}
    return nodes


def plan(context: Context) -> Rewrite:
    """A model that was traced at several rows is given copies of one."""
    analysis, goal, graph = context.analysis, context.goal, context.model.graph
    batch, ragged, axes = _batch(context), _joinable_outputs(analysis), goal.request.batch_axes
    inputs = {value.name: value for value in graph.inputs}
    reads = {name: RowAxis(ref(inputs[name]), axis, batch.traced) for name, axis in axes.items()}
    part = LoopedNodes(next(_names(context.model)), [key(node) for node in graph], reads)
    rewrite = Rewrite(functools.partial(loop_over, [part], batch, ragged, {}), opset=OPSET)
    rewrite.findings.append(_finding(part.name, "the model", ragged))
    stacked = {v: analysis.sizes(v) or () for v in graph.outputs if v.name not in ragged}
    stacked = {value: row for value, row in stacked.items() if value.producer() is not None}
    longer = {}
    for value, row in stacked.items():
        expr: Expr = ref(value)
        layout = layouts.for_output(row, stacked.values())
        if (axis := goal.batch_outputs.get(value.name or "")) is not None:
            layout = layouts.Layout(axis)
        if layout == layouts.LIFTED:
            longer[value] = row
        else:
            if axis is not None:
                expr = call("Gather", expr, sizes([0]), axis=axis + 1)
                row = (*row[:axis], Size.of(1), *row[axis + 1 :])
            port = ("", "", graph.outputs.index(value))
            rewrite.outputs[port] = layouts.convert(expr, row, layouts.LIFTED, layout, batch)
    squeezed.add_first_axis(rewrite, longer, batch)
    return rewrite


def _batch(context: Context) -> Size:
    symbol = context.goal.request.bind().batch
    assert symbol is not None
    return Size.of(symbol)


def _names(model: ir.Model) -> Iterator[str]:
    taken = {node.name for node in model.graph.all_nodes()}
    return (name for k in itertools.count() if (name := f"onnxfix_loop_{k}") not in taken)


def _finding(loop: str, what: str, ragged: Mapping[str, Ragged]) -> Finding:
    indices = (
        f"; {output.index!r} gives the sample of each entry of {name!r}"
        for name, output in ragged.items()
    )
    return Finding(
        "looped-batch", loop, "fixed", f"{what} runs once for each sample{''.join(indices)}"
    )


PARTS_PASS = Pass("looped-nodes", plan_parts)
PASS = Pass("looped-batch", plan)
