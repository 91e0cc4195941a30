"""Images with their channels last, for which flags and defaults are easily meant otherwise."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnxfix._families import BROADCASTING, UNARY
from onnxfix._graphs import IMAGE_CHANNELS, dims_of, real_inputs
from onnxfix._options import ShapeSpec

REACH = 12  # nodes of preprocessing


def is_lone_image(value: ir.Value) -> bool:
    """Whether the input is `[height, width, channels]`, and so has no batch.

    It is if the graph moves the channels in front of both other axes.
    """
    dims = dims_of(value) or ()
    users = list(value.consumers()) if len(dims) == 3 and dims[2] in IMAGE_CHANNELS else []
    for node in users:
        order = list(node.attributes.get_ints("perm", ()))
        if node.op_type == "Transpose" and order in ([2, 0, 1], [0, 3, 1, 2]):
            return _reaches_a_conv(node)
        if node.op_type in (*UNARY, *BROADCASTING, "Unsqueeze") and len(users) < REACH:
            users += node.successors()
    return False


def _reaches_a_conv(node: ir.Node) -> bool:
    """One over two axes. Sequences are moved in the same way, for a Conv over one."""
    users = list(node.successors())
    for user in users:
        if user.op_type == "Conv" and (kernel := user.inputs[1]) is not None:
            return len(user.attributes.get_ints("kernel_shape", ())) == 2 or _rank(kernel) == 4
        users += user.successors() if len(users) < REACH else ()
    return False


def _rank(value: ir.Value) -> int:
    return len(dims_of(value) or ())


def reordered(model: ir.Model, shapes: Mapping[str, ShapeSpec]) -> dict[str, ShapeSpec]:
    """Those of `shapes` that have the channels at the other end than the input, put right."""
    found: dict[str, ShapeSpec] = {}
    for value in real_inputs(model):
        have, spec = dims_of(value) or (), shapes.get(value.name or "")
        if not isinstance(spec, Sequence) or len(have) not in (3, 4, 5):
            continue
        lead = int(len(have) > 3)
        head, rest = list(spec[:lead]), list(spec[lead:])
        first, last = have[lead], have[-1]
        if rest[0] == last != rest[-1] and last in IMAGE_CHANNELS and first != rest[0]:
            found[value.name or ""] = [*head, *rest[1:], rest[0]]
        elif rest[-1] == first != rest[0] and first in IMAGE_CHANNELS and last != rest[-1]:
            found[value.name or ""] = [*head, rest[-1], *rest[:-1]]
    return found
