"""Operators that slide a window: convolutions, pools and Fourier transforms."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from onnxfix._shapes.analysis import How, Lane
from onnxfix._shapes.registry import rule
from onnxfix._shapes.site import Site, Turn, UnderivableError
from onnxfix._sizes.algebra import Kind, Size, ceil_div, product
from onnxfix._sizes.dims import Dim, merged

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
        total = max(self.span.traced - (self.dim.traced % self.stride or self.stride), 0)
        return total // 2, total - total // 2


@dataclass(frozen=True)
class Sliding:
    """The fact that a pool or a convolution moves these windows, with the pads that it states."""

    windows: list[Window]


def _windows(op: Site, dims: Sequence[Dim], kernel: Sequence[Size | int]) -> list[Window]:
    rank = len(dims)
    for dim in dims:
        op.hinges_on(dim)
    strides, dilations = (op.attr(name) or [1] * rank for name in ("strides", "dilations"))
    pads = (op.attr("auto_pad") != "VALID" and op.attr("pads")) or [0] * 2 * rank
    spans = [(Size.of(k) - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
    return [Window(dims[a], spans[a], strides[a], pads[a], pads[a + rank]) for a in range(rank)]


def is_same(op: Site) -> bool:
    return op.attr("auto_pad") in ("SAME_UPPER", "SAME_LOWER")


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


def _kernel(op: Site) -> Sequence[Dim]:
    return op.weights(3 if op.node.op_type == "QLinearConv" else 1)


def windows_of(op: Site) -> list[Window]:
    """The windows of a convolution or a pool."""
    if op.attr("channels_last", 0):
        raise UnderivableError
    if op.node.op_type in POOLS:
        return _windows(op, op.shape(0)[2:], op.attr("kernel_shape"))
    kernel = [dim.size for dim in _kernel(op)[2:]]
    return _windows(op, op.shape(0)[2:], kernel)


def _note_sliding(op: Site, windows: list[Window]) -> None:
    if not op.node.attributes.get_string("auto_pad", "").startswith("SAME"):
        op.note(Sliding(windows))


@rule("Conv ConvInteger QLinearConv")
@rule("FusedConv", domain="com.microsoft")
def conv(op: Site) -> None:
    windows, kernel = windows_of(op), _kernel(op)
    op.equal(op.shape(0)[1], kernel[1].size * op.attr("group", 1))
    _note_sliding(op, windows)
    residual = [(3, 0)] if op.node.op_type == "FusedConv" and op.has(3) else []
    op.output([op.lane((0, 0), *residual), kernel[0], *(slide(op, w) for w in windows)])


@rule("ConvTranspose")
def conv_transpose(op: Site) -> None:
    windows, kernel = windows_of(op), _kernel(op)
    op.equal(op.shape(0)[1], kernel[0])
    op.across((window.dim for window in windows), How.WINDOW)
    extras = op.attr("output_padding") or [0] * len(windows)
    lengths = [
        w.dim.size * w.stride
        if is_same(op)
        else (w.dim.size - 1) * w.stride + w.span + extra - w.before - w.after
        for w, extra in zip(windows, extras, strict=True)
    ]
    if fixed := op.attr("output_shape"):
        lengths = [Size.of(count) for count in fixed[-len(windows) :]]
        for window, length in zip(windows, lengths, strict=True):
            op.equal(window.dim, window.dim.traced if op.repairing else length // window.stride)
    for length in lengths:
        op.at_least(length, 1)
    op.output([op.lane((0, 0)), kernel[1].size * op.attr("group", 1), *lengths])


@rule("MaxPool AveragePool LpPool")
@rule("QLinearAveragePool", domain="com.microsoft")
def pool(op: Site) -> None:
    windows = windows_of(op)
    _note_sliding(op, windows)
    pooled(op, [slide(op, window) for window in windows])


def pooled(op: Site, lengths: Sequence[Dim]) -> None:
    """Give a pool its outputs, with these lengths after the batch and the channels."""
    # The indices that MaxPool can return count through the whole tensor, so they tie its rows.
    indices = len(op.node.outputs) > 1 and op.node.outputs[1].uses()
    leading: Sequence[Lane | Dim] = op.shape(0)[:2]
    if not indices:
        leading = [op.lane((0, 0)), op.lane((0, 1))]
    for index in range(len(op.results)):
        op.output([*leading, *lengths], index)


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


@rule("Col2Im")
def col2im(op: Site) -> None:
    _, channels, blocks = op.shape(0)
    stored, kernel = op.entries(1), op.entries(2)
    image = [Dim(size) if size.number is None else op.maybe_baked(size.number) for size in stored]
    op.operand(1, stored, [dim.size for dim in image])
    counts = [slide(op, window) for window in _windows(op, image, kernel)]
    factors = op.solver.structured(blocks).factors
    if op.repairing and [f.traced for f in factors] == [count.traced for count in counts]:
        for factor, window in zip(factors, _windows(op, image, kernel), strict=True):
            op.later(
                Turn.TARGETS, functools.partial(_settle_image, op, window, factor), after=factor
            )
    else:
        op.equal(blocks, merged(counts))
    op.output([op.lane((0, 0)), channels.size // product(kernel), *image])


def _settle_image(op: Site, window: Window, count: Dim) -> None:
    """The image is as large as one from which `count` blocks could have been taken."""
    dim, blocks = window.dim, op.solver.size(count.size)
    if not op.solver.size(dim.size).has(Kind.MAYBE_BAKED):
        return
    room = window.before + window.after - window.span
    fitting = (
        s for s in op.analysis.candidates(dim.traced) if (s + room) // window.stride + 1 == blocks
    )
    op.equal(dim, next(fitting, (blocks - blocks.traced) * window.stride + dim.traced))
