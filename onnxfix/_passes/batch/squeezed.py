"""Outputs that lost the batch to a Squeeze, which drops nothing from a larger one in PyTorch.

Gemm(Squeeze(x[1,8,1]))  gives [6] for one row, and [batch, 6] for several
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxfix._families import RECURRENT, REGROUPING
from onnxfix._graphs import downstream
from onnxfix._passes.batch.layouts import ONE
from onnxfix._results import Finding, listed
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.saved_shapes import with_ranks
from onnxfix._shapes.analysis import ShapeAnalysis
from onnxfix._shapes.facts import SqueezedAxes
from onnxfix._shapes.lift import Row
from onnxfix._sizes.algebra import Size, product

CODE = "squeezed-batch"
OWN_BATCH = {"Conv": 0, "ConvTranspose": 0} | dict.fromkeys(RECURRENT, 1)  # of the first input


@dataclass(frozen=True)
class Loss:
    """What came between the Squeeze and a value."""

    regrouped: bool = False
    # A node that names axes which the batch, had it stayed, may have been one of.
    rearranged: ir.Node | None = None


def outputs(analysis: ShapeAnalysis, inputs: Mapping[str, int]) -> dict[ir.Value, Loss]:
    """Those that lost the batch and did not get it back. The analysis is of a single row.

    Where a view picks the trail up among several 1s, one that is left may be the batch.
    """
    axes, lost = follow(analysis, inputs)
    views = (n for n in analysis.nodes if n.op_type in REGROUPING and n.inputs[0] not in axes)
    guessed = after_several_ones(analysis, (n for n in views if n.outputs[0] in axes))
    rows = {v: row for v in analysis.model.graph.outputs if (row := analysis.sizes(v))}
    return {v: lost[v] for v in rows if v in lost and not (v in guessed and ONE in rows[v])}


def after_several_ones(analysis: ShapeAnalysis, views: Iterable[ir.Node]) -> set[ir.Value]:
    """What follows from those of the views that have more than one axis of size 1."""
    results = (node.outputs[0] for node in views)
    several = (value for value in results if (analysis.sizes(value) or ()).count(ONE) > 1)
    return downstream(analysis.model, several)


def follow(
    analysis: ShapeAnalysis, inputs: Mapping[str, int]
) -> tuple[dict[ir.Value, int], dict[ir.Value, Loss]]:
    """The values that plainly have the batch, each with its axis, and those that lost it."""
    graph, lost = analysis.model.graph, dict[ir.Value, Loss]()
    axes = {value: inputs[value.name or ""] for value in graph.inputs if value.name in inputs}
    batched = downstream(analysis.model, axes)
    for node in (node for node in graph if not batched.isdisjoint(node.outputs)):
        earlier = [lost[value] for value in node.inputs if value and value in lost]
        if earlier and _adds_first_axis(analysis, node):
            axes[node.outputs[0]] = 0
        elif carried := _carried(analysis, node, _own_batch(node, lost) or axes):
            axes |= carried
        elif earlier or _drops_batch(analysis, node, axes):
            regrouped = node.op_type in REGROUPING or any(loss.regrouped for loss in earlier)
            own = node if _rearranges(node) else None
            first = next((loss.rearranged for loss in earlier if loss.rearranged), own)
            lost |= dict.fromkeys(node.outputs, Loss(regrouped, first))
    return axes, lost


def _rearranges(node: ir.Node) -> bool:
    is_along_first = node.op_type == "Concat" and node.attributes.get_int("axis") == 0
    return is_along_first or node.op_type in (*REGROUPING, "Transpose", "Tile")


def _adds_first_axis(analysis: ShapeAnalysis, node: ir.Node) -> bool:
    """An axis that is counted from the end would stand behind the batch."""
    if node.op_type != "Unsqueeze":
        return False
    stored = analysis.operand(node, 1).value if node.inputs[1:] else None
    return 0 in (node.attributes.get_ints("axes", ()) if stored is None else stored)


def _own_batch(node: ir.Node, lost: Mapping[ir.Value, Loss]) -> dict[ir.Value, int]:
    """A layer with a batch axis of its own could not take one more, so the rows go on that one."""
    if node.op_type not in OWN_BATCH or (value := node.inputs[0]) is None or value not in lost:
        return {}
    return {} if _is_unsqueezed(value) else {value: OWN_BATCH[node.op_type]}


def _is_unsqueezed(value: ir.Value) -> bool:
    return (source := value.producer()) is not None and source.op_type == "Unsqueeze"


def _carried(
    analysis: ShapeAnalysis, node: ir.Node, axes: Mapping[ir.Value, int]
) -> dict[ir.Value, int]:
    """The axis of each result that is the batch, and nothing else."""
    own = {index: axes[value] for index, value in enumerate(node.inputs) if value and value in axes}
    if node.op_type in REGROUPING:
        old, new = (analysis.sizes(v) or () for v in (node.inputs[0], node.outputs[0]))
        ones = [axis for axis, size in enumerate(new) if size == ONE]
        in_place = [a for a in ones if 0 in own and product(new[:a]) == product(old[: own[0]])]
        return {node.outputs[0]: (in_place or ones)[0]} if ones else {}
    for lane in analysis.lanes.get(node, ()):
        if lane.dim.size == 1 and own.items() & lane.inputs.items():
            return {v: lane.outputs[i] for i, v in enumerate(node.outputs) if i in lane.outputs}
    return {}


def _drops_batch(analysis: ShapeAnalysis, node: ir.Node, axes: Mapping[ir.Value, int]) -> bool:
    """Whether a node that carries no batch drops it, with all the axes before it.

    A bare Squeeze does so even where the trail of the batch was lost.
    """
    if node.op_type != "Squeeze" or (value := node.inputs[0]) is None:
        return False
    is_bare = node in analysis.facts(SqueezedAxes) and not _is_unsqueezed(value)
    if (axis := axes.get(value, 0 if is_bare else None)) is None:
        return False
    is_first = all(lane.inputs[0] > axis for lane in analysis.lanes.get(node, ()))
    return is_first and ONE in (analysis.sizes(value) or ())[axis : axis + 1]


def add_first_axis(rewrite: Rewrite, rows: Mapping[ir.Value, Row], batch: Size) -> None:
    """Declare these outputs, given with their shapes for one row, as having gained the batch."""
    for value, row in ((value, row) for value, row in rows.items() if row):
        message = f"{value.name!r} gets back the batch that a Squeeze dropped"
        advice = "to have the rows one after the other, give its shape with --shape"
        shapes = listed(row), listed([batch, *row])
        rewrite.findings.append(Finding(CODE, None, "note", message, *shapes, advice=advice))
    if rows:
        ranks = {value.name: len(row) + 1 for value, row in rows.items()}
        rewrite.transform = functools.partial(with_ranks, ranks)
