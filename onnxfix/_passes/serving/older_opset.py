"""Write the nodes so that an older opset can hold them.

Gelu(x), for opset 14                     ->  its function body, with Erf
Shape<start=1>(x), for opset 14           ->  Slice(Shape(x), [1], [rank])
Softmax<axis=1>(x[N,C,W]), for opset 12   ->  Transpose(Softmax(Transpose(x)))

An operand that the older opset has as an attribute is left to `validity/schema_form.py`, which runs
once the opset's number has changed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

import numpy as np
import onnx_ir as ir

from onnxfix._graphs import key
from onnxfix._passes.base import Context, Pass
from onnxfix._passes.definitions import body_of, inlined
from onnxfix._passes.validity.opset import too_old
from onnxfix._rewrite.edits import Edit, Rewrite
from onnxfix._rewrite.expr import Expr, OwnOutput, call, cast, const, ref, scalar, sizes
from onnxfix._schemas import MEANING_CHANGED, standard
from onnxfix._shapes.analysis import ShapeAnalysis
from onnxfix._shapes.element_types import element_types
from onnxfix._sizes.algebra import Kind

Form = Callable[[ShapeAnalysis, ir.Node], Edit | None]
FORMS: dict[str, list[tuple[int, Form]]] = {}  # each for the opsets before its number
END = 2**63 - 1
COORDINATES = "coordinate_transformation_mode"
# The schemas list an attribute's values only in prose. These came later than their attribute.
NEW_VALUES = {
    ("Pad", "mode", "wrap"): 19,
    ("Resize", COORDINATES, "half_pixel_symmetric"): 19,
    **{(f"Scatter{k}", "reduction", v): 18 for k in ("ND", "Elements") for v in ("max", "min")},
}


def _before(opset: int, *op_types: str) -> Callable[[Form], Form]:
    """Register an older form. It gives an empty edit if the node is fine, and None if it cannot."""

    def register(form: Form) -> Form:
        for op_type in op_types:
            FORMS.setdefault(op_type, []).append((opset, form))
        return form

    return register


def plan(context: Context) -> Rewrite:
    rewrite, model, target = Rewrite(), context.model, int(context.goal.newest_opset)
    old, undefined = model.opset_imports[""], []
    for node in (node for node in model.graph.all_nodes() if not node.domain):
        forms = (form for since, form in FORMS.get(node.op_type, ()) if target < since <= old)
        edits = [form(context.analysis, node) for form in forms if node in context.analysis.lanes]
        changed = MEANING_CHANGED.get(node.op_type, 0)
        is_covered = edits and changed in dict(FORMS[node.op_type])
        is_new = not standard("", node.op_type, target) or _has_newer_value(node, target)
        is_new |= target < changed <= old and not is_covered
        if edit := next((edit for edit in edits if edit not in (None, Edit())), None):
            rewrite.edits[key(node)] = edit
        elif is_new or None in edits:
            undefined.append(node)
    if rewrite or not undefined:
        return rewrite
    types = element_types(model)
    bodies = {key(node): body for node in undefined if (body := body_of(node, old, types))}
    for node in (node for node in undefined if key(node) not in bodies):
        message = f"this {node.op_type} cannot be written in opset {target}"
        rewrite.findings.append(too_old(node, message))
    rewrite.transform = functools.partial(inlined, bodies)
    return rewrite


def _has_newer_value(node: ir.Node, opset: int) -> bool:
    texts = (a for a in node.attributes.values() if a.type == ir.AttributeType.STRING)
    return any(NEW_VALUES.get((node.op_type, a.name, a.value), 0) > opset for a in texts)


def relabel(opsets: Mapping[str, int], model: ir.Model) -> ir.Model:
    """Return the model, which has been through `plan`, with these numbers for its opsets."""
    model.opset_imports.update(opsets)
    for node in model.graph.all_nodes():
        if (node.domain, node.op_type) == ("", "RoiAlign") and model.opset_imports[""] < 16:
            node.attributes.pop(COORDINATES, None)
    return model


def _rank(analysis: ShapeAnalysis, node: ir.Node) -> int | None:
    shape = analysis.shape(node.inputs[0])
    return None if shape is None else len(shape)


@_before(17, "LayerNormalization")
@_before(23, "RMSNormalization")
def _normalization(analysis: ShapeAnalysis, node: ir.Node) -> Edit | None:
    """The standard's bodies will not do.

    The first takes `mean(x*x) - mean(x)**2`, which loses all digits far from 0, and the second
    computes its axes, which a ReduceMean takes only from opset 18 on.
    """
    axis, rank = node.attributes.get_int("axis", -1), _rank(analysis, node)
    dtype = element_types(analysis.model).get(node.inputs[0]) if node.inputs[0] else None
    if len(node.outputs) > 1 or dtype is None or (rank is None and axis >= 0):
        return None
    axes = list(range(axis, 0) if rank is None else range(axis % rank, rank))
    work = np.float64 if dtype == ir.DataType.DOUBLE else np.float32
    x = cast(ref(node.inputs[0]), dtype.numpy(), work)
    has_mean = node.op_type == "LayerNormalization"
    centred = call("Sub", x, call("ReduceMean", x, axes=axes)) if has_mean else x
    variance = call("ReduceMean", call("Mul", centred, centred), axes=axes)
    epsilon = const(node.attributes.get_float("epsilon", 1e-5), work)
    result = call("Div", centred, call("Sqrt", call("Add", variance, epsilon)))
    scaled = call("Mul", cast(result, work, dtype.numpy()), ref(node.inputs[1]))
    return Edit(
        results={0: call("Add", scaled, ref(node.inputs[2])) if any(node.inputs[2:]) else scaled}
    )


@_before(15, "Shape")
def _part_of_a_shape(analysis: ShapeAnalysis, node: ir.Node) -> Edit:
    if not node.attributes:
        return Edit()
    bounds = (sizes([node.attributes.get_int(n, d)]) for n, d in (("start", 0), ("end", END)))
    return Edit(
        attributes={"start": None, "end": None}, results={0: call("Slice", OwnOutput(), *bounds)}
    )


@_before(18, "Split")
def _split_by_count(analysis: ShapeAnalysis, node: ir.Node) -> Edit | None:
    """Without its lengths, an older Split takes only an axis that divides evenly."""
    if "num_outputs" not in node.attributes or any(node.inputs[1:]):
        return Edit()
    shapes, axis = list(map(analysis.sizes, node.outputs)), node.attributes.get_int("axis", 0)
    if None in shapes:
        return None
    lengths = [shape[axis] for shape in shapes if shape]
    return Edit({1: sizes(lengths)}, {"num_outputs": None})


@_before(13, "Softmax", "LogSoftmax", "Hardmax")
def _along_the_last_axis(analysis: ShapeAnalysis, node: ir.Node) -> Edit | None:
    """Before opset 13, these span all the axes from their own on, and that is 1 by default."""
    axis, rank = node.attributes.get_int("axis"), _rank(analysis, node)
    if axis == -1 or (rank and axis == rank - 1):
        return Edit()
    if axis is None or not rank:
        return Edit(attributes={"axis": (rank or 0) - 1}) if axis is None else None
    order = list(range(rank))
    order[axis], order[-1] = order[-1], order[axis]
    moved = call("Transpose", ref(node.inputs[0]), perm=order)
    return Edit(
        {0: moved}, {"axis": rank - 1}, results={0: call("Transpose", OwnOutput(), perm=order)}
    )


@_before(14, "Reshape")
def _without_zeros(analysis: ShapeAnalysis, node: ir.Node) -> Edit | None:
    """`allowzero` matters only to a target that holds a 0."""
    if not node.attributes.get_int("allowzero", 0):
        return Edit()
    target = analysis.operands.get((node, 1))
    if target is None or any(size == 0 or size.has(Kind.DATA) for size in target.stored):
        return None
    return Edit(attributes={"allowzero": None})


@_before(14, "Trilu")
def _triangle(analysis: ShapeAnalysis, node: ir.Node) -> Edit | None:
    x, rank = ref(node.inputs[0]), _rank(analysis, node)
    dtype = element_types(analysis.model).get(node.inputs[0]) if node.inputs[0] else None
    if rank is None or dtype is None:
        return None
    rows, columns = (
        call("Range", scalar(0), call("Gather", call("Shape", x), scalar(axis)), scalar(1))
        for axis in (rank - 2, rank - 1)
    )
    distance: Expr = call("Sub", columns, call("Unsqueeze", rows, axes=[1]))
    diagonal = ref(node.inputs[1]) if any(node.inputs[1:]) else scalar(0)
    sides = (distance, diagonal) if node.attributes.get_int("upper", 1) else (diagonal, distance)
    return Edit(results={0: call("Where", call("Less", *sides), const(0, dtype.numpy()), x)})


@_before(20, "GridSample")
def _grid_sample(analysis: ShapeAnalysis, node: ir.Node) -> Edit | None:
    mode = node.attributes.get_string("mode", "")
    if _rank(analysis, node) != 4:
        return None
    return Edit(attributes={"mode": f"bi{mode}"} if mode in ("linear", "cubic") else {})


@_before(20, "DFT")
def _fourier(analysis: ShapeAnalysis, node: ir.Node) -> Edit | None:
    """The default axis was 1, and became the last before the complex pair."""
    if any(node.inputs[2:]):
        return Edit()
    rank = _rank(analysis, node)
    return None if rank is None else Edit({2: scalar(rank - 2)})


@_before(16, "RoiAlign")
def _roi_align(analysis: ShapeAnalysis, node: ir.Node) -> Edit | None:
    """The older form has no choice of coordinates. `relabel` drops the attribute."""
    is_old = node.attributes.get_string(COORDINATES) == "output_half_pixel"
    return Edit() if is_old else None


@_before(13, "Resize")
def _with_all_operands(analysis: ShapeAnalysis, node: ir.Node) -> Edit:
    return Edit({i: const([], np.float32) for i in (1, 2) if not any(node.inputs[i : i + 1])})


@_before(12, "Constant")
def _as_a_tensor(analysis: ShapeAnalysis, node: ir.Node) -> Edit:
    stored = analysis.tensors[node.outputs[0]].stored
    if stored is None or "value" in node.attributes:
        return Edit()
    return Edit(results={0: const(stored.numpy())})


PASS = Pass("older-forms", plan, repeats=True)
