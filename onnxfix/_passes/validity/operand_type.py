"""An operand of an integer type that its operator does not take, which keeps a model from loading.

ScatterND(x, int32 indices, y)  ->  ScatterND(x, Cast(indices, int64), y)
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from onnxfix._passes.base import Context, Pass
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.expr import call, ref

CODE = "operand-type"
TARGETS = (ir.DataType.INT64, ir.DataType.INT32)
Types = dict[ir.Value, ir.DataType]


@dataclass(frozen=True)
class Signature:
    """The type variable of each input and output, and the tensor types that each may be."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    allowed: Mapping[str, frozenset[ir.DataType]]


def plan(context: Context) -> Rewrite:
    return _follow(context.model)[0]


def element_types(model: ir.Model) -> Types:
    """The type of each tensor, as far as the operators' signatures give it."""
    given = (v for graph in model.graphs() for v in (*graph.inputs, *graph.initializers.values()))
    return {value: value.dtype for value in given if value.dtype} | _follow(model)[1]


def _follow(model: ir.Model) -> tuple[Rewrite, Types]:
    rewrite = Rewrite()
    types: Types = {}
    for node in model.graph.all_nodes():
        if node.domain or not (signature := _signature(node.op_type, model.opset_imports[""])):
            continue
        bound = {}
        for variable, operands in _by_variable(node, signature, types).items():
            bound[variable] = target = _common_type(node, operands, signature.allowed[variable])
            for index, dtype in operands.items():
                if target is not None and dtype != target:
                    cast = call("Cast", ref(node.inputs[index]), to=int(target))
                    rewrite.edit(node).operands[index] = cast
                    message = f"{node.op_type} does not take this type for operand {index}"
                    rewrite.found(CODE, node, message, dtype.name.lower(), target.name.lower())
        types |= _results(node, signature, bound)
    return rewrite, types


@functools.cache
def _signature(op_type: str, opset: int) -> Signature | None:
    if not onnx.defs.has(op_type, opset):
        return None
    schema = onnx.defs.get_schema(op_type, opset)
    parameters = (*schema.inputs, *schema.outputs)
    if not all(parameter.is_homogeneous for parameter in parameters):
        return None
    names = {f"tensor({dtype.name.lower()})": dtype for dtype in ir.DataType}
    return Signature(
        tuple(parameter.type_str for parameter in schema.inputs),
        tuple(parameter.type_str for parameter in schema.outputs),
        {p.type_str: frozenset(names[t] for t in p.types if t in names) for p in parameters},
    )


def _by_variable(
    node: ir.Node, signature: Signature, types: Types
) -> dict[str, dict[int, ir.DataType]]:
    """The known types of the operands. A saved type may be stale, so only inputs' are read."""
    found: dict[str, dict[int, ir.DataType]] = {}
    for index, value in enumerate(node.inputs if signature.inputs else ()):
        given = value is not None and value.producer() is None
        is_tensor = value is not None and isinstance(value.type, ir.TensorType)
        if value is not None and (
            dtype := value.dtype if given and is_tensor else types.get(value)
        ):
            variable = signature.inputs[min(index, len(signature.inputs) - 1)]
            found.setdefault(variable, {})[index] = dtype
    return found


def _common_type(
    node: ir.Node, operands: dict[int, ir.DataType], allowed: frozenset[ir.DataType]
) -> ir.DataType | None:
    """The type that operands of one variable have, or else one that holds them all exactly."""
    dtypes = set(operands.values())
    if len(dtypes) == 1 and (dtypes <= allowed or not min(dtypes).is_integer()):
        return min(dtypes)
    if not all(dtype.is_integer() for dtype in dtypes):
        return None
    stored = {i: ir.convenience.get_const_tensor(v) for i in operands if (v := node.inputs[i])}
    computed = [dtype for index, dtype in operands.items() if stored[index] is None]
    # Only an index or a count may take a type that no operand has, since a result would follow it.
    fresh = [] if len(dtypes) > 1 or allowed - {*TARGETS} else TARGETS
    for target in (dtype for dtype in (*computed, *operands.values(), *fresh) if dtype in allowed):
        if all(_holds(target, dtype, stored[index]) for index, dtype in operands.items()):
            return target
    return None


def _holds(target: ir.DataType, dtype: ir.DataType, stored: ir.TensorProtocol | None) -> bool:
    if np.can_cast(dtype.numpy(), target.numpy()):
        return True
    array = None if stored is None else stored.numpy()
    return array is not None and np.array_equal(array.astype(target.numpy()), array)


def _results(
    node: ir.Node, signature: Signature, bound: Mapping[str, ir.DataType | None]
) -> Iterator[tuple[ir.Value, ir.DataType]]:
    stated = node.attributes.get("to" if node.op_type == "Cast" else "value")
    named = node.attributes.get_int("output_dtype") or node.attributes.get_int("dtype", 0)
    for index, value in enumerate(node.outputs):
        variable = signature.outputs[min(index, len(signature.outputs) - 1)]
        if node.op_type == "Constant":
            stored = ir.convenience.get_const_tensor(value)
            dtype = None if stored is None else stored.dtype
        elif stated is not None and node.op_type in ("Cast", "ConstantOfShape"):
            dtype = ir.DataType(stated.value) if node.op_type == "Cast" else stated.value.dtype
        elif not index and named in signature.allowed[variable]:
            dtype = ir.DataType(named)
        elif node.op_type == "DequantizeLinear":
            dtype = bound.get(signature.inputs[1])  # that of the scale
        elif len(signature.allowed[variable]) == 1:
            (dtype,) = signature.allowed[variable]
        else:
            dtype = bound.get(variable)
        if dtype is not None:
            yield value, dtype


PASS = Pass(CODE, plan)
