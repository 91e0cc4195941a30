"""Check a model whose inputs and outputs were rearranged to have the batch in front."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxfix._graphs import last_node
from onnxfix._shapes.request import Request
from onnxfix._verify.baseline import Verdict
from onnxfix._verify.job import Job
from onnxfix._verify.runner import Feed
from onnxfix._verify.runtime import RunError

AGAINST = "the repaired model, with its samples in two orders"
ORDER = [1, 2, 0]


def check(job: Job, request: Request, before: ir.Model, after: ir.Model) -> Verdict:
    """One row must give what it gave, and rows that change places must take their outputs along."""
    runner, binding, axes = job.runner, request.bind(), request.batch_axes
    one, several = (job.feed(binding, {request.batch or "": n}) for n in (1, len(ORDER)))

    def in_front(feed: Feed, order: Sequence[int]) -> Feed:
        return {name: np.moveaxis(feed[name], axes[name], 0)[list(order)] for name in feed}

    try:
        staged = runner.load(before)
        alone, together = runner.run(staged, one), runner.run(staged, several)
        staged, feeds = runner.load(after), [(one, [0]), (several, sorted(ORDER)), (several, ORDER)]
        single, rows, moved = (runner.run(staged, in_front(*feed)) for feed in feeds)
    except RunError as error:
        return Verdict(AGAINST, str(error), last_node(after))
    shared = [np.resize(old, new.size) for old, new in zip(together, rows, strict=True)]
    pairs = (
        ([np.ravel(new) for new in single], [np.ravel(old) for old in alone]),
        ([np.sort(new, None) for new in rows], [np.sort(old) for old in shared]),
        (moved, [new[ORDER] if len(new) == len(ORDER) else new[:0] for new in rows]),
    )
    reasons = (runner.tolerance.first(staged.names, got, want) for got, want in pairs)
    return Verdict(AGAINST, next(filter(None, reasons), None), last_node(after))
