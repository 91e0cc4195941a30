"""Make findings, and end an attempt with a refusal. The type of a refusal says what to try next."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import onnx_ir as ir

from onnxfix._graphs import label
from onnxfix._results import Finding, PassRun

REPORT_IT = "this is a gap in onnxfix: please report it, with the model if you can"


class RefusalError(Exception):
    """Ends an attempt at a repair. `passes` are those that had run by then."""

    def __init__(self, findings: Iterable[Finding], passes: Iterable[PassRun] = ()) -> None:
        self.findings, self.passes = list(findings), tuple(passes)
        self.axes: list[frozenset[str]] = []  # of each node at fault, where they are known
        super().__init__(self.findings[0].message)


class FixedAxisError(RefusalError):
    """A node takes one size only. Another input's axis may have to follow the freed one."""


class SuspectError(RefusalError):
    """The repair is complete, but for a question that no true output has settled."""


class NoVerdictError(RefusalError):
    """The runtime crashed or ran out of a budget. Nothing weaker may be delivered in its place."""


def refused(code: str, node: ir.Node | None, message: str, advice: str) -> Finding:
    return Finding(code, None if node is None else label(node), "refused", message, advice=advice)


def fixed(
    code: str, node: ir.Node, message: str, before: object = None, after: object = None
) -> Finding:
    shown = [None if text is None else str(text) for text in (before, after)]
    return Finding(code, label(node), "fixed", message, shown[0], shown[1])


def unwritten(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """The findings as they stand where no model is written: what was fixed is only found."""
    return tuple(replace(f, status="found") if f.status == "fixed" else f for f in findings)


def cleared(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Return the findings as they stand once true outputs have settled every suspect."""
    return tuple(
        replace(
            f,
            status="note",
            message=f"{f.message}; the true outputs show that it is meant as written",
            advice=None,
        )
        if f.status == "suspect"
        else f
        for f in findings
    )
