"""Check that several exports hold the same weights, element by element."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxfix._errors import InputError
from onnxfix._exports.matching import Matching, Side, attributes
from onnxfix._families import LAYERS, VIEWS, family
from onnxfix._files.store import slabs
from onnxfix._graphs import label
from onnxfix._shapes.analysis import Origin

# The operators whose stored operands are learned, and those that weights may pass on their way.
WEIGHTED = (*LAYERS, "Gather", "PRelu", "Einsum")
WEIGHTED_KINDS = family("Normalization MatMul Conv Gemm Attention Quantized")
PREPARING = (*VIEWS, *family("Identity Cast Transpose DequantizeLinear QuantizeLinear"))
OTHER = "holds other weights"
FEW = 16  # entries: so small an operand may be computed from a size, and gets a formula


def check_weights(matching: Matching, ours: str, theirs: str) -> None:
    """Raise if the exports are not of one model. A size may scale weights, but not change them."""
    if (first := next(_differences(matching), None)) is not None:
        layer, name, problem = first
        where = f"{label(layer)} ({name!r})" if name else label(layer)
        raise InputError(f"{theirs} is not the same model as {ours}: it {problem} at {where}")


def _differences(matching: Matching) -> Iterator[tuple[ir.Node, str | None, str]]:
    """Yield each layer whose weights the other export lacks, with their name and the problem."""
    ours, theirs = matching.ours, matching.theirs
    their_digests = {d for node in theirs.nodes for d in theirs.weights(node)}
    for layer, twin in matching.nodes.items():
        # Trees and lookup tables hold their weights in attributes.
        if layer.domain == "ai.onnx.ml" and attributes(layer) != attributes(twin):
            yield layer, None, OTHER
    for layer in filter(_has_weights, ours.nodes):
        for operand, node, index, own in _stored_weights(ours, layer):
            value, digest = matching.operands.get((node, index)), ours.digest(node.inputs[index])
            other = None if value is None else theirs.analysis.tensors[value].stored
            if other is not None and other.shape == own.shape:
                if digest != theirs.digest(value) and not _proportional(own, other):
                    yield layer, own.name, OTHER
            elif node.op_type.startswith("Conv") and index == 1 and digest not in their_digests:
                yield layer, own.name, "has no node for the weights"
            elif _differ_as_read(matching, layer, operand):
                yield layer, own.name, OTHER


def _differ_as_read(matching: Matching, layer: ir.Node, operand: int) -> bool:
    """Compare weights that the exports store in different forms, such as one transposed."""
    value = matching.operands.get((layer, operand))
    own, other = _computed(matching.ours, layer.inputs[operand]), _computed(matching.theirs, value)
    if own is None or other is None:
        return False
    if layer.op_type == "Gather" and own.ndim > 1 and own.shape[1:] == other.shape[1:]:
        own, other = own[: len(other)], other[: len(own)]  # a vocabulary may have grown
    return own.shape == other.shape and not _proportional(ir.tensor(own), ir.tensor(other))


def _computed(side: Side, value: ir.Value | None) -> np.ndarray | None:
    """Return a value that is computed from constants alone, or None for any other."""
    from onnx.reference import ReferenceEvaluator  # it takes 60 ms, and few calls need it

    tensor = None if value is None else side.analysis.tensors.get(value)
    if value is None or tensor is None or tensor.origin is not Origin.CONSTANT:
        return None
    if tensor.stored is not None:
        return tensor.stored.numpy()
    if tensor.value is not None or (node := value.producer()) is None:
        return tensor.value
    feed = {v.name or "": _computed(side, v) for v in node.inputs if v is not None}
    if any(array is None for array in feed.values()):
        return None
    opsets = dict(side.analysis.model.opset_imports)
    try:
        results = ReferenceEvaluator(ir.serde.serialize_node(node), opsets=opsets).run(None, feed)
    except Exception:  # the evaluator's errors share no base class
        return None
    return np.asarray(list(results)[value.index() or 0])


def _has_weights(node: ir.Node) -> bool:
    return node.op_type in WEIGHTED or any(kind in node.op_type for kind in WEIGHTED_KINDS)


def _stored_weights(
    side: Side, layer: ir.Node
) -> Iterator[tuple[int, ir.Node, int, ir.TensorProtocol]]:
    """Yield each stored tensor of a layer: its operand, the node and index that read it, itself."""
    count = 1 if layer.op_type == "Gather" else len(layer.inputs)
    pending = [(index, layer, index) for index in range(count)]
    for operand, node, index in pending:
        value = node.inputs[index]
        if value is None or side.is_data(value):
            continue
        stored, source = side.analysis.tensors[value].stored, value.producer()
        if stored is None:
            pending += [(operand, source, 0)] if source and source.op_type in PREPARING else []
        elif stored.dtype not in (ir.DataType.INT64, ir.DataType.STRING):
            is_main = node is layer and index == int(layer.op_type != "Gather")
            if stored.size > (4 if is_main else FEW):
                yield operand, node, index, stored


def _proportional(a: ir.TensorProtocol, b: ir.TensorProtocol) -> bool:
    """Whether `b` is a positive multiple of `a`, up to the rounding of each element."""

    def pairs() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for x, y in zip(slabs(a), slabs(b), strict=True):
            yield x.astype(np.float64), y.astype(np.float64)

    with np.errstate(all="ignore"):
        squares, products = np.sum([(x @ x, x @ y) for x, y in pairs()], axis=0)
        factor, rtol = products / squares, 1e-5 if a.dtype.itemsize > 2 else 2e-2
        floor = 1e-6 * factor * np.sqrt(squares / a.size)
        return bool(factor > 0) and all(np.allclose(factor * x, y, rtol, floor) for x, y in pairs())
