"""Operators that slide a window: convolutions, pools and Fourier transforms."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxfix._rewrite.expr import OwnOutput, call, reshape, scalar
from onnxfix._shapes.analysis import How, Lane
from onnxfix._shapes.lift import Lift
from onnxfix._shapes.registry import lifts, rule
from onnxfix._shapes.site import Site, UnderivableError
from onnxfix._sizes.algebra import Size, ceil_div, maximum, product
from onnxfix._sizes.dims import Dim

POOLS = ("MaxPool", "AveragePool", "LpPool", "QLinearAveragePool")
CONVOLUTIONS = ("Conv", "ConvInteger", "QLinearConv", "FusedConv")


@dataclass(frozen=True)
class Window:
    """How a kernel moves along one axis."""

    dim: Dim
    span: Size  # the kernel with its dilation
    stride: int
    before: int
    after: int

    @property
    def same_padding(self) -> tuple[int, int]:
        """What SAME padding adds at the traced size."""
        before, after = self.same_padding_at(Size.of(self.dim.traced))
        return before.traced, after.traced

    def same_padding_at(self, size: Size) -> tuple[Size, Size]:
        """What SAME puts before and after an axis of this size."""
        total = (ceil_div(size, self.stride) - 1) * self.stride + self.span - size
        total = total if self.span.traced >= self.stride else maximum(total, 0)
        return total // 2, total - total // 2


@dataclass(frozen=True)
class Sliding:
    """The fact that a pool or a convolution moves these windows, with the pads that it states."""

    windows: list[Window]


def windows_along(op: Site, dims: Sequence[Dim], kernel: Sequence[Size | int]) -> list[Window]:
    rank = len(dims)
    for dim in dims:
        op.hinges_on(dim)
    strides, dilations = (op.attr(name) or [1] * rank for name in ("strides", "dilations"))
    pads = (op.attr("auto_pad") != "VALID" and op.attr("pads")) or [0] * 2 * rank
    spans = [(Size.of(k) - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
    return [Window(dims[a], spans[a], strides[a], pads[a], pads[a + rank]) for a in range(rank)]


def is_same(op: Site) -> bool:
    return op.attr("auto_pad") in ("SAME_UPPER", "SAME_LOWER")


def is_dilated(node: ir.Node) -> bool:
    return any(step > 1 for step in node.attributes.get_ints("dilations", ()))


def slide(op: Site, window: Window) -> Dim:
    size, stride = window.dim.size, window.stride
    if window.span != 1:
        op.across([window.dim], How.WINDOW)
    if is_same(op):
        return window.dim if stride == 1 else Dim(ceil_div(size, stride))
    room = size + window.before + window.after - window.span
    length = room // stride + 1
    if op.attr("ceil_mode", 0):
        # The last window must start inside the input or its leading padding.
        reach = min((room - size).traced + stride - 1, window.before - 1)
        length = (size + reach) // stride + 1
    op.at_least(length, 1)
    return window.dim if length == size else Dim(length)


def kernel_of(op: Site) -> Sequence[Dim]:
    return op.weights(3 if op.node.op_type == "QLinearConv" else 1)


def windows_of(op: Site) -> list[Window]:
    """The windows of a convolution or a pool."""
    if op.attr("channels_last", 0):
        raise UnderivableError
    if op.node.op_type in POOLS:
        if is_same(op) and is_dilated(op.node):  # the runtime pads as if there were no dilation
            raise UnderivableError
        return windows_along(op, op.shape(0)[2:], op.attr("kernel_shape"))
    kernel = [dim.size for dim in kernel_of(op)[2:]]
    return windows_along(op, op.shape(0)[2:], kernel)


def _note_sliding(op: Site, windows: list[Window]) -> None:
    if not op.node.attributes.get_string("auto_pad", "").startswith("SAME"):
        op.note(Sliding(windows))


@rule("Conv ConvInteger QLinearConv")
@rule("FusedConv", domain="com.microsoft")
def conv(op: Site) -> None:
    windows, kernel = windows_of(op), kernel_of(op)
    op.equal(op.shape(0)[1], kernel[1].size * op.attr("group", 1))
    _note_sliding(op, windows)
    residual = [(3, 0)] if op.node.op_type == "FusedConv" and op.has(3) else []
    op.output([op.lane((0, 0), *residual), kernel[0], *(slide(op, w) for w in windows)])


@rule("QLinearConv NhwcConv NhwcMaxPool", domain="com.microsoft")
def channels_last(op: Site) -> None:
    """The input is `[N, H, W, C]`. NhwcConv has its kernel in that order too."""
    kind = op.node.op_type
    if kind == "QLinearConv" and not op.attr("channels_last", 0):
        return conv(op)
    _, *dims, channels = op.shape(0)
    kernel = op.attr("kernel_shape")
    if kind != "NhwcMaxPool":
        features, *rest = kernel_of(op)
        op.equal(channels, rest.pop(-1 if kind == "NhwcConv" else 0).size * op.attr("group", 1))
        channels, kernel = features, [dim.size for dim in rest]
    lengths = [slide(op, window) for window in windows_along(op, dims, kernel)]
    op.output([op.lane((0, 0)), *lengths, channels])
    return None


@rule("CausalConvWithState")
def causal_conv(op: Site) -> None:
    _, channels, length = op.shape(0)
    rows = op.lane((0, 0), *([(3, 0)] if op.has(3) else []))
    op.across([length], How.WINDOW)
    op.output([rows, channels, length])
    op.output([rows, channels, (op.weights(1)[2].size - 1) * op.attr("dilation", 1)], 1)


@rule("DeformConv")
def deform_conv(op: Site) -> None:
    windows, kernel = windows_of(op), kernel_of(op)
    op.equal(op.shape(0)[1], kernel[1].size * op.attr("group", 1))
    lengths, maps = [slide(op, window) for window in windows], [i for i in (2, 4) if op.has(i)]
    for index in maps:
        for length, dim in zip(lengths, op.shape(index)[2:], strict=True):
            op.equal(length, dim)
    op.output([op.lane((0, 0), *((index, 0) for index in maps)), kernel[0], *lengths])


@rule("MaxPool AveragePool LpPool")
@rule("QLinearAveragePool", domain="com.microsoft")
def pool(op: Site) -> None:
    windows = windows_of(op)
    _note_sliding(op, windows)
    pooled(op, [slide(op, window) for window in windows])


def pooled(op: Site, lengths: Sequence[Dim]) -> None:
    """Give a pool its outputs, with these lengths after the batch and the channels."""
    leading: Sequence[Lane | Dim] = op.shape(0)[:2]
    if only_unpooled(op.node):
        leading = [op.lane((0, 0)), op.lane((0, 1))]
    for index in range(len(op.results)):
        op.output([*leading, *lengths], index)


def only_unpooled(pool: ir.Node) -> bool:
    """Whether the indices that a pool may return go nowhere but to MaxUnpool.

    They count through the whole tensor, which ties its rows unless the reader counts alike.
    """
    return not any(
        indices.is_graph_output()
        or any((u.op_type, i) != ("MaxUnpool", 1) for u, i in indices.uses())
        for indices in pool.outputs[1:]
    )


@lifts("MaxPool", beside_lanes=False)
def lift_pool_with_indices(lift: Lift) -> None:
    shape = [lift.batch, *lift.result]
    lift.edit.operands[0] = lift.merged(0)
    within_row = call("Mod", OwnOutput(1), scalar(product(lift.row(0))))
    lift.edit.results = {0: reshape(OwnOutput(), shape), 1: reshape(within_row, shape)}


@rule("STFT")
def stft(op: Site) -> None:
    shape, (step,) = op.shape(0), op.entries(1)
    span = op.entries(3)[0] if op.has(3) else op.weights(2)[0].size
    op.at_least(shape[1].size, span)
    op.across(shape[1:2], How.WINDOW)
    bins = span // 2 + 1 if op.attr("onesided", 1) else span
    op.output([op.lane((0, 0)), (shape[1].size - span) // step + 1, bins, 2])


@rule("DFT")
def dft(op: Site) -> None:
    shape = op.shape(0)
    (axis,) = op.ints(2, "axis") or [1 if op.opset < 20 else -2]
    axis = op.axis(axis, len(shape))
    one_sided, inverse = op.attr("onesided", 0), op.attr("inverse", 0)
    dim = shape[axis]
    length = (dim.size - 1) * 2 if one_sided and inverse else dim.size
    if op.has(1):
        (stored,) = op.entries(1)
        if not (op.repairing and stored.number == length.traced):
            length = stored
        op.operand(1, [stored], [length])
    op.across([dim])
    axes = op.along(0, skip=[axis, len(shape) - 1])
    axes[axis] = Dim(length // 2 + 1 if one_sided and not inverse else length)
    op.output([*axes[:-1], 1 if one_sided and inverse else 2])
