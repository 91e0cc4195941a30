"""A node that does not have the form which its schema has in the model's opset.

ReduceSum<axes=[1]>(x), at opset 18       ->  ReduceSum(x, [1])
Range<Tidx=1>(start, limit, delta)        ->  Range(start, limit, delta)
Reshape<allowzero=1>(x, to), at opset 13  ->  the same, at opset 14
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix._findings import refused
from onnxfix._passes.base import Context, Pass
from onnxfix._passes.validity import (
    attributes,
    fallback_operator,
    misaligned_operand,
    old_resize,
    opset,
)
from onnxfix._passes.validity.casts import stored_array
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.expr import Expr, const, ref
from onnxfix._schemas import MEANING_CHANGED, Signature, history, standard
from onnxfix._shapes.element_types import element_types

CODE = "schema-form"
CORRECT_IT = "correct the node, or export the model again"
REPLACE_IT = "replace it with `rules=`; an operator of your own needs a domain of its own"
RENAMED = {"value": "constant_value", "paddings": "pads"}  # when Pad's attributes became operands


class _MisfitError(Exception):
    """The node cannot be written in this opset. The message says what is wrong with it."""


def plan(context: Context) -> Rewrite:
    rewrite, needs, model = Rewrite(), {}, context.model
    for node in model.graph.all_nodes():
        if fallback_operator.is_fallback(node, model) or misaligned_operand.is_legacy(node):
            continue
        version = model.opset_imports.get(node.domain, 1)
        signature = context.support.signature(node.domain, node.op_type, version)
        try:
            if signature is not None:
                _Node(context, rewrite, node, signature).conform()
            elif name := fallback_operator.unknown_name(node):
                raise _MisfitError(
                    f"onnxfix has no standard equivalent of {name} with these arguments"
                )
            elif not node.domain:
                raise _MisfitError(f"opset {version} has no operator {node.op_type}")
        except _MisfitError as misfit:
            if (later := _later_opset(context, node)) is not None:
                needs[node] = later, str(misfit)
            else:
                advice = CORRECT_IT if signature else REPLACE_IT
                rewrite.findings.append(refused(CODE, node, str(misfit), advice))
    if needs and not (rewrite or rewrite.findings):  # the other nodes must fit the old opset first
        rewrite = opset.raised_for(context, needs, CODE)
    has_question = bool(context.choices.findings)
    if has_question and not context.support.load_error(model):
        context.choices.clear()
    return context.if_unloadable(rewrite)


def _later_opset(context: Context, node: ir.Node) -> int | None:
    """Return the first later opset that the node fits as it stands, if the runtime loads that."""
    if node.domain:
        return None
    for signature in history("", node.op_type):
        is_later = signature.since > context.model.opset_imports[""]
        if is_later and signature.fits(len(node.inputs), len(node.outputs), node.attributes):
            is_loaded = context.support.newest_opset(signature.since) == signature.since
            return signature.since if is_loaded else None
    return None


@dataclass
class _Node:
    """Plans one change to a node. The pass runs again until the node fits."""

    context: Context
    rewrite: Rewrite
    node: ir.Node
    signature: Signature

    @property
    def version(self) -> int:
        return self.context.model.opset_imports.get(self.node.domain, 1)

    def conform(self) -> None:
        node, signature = self.node, self.signature
        is_standard = standard(node.domain, node.op_type, self.version) is not None
        if is_standard and self._succeeded():
            return
        wrong = [a for a in node.attributes.values() if signature.attributes.get(a.name) != a.type]
        # The runtime's own operators may take attributes that their schemas do not list.
        wrong = [a for a in wrong if is_standard or a.name in signature.attributes]
        changes = [self._change_for(attribute) for attribute in wrong]
        for change in changes:
            self._make(*change)
        if not changes and not self._operands_as_attributes():
            self._count_pieces()
            self._check_counts()

    def _make(self, message: str, attributes: dict[str, Any], operands: dict[int, Any]) -> None:
        edit = self.rewrite.edit(self.node)
        edit.attributes |= attributes
        edit.operands |= operands
        self.rewrite.found(CODE, self.node, message)

    def _succeeded(self) -> bool:
        """Write an operator that was withdrawn as its successor. Return whether it was one."""
        node, kind = self.node, self.node.op_type
        is_old_resize = kind == "Resize" and len(node.inputs) == 2 and self.version >= 11
        if kind == "Scatter" and self.signature.is_deprecated:
            self.rewrite.edit(node).op_type = "ScatterElements"
            self._make("Scatter became ScatterElements in opset 11", {}, {})
        elif is_old_resize or (kind == "Upsample" and self.signature.is_deprecated):
            stated = node.attributes.get("scales")
            given = node.inputs[1] if len(node.inputs) == 2 else None
            if given is None and (stated is None or stated.type != ir.AttributeType.FLOATS):
                raise _MisfitError(f"{kind} has no scales")
            scales = const(stated.value, np.float32) if stated is not None else ref(given)
            added: dict[str, str] = {}
            operands: dict[int, Expr] = {1: scales}
            if self.version >= 11:
                is_as_old = is_old_resize and "nearest_mode" not in node.attributes
                added, changed = old_resize.later_form(node, given if is_as_old else None)
                operands = {1: const([], np.float32), 2: scales, **changed}
            self.rewrite.edit(node).op_type = "Resize"
            self._make(f"{kind} has an older opset's form", {"scales": None, **added}, operands)
        else:
            return False
        return True

    def _change_for(self, attribute: ir.Attr) -> tuple[str, dict[str, Any], dict[int, Any]]:
        """Return the message, the new attributes and the new operands that mend one attribute."""
        node, name, signature = self.node, attribute.name, self.signature
        if name in signature.attributes:
            if (converted := attributes.retyped(attribute, signature.attributes[name])) is None:
                kinds = attribute.type.name, signature.attributes[name].name
                raise _MisfitError("the attribute {} is {}, and must be {}".format(name, *kinds))
            return f"the attribute {name} has the wrong type", {name: converted}, {}
        if (index := self._operand_named(name)) is not None:
            message = f"{name} is an attribute, and opset {self.version} has it as an operand"
            return message, {name: None}, {index: self._as_operand(attribute, index)}
        message = f"{node.op_type} has no attribute {name} in opset {self.version}"
        versions = [s for s in history(node.domain, node.op_type) if name in s.attributes]
        if versions:
            is_same = MEANING_CHANGED.get(node.op_type, 0) <= self.version
            if not is_same or not attributes.is_default(attribute, versions[-1], node):
                raise _MisfitError(message)
        elif (proper := attributes.proper_name(name, node, signature)) is not None:
            renamed = ir.Attr(proper, attribute.type, attribute.value)
            return f"{message}; it is called {proper}", {name: None, proper: renamed}, {}
        elif not attributes.is_idle(attribute):
            question = f"{message}, and its value {attribute.value!r:.60} may have mattered"
            self.context.choices.ask(CODE, node, question, ["drop"], topic=name)
        return message, {name: None}, {}

    def _operand_named(self, name: str) -> int | None:
        names = [parameter.name.lower() for parameter in self.signature.inputs]
        name = name if name in names else RENAMED.get(name, name)
        index = names.index(name) if name in names[1:] else None
        is_taken = index is not None and any(self.node.inputs[index : index + 1])
        return None if is_taken else index

    def _as_operand(self, attribute: ir.Attr, index: int) -> Any:
        parameter, array = self.signature.input(index), np.asarray(attribute.value)
        if array.dtype.kind not in "if":
            raise _MisfitError(f"the attribute {attribute.name} is not a number")
        if parameter.variable != self.signature.input(0).variable:
            is_vector = parameter.name.lower() in ("k", "axes", "split")
            is_whole = array.dtype.kind == "i" or not array.size
            return const(array.reshape(-1) if is_vector else array, "int64" if is_whole else "f4")
        data = self.node.inputs[0] if self.node.inputs else None
        dtype = element_types(self.context.model).get(data) if data is not None else None
        if dtype is not None and dtype.is_integer():
            number = min(max(array.item(), dtype.min), dtype.max) if array.size == 1 else 0.5
            if number != int(number):
                raise _MisfitError(f"the attribute {attribute.name} is no whole number")
            return const(int(number), dtype.numpy())
        with np.errstate(over="ignore"):
            return const(array.astype((dtype or ir.DataType.FLOAT).numpy()))

    def _operands_as_attributes(self) -> bool:
        """Move the operands of a later opset into attributes. Return whether any were moved."""
        node, signature = self.node, self.signature
        if len(node.inputs) < signature.input_counts.stop:
            return False
        versions = history(node.domain, node.op_type)
        later = next((s for s in versions if len(node.inputs) in s.input_counts), None)
        moved: dict[str, Any] = {}
        extra = range(signature.input_counts.stop - 1, len(node.inputs))
        for index, value in ((i, v) for i in extra if (v := node.inputs[i]) is not None):
            operand = later.input(index).name.lower() if later else ""
            name = next((n for n in signature.attributes if operand in (n, RENAMED.get(n))), None)
            array = stored_array(value)
            if name is None or array is None or name in node.attributes:
                return False
            moved[name] = attributes.holding(name, array, signature.attributes[name])
            if moved[name] is None:
                return False
        message = f"opset {self.version} takes at most {extra.start} operands for {node.op_type}"
        self._make(message, moved, dict.fromkeys(extra))
        return True

    def _count_pieces(self) -> None:
        """From opset 18 on, a Split has either its lengths or `num_outputs`."""
        node = self.node
        if "num_outputs" in self.signature.attributes and node.op_type == "Split":
            has_lengths = any(node.inputs[1:])
            if has_lengths == ("num_outputs" in node.attributes):
                count = None if has_lengths else len(node.outputs)
                self._make("Split needs its lengths or num_outputs", {"num_outputs": count}, {})

    def _check_counts(self) -> None:
        node, signature = self.node, self.signature
        for kind, values, counts in (
            ("operands", node.inputs, signature.input_counts),
            ("outputs", node.outputs, signature.output_counts),
        ):
            if len(values) not in counts:
                bound = (
                    f"at least {counts[0]}" if len(values) < counts[0] else f"at most {counts[-1]}"
                )
                raise _MisfitError(f"{node.op_type} has {len(values)} {kind}, and takes {bound}")
        for index, value in enumerate(node.inputs):
            if value is None and (signature.input(index).is_required or len(signature.inputs) == 1):
                raise _MisfitError(
                    f"{node.op_type} lacks its operand {signature.input(index).name}"
                )
        if missing := signature.required - node.attributes.keys():
            raise _MisfitError(f"{node.op_type} lacks its attribute {min(missing)}")


PASS = Pass(CODE, plan, is_defined=False, repeats=True)
