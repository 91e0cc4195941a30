"""Findings, and the choices that settle the ambiguous ones."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from onnxfix._errors import InputError

if TYPE_CHECKING:
    import onnx_ir as ir

Status = Literal["fixed", "found", "refused", "assumed", "note"]


@dataclass(frozen=True)
class Finding:
    """One fault, assumption or remark, at the node that causes it."""

    code: str
    node: str | None
    status: Status
    message: str
    before: str | None = None
    after: str | None = None
    advice: str | None = None
    id: str | None = None
    choices: tuple[str, ...] = ()


class RefusalError(Exception):
    """Ends an attempt at a repair."""

    def __init__(self, findings: Iterable[Finding]) -> None:
        self.findings = list(findings)
        super().__init__(self.findings[0].message)


def key(node: ir.Node) -> str:
    """The name of the node's first output, which identifies it in any copy of the model."""
    return next((value.name for value in node.outputs if value.name), "")


def label(node: ir.Node) -> str:
    return node.name or f"{node.op_type}->{key(node)}"


def refused(code: str, node: ir.Node | None, message: str, advice: str) -> Finding:
    return Finding(code, None if node is None else label(node), "refused", message, advice=advice)


def listed(items: Iterable[object]) -> str:
    return f"[{', '.join(map(str, items))}]"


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
    ) -> str:
        """The chosen option. With no answer it is the first, and a refusal is recorded."""
        name = label(node) + (f":{topic}" if topic else "")
        choice = self.assumed.get(name, self.assumed.get(code, default))
        if choice is not None and choice not in options:
            if name in self.assumed:
                raise InputError(f"--assume {name}: {choice!r} is not one of {listed(options)}")
            choice = default
        others = "|".join(option for option in options if option != choice)
        self.findings[name] = Finding(
            code,
            label(node),
            "refused" if choice is None else "assumed",
            message,
            after=choice,
            advice=f"{'choose with' if choice is None else 'otherwise'} --assume '{name}={others}'",
            id=name,
            choices=tuple(options),
        )
        return options[0] if choice is None else choice

    def refuse(self, code: str, node: ir.Node, message: str, advice: str) -> None:
        self.findings[f"{code} {key(node)}"] = refused(code, node, message, advice)
