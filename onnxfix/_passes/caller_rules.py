"""The caller's own rules for onnxscript's rewriter, each as a pass."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import onnx_ir as ir

from onnxfix._errors import InputError
from onnxfix._passes.base import Context, Pass
from onnxfix._rewrite.apply import run_rules
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.pattern import rewriter
from onnxfix._rewrite.tidy import drop_unused

MATCHES_PER_NODE = 100  # the rewriter matches new nodes again, so a rule can go on for ever


def passes(rules: Iterable[Any]) -> list[Pass]:
    """Return one pass for each rule or rule set."""
    return [_as_pass(item, index) for index, item in enumerate(rules)]


def _as_pass(item: Any, index: int) -> Pass:
    if not isinstance(item, rewriter().RewriteRule | rewriter().RewriteRuleSet):
        raise InputError(
            f"rules[{index}] is {item!r}; it must be a RewriteRule, such as MyRule.rule() gives, "
            "or a RewriteRuleSet"
        )
    rules = [item] if isinstance(item, rewriter().RewriteRule) else list(item)
    name = getattr(item, "name", None) or f"rules[{index}]"

    def plan(context: Context) -> Rewrite:
        # Only applying a rule shows whether it matches.
        model = context.model.clone()
        for node in model.graph.all_nodes():
            _unshare_types(node)
        limit = MATCHES_PER_NODE * (sum(1 for _ in model.graph.all_nodes()) + 1)
        if not run_rules(model, _bounded(rules, name, limit)):
            return Rewrite()
        _restore_interface(model, context.model)
        drop_unused(model)
        try:
            model.graph.sort()
        except ValueError:
            raise InputError(f"the rule {name!r} leaves a cycle in the graph") from None
        return Rewrite(transform=lambda _: model)

    return Pass(name, plan, advice="correct the rule, or leave it out")


def _restore_interface(model: ir.Model, original: ir.Model) -> None:
    """A rule that returns an existing value renames it, even if that is an input or an output."""
    graph = model.graph
    for value, old in zip(graph.inputs, original.graph.inputs, strict=False):
        value.name = old.name
    for position, old in enumerate(original.graph.outputs):
        if graph.outputs[position].name != old.name:
            result = ir.Value(name=old.name, type=old.type, shape=old.shape)
            graph.append(ir.node("Identity", [graph.outputs[position]], outputs=[result]))
            graph.outputs[position] = result
    if model.ir_version < 4:
        graph.inputs.extend(v for v in graph.initializers.values() if not v.is_graph_input())


def _unshare_types(node: ir.Node) -> None:
    """A clone shares its type objects, which a rule may write to."""
    for value in node.outputs:
        value.type = copy.copy(value.type)


def _bounded(rules: Sequence[Any], name: str, limit: int) -> list[Any]:
    matches = itertools.count(1)

    def counted(rule: Any) -> Any:
        def try_rewrite(*arguments: Any, **keywords: Any) -> Any:
            replacement = rule.try_rewrite(*arguments, **keywords)
            if replacement is not None and next(matches) > limit:
                raise InputError(f"the rule {name!r} goes on matching its own result; add a check")
            return replacement

        twin = copy.copy(rule)
        twin.try_rewrite = try_rewrite
        return twin

    return [counted(rule) for rule in rules]
