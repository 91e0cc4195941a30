"""Outputs that lost the batch to a Squeeze, which drops nothing from a larger one in PyTorch.

Gemm(Squeeze(x[1,8,1]))  gives [6] for one row, and [batch, 6] for several
"""

from __future__ import annotations

import functools
from collections.abc import Mapping

import onnx_ir as ir

from onnxfix._families import REGROUPING
from onnxfix._graphs import downstream
from onnxfix._passes.batch.layouts import ONE
from onnxfix._passes.batch.location import Dropped, On, locate
from onnxfix._results import Finding, listed
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.saved_shapes import with_ranks
from onnxfix._shapes.analysis import ShapeAnalysis
from onnxfix._shapes.lift import Row
from onnxfix._sizes.algebra import Size

CODE = "squeezed-batch"


def outputs(analysis: ShapeAnalysis, inputs: Mapping[str, int]) -> list[ir.Value]:
    """Return those that lost the batch and did not get it back. The analysis is of one sample.

    A view with several axes of size 1 may have meant any of them for the batch. So an output after
    such a view that still has a 1 is left out.
    """
    found = locate(analysis, inputs)
    views = (node for node in analysis.nodes if node.op_type in REGROUPING)
    guessed = (n.outputs[0] for n in views if not isinstance(found.get(n.inputs[0]), On))
    unclear = downstream(
        analysis.model, (v for v in guessed if (analysis.sizes(v) or ()).count(ONE) > 1)
    )
    rows = {v: row for v in analysis.model.graph.outputs if (row := analysis.sizes(v))}
    return [v for v in rows if found.get(v) == Dropped() and not (v in unclear and ONE in rows[v])]


def add_first_axis(rewrite: Rewrite, rows: Mapping[ir.Value, Row], batch: Size) -> None:
    """Declare these outputs, given with their shapes for one row, as having gained the batch."""
    for value, row in ((value, row) for value, row in rows.items() if row):
        message = f"{value.name!r} gets back the batch that a Squeeze dropped"
        advice = "to have the samples one after the other, give its shape with --shape"
        shapes = listed(row), listed([batch, *row])
        rewrite.findings.append(Finding(CODE, None, "note", message, *shapes, advice=advice))
    if rows:
        ranks = {value.name: len(row) + 1 for value, row in rows.items()}
        rewrite.transform = functools.partial(with_ranks, ranks)
