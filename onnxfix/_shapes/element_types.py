"""Follow element types through a model, from its inputs and constants.

The saved types of inner values are never read, since a float16 converter leaves them stale.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx
import onnx_ir as ir

from onnxfix._graphs import bodies
from onnxfix._schemas import Lookup, Signature, standard

Types = dict[ir.Value, ir.DataType]
MaybeType = ir.DataType | None


def element_types(model: ir.Model, lookup: Lookup = standard) -> Types:
    """Return the type of each tensor, as far as the operators' schemas give it."""
    return TypeWalk(model, lookup).run()


def saved_type(value: ir.Value) -> MaybeType:
    return value.dtype if isinstance(value.type, ir.TensorType) else None


class TypeWalk:
    """Visits the nodes in order. A repair overrides `node` and `meet` to say what it changes."""

    def __init__(self, model: ir.Model, lookup: Lookup) -> None:
        self.model, self.lookup = model, lookup
        self.types: Types = {}

    def run(self) -> Types:
        self._graph(self.model.graph, ())
        return self.types

    def signature(self, node: ir.Node) -> Signature | None:
        """Return the node's signature, unless it has more operands than that allows."""
        found = self.lookup(node.domain, node.op_type, self.model.opset_imports.get(node.domain, 1))
        is_counted = found and len(node.inputs) in found.input_counts and found.outputs
        return found if is_counted else None

    def operands(self, node: ir.Node) -> list[MaybeType]:
        return [None if value is None else self.types.get(value) for value in node.inputs]

    def node(self, node: ir.Node, signature: Signature) -> Sequence[MaybeType]:
        """Return the types of the node's outputs."""
        return result_types(node, signature, self.operands(node))

    def meet(self, node: ir.Node, ports: Sequence[tuple[str, int]], start: MaybeType) -> MaybeType:
        """Return the type of a value that these outputs of bodies give, or that starts as `start`.

        A port is the name of a body, such as "then_branch", and the position of its output.
        """
        found = (self.types.get(bodies(node)[name].outputs[index]) for name, index in ports)
        return start or next(filter(None, found), None)

    def _graph(self, graph: ir.Graph, given: Sequence[MaybeType]) -> None:
        known = {value: saved_type(value) for value in graph.inputs}
        known |= {value: dtype for value, dtype in zip(graph.inputs, given, strict=False) if dtype}
        for value in graph.initializers.values():
            known[value] = None if value.const_value is None else value.const_value.dtype
        self.types |= {value: dtype for value, dtype in known.items() if dtype}
        for node in graph:
            signature = self.signature(node)
            results = self.node(node, signature) if signature else ()
            results = self._bodies(node) if bodies(node) else results
            pairs = zip(node.outputs, results, strict=False)
            self.types |= {value: dtype for value, dtype in pairs if dtype and value.name}

    def _bodies(self, node: ir.Node) -> list[MaybeType]:
        """Walk the bodies, and return the types of the node's outputs."""
        inner, operands = bodies(node), self.operands(node)
        kind = "" if node.domain or self.model.opset_imports[""] < 9 else node.op_type
        given = {"Loop": [None, None, *operands[2:]], "Scan": operands}.get(kind, [])
        for body in inner.values():
            self._graph(body, given)
        skipped, count = int(kind == "Loop"), len(node.outputs)  # a Loop's condition comes first
        if any(len(body.outputs) != skipped + count for body in inner.values()):
            return []
        states = operands[2:] if kind == "Loop" else []
        if kind == "Scan":
            states = operands[: len(operands) - node.attributes.get_int("num_scan_inputs", 0)]
        starts = [*states, *[None] * count][:count] if kind in ("If", "Loop", "Scan") else []
        return [
            self.meet(node, [(name, skipped + index) for name in inner], start)
            for index, start in enumerate(starts)
        ]


def result_types(
    node: ir.Node, signature: Signature, operands: Sequence[MaybeType]
) -> list[MaybeType]:
    """Return the types of the node's outputs, if its operands have these."""
    if node.op_type == "Constant" and not node.domain:
        tensor = node.attributes.get("value")
        if tensor is not None and tensor.type == ir.AttributeType.TENSOR:
            return [tensor.value.dtype]
    if node.op_type == "Cast" and not node.domain and signature.since > 1:
        to = node.attributes.get_int("to")
        return [next((dtype for dtype in ir.DataType if dtype == to), None)]
    bound = {signature.input(i).variable: dtype for i, dtype in enumerate(operands) if dtype}
    results: list[MaybeType] = []
    for parameter in map(signature.output, range(len(node.outputs))):
        only = next(iter(parameter.types)) if len(parameter.types) == 1 else None
        results.append(bound.get(parameter.variable, only) if parameter.variable else None)
    is_known = all(d or v is None for d, v in zip(operands, node.inputs, strict=True))
    is_set_otherwise = any(a in node.attributes for a in ("output_dtype", "dtype"))
    if is_known and (None in results or is_set_otherwise) and not bodies(node):
        return _by_onnx(node, signature, operands) or results
    return results


def _by_onnx(node: ir.Node, signature: Signature, operands: Sequence[MaybeType]) -> list[MaybeType]:
    """Ask ONNX's inference, which knows the outputs whose type an attribute or a default sets."""
    if not onnx.defs.has(node.op_type, signature.since, node.domain):
        return []
    given = {
        value.name or "": onnx.helper.make_tensor_type_proto(dtype, None)
        for value, dtype in zip(node.inputs, operands, strict=True)
        if value is not None and dtype
    }
    schema = onnx.defs.get_schema(node.op_type, signature.since, node.domain)
    try:
        found = onnx.shape_inference.infer_node_outputs(schema, ir.to_proto(node), given)
        codes = [found.get(v.name or "", onnx.TypeProto()).tensor_type for v in node.outputs]
        return [ir.DataType(code.elem_type) if code.elem_type else None for code in codes]
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError):
        return []
