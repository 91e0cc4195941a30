"""A legal type for which the runtime has no kernel.

Conv(x: double, w: double)  ->  Cast(Conv(Cast(x, float), Cast(w, float)), double)
Where(c, a: bool, b: bool)  ->  Cast(Where(c, Cast(a, uint8), Cast(b, uint8)), bool)
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxfix._findings import refused
from onnxfix._graphs import bodies
from onnxfix._passes.base import Context, Pass
from onnxfix._passes.validity import casts
from onnxfix._passes.validity.casts import T, named
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.expr import Expr, OwnOutput, const, ref
from onnxfix._schemas import Signature
from onnxfix._shapes.element_types import MaybeType, TypeWalk, result_types

CODE = "missing-kernel"
# Where no type holds all the values, floats are rounded, and too large a whole number is an error.
NARROWER = (T.DOUBLE, T.FLOAT)
# In these operators, a type of few bits sets the range to round to, or the bits are the meaning.
BOUND_TO_TYPE = re.compile(r"Quantize|QLinear|BitCast|Pack|Unpack")
MOST_TRIALS = 24
Binding = Mapping[str, ir.DataType]  # the type of each variable


def plan(context: Context) -> Rewrite:
    walk = _Repair(context)
    walk.run()
    rewrite = context.if_unloadable(walk.rewrite)
    if not rewrite.findings and walk.unusual:
        # Some kernels are listed, and turn the type down when they run, as LSTM does for double.
        error = context.run_error()
        blamed = walk.unusual.get(error.node) if error and error.cause == "type" else None
        if blamed is not None:
            walk = _Repair(context, blamed)
            walk.run()
            rewrite = walk.rewrite
    if rewrite:
        rewrite.transform = functools.partial(casts.tidied, context.support.signature)
    return rewrite


@dataclass(frozen=True)
class _Form:
    """A node with the types of its operands and results."""

    node: ir.Node
    operands: Sequence[MaybeType]
    results: Sequence[MaybeType]

    def is_like(self, other: _Form) -> bool:
        mine, theirs = (
            (f.node.op_type, f.operands[:1], *map(f.node.attributes.get, ("mode", "reduction")))
            for f in (self, other)
        )
        return str(mine) == str(theirs)

    def binding(self, signature: Signature) -> Binding:
        pairs = [(signature.output(i).variable, t) for i, t in enumerate(self.results)]
        pairs += [(signature.input(i).variable, t) for i, t in enumerate(self.operands)]
        return {variable: dtype for variable, dtype in pairs if variable and dtype}


class _Repair(TypeWalk):
    def __init__(self, context: Context, failing: _Form | None = None) -> None:
        super().__init__(context.model, context.support.signature)
        self.support, self.failing, self.rewrite = context.support, failing, Rewrite()
        # Without a list, one load of the model spares a load of each of its nodes.
        self.may_lack = self.support.has_kernel_list() or bool(self.support.load_error(self.model))
        self.unusual: dict[str | None, _Form] = {}  # by name, the nodes whose kernel may be a stub

    def node(self, node: ir.Node, signature: Signature) -> Sequence[MaybeType]:
        form = _Form(node, self.operands(node), super().node(node, signature))
        is_known = all(t or v is None for t, v in zip(form.operands, node.inputs, strict=True))
        if is_known and node.op_type != "Constant" and not bodies(node):
            self._check(form, signature)
        return form.results

    def _check(self, form: _Form, signature: Signature) -> None:
        node, binding, opsets = form.node, form.binding(signature), self.model.opset_imports
        has_variants = (
            _interpolates(node) or node.attributes.get_string("reduction", "none") != "none"
        )
        if T.DOUBLE in form.operands or (has_variants and form.operands[0] != T.FLOAT):
            self.unusual[node.name] = form
        is_certain = True
        if self.failing is None or not form.is_like(self.failing):
            is_listed = not self.may_lack or self.support.lists_kernel(
                node, signature.since, binding
            )
            if is_listed or not (error := self.support.node_error(node, form.operands, opsets)):
                return
            is_certain = is_listed is False or error.cause == "kernel"
        dtypes = named(t for v, t in binding.items() if not v.startswith("tensor("))
        message = f"the runtime has no {node.op_type} for {dtypes}"
        if (
            node.op_type == "Relu"
            and (dtype := form.operands[0])
            and dtype.bitwidth == 64
            and dtype.is_integer()
        ):
            edit = self.rewrite.edit(node)  # no other type holds every int64
            edit.op_type, edit.operands[1] = "Max", const(0, dtype.numpy())
            self.rewrite.found(CODE, node, message, "Relu", "Max")
            return
        for new in itertools.islice(self._other_forms(form, signature), MOST_TRIALS):
            if not self.support.node_error(new.node, new.operands, opsets):
                self._write(form, new, message)
                return
        if is_certain:
            advice = "compute it in another type in the source model, or use a newer runtime"
            message += ", nor for a type that holds the values"
            self.rewrite.findings.append(refused(CODE, node, message, advice))

    def _other_forms(self, form: _Form, signature: Signature) -> Iterator[_Form]:
        """Yield the node in other types for which a kernel may exist, the nearest first."""
        node, old = form.node, form.binding(signature)
        allowed = {p.variable: p.types for p in (*signature.inputs, *signature.outputs)}
        choices = [_stand_ins(node, dtype, allowed[variable]) for variable, dtype in old.items()]

        def distance(dtypes: Sequence[ir.DataType]) -> tuple[int, int]:
            lossy = sum(
                not casts.holds(new, was) for new, was in zip(dtypes, old.values(), strict=True)
            )
            return lossy, sum(own.index(new) for own, new in zip(choices, dtypes, strict=True))

        for dtypes in sorted(itertools.product(*choices), key=distance)[1:]:
            new = dict(zip(old, dtypes, strict=True))
            if self.support.lists_kernel(node, signature.since, new) is False:
                continue
            operands = [
                t and new.get(signature.input(i).variable or "", t)
                for i, t in enumerate(form.operands)
            ]
            wanted = [
                t and new.get(signature.output(i).variable or "", t)
                for i, t in enumerate(form.results)
            ]
            variant = _giving(node, signature, form.results[0], wanted[0])
            if result_types(variant, signature, operands) == wanted:
                yield _Form(variant, operands, wanted)

    def _write(self, old: _Form, new: _Form, message: str) -> None:
        node = old.node
        operands = list(zip(old.operands, new.operands, strict=True))
        results = list(zip(new.results, old.results, strict=True))
        casts.surround(self.rewrite, node, operands, results)
        edit = self.rewrite.edit(node)
        edit.attributes |= new.node.attributes
        pairs = (*operands, *(pair[::-1] for pair in results))
        changes = [(was, now) for was, now in pairs if was and now and was != now]
        for index, (was, now) in enumerate(operands):
            if was and now and _may_round(was, now):
                floats = casts.cast(ref(node.inputs[index]), now)
                edit.operands[index] = casts.exact_or_stopping(floats, now)
        for index, (now, was) in enumerate(results):
            if was and now and was.is_integer() and now in casts.DIGITS:
                result: Expr = OwnOutput(index)
                result = casts.exact_or_stopping(result, now) if _may_round(was, now) else result
                result = casts.rounded(result, now, was) if node.op_type == "Resize" else result
                edit.results[index] = casts.cast(result, was)
        self.rewrite.narrows |= (T.DOUBLE, T.FLOAT) in changes
        if digits := [casts.DIGITS[now] for was, now in changes if _may_round(was, now)]:
            message += f"; the model stops at a whole number of 2**{min(digits)} or more"
        self.rewrite.found(CODE, node, message, *map(named, zip(*changes, strict=True)))


def _stand_ins(
    node: ir.Node, dtype: ir.DataType, allowed: frozenset[ir.DataType]
) -> list[ir.DataType]:
    """Return `dtype`, and then the types that may take its place."""
    if BOUND_TO_TYPE.search(node.op_type) and dtype not in casts.DIGITS:
        return [dtype]
    exact = casts.holders(dtype, allowed)
    if dtype == T.BOOL and node.op_type not in casts.SELECTING:
        exact = [t for t in exact if t != T.UINT8]  # a sum of 256 trues would be false
    if _interpolates(node):
        exact = [t for t in exact if t in casts.DIGITS]  # the integer kernels cut fractions off
    is_number = dtype.is_integer() or dtype == T.DOUBLE
    lossy = (t for t in NARROWER if is_number and t in allowed and not casts.holds(t, dtype))
    return [dtype, *exact, *lossy]


def _interpolates(node: ir.Node) -> bool:
    return node.op_type == "Resize" and node.attributes.get_string("mode", "nearest") != "nearest"


def _may_round(dtype: ir.DataType, stand_in: ir.DataType) -> bool:
    return dtype.is_integer() and not casts.holds(stand_in, dtype)


def _giving(node: ir.Node, signature: Signature, old: MaybeType, new: MaybeType) -> ir.Node:
    """Return a copy of the node in which the attribute that sets the result's type says `new`."""
    attributes = dict(node.attributes)
    if new is not None and new != old:
        if node.op_type == "ConstantOfShape" and "value" in attributes:
            filling = attributes["value"].value.numpy().astype(new.numpy())
            attributes["value"] = ir.AttrTensor("value", ir.tensor(filling))
        for name in ("dtype", "output_dtype", "output_datatype"):
            if name in signature.attributes and name in attributes:
                attributes[name] = ir.AttrInt64(name, int(new))
    inputs = [value and ir.Value(name=f"x{k}") for k, value in enumerate(node.inputs)]
    outputs = [ir.Value(name=value.name) for value in node.outputs]
    return ir.Node(node.domain, node.op_type, inputs, attributes.values(), outputs=outputs)


ADVICE = "export the model in a type that the runtime has, such as float32"
PASS = Pass(CODE, plan, repeats=True, advice=ADVICE)
