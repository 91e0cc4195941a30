"""Operators that slide a window: convolutions, pools and Fourier transforms."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from onnxfix._analysis.dims import Dim, merged
from onnxfix._analysis.site import Site, UnderivableError, rule
from onnxfix._analysis.sizes import Kind, Size, ceil_div, product
from onnxfix._analysis.trace import Lane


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


def _windows(op: Site, dims: Sequence[Dim], kernel: Sequence[Size | int]) -> list[Window]:
    rank = len(dims)
    for dim in dims:
        op.hinges_on(dim)
    strides, dilations = (op.attr(name) or [1] * rank for name in ("strides", "dilations"))
    pads = (op.attr("auto_pad") != "VALID" and op.attr("pads")) or [0] * 2 * rank
    spans = [(Size.of(k) - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
    return [Window(dims[a], spans[a], strides[a], pads[a], pads[a + rank]) for a in range(rank)]


def _is_same(op: Site) -> bool:
    return op.attr("auto_pad") in ("SAME_UPPER", "SAME_LOWER") or op.node in op.trace.noted("same")


def _question_padding(op: Site, windows: list[Window]) -> None:
    """Pads that equal SAME padding at the traced size may have been SAME, and differ elsewhere."""
    if not op.repairing or _is_same(op):
        return
    source = op.node.inputs[0].producer() if op.node.inputs[0] is not None else None
    padding = op.trace.operands.get((source, 1)) if source and source.op_type == "Pad" else None
    if source is not None and padding is not None and len(padding.held) == 2 * len(windows) + 4:
        pads, dims = [size.traced for size in padding.held], op.trace.used_shape(source, 0) or ()
        windows = [
            replace(w, dim=dim, before=w.before + before, after=w.after + after)
            for w, dim, before, after in zip(
                windows, dims[2:], pads[2:], pads[len(windows) + 4 :], strict=False
            )
        ]
    # tf2onnx writes `pads` for SAME, and leaves the attribute out for VALID.
    converted = op.trace.model.producer_name in ("tf2onnx", "keras2onnx") and op.attr("pads")
    strided = [w for w in windows if w.stride > 1 and w.span != 1 and not w.dim.static]
    if not strided or not (converted or any(w.before != w.after for w in strided)):
        return
    if any((w.before, w.after) != w.same_padding for w in windows):
        return
    if not all(symbol.recorded for w in strided for symbol in w.dim.size.symbols):
        return
    options = ["limit", "explicit", *(["same"] if padding is None else [])]
    # Images are often padded explicitly in just this way. Sequences are not.
    default = "same" if converted and padding is None and len(strided) == 1 else "limit"
    message = "the pads may have been SAME padding, which differs at sizes with another remainder"
    choice = op.choices.ask("same-padding", op.node, message, options, default=default)
    if choice != "explicit":
        op.trace.noted("same" if choice == "same" else "same-limit")[op.node] = strided


def _slide(op: Site, window: Window) -> Dim:
    size, stride = window.dim.size, window.stride
    if window.span != 1:
        op.across([window.dim], "window")
    if _is_same(op):
        return window.dim if stride == 1 else Dim(ceil_div(size, stride))
    room = size + window.before + window.after - window.span
    length = room // stride + 1
    if op.attr("ceil_mode", 0):
        # The last window must start inside the input or its leading padding.
        reach = min((room - size).traced + stride - 1, window.before - 1)
        length = (size + reach) // stride + 1
    op.at_least(length, 1)
    return window.dim if length == size else Dim(length)


def _convolved(op: Site, weights: int) -> tuple[list[Window], Sequence[Dim]]:
    kernel = op.weights(weights)
    return _windows(op, op.shape(0)[2:], [dim.size for dim in kernel[2:]]), kernel


@rule("Conv ConvInteger QLinearConv")
@rule("FusedConv", domain="com.microsoft")
def conv(op: Site) -> None:
    windows, kernel = _convolved(op, 3 if op.node.op_type == "QLinearConv" else 1)
    op.equal(op.shape(0)[1], kernel[1].size * op.attr("group", 1))
    _question_padding(op, windows)
    residual = [(3, 0)] if op.node.op_type == "FusedConv" and op.has(3) else []
    op.output([op.lane((0, 0), *residual), kernel[0], *(_slide(op, w) for w in windows)])


@rule("ConvTranspose")
def conv_transpose(op: Site) -> None:
    windows, kernel = _convolved(op, 1)
    op.equal(op.shape(0)[1], kernel[0])
    op.across((window.dim for window in windows), "window")
    extras = op.attr("output_padding") or [0] * len(windows)
    lengths = [
        w.dim.size * w.stride
        if _is_same(op)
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
    if op.attr("channels_last", 0):
        raise UnderivableError
    windows = _windows(op, op.shape(0)[2:], op.attr("kernel_shape"))
    whole = _whole_map(op, windows)
    if op.repairing and not whole and not _is_same(op):
        op.trace.noted("pool")[op.node] = windows
        _question_padding(op, windows)
    op.across((windows[axis].dim for axis in whole), "mean")
    lengths = [Dim.of(1) if axis in whole else _slide(op, w) for axis, w in enumerate(windows)]
    # The indices that MaxPool can return count through the whole tensor, so they tie its rows.
    indices = len(op.node.outputs) > 1 and op.node.outputs[1].uses()
    leading: Sequence[Lane | Dim] = op.shape(0)[:2]
    if not indices:
        leading = [op.lane((0, 0)), op.lane((0, 1))]
    for index in range(len(op.results)):
        op.output([*leading, *lengths], index)


def _whole_map(op: Site, windows: list[Window]) -> list[int]:
    """The axes that the kernel covers entirely, if it was meant to cover them at any size."""
    if not op.repairing or _is_same(op) or len(op.results) > 1 or op.node.op_type[0] not in "MA":
        return []
    covered = [
        axis
        for axis, w in enumerate(windows)
        if w.span.traced >= w.dim.traced and w.span != 1 and w.before == w.after == 0
    ]
    free = [w for w in (windows[axis] for axis in covered) if w.dim.size.has(Kind.FREE)]
    if not free or not all(symbol.recorded for w in free for symbol in w.dim.size.symbols):
        return []
    if any(
        axis not in covered and (w.span != 1 or w.stride != 1) for axis, w in enumerate(windows)
    ):
        return []
    # A small kernel may be one more step of downsampling that happened to end at 1.
    small = all(w.span.traced <= 3 and w.stride > 1 for w in free)
    recurs = any(
        other.op_type == op.node.op_type and [w.span for w in found] == [w.span for w in windows]
        for other, found in op.trace.noted("pool").items()
    )
    choice = op.choices.ask(
        "whole-map-pool",
        op.node,
        f"the kernel covers all of {' and '.join(str(w.dim.size) for w in free)}",
        ["global", "window"],
        default="global" if not small else "window" if recurs else None,
    )
    if choice == "window":
        return []
    op.trace.noted("global-pool")[op.node] = covered
    return covered


@rule("STFT")
def stft(op: Site) -> None:
    shape, (step,) = op.shape(0), op.entries(1)
    span = op.entries(3)[0] if op.has(3) else op.weights(2)[0].size
    if len(shape) == 2:
        op.trace.noted("flat-signal")[op.node] = None
    op.at_least(shape[1].size, span)
    op.across(shape[1:2], "window")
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
        (held,) = op.entries(1)
        if not (op.repairing and held.number == length.traced):
            length = held
        op.operand(1, [held], [length])
    op.across([dim])
    axes = op.along(0, skip=[axis, len(shape) - 1])
    axes[axis] = Dim(length // 2 + 1 if one_sided and not inverse else length)
    op.output([*axes[:-1], 1 if one_sided and inverse else 2])


@rule("Col2Im")
def col2im(op: Site) -> None:
    _, channels, blocks = op.shape(0)
    held, kernel = op.entries(1), op.entries(2)
    image = [Dim(size) if size.number is None else op.open(size.number) for size in held]
    op.operand(1, held, [dim.size for dim in image])
    counts = [_slide(op, window) for window in _windows(op, image, kernel)]
    factors = op.solver.structured(blocks).factors
    if op.repairing and [f.traced for f in factors] == [count.traced for count in counts]:
        for factor, window in zip(factors, _windows(op, image, kernel), strict=True):
            op.later(0, functools.partial(_settle_image, op, window, factor), after=factor)
    else:
        op.equal(blocks, merged(counts))
    op.output([op.lane((0, 0)), channels.size // product(kernel), *image])


def _settle_image(op: Site, window: Window, count: Dim) -> None:
    """The image is as large as one from which `count` blocks could have been taken."""
    dim, blocks = window.dim, op.solver.size(count.size)
    if not op.solver.size(dim.size).has(Kind.OPEN):
        return
    room = window.before + window.after - window.span
    fitting = (
        s for s in op.trace.candidates(dim.traced) if (s + room) // window.stride + 1 == blocks
    )
    op.equal(dim, next(fitting, (blocks - blocks.traced) * window.stride + dim.traced))
