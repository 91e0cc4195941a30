"""Dropout or BatchNormalization that was exported in training mode.

Dropout(x, 0.3, true)                    ->  Dropout(x, 0.3)
BatchNormalization<training_mode=1>(...)  ->  BatchNormalization(...)

It is a question, since some models sample on purpose, or normalise each batch by itself.
"""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from onnxfix._graphs import overridable
from onnxfix._passes.base import Context, Pass
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.pattern import Builder, PatternRule
from onnxfix._shapes.analysis import Origin

CODE = "training-mode"
AS_WRITTEN, INFERENCE = "as-written", "inference"


class StoredStatistics(PatternRule[None]):
    def pattern(self, op: Any, x: Any, scale: Any, bias: Any, mean: Any, variance: Any) -> Any:
        return op.BatchNormalization(x, scale, bias, mean, variance, **self.root)

    def build(self, op: Builder, node: ir.Node, _: None, /, **matched: Any) -> Any:
        attributes = {n: a for n, a in node.attributes.items() if n != "training_mode"}
        result = op.BatchNormalization(*node.inputs, **attributes)
        statistics = [matched["mean"], matched["variance"]] * 2  # they are no longer updated
        return [result, *map(op.Identity, statistics[: len(node.outputs) - 1])]


def plan(context: Context) -> Rewrite:
    rewrite = Rewrite()
    for node in context.nodes("Dropout", "BatchNormalization"):
        if not _is_training(context, node):
            continue
        effect = (
            "zeroes values at random"
            if node.op_type == "Dropout"
            else "uses each batch's statistics"
        )
        message = f"{node.op_type} is in training mode, and {effect}"
        choice = context.choices.ask(CODE, node, message, [AS_WRITTEN, INFERENCE], is_suspect=True)
        if choice == INFERENCE and node.op_type == "Dropout":
            rewrite.edit(node).operands[2] = None
        elif choice == INFERENCE:
            rewrite.use(StoredStatistics, node, None)
        if choice == INFERENCE:
            rewrite.found(CODE, node, message, "training", INFERENCE)
    return rewrite


def _is_training(context: Context, node: ir.Node) -> bool:
    if node.op_type == "BatchNormalization":
        if context.analysis.operand(node, 0).origin is Origin.CONSTANT:
            return False  # it standardises weights, as in NFNet, and no sample is involved
        if context.model.opset_imports[""] >= 14:
            return bool(node.attributes.get_int("training_mode"))
        return any(value.name for value in node.outputs[1:])
    if not any(node.inputs[2:]):
        return False
    mode = context.analysis.operand(node, 2).value
    ratio = context.analysis.operand(node, 1).value if node.inputs[1] is not None else None
    is_on = mode is not None and bool(mode.all()) and (ratio is None or bool(ratio.any()))
    return is_on and node.inputs[2] not in overridable(context.model)


PASS = Pass(CODE, plan, oracle="none")
