"""Whether a graph couples its rows, and so whether the original can answer for another batch."""

from __future__ import annotations

import onnx_ir as ir

from onnxfix._graphs import label
from onnxfix._results import Finding
from onnxfix._shapes import roles
from onnxfix._shapes.analysis import How
from onnxfix._verify.runner import SEEDED
from onnxfix._verify.validation import Validation


def coupling_note(node: ir.Node, message: str, advice: str | None = None) -> Finding:
    return Finding("coupled-rows", label(node), "note", message, advice=advice)


def how_rows_meet(validation: Validation, batch: str) -> set[How] | None:
    """How the rows meet, which may be not at all. None if the original then gives no answer."""
    analysis, symbol = validation.analysis, validation.binding.symbols[batch]
    if any(node.op_type in SEEDED for node in analysis.nodes):
        return None
    if validation.candidate.unbatched is not None:  # the batch was added by rows
        return set()
    mixing = [] if roles.only_routes(analysis, symbol) else roles.mixing(analysis, symbol)
    meeting = {across.how for across in mixing}
    if mixing:
        message = (
            f"{mixing[0].node.op_type} couples the rows, so a row's answer depends on the others"
        )
        validation.notes.append(coupling_note(mixing[0].node, message))
    stranger = next((a.node for a in mixing if a.how not in (How.EXTREME, How.MEAN)), None)
    obstacles = {
        "couples the rows": stranger
        or (mixing[0].node if mixing and validation.request.axes[batch].traced == 1 else None),
        "may have been written for one row": None
        if validation.request.axes[batch].traced
        else roles.first_merging_reshape(analysis, symbol),
        "picks rows by number": roles.first_constant_index(analysis, symbol),
        "computes with the batch size": roles.first_size_use(analysis, symbol),
    }
    for what, node in obstacles.items():
        if node is not None:
            validation.no_oracle[batch] = f"{label(node)} {what}, so the original gives no answer"
            return None
    return meeting
