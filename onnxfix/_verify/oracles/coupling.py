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


def coupling_note(node: ir.Node, message: str, advice: str | None = None) -> Finding:
    return Finding("coupled-rows", label(node), "note", message, advice=advice)


def how_samples_mix(validation: Validation, batch: str) -> set[How] | None:
    """Return how the samples mix, which may be not at all. None if the original is no oracle."""
    analysis, symbol = validation.analysis, validation.binding.symbols[batch]
    if any(node.op_type in SEEDED for node in analysis.nodes):
        return None
    if validation.candidate.unbatched is not None:  # the batch was added by rows
        return set()
    mixing = [] if roles.only_routes(analysis, symbol) else roles.mixing(analysis, symbol)
    kinds = {across.how for across in mixing}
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
    return kinds


def note_if_mixed(validation: Validation, runs: Sequence[Run], is_shown: bool) -> None:
    """Note where the samples mix, if one is seen to depend on another, or that `is_shown`.

    A node that works across the batch is not enough, since what follows may undo it: a softmax is
    the same whichever maximum is taken off, and chosen elements may be put back.
    """
    analysis, symbol = validation.analysis, validation.binding.batch
    if symbol is None or validation.candidate.unbatched is not None:
        return
    nodes = [across.node for across in roles.mixing(analysis, symbol)]
    node = next(iter(nodes), None) or roles.first_constant_index(analysis, symbol)
    if node is None or any(n.op_type in SEEDED for n in analysis.nodes):
        return
    if is_shown or any(samples_mix(validation, run.sizes, run.feed) for run in runs):
        validation.notes.append(coupling_note(node, f"{MIXED}, from this {node.op_type} on"))


def samples_mix(validation: Validation, sizes: Sizes, feed: Feed) -> bool:
    """Whether a sample's output changes when every other sample of the batch is replaced."""
    count = sizes.get(validation.request.batch or "", 1)
    rows = Rows(validation.runner, validation.staged, count, validation.request.batch_axes)
    with contextlib.suppress(RunError, ValueError):  # sequences of tensors cannot be joined
        both, before = rows.join(feed, validation.feed(sizes, seed=2)), validation.run(feed)
        if count > 1:
            for kept in sorted({0, count - 1}):
                order = [row + count * (row != kept) for row in range(count)]
                after = validation.run(rows.pick(both, 2 * count, order))
                outputs = zip(validation.analysis.model.graph.outputs, before, after, strict=True)
                if any(_moves(validation, count, kept, *output) for output in outputs):
                    return True
    return False


def _moves(
    validation: Validation, count: int, kept: int, value: ir.Value, before: Any, after: Any
) -> bool:
    """Whether the output of the sample `kept` has changed.

    Where it is not known which elements are that sample's, at least its share of them must stay.
    """
    if not isinstance(before, np.ndarray) or np.shape(after) != before.shape:
        return False
    if before.dtype.kind == "f":
        with np.errstate(all="ignore"):
            allowance = validation.runner.tolerance.of(value.name).allowance(before)
            moved = np.abs(before - after) > allowance
    else:
        moved = np.asarray(before != after)
    shape, batch = validation.analysis.sizes(value) or (), validation.analysis.reading.batch
    if shape.count(batch) == 1 and len(shape) == before.ndim:
        return bool(moved.take(kept, shape.index(batch)).any())
    return bool(count * np.sum(~moved) < before.size)
