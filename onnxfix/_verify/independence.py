"""Decide whether a model that was traced at several rows may be applied to groups of them."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from onnxfix._families import DYNAMIC_QUANTIZERS
from onnxfix._findings import NoVerdictError, RefusalError, refused
from onnxfix._graphs import last_node
from onnxfix._shapes import roles
from onnxfix._shapes.analysis import ShapeAnalysis
from onnxfix._shapes.request import Request
from onnxfix._verify.baseline import BaselineRun
from onnxfix._verify.diverge import first_mixing
from onnxfix._verify.failures import cannot_run
from onnxfix._verify.feeds import amplified, signals
from onnxfix._verify.job import Job
from onnxfix._verify.rows import Rows
from onnxfix._verify.runtime import RunError


def output_axes(
    job: Job, baseline: BaselineRun | None, request: Request, analysis: ShapeAnalysis
) -> Mapping[str, int]:
    """The batch axis of each output. Raises `RefusalError` unless the rows are independent.

    `analysis` follows the batch by its stride.
    """
    batch = analysis.reading.binding.batch
    assert batch is not None
    node, axes = next((across.node for across in roles.mixing(analysis, batch)), None), None
    if node is None and baseline is not None:
        rows = Rows(job.runner, baseline.staged, batch.traced, request.batch_axes)
        try:
            node = _first_mixing_node(job, baseline, request, rows)
            axes = None if node else rows.output_axes(baseline.feed)
        except RunError as error:
            if not error.is_verdict:
                raise NoVerdictError([cannot_run(baseline.staged.model, error)]) from error
    if axes is None:
        message = (
            "the samples depend on each other from this node on"
            if node
            else "the samples could not be shown to be independent"
        )
        raise RefusalError([refused("rows-differ", node or last_node(analysis.model), message, "")])
    return axes


def _first_mixing_node(
    job: Job, baseline: BaselineRun, request: Request, rows: Rows
) -> ir.Node | None:
    analysis = job.analyse(baseline.staged.model, request.fixing(request.sizes))
    if job.sampler is None or any(node.op_type in DYNAMIC_QUANTIZERS for node in analysis.nodes):
        return None
    names = [name for name in signals(baseline.feed, job.sampler.inputs) if name in rows.axes]
    other, group = job.feed(baseline.request.bind(), {}, seed=1), rows.group
    for factor in (1, 1024):
        both = rows.join(baseline.feed, amplified(other, names, factor, signed=True))
        for bit in range((group - 1).bit_length()):  # any two rows differ in some bit
            halves = ([r + group * (r >> bit & 1 == side) for r in range(group)] for side in (0, 1))
            changed = [rows.pick(both, 2 * group, half) for half in halves]
            if (node := first_mixing(job.runner, analysis, baseline.feed, changed)) is not None:
                return node
    return None
