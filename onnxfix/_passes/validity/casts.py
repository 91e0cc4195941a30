"""Choose the type to compute in, and put Casts around a node."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

import numpy as np
import onnx_ir as ir

from onnxfix._families import CARRIERS, UNARY, family
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.emit import NEW_NAMES
from onnxfix._rewrite.expr import Call, Expr, OwnOutput, call, const, ref
from onnxfix._rewrite.tidy import drop_unused
from onnxfix._schemas import Lookup
from onnxfix._shapes.element_types import MaybeType, Types, element_types, saved_type

T = ir.DataType
BOOLS, INTEGERS, FLOATS = range(3)
# The types to compute in, the nearest first. 16-bit floats are left out: the CPU emulates them.
WORKING = (T.UINT8, T.INT32, T.INT64, T.UINT64, T.FLOAT, T.DOUBLE)
# The bits of a whole number that a float holds exactly.
DIGITS = {T.BFLOAT16: 8, T.FLOAT16: 11, T.FLOAT: 24, T.DOUBLE: 53}
# Every element of their result is an element of an operand, or a 0.
SELECTING = {
    *CARRIERS.difference(UNARY),
    *family("""Identity Concat Where Max Min Clip Relu Trilu
    MaxPool GlobalMaxPool ReduceMax ReduceMin TopK DepthToSpace SpaceToDepth"""),
}
STEPPED = family("Floor Ceil Round Sign Mod Equal Less Greater LessOrEqual GreaterOrEqual Cast")


def kind(dtype: ir.DataType) -> int | None:
    """Return BOOLS, INTEGERS or FLOATS, or None for strings and complex numbers."""
    if dtype == T.BOOL:
        return BOOLS
    return INTEGERS if dtype.is_integer() else FLOATS if dtype.is_floating_point() else None


def holds(target: ir.DataType, dtype: ir.DataType) -> bool:
    """Whether every value of `dtype` is one of `target`."""
    if target == dtype or kind(target) is None or kind(dtype) is None:
        return target == dtype
    if dtype == T.BOOL:
        return target.is_integer() or target in DIGITS
    if dtype.is_integer():
        if target.is_integer():
            return bool(target.min <= dtype.min and dtype.max <= target.max)
        return dtype.bitwidth <= DIGITS.get(target, 0)
    return target in DIGITS and target.bitwidth > dtype.bitwidth


def holders(dtype: ir.DataType, among: Collection[ir.DataType]) -> list[ir.DataType]:
    """Return the other types that hold `dtype` exactly, the nearest first."""
    return [t for t in WORKING if t != dtype and t in among and holds(t, dtype)]


def stored_array(value: ir.Value | None) -> np.ndarray | None:
    """Return a constant's elements. An input with a default is no constant."""
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    is_default = value is not None and value.is_graph_input()
    return None if tensor is None or is_default else tensor.numpy()


def survives(array: np.ndarray | None, target: ir.DataType) -> bool:
    if array is None or array.dtype.kind in "OSUc" or kind(target) is None:
        return False
    with np.errstate(all="ignore"):
        return bool(np.array_equal(array.astype(target.numpy()).astype(np.float64), array))


def cast(expr: Expr, dtype: ir.DataType) -> Expr:
    return call("Cast", expr, to=int(dtype))


def named(dtypes: Iterable[MaybeType]) -> str:
    return ", ".join(dict.fromkeys(dtype.name.lower() for dtype in dtypes if dtype))


def surround(
    rewrite: Rewrite,
    node: ir.Node,
    operands: Iterable[tuple[MaybeType, MaybeType]],
    results: Iterable[tuple[MaybeType, MaybeType]],
) -> None:
    """Cast each operand and each result from the first type of its pair to the second."""
    edit = rewrite.edit(node)
    for index, (old, new) in enumerate(operands):
        if old and new and old != new:
            edit.operands[index] = cast(ref(node.inputs[index]), new)
    for index, (old, new) in enumerate(results):
        if old and new and old != new:
            edit.results[index] = cast(OwnOutput(index), new)


def exact_or_stopping(floats: Expr, dtype: ir.DataType) -> Expr:
    """Return whole numbers that are held as floats, and stop the model where one may be rounded.

    A Gather from a single 0 fails at index 1, which is what a number that is too large picks.
    """
    bound = const(2.0 ** DIGITS[dtype], dtype.numpy())
    index = cast(call("Not", call("Less", call("Abs", floats), bound)), T.INT64)
    name = f"onnxfix needs whole numbers below 2**{DIGITS[dtype]}"
    return call("Add", floats, Call("Gather", (const([0], dtype.numpy()), index), name=name))


def rounded(floats: Expr, dtype: ir.DataType, target: ir.DataType) -> Expr:
    """Return the nearest whole numbers that `target` holds."""
    ends = (const(end, dtype.numpy()) for end in (target.min, target.max))
    return call("Min", call("Max", call("Round", floats), next(ends)), next(ends))


def tidied(lookup: Lookup, model: ir.Model) -> ir.Model:
    """Return `model` with its saved types worked out again, and no new Cast that another undoes."""
    types = element_types(model, lookup)
    for node in model.graph.all_nodes():
        back = node.inputs[0].producer() if _is_new_cast(node) and node.inputs[0] else None
        if back is not None and _is_new_cast(back):
            _bypass(back, node, types)
    for graph in model.graphs():
        inputs: Sequence[ir.Value] = () if graph is model.graph else graph.inputs
        outputs = (value for node in graph for value in node.outputs)
        for value in (*inputs, *graph.initializers.values(), *outputs):
            if value in types and (saved_type(value) or value.is_graph_output()):
                value.type = ir.TensorType(types[value])
            elif saved_type(value) and not (value.is_graph_output() or value.is_graph_input()):
                value.type, value.shape = None, None  # nothing confirms it, and others were stale
    drop_unused(model)
    return model


def _is_new_cast(node: ir.Node) -> bool:
    return node.op_type == "Cast" and (node.name or "").startswith(NEW_NAMES)


def _bypass(back: ir.Node, again: ir.Node, types: Types) -> None:
    """Skip a Cast back to the narrow type and one to the wide type again, where no answer changes.

    An integer may have wrapped around there, and a rounded float may decide a comparison.
    """
    wide, result = back.inputs[0], again.outputs[0]
    if wide is None or types.get(wide) != types.get(result):
        return
    source = wide.producer()
    is_exact = source is not None and source.op_type in SELECTING
    only_rounds = types.get(wide) in DIGITS and back.attributes.get_int("to") in DIGITS
    for user, index in list(result.uses()):
        if is_exact or (only_rounds and user.op_type not in STEPPED):
            user.replace_input_with(index, wide)
