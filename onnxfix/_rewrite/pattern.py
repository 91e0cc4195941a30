"""Rules of onnxscript's rewriter that carry out what the analysis decided."""

from __future__ import annotations

import abc
import functools
import importlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import onnx_ir as ir

from onnxfix._graphs import key
from onnxfix._rewrite.emit import Emitter
from onnxfix._rewrite.expr import Expr

if TYPE_CHECKING:
    from onnxscript.rewriter import RewriteRule

Decision = TypeVar("Decision")
Operand = ir.Value | Expr | None
Signature = tuple[str, str, int]  # the domain, the operator and the number of outputs


def rewriter() -> Any:
    """Return `onnxscript.rewriter`. Its import takes 0.2 s, which a healthy model need not pay."""
    return importlib.import_module("onnxscript.rewriter")


def signature(node: ir.Node) -> Signature:
    return node.domain, node.op_type, len(node.outputs)


class Builder:
    """The rewriter's builder, with two additions.

    `axes` is always written as an attribute, and becomes an input where the opset wants one. An
    operand may be an expression; its nodes are then shared with all the other matches.
    """

    def __init__(self, op: Any, emitter: Emitter) -> None:
        self._op, self._emitter = op, emitter

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        return functools.partial(self.node, op_type)

    def node(
        self, op_type: str, *operands: Operand, _domain: str = "", _outputs: int = 1, **given: Any
    ) -> Any:
        emitter = self._emitter
        inputs = [emitter.emit(x) if isinstance(x, Expr) else x for x in operands]
        attributes = {name: value for name, value in given.items() if value is not None}
        if not _domain:
            emitter.fit_to_opset(op_type, inputs, attributes)
        names = [emitter.fresh(op_type.lower()) for _ in range(_outputs)]
        return getattr(self._op, op_type)(
            *inputs, _domain=_domain, _outputs=names, _name=names[0], **attributes
        )

    def like(self, node: ir.Node, operands: Mapping[int, Operand], **attributes: Any) -> Any:
        """`node` again, with these operands and attributes. None removes an attribute."""
        inputs = dict(enumerate(node.inputs)) | dict(operands)
        return self.node(
            node.op_type,
            *map(inputs.get, range(max(inputs, default=-1) + 1)),
            _domain=node.domain,
            _outputs=len(node.outputs),
            **{**node.attributes, **attributes},
        )


class PatternRule(abc.ABC, Generic[Decision]):
    """Replaces a node that matches `pattern`, if the analysis made a decision about it.

    A pattern cannot decide by itself, since where an axis goes is a question of the whole graph.
    """

    HAS_INNER_NODES: ClassVar[bool] = False  # they may have other readers, and then must stay

    def __init__(
        self, kind: Signature, decisions: dict[str, Decision], emitter: Emitter | None
    ) -> None:
        self._kind, self._decisions, self._emitter = kind, decisions, emitter
        domain, self.op_type, count = kind
        # The keywords for the pattern's last node.
        self.root: dict[str, Any] = {
            "_domain": domain,
            "_outputs": [f"output{index}" for index in range(count)],
            "_allow_other_inputs": True,
            "_allow_other_attributes": True,
        }

    @classmethod
    def bindings(cls, model: ir.Model, node: ir.Node) -> dict[str, Any] | None:
        """Return the pattern's variables, if `node` is the last node of a match."""
        assert node.graph is not None
        pattern = _compiled(cls, signature(node))
        found = pattern.match(model, node.graph, node, check_nodes_are_removable=False)
        return dict(found.bindings) if found else None

    def rule(self) -> RewriteRule:
        """Return the rule. It has no name, which the rewriter would write into every new node."""
        removes = not self.HAS_INNER_NODES
        return rewriter().RewriteRule(self.pattern, self.rewrite, self.check, remove_nodes=removes)

    pattern: Callable[..., Any]  # takes the rewriter's builder, and the pattern's variables

    @abc.abstractmethod
    def build(self, op: Builder, node: ir.Node, decision: Decision, /, **matched: Any) -> Any:
        """The values that replace the outputs of `node`. `matched` has the pattern's variables."""

    def check(self, context: Any, **_: Any) -> bool:
        return key(context.root) in self._decisions and signature(context.root) == self._kind

    def rewrite(self, op: Any, output0: ir.Value, **matched: Any) -> Any:
        node, emitter = output0.producer(), self._emitter
        assert node is not None and node.graph is not None and emitter is not None
        emitter.move_to(node.graph, node)
        # The decision is used up, since the rewriter goes on to match the new nodes.
        built = self.build(Builder(op, emitter), node, self._decisions.pop(key(node)), **matched)
        results = [built] if isinstance(built, ir.Value) else list(built)
        successor = results[0].producer()
        assert successor is not None
        successor.name, successor.doc_string = node.name, node.doc_string
        emitter.succeed(node, results)
        return results


@functools.cache
def _compiled(rule: type[PatternRule[Any]], kind: Signature) -> Any:
    return rewriter().pattern.Pattern(rule(kind, {}, None).pattern)
