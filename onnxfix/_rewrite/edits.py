"""What a pass changes, as data that can be applied to any copy of the model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import onnx_ir as ir

from onnxfix._findings import fixed
from onnxfix._graphs import key
from onnxfix._results import Finding
from onnxfix._rewrite.emit import Emitter
from onnxfix._rewrite.expr import Expr
from onnxfix._rewrite.pattern import Decision, PatternRule
from onnxfix._sizes.algebra import Size


@dataclass
class Edit:
    """Changes to one node. An operand or attribute that is set to None is removed."""

    operands: dict[int, Expr | None] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)
    op_type: str | None = None
    results: dict[int, Expr] = field(default_factory=dict)
    opset: int = 0  # the least in which the node may be like that


@dataclass(frozen=True)
class Guard:
    """The model is to stop unless `left == right`, or unless `left >= right`."""

    PREFIX: ClassVar[str] = "onnxfix requires "  # of the name of the node that stops it

    left: Size
    right: Size
    equal: bool
    rule: str  # the same in words, for that name

    @classmethod
    def at_most(cls, size: Size, limit: int) -> Guard:
        return cls(Size.of(limit), size, False, f"{size} <= {limit}")

    @classmethod
    def at_least(cls, size: Size, limit: int) -> Guard:
        return cls(size, Size.of(limit), False, f"{size} >= {limit}")


# A graph output: the node and attribute that hold the graph ("" for the main one), and a position.
Port = tuple[str, str, int]


@dataclass
class Rewrite:
    """The changes of one pass, in the order in which they are made, and the findings behind them.

    A local repair is a `PatternRule` with a decision for each node. An edit serves where the node
    may be of any operator, as the user of a folded constant is. Nodes are given by their `key`.
    """

    regroup: Callable[[Emitter], None] | None = None  # moves nodes into bodies, and keeps names
    decisions: dict[type[PatternRule[Any]], dict[str, Any]] = field(default_factory=dict)
    edits: dict[str, Edit] = field(default_factory=dict)
    outputs: dict[Port, Expr] = field(default_factory=dict)
    transform: Callable[[ir.Model], ir.Model] | None = None  # of the whole model; it gets a copy
    findings: list[Finding] = field(default_factory=list)
    guards: list[Guard] = field(default_factory=list)  # limits that the changes bring
    opset: int = 0  # the least that the changes need, besides that of their new operators
    narrows: bool = False  # whether a node now computes in a less exact type
    # For the passes that are planned next from the same analysis: the operands that this one has
    # accounted for, and the lengths along which the constants that it rebuilt count, by their node.
    explained: set[tuple[ir.Node, int]] = field(default_factory=set)
    ramps: dict[ir.Node, list[Size]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return any((self.regroup, self.decisions, self.edits, self.outputs, self.transform))

    @property
    def nodes(self) -> set[str]:
        """The nodes that are changed one by one."""
        return set(self.edits).union(*self.decisions.values())

    def use(self, rule: type[PatternRule[Decision]], node: ir.Node, decision: Decision) -> None:
        self.decisions.setdefault(rule, {})[key(node)] = decision

    def edit(self, node: ir.Node) -> Edit:
        return self.edits.setdefault(key(node), Edit())

    def found(
        self, code: str, node: ir.Node, message: str, before: object = None, after: object = None
    ) -> None:
        self.findings.append(fixed(code, node, message, before, after))
