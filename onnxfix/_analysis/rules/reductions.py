"""Operators that combine the elements along some axes: reductions and normalisations."""

from __future__ import annotations

from onnxfix._analysis.dims import Dim
from onnxfix._analysis.rules.elementwise import broadcast
from onnxfix._analysis.rules.slicing import NEAR
from onnxfix._analysis.site import Site, rule
from onnxfix._analysis.sizes import Size
from onnxfix._analysis.trace import Lane

SUMS = "ReduceSum ReduceSumSquare ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp"
REDUCTIONS = f"{SUMS} ReduceMean ReduceMax ReduceMin ReduceProd"


def _reduce(op: Site, reduced: list[int], how: str) -> None:
    shape = op.shape(0)
    reduced = [op.axis(axis, len(shape)) for axis in reduced]
    op.across((shape[axis] for axis in reduced), how)
    op.output(
        1 if axis in reduced else lane
        for axis, lane in enumerate(op.along(0, skip=reduced))
        if axis not in reduced or op.attr("keepdims", 1)
    )


@rule(REDUCTIONS)
def reduce(op: Site) -> None:
    kind = op.node.op_type
    everything = [] if op.attr("noop_with_empty_axes", 0) else list(range(len(op.shape(0))))
    how = "sum" if kind in SUMS.split() else "mean" if kind == "ReduceMean" else "other"
    _reduce(op, op.ints(1, "axes") or everything, how)


@rule("ArgMax ArgMin")
def arg_max(op: Site) -> None:
    _reduce(op, [op.attr("axis", 0)], "position")
    op.results[0].among = op.shape(0)[op.attr("axis", 0)]


@rule("GlobalAveragePool GlobalMaxPool GlobalLpPool")
@rule("QLinearGlobalAveragePool", domain="com.microsoft")
def global_pool(op: Site) -> None:
    rank = len(op.shape(0))
    spatial = range(1, rank - 1) if op.attr("channels_last", 0) else range(2, rank)
    _reduce(op, list(spatial), "mean" if "Average" in op.node.op_type else "other")


def _within(op: Site, axes: range | list[int], how: str = "other") -> list[Lane | Dim]:
    op.across((op.shape(0)[axis] for axis in axes), how)
    return op.along(0, skip=axes)


@rule("Softmax LogSoftmax Hardmax")
@rule("QLinearSoftmax", domain="com.microsoft")
def softmax(op: Site) -> None:
    rank, flattens = len(op.shape(0)), op.attr("opset", op.opset) < 13
    axis = op.axis(op.attr("axis", 1 if flattens else -1), rank)
    op.output(_within(op, range(axis, rank if flattens else axis + 1)))


@rule("LpNormalization")
def lp_normalization(op: Site) -> None:
    op.output(_within(op, [op.axis(op.attr("axis", -1), len(op.shape(0)))]))


@rule("MeanVarianceNormalization")
def mean_variance_normalization(op: Site) -> None:
    op.output(_within(op, [op.axis(a, len(op.shape(0))) for a in op.attr("axes", (0, 2, 3))]))


@rule("CumSum CumProd")
def cumulative(op: Site) -> None:
    op.output(_within(op, [op.axis(a, len(op.shape(0))) for a in op.ints(1) or ()], "position"))


@rule("TopK")
def top_k(op: Site) -> None:
    shape, (count,) = op.shape(0), op.entries(1, "k")
    axis = op.axis(op.attr("axis", -1), len(shape))
    axes, dim = _within(op, [axis], "position"), shape[axis]
    wanted: Size = count
    op.hinges_on(dim)
    if op.repairing and count.number == dim.traced and not dim.static:
        message = f"all {count} of {dim.size} are taken, as a sort would"
        default = "whole" if dim.traced > NEAR else None
        choice = op.choices.ask(
            "whole-slice", op.node, message, ["whole", "fixed"], default=default
        )
        wanted = dim.size if choice == "whole" else count
    op.operand(1, [count], [wanted], attribute=("k", 10))
    op.at_least(dim.size, wanted)
    axes[axis] = dim if wanted == dim.size else Dim(wanted)
    op.output(axes)
    op.output(axes, 1).among = dim


@rule("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def layer_normalization(op: Site) -> None:
    shape = op.shape(0)
    axis = op.axis(op.attr("axis", -1), len(shape))
    op.across(shape[axis:])
    for index in op.present()[1:]:
        for dim, scale in zip(reversed(shape[axis:]), reversed(op.shape(index)), strict=False):
            if scale.size != 1:
                op.across([op.equal(dim, scale)], "channels")
    rows = broadcast(op, op.present(), skip=len(shape) - axis)
    op.output([*rows, *shape[axis:]])
    for index in (1, 2):
        op.output([*rows, *[1] * (len(shape) - axis)], index)


@rule("SkipLayerNormalization SkipSimplifiedLayerNormalization", domain="com.microsoft")
def skip_layer_normalization(op: Site) -> None:
    rows, width = broadcast(op, [0, 1], skip=1), op.equal(op.shape(0)[-1], op.weights(2)[-1])
    op.equal(width, op.shape(1)[-1])
    for lane in rows[1:]:
        lane.broadcasts = frozenset()  # the skip input broadcasts along the first axis only
    for index in range(4):
        op.output([*rows, 1 if index in (1, 2) else width], index)


@rule("BatchNormalization")
def batch_normalization(op: Site) -> None:
    shape = op.shape(0)
    others = [axis for axis in range(len(shape)) if axis != 1]
    training = op.attr("training_mode", 0) or len(op.results) > 1
    if training:
        op.across(shape[axis] for axis in others)
    axes = op.along(0, skip=range(len(shape)) if training else [1])
    axes[1] = channels = op.lane((0, 1), *((index, 0) for index in range(1, 5)))
    op.across([channels.dim], "channels")
    op.output(axes)
    for index in range(1, len(op.results)):
        op.output([channels], index)


@rule("InstanceNormalization")
def instance_normalization(op: Site) -> None:
    shape = op.shape(0)
    op.across(shape[2:])
    channels = op.lane((0, 1), (1, 0), (2, 0))
    op.across([channels.dim], "channels")
    op.output([op.lane((0, 0)), channels, *shape[2:]])


@rule("GroupNormalization LRN")
@rule("GroupNorm", domain="com.microsoft")
def per_sample(op: Site) -> None:
    op.output(_within(op, range(1, len(op.shape(0)))))
