"""Check that several exports hold the same weights, element by element."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxfix._errors import InputError
from onnxfix._exports.matching import Matching, Side
from onnxfix._families import LAYERS, VIEWS, family
from onnxfix._files.store import slabs
from onnxfix._graphs import label

# The operators whose stored operands are learned, and those that weights may pass on their way.
WEIGHTED = (*LAYERS, "Gather", "PRelu", "Einsum")
WEIGHTED_KINDS = family("Normalization MatMul Conv Gemm Attention Quantized")
PREPARING = (*VIEWS, *family("Identity Cast Transpose DequantizeLinear QuantizeLinear"))
FEW = 16  # entries: so small an operand may be computed from a size, and gets a formula


def check_weights(matching: Matching, ours: str, theirs: str) -> None:
    """Raise if the exports are not of one model. A size may scale weights, but not change them."""
    their_digests = {d for node in matching.theirs.nodes for d in matching.theirs.weights(node)}
    for layer in filter(_has_weights, matching.ours.nodes):
        for node, index, own in _stored_weights(matching.ours, layer):
            value, own_digest = (
                matching.operands.get((node, index)),
                matching.ours.digest(node.inputs[index]),
            )
            other = None if value is None else matching.theirs.analysis.tensors[value].stored
            if other is not None and other.shape == own.shape:
                is_same = own_digest == matching.theirs.digest(value) or _proportional(own, other)
                problem = None if is_same else "holds other weights"
            else:
                is_kernel = node.op_type.startswith("Conv") and index == 1
                is_lacking = is_kernel and own_digest not in their_digests
                problem = "has no node for the weights" if is_lacking else None
            if problem:
                where = f"{label(layer)} ({own.name!r})" if own.name else label(layer)
                raise InputError(
                    f"{theirs} is not the same model as {ours}: it {problem} at {where}"
                )


def _has_weights(node: ir.Node) -> bool:
    return node.op_type in WEIGHTED or any(kind in node.op_type for kind in WEIGHTED_KINDS)


def _stored_weights(side: Side, layer: ir.Node) -> Iterator[tuple[ir.Node, int, ir.TensorProtocol]]:
    """Yield each stored tensor of a layer, with the node and the operand that read it."""
    pending = [
        (layer, index) for index in range(1 if layer.op_type == "Gather" else len(layer.inputs))
    ]
    for node, index in pending:
        value = node.inputs[index]
        if value is None or side.is_data(value):
            continue
        stored, source = side.analysis.tensors[value].stored, value.producer()
        if stored is None:
            pending += [(source, 0)] if source and source.op_type in PREPARING else []
        elif stored.dtype not in (ir.DataType.INT64, ir.DataType.STRING):
            is_main = node is layer and index == int(layer.op_type != "Gather")
            yield from [(node, index, stored)] if stored.size > (4 if is_main else FEW) else []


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
