"""Turn expressions into nodes of the model's opset. Equal expressions share their nodes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix._families import REDUCTIONS
from onnxfix._graphs import all_values
from onnxfix._rewrite.expr import Const, Expr, OwnOutput, Ref, SizeVector, call, const, descend
from onnxfix._sizes.algebra import Atom, Size, Symbol

NEW_NAMES = "onnxfix_"  # how the name of each added node and value starts
FIRST_OPSET = {"Expand": 8, "Where": 9, "Slice": 10, "Mod": 10, "Range": 11, "GatherND": 11}
FIRST_OPSET |= {
    "Min": 12,
    "Max": 12,
    "Less": 9,
    "CastLike": 15,
    "GreaterOrEqual": 12,
    "Resize": 13,
    "Pad": 11,
    "Round": 11,
}  # for integers, where that matters
FIRST_OPSET_OF = {"allowzero": 14, "antialias": 18}  # attributes
AXES_AS_INPUT = dict.fromkeys(REDUCTIONS, 18) | {
    "ReduceSum": 13,
    "Squeeze": 13,
    "Unsqueeze": 13,
}


class UnreadableSizeError(Exception):
    """A size is needed that no value of the running model shows."""


def _vector(items: Sequence[Size]) -> Expr:
    pieces: list[Expr] = []
    for static, group in itertools.groupby(items, lambda size: size.number is not None):
        run = list(group)
        pieces += [const([s.number for s in run], np.int64)] if static else map(_size, run)
    if len(pieces) < 2:
        return pieces[0] if pieces else const([], np.int64)
    return call("Concat", *pieces, axis=0)


@functools.lru_cache(maxsize=1024)
def _size(size: Size) -> Expr:
    """A vector with one element. Gather with a 1-D index needs no Unsqueeze, in any opset."""
    terms = []
    for monomial, coefficient in size.terms or [((), 0)]:
        factors = [_atom(atom) for atom in monomial]
        factors += [const([coefficient], np.int64)] if coefficient != 1 or not factors else []
        terms.append(functools.reduce(lambda a, b: call("Mul", a, b), factors))
    return functools.reduce(lambda a, b: call("Add", a, b), terms)


def _atom(atom: Atom) -> Expr:
    if not isinstance(atom, Symbol):
        return call("Div" if atom.is_floor else "Min", _size(atom.left), _size(atom.right))
    if (source := atom.source) is None:
        raise UnreadableSizeError
    if source.of_shape:
        entries = call("Shape", Ref(source.value))
    else:
        entries = call("Cast", call("Reshape", Ref(source.value), const([-1], np.int64)), to=7)
    entry = call("Gather", entries, const([source.index], np.int64))
    return entry if source.divisor == 1 else call("Div", entry, const([source.divisor], np.int64))


class Emitter:
    """Adds nodes to a model, in front of a given node or at the end of a graph."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.values = {value.name: value for value in all_values(model)}
        self.opset = 0  # the least in which the new nodes can be written
        self.results: Sequence[ir.Value] = ()
        self._taken = {*self.values, *(node.name for node in model.graph.all_nodes())}
        self._serial = itertools.count()
        self._shared: dict[tuple[ir.Graph | None, Expr], ir.Value] = {}
        self._graph: ir.Graph = model.graph
        self._before: ir.Node | None = None

    def move_to(self, graph: ir.Graph, before: ir.Node | None = None) -> None:
        self._graph, self._before = graph, before

    def fresh(self, stem: str) -> str:
        while (name := f"{NEW_NAMES}{stem}_{next(self._serial)}") in self._taken:
            pass
        return name

    def emit(self, expr: Expr) -> ir.Value:
        if isinstance(expr, Ref):
            if expr.name not in self.values:  # an earlier pass left it unused, and dropped it
                raise UnreadableSizeError
            return self.values[expr.name]
        if isinstance(expr, OwnOutput):
            return self.results[expr.index]
        if isinstance(expr, SizeVector):
            if expr.scalar and expr.items[0].number is not None:
                return self.emit(const(expr.items[0].number, np.int64))
            vector = _vector(expr.items)
            return self.emit(call("Squeeze", vector, axes=[0]) if expr.scalar else vector)
        scope = None if isinstance(expr, Const) else self._graph
        if (scope, expr) in self._shared:
            return self._shared[scope, expr]
        if isinstance(expr, Const):
            value = self.initializer(expr.array())
        else:
            self.opset = max(self.opset, FIRST_OPSET.get(expr.op_type, 0))
            inputs = [self.emit(arg) for arg in expr.args]
            name = expr.name if expr.name not in self._taken else ""
            self._taken.add(name)
            value = self.node(expr.op_type, inputs, dict(expr.attributes), name=name).outputs[0]
        if not self.results or not any(isinstance(e, OwnOutput) for e in descend(expr)):
            self._shared[scope, expr] = value
        return value

    def initializer(self, array: np.ndarray) -> ir.Value:
        name = self.fresh("constant")
        tensor = ir.tensor(array, name=name)
        value = ir.val(name, tensor.dtype, array.shape, const_value=tensor)
        self.model.graph.register_initializer(value)
        if self.model.ir_version < 4:
            self.model.graph.inputs.append(value)
        return value

    def fit_to_opset(
        self, op_type: str, inputs: list[ir.Value | None], attributes: dict[str, Any]
    ) -> None:
        """Move `axes` from the attributes to the inputs, if the model's opset has it there."""
        self.opset = max([self.opset, *(FIRST_OPSET_OF.get(name, 0) for name in attributes)])
        moved = self.model.opset_imports[""] >= AXES_AS_INPUT.get(op_type, 1000)
        if moved and "axes" in attributes:
            axes = attributes.pop("axes")
            axes = np.ravel(axes.value if isinstance(axes, ir.Attr) else axes)
            inputs[1:] = [self.emit(const(axes, np.int64))]

    def succeed(self, node: ir.Node, results: Sequence[ir.Value]) -> None:
        """Let `results` inherit what the outputs of `node` carry, and be found by their names."""
        for old, new in zip(node.outputs, results, strict=True):
            new.doc_string = old.doc_string
            new.metadata_props.update(old.metadata_props)
            self.values[old.name] = new

    def take_over(self, old: ir.Value, new: ir.Value) -> None:
        """Give `new` the name of `old`, and its place among the model's outputs."""
        outputs = self.model.graph.outputs
        for position in [k for k, value in enumerate(outputs) if value is old]:
            outputs[position] = new
        name, old.name = old.name, self.fresh("row")
        new.name, new.doc_string, new.type = name, old.doc_string, old.type
        new.shape, old.shape = old.shape, None
        new.metadata_props.update(old.metadata_props)
        self.values |= {old.name: old, name: new}

    def read_through(self, value: ir.Value, op_type: str, attributes: Mapping[str, Any]) -> ir.Node:
        """Put a new node between an input of the model and all that read it."""
        uses = list(value.uses())
        self.move_to(self.model.graph, next(iter(self.model.graph), None))
        node = self.node(op_type, [value], attributes)
        for use in uses:
            use.node.replace_input_with(use.idx, node.outputs[0])
        return node

    def node(
        self,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        attributes: Mapping[str, Any] | None = None,
        *,
        name: str | None = None,
        outputs: int = 1,
        domain: str = "",
    ) -> ir.Node:
        inputs, attributes = list(inputs), dict(attributes or {})
        if not domain:
            self.fit_to_opset(op_type, inputs, attributes)
        values = [ir.Value(name=self.fresh(op_type.lower())) for _ in range(outputs)]
        node = ir.node(
            op_type, inputs, attributes, domain=domain, outputs=values, name=name or values[0].name
        )
        if self._before is None:
            self._graph.append(node)
        else:
            self._graph.insert_before(self._before, node)
        return node
