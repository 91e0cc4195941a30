"""Element types that a schema does not allow, or that contradict each other.

Add(x: float, y: float16)  ->  Add(x, Cast(y, float))
Reshape(x, to: int32)      ->  Reshape(x, Cast(to, int64))
Add(a: bool, b: bool)      ->  Or(a, b)

A saved type that the graph contradicts is written again. Until then it shows what was meant: after
a conversion to float16, a node with mixed operands hands on float16.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import onnx_ir as ir

from onnxfix._findings import refused
from onnxfix._graphs import all_values, bodies, key, last_node
from onnxfix._passes.base import Context, Pass
from onnxfix._passes.validity import casts, opset, promotion
from onnxfix._passes.validity.casts import FLOATS, T, kind, named
from onnxfix._passes.validity.promotion import Operand
from onnxfix._rewrite.edits import Port, Rewrite
from onnxfix._rewrite.expr import ref
from onnxfix._schemas import Signature, history
from onnxfix._shapes.element_types import MaybeType, TypeWalk, result_types, saved_type

CODE = "operand-type"
CAST_IT = "cast the operand in the source model, and export it again"
ON_BOOLS = {"Add": "Or", "Sum": "Or", "Max": "Or", "Mul": "And", "Min": "And"}
LOGICAL = ("And", "Or", "Xor", "Not")
ON_BOOLS |= {f"Bitwise{name}": name for name in LOGICAL}
IDLE_ON_INTEGERS = ("Floor", "Ceil", "Round")


def plan(context: Context) -> Rewrite:
    walk = _Repair(context)
    walk.run()
    if walk.needs:
        return context.if_unloadable(opset.raised_for(context, walk.needs, CODE))
    walk.keep_outputs()
    walk.find_stale()
    if walk.rewrite.findings:
        walk.rewrite.transform = functools.partial(casts.tidied, context.support.signature)
    return context.if_unloadable(walk.rewrite)


class _Repair(TypeWalk):
    """Follows the types as they will be once the nodes so far are repaired."""

    def __init__(self, context: Context) -> None:
        super().__init__(context.model, context.support.signature)
        self.context, self.rewrite = context, Rewrite()
        self.needs: dict[ir.Node, tuple[int, str]] = {}  # a later opset, and why

    def node(self, node: ir.Node, signature: Signature) -> Sequence[MaybeType]:
        given = self.operands(node)
        wrong = {
            variable: group
            for variable, group in _by_variable(node, signature, given).items()
            if not promotion.is_legal(group, signature.input(group[0].index).types)
        }
        if not wrong:
            return result_types(node, signature, given)
        message = (
            f"{node.op_type} does not take {named(o.dtype for g in wrong.values() for o in g)}"
        )
        message += " together" * any(len({o.dtype for o in g}) > 1 for g in wrong.values())
        if plain := _plain_meaning(node, given) or self._on_bits(node, given):
            self.rewrite.edit(node).op_type = plain
            self.rewrite.edit(node).opset = history("", plain)[0].since
            self.rewrite.found(CODE, node, message, node.op_type, plain)
            return given[:1]
        wanted, back = list(given), {}
        for variable, group in wrong.items():
            choice = promotion.choose(node, signature, group)
            if (later := self._later_opset(node, group[0].index, choice)) is not None:
                self.needs[node] = later, message
            elif choice.working is None:
                why = f"{message}, and no Cast keeps the values"
                self.rewrite.findings.append(refused(CODE, node, why, CAST_IT))
            if node in self.needs or choice.working is None:
                return ()
            self.rewrite.narrows |= choice.narrows
            back[variable] = choice.result
            for operand in group:
                wanted[operand.index] = choice.working
        computed = result_types(node, signature, wanted)
        final = [back.get(signature.output(i).variable or "") or t for i, t in enumerate(computed)]
        casts.surround(
            self.rewrite, node, zip(given, wanted, strict=True), zip(computed, final, strict=True)
        )
        changed = [(old, new) for old, new in zip(given, wanted, strict=True) if old != new]
        self.rewrite.found(CODE, node, message, *map(named, zip(*changed, strict=True)))
        return final

    def _on_bits(self, node: ir.Node, given: Sequence[MaybeType]) -> str | None:
        """Return BitwiseAnd for an And of integers, if it is meant for bits and not for truth."""
        if (
            node.op_type not in LOGICAL
            or node.domain
            or not all(t and t.is_integer() for t in given)
        ):
            return None
        saved = saved_type(node.outputs[0])
        likely = None if node.op_type == "Not" else "bitwise"  # on 0 and 1, only Not differs
        default = likely if saved and saved.is_integer() else "logical"
        message = f"{node.op_type} of integers may be meant for truth values or for bits"
        choice = self.context.choices.ask(
            CODE, node, message, ["logical", "bitwise"], default=default
        )
        return f"Bitwise{node.op_type}" if choice == "bitwise" else None

    def _later_opset(self, node: ir.Node, index: int, choice: promotion.Choice) -> int | None:
        """Return the opset that allows the type, if in this one an integer would become a float."""
        if choice.common is None or node.domain:
            return None
        if choice.working is not None and (kind(choice.working) == FLOATS) == (
            kind(choice.common) == FLOATS
        ):
            return None
        for later in history("", node.op_type):
            is_alike = later.fits(len(node.inputs), len(node.outputs), node.attributes)
            if later.since > self.model.opset_imports[""] and later.inputs:
                is_allowed = choice.common in later.input(index if is_alike else 0).types
                if is_allowed and self.context.support.newest_opset(later.since) == later.since:
                    return later.since
        return None

    def meet(self, node: ir.Node, ports: Sequence[tuple[str, int]], start: MaybeType) -> MaybeType:
        values = [bodies(node)[name].outputs[index] for name, index in ports]
        given = [Operand(i, v, self.types[v]) for i, v in enumerate(values) if v in self.types]
        if len({start, *(operand.dtype for operand in given)} - {None}) < 2:
            return super().meet(node, ports, start)
        position = ports[0][1] - (node.op_type == "Loop")
        target = start or promotion.common_type(given, saved_type(node.outputs[position]))
        dtypes = named([start, *(operand.dtype for operand in given)])
        what = "a state changes its type" if start else "the branches give different types"
        for operand in (operand for operand in given if operand.dtype != target):
            self._convert(node, (key(node), *ports[operand.index]), operand, target, what, dtypes)
        return target

    def keep_outputs(self) -> None:
        """Give each output of the model the type that it is declared with."""
        for index, value in enumerate(self.model.graph.outputs):
            declared, node = saved_type(value), value.producer()
            if node is not None and declared and self.types.get(value, declared) != declared:
                operand = Operand(index, value, self.types[value])
                what = f"the output {value.name!r} is declared as {named([declared])}"
                self._convert(
                    node, ("", "", index), operand, declared, what, named([operand.dtype])
                )

    def _convert(
        self, node: ir.Node, port: Port, operand: Operand, target: MaybeType, what: str, old: str
    ) -> None:
        is_if = node.op_type == "If" and bool(port[0])  # its type was chosen to suit both branches
        if target is None or not (is_if or promotion.may_become(operand, target)):
            message = f"{what}, and a Cast from {old} would lose values"
            self.rewrite.findings.append(refused(CODE, node, message, "correct that type"))
        else:
            self.rewrite.outputs[port] = casts.cast(ref(operand.value), target)
            self.rewrite.found(CODE, node, what, old, named([target]))

    def find_stale(self) -> None:
        """Report a stale saved type where it starts, and not in the values that follow from it."""
        declared, stale = set(self.model.graph.outputs), set[ir.Value | None]()
        for value in all_values(self.model):
            saved = saved_type(value)
            if value in declared or not saved or self.types.get(value, saved) == saved:
                continue
            stale.add(value)
            node = value.producer() or next(iter(value.consumers()), None) or last_node(self.model)
            follows = node and value.producer() and stale.intersection(node.inputs)
            if node is not None and not follows and key(node) not in self.rewrite.edits:
                message = f"the saved type of {value.name!r} is not the true one"
                self.rewrite.found(
                    "stale-type", node, message, *map(named, ([saved], [self.types[value]]))
                )


def _by_variable(
    node: ir.Node, signature: Signature, given: Sequence[MaybeType]
) -> dict[str, list[Operand]]:
    groups: dict[str, list[Operand]] = {}
    for index, (value, dtype) in enumerate(zip(node.inputs, given, strict=True)):
        if value is not None and dtype and (variable := signature.input(index).variable):
            groups.setdefault(variable, []).append(Operand(index, value, dtype))
    return groups


def _plain_meaning(node: ir.Node, given: Sequence[MaybeType]) -> str | None:
    """Return the operator that does for bools or integers what this one does for floats."""
    if node.domain or not given or len(given) > 2:
        return None
    if (
        node.op_type in IDLE_ON_INTEGERS
        and given[0]
        and kind(given[0]) in (casts.BOOLS, casts.INTEGERS)
    ):
        return "Identity"
    is_counted = len(given) == 2 - (node.op_type == "BitwiseNot")
    return ON_BOOLS.get(node.op_type) if is_counted and set(given) == {T.BOOL} else None


PASS = Pass(CODE, plan, is_defined=False, repeats=True)
