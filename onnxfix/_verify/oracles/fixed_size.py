"""The original itself, where it already takes the size at which an axis is to be fixed."""

from __future__ import annotations

import contextlib

from onnxfix._verify.evidence import Comparison, OracleKind
from onnxfix._verify.oracles.truth import varying_outputs
from onnxfix._verify.rows import as_row
from onnxfix._verify.runtime import RunError
from onnxfix._verify.validation import Run, Validation


def compare(validation: Validation) -> list[Comparison]:
    """The baseline was run at those sizes, and each pass has been held to it."""
    axes, baseline = validation.request.independent, validation.baseline
    sizes = {n: a.size for n, a in axes.items() if not a.needs_work and a.pin == a.size}
    if not sizes or not validation.candidate.trusted:
        return []
    with contextlib.suppress(RunError):
        run = Run(validation.request.sizes, baseline.feed, validation.run(baseline.feed))
        want = list(map(as_row, baseline.outputs, run.outputs))
        if not validation.runner.tolerance.compare_all(validation.staged.names, run.outputs, want):
            varying = varying_outputs(validation, run, want)
            return [Comparison(OracleKind.ORIGINAL, baseline.subject, sizes, varying)]
    return []
