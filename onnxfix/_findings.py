"""Make findings, and settle the questions that a file leaves open."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from onnxfix._errors import InputError
from onnxfix._flags import pasteable
from onnxfix._graphs import key, label
from onnxfix._render import plain
from onnxfix._results import Finding, PassRun, Status, listed

REPORT_IT = "this is a gap in onnxfix: please report it, with the model if you can"


class RefusalError(Exception):
    """Ends an attempt at a repair. `passes` are those that had run by then."""

    def __init__(self, findings: Iterable[Finding], passes: Iterable[PassRun] = ()) -> None:
        self.findings, self.passes = list(findings), tuple(passes)
        super().__init__(self.findings[0].message)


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


def suspects(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.status == "suspect"]


def settled(findings: Iterable[Finding], verified: Collection[str]) -> tuple[Finding, ...]:
    """A suspect is only a note once true answers have verified its axes."""
    return tuple(
        replace(f, status="note", message=f"{f.message}; true answers clear it", advice=None)
        if f.status == "suspect" and f.axes and set(f.axes) <= set(verified)
        else f
        for f in findings
    )


def _question_id(node: ir.Node, topic: str) -> str:
    """Return the ID as it is printed, so that what is copied from a report names the question."""
    return plain(label(node) + (f":{topic}" if topic else ""))


@dataclass
class Choices:
    """Answers each open question from `--assume`, or with a default, or not at all."""

    assumed: Mapping[str, str]
    findings: dict[str, Finding] = field(default_factory=dict)

    def ask(
        self,
        code: str,
        node: ir.Node,
        message: str,
        options: Sequence[str],
        *,
        default: str | None = None,
        topic: str = "",
        suspects: Iterable[str] | None = None,
    ) -> str:
        """The chosen option. With no answer it is the first, and a refusal is recorded.

        Where a healthy model could look the same, the first option is to leave the node alone, and
        `suspects` has the axes in doubt. No answer then gives a `suspect`, and no refusal.
        """
        name = _question_id(node, topic)
        choice = self.assumed.get(name, self.assumed.get(code, default))
        if choice is not None and choice not in options:
            if name in self.assumed:
                raise InputError(f"--assume {name}: {choice!r} is not one of {listed(options)}")
            choice = default
        flags = [pasteable(assume={name: option}) for option in options if option != choice]
        unanswered: Status = "refused" if suspects is None else "suspect"
        self.findings[name] = Finding(
            code,
            label(node),
            unanswered if choice is None else "assumed",
            message,
            after=choice,
            advice=f"{'choose with' if choice is None else 'otherwise'} {' or '.join(flags)}"
            if flags
            else None,
            id=name,
            choices=tuple(options),
            axes=tuple(suspects or ()) if choice is None else (),
        )
        return options[0] if choice is None else choice

    def answer(self, code: str, node: ir.Node, topic: str = "") -> str | None:
        """What `--assume` says of this question, if anything."""
        return self.assumed.get(_question_id(node, topic), self.assumed.get(code))

    def is_open(self, node: ir.Node, topic: str) -> bool:
        """Whether this question got no answer."""
        return self.findings[_question_id(node, topic)].after is None

    def refuse(self, code: str, node: ir.Node, message: str, advice: str) -> None:
        self.findings[f"{code} {key(node)}"] = refused(code, node, message, advice)
