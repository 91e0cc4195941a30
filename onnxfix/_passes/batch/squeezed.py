"""Outputs that lost the batch to a Squeeze, which drops nothing from a larger one in PyTorch.

Gemm(Squeeze(x[1,8,1]))  gives [6] for one row, and [batch, 6] for several
"""

from __future__ import annotations

import functools
from collections.abc import Mapping

import onnx_ir as ir

from onnxfix._results import Finding, listed
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.saved_shapes import set_dims
from onnxfix._shapes.analysis import Origin, ShapeAnalysis
from onnxfix._shapes.facts import SqueezedAxes
from onnxfix._shapes.lift import Row
from onnxfix._sizes.algebra import Size

CODE = "squeezed-batch"
REGROUPING = ("Reshape", "Flatten")  # the source says anew where the rows lie


def outputs(analysis: ShapeAnalysis, inputs: Mapping[str, int]) -> list[ir.Value]:
    """Those that are to have the batch on a new first axis. The analysis is of a single row."""
    graph, dropped = analysis.model.graph, set[ir.Value]()
    axes = {value: inputs[value.name or ""] for value in graph.inputs if value.name in inputs}
    for node in graph:
        carried = _carried(analysis, node, axes)
        axes |= carried
        follows = node.op_type not in REGROUPING and not dropped.isdisjoint(node.inputs)
        if not carried and (follows or _drops_batch(analysis, node, axes)):
            dropped.update(node.outputs)
    rows = ((value, analysis.sizes(value)) for value in graph.outputs if value in dropped)
    return [v for v, row in rows if row and row[0] != 1 and _is_data(analysis, v)]


def _is_data(analysis: ShapeAnalysis, value: ir.Value) -> bool:
    return analysis.tensors[value].origin is Origin.DATA


def _carried(
    analysis: ShapeAnalysis, node: ir.Node, axes: Mapping[ir.Value, int]
) -> dict[ir.Value, int]:
    """The axis of each result that is plainly the batch, and nothing else."""
    own = {index: axes[value] for index, value in enumerate(node.inputs) if value and value in axes}
    if node.op_type in REGROUPING:
        stays_first = own.get(0) == 0 and _starts_with_one(analysis, node.outputs[0])
        return {node.outputs[0]: 0} if stays_first else {}
    for lane in analysis.lanes.get(node, ()):
        if lane.dim.size == 1 and own.items() & lane.inputs.items():
            return {v: lane.outputs[i] for i, v in enumerate(node.outputs) if i in lane.outputs}
    return {}


def _starts_with_one(analysis: ShapeAnalysis, value: ir.Value) -> bool:
    return list(analysis.sizes(value) or ())[:1] == [1]


def _drops_batch(analysis: ShapeAnalysis, node: ir.Node, axes: Mapping[ir.Value, int]) -> bool:
    """For a node that carries no batch. A bare Squeeze drops it even where its trail was lost."""
    if node.op_type != "Squeeze" or (value := node.inputs[0]) is None:
        return False
    is_bare = node in analysis.facts(SqueezedAxes) and _is_data(analysis, value)
    return axes.get(value, 0 if is_bare else None) == 0 and _starts_with_one(analysis, value)


def add_first_axis(rewrite: Rewrite, rows: Mapping[ir.Value, Row], batch: Size) -> None:
    """Declare these outputs, given with their shapes for one row, as having gained the batch."""
    for value, row in ((value, row) for value, row in rows.items() if row):
        message = f"{value.name!r} gets back the batch that a Squeeze dropped"
        advice = "to have the rows one after the other, give its shape with --shape"
        shapes = listed(row), listed([batch, *row])
        rewrite.findings.append(Finding(CODE, None, "note", message, *shapes, advice=advice))
    if rows:
        ranks = {value.name: len(row) + 1 for value, row in rows.items()}
        rewrite.transform = functools.partial(_declare, ranks)


def _declare(ranks: Mapping[str | None, int], model: ir.Model) -> ir.Model:
    for value in (value for value in model.graph.outputs if value.name in ranks):
        set_dims(value, (None,) * ranks[value.name])
    return model
