"""Whether a graph couples its rows, and so whether the original can answer for another batch."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix._graphs import label
from onnxfix._results import Finding
from onnxfix._shapes import roles
from onnxfix._shapes.analysis import How
from onnxfix._verify.probes import Sizes
from onnxfix._verify.rows import Rows
from onnxfix._verify.runner import SEEDED, Feed
from onnxfix._verify.runtime import RunError
from onnxfix._verify.validation import Run, Validation

MIXED = "each sample's output depends on the rest of the batch"
LISTING = ("NonZero", "TopK", "Compress")


def coupling_note(node: ir.Node, message: str, advice: str | None = None) -> Finding:
    return Finding("coupled-rows", label(node), "note", message, advice=advice)


def how_rows_meet(validation: Validation, batch: str, runs: Sequence[Run]) -> set[How] | None:
    """How the rows meet, which may be not at all. None if the original then gives no answer."""
    analysis, symbol = validation.analysis, validation.binding.symbols[batch]
    if any(node.op_type in SEEDED for node in analysis.nodes):
        return None
    if validation.candidate.unbatched is not None:  # the batch was added by rows
        return set()
    mixing = [] if roles.only_routes(analysis, symbol) else roles.mixing(analysis, symbol)
    meeting = {across.how for across in mixing}
    # A list of chosen elements, or a sort by length, may well be undone further on.
    is_sure = any(across.node.op_type not in LISTING for across in mixing)
    if mixing and (is_sure or any(samples_mix(validation, run.sizes, run.feed) for run in runs)):
        first = next(a.node for a in mixing if not is_sure or a.node.op_type not in LISTING)
        validation.notes.append(coupling_note(first, f"{MIXED}, from this {first.op_type} on"))
    stranger = next((a.node for a in mixing if a.how not in (How.EXTREME, How.MEAN)), None)
    obstacles = {
        "works across the batch": stranger
        or (mixing[0].node if mixing and validation.request.axes[batch].traced == 1 else None),
        "may have been written for one sample": None
        if validation.request.axes[batch].traced
        else roles.first_merging_reshape(analysis, symbol),
        "picks samples by number": roles.first_constant_index(analysis, symbol),
        "computes with the batch size": roles.first_size_use(analysis, symbol),
    }
    for what, node in obstacles.items():
        if node is not None:
            validation.no_oracle[batch] = f"{label(node)} {what}, so samples were not compared"
            return None
    return meeting


def samples_mix(validation: Validation, sizes: Sizes, feed: Feed) -> bool:
    """Whether a sample's output changes when every other sample of the batch is replaced."""
    count = sizes.get(validation.request.batch or "", 1)
    rows = Rows(validation.runner, validation.staged, count, validation.request.batch_axes)
    with contextlib.suppress(RunError, ValueError):  # sequences of tensors cannot be joined
        both, before = rows.join(feed, validation.feed(sizes, seed=2)), validation.run(feed)
        for kept in sorted({0, count - 1}) if count > 1 else ():
            order = [row + count * (row != kept) for row in range(count)]
            after = validation.run(rows.pick(both, 2 * count, order))
            outputs = zip(validation.analysis.model.graph.outputs, before, after, strict=True)
            if any(_all_samples_move(validation, count, *output) for output in outputs):
                return True
    return False


def _all_samples_move(
    validation: Validation, count: int, value: ir.Value, before: Any, after: Any
) -> bool:
    """The batch may lie anywhere, so this only counts: one sample's share should stay as it is."""
    if not isinstance(before, np.ndarray) or np.shape(after) != before.shape:
        return False
    if before.dtype.kind == "f":
        with np.errstate(all="ignore"):
            allowance = validation.runner.tolerance.of(value.name).allowance(before)
            moved = np.abs(before - after) > allowance
    else:
        moved = np.asarray(before != after)
    return bool(count * np.sum(~moved) < before.size)
