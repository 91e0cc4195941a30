"""Operators that combine the elements along some axes: reductions and normalisations."""

from __future__ import annotations

from onnxfix._families import REDUCTIONS, SUMS
from onnxfix._rewrite.expr import call, scalar
from onnxfix._shapes.analysis import How, Lane
from onnxfix._shapes.lift import Lift, shifted
from onnxfix._shapes.ops.elementwise import broadcast
from onnxfix._shapes.ops.slicing import read_cut, takes_whole
from onnxfix._shapes.priors import NEAR
from onnxfix._shapes.registry import lifts, rule
from onnxfix._shapes.site import Site
from onnxfix._sizes.algebra import Size
from onnxfix._sizes.dims import Dim


def _reduce(op: Site, reduced: list[int], how: How) -> None:
    shape = op.shape(0)
    reduced = [op.axis(axis, len(shape)) for axis in reduced]
    op.across((shape[axis] for axis in reduced), how)
    op.output(
        1 if axis in reduced else lane
        for axis, lane in enumerate(op.along(0, skip=reduced))
        if axis not in reduced or op.attr("keepdims", 1)
    )


@rule(*REDUCTIONS)
def reduce(op: Site) -> None:
    kind = op.node.op_type
    everything = [] if op.attr("noop_with_empty_axes", 0) else list(range(len(op.shape(0))))
    others = {"ReduceMean": How.MEAN, "ReduceMax": How.EXTREME, "ReduceMin": How.EXTREME}
    how = How.SUM if kind in SUMS else others.get(kind, How.OTHER)
    _reduce(op, op.ints(1, "axes") or everything, how)


@lifts(*REDUCTIONS)
def lift_reduce(lift: Lift) -> None:
    everything = [] if lift.attr("noop_with_empty_axes") else list(range(len(lift.row(0))))
    axes = lift.ints(1, "axes") or everything
    lift.edit.operands[1] = None
    lift.edit.attributes["axes"] = shifted(axes)
    if not axes:  # nothing is added up, but a ReduceSumSquare still squares
        lift.edit.operands[0] = call("Unsqueeze", lift.batched[0], axes=[1])
        lift.edit.attributes |= {"axes": [1], "keepdims": 0}


@rule("ArgMax ArgMin")
def arg_max(op: Site) -> None:
    _reduce(op, [op.attr("axis", 0)], How.POSITION)
    op.results[0].among = op.shape(0)[op.attr("axis", 0)]


@lifts("ArgMax ArgMin")
def lift_arg_max(lift: Lift) -> None:
    lift.shift_axis(0)


@rule("GlobalAveragePool GlobalMaxPool GlobalLpPool")
@rule("QLinearGlobalAveragePool", domain="com.microsoft")
def global_pool(op: Site) -> None:
    rank = len(op.shape(0))
    spatial = range(1, rank - 1) if op.attr("channels_last", 0) else range(2, rank)
    _reduce(op, list(spatial), How.MEAN if "Average" in op.node.op_type else How.OTHER)


@rule("TfIdfVectorizer")
def count_ngrams(op: Site) -> None:
    rank = len(op.shape(0))
    op.output([*_within(op, [rank - 1])[:-1], max(op.attr("ngram_indexes")) + 1])


@lifts("TfIdfVectorizer", beside_lanes=False)
def lift_ngrams(lift: Lift) -> None:
    """Only a single sequence has no lane, and the operator takes several."""


def _within(op: Site, axes: range | list[int], how: How = How.OTHER) -> list[Lane | Dim]:
    op.across((op.shape(0)[axis] for axis in axes), how)
    return op.along(0, skip=axes)


@rule("Softmax LogSoftmax Hardmax")
@rule("QLinearSoftmax", domain="com.microsoft")
def softmax(op: Site) -> None:
    rank, flattens = len(op.shape(0)), op.attr("opset", op.opset) < 13
    axis = op.axis(op.attr("axis", 1 if flattens else -1), rank)
    op.output(_within(op, range(axis, rank if flattens else axis + 1)))


@lifts("Softmax LogSoftmax Hardmax")
def lift_softmax(lift: Lift) -> None:
    lift.shift_axis(1 if lift.opset < 13 else -1)


@rule("LpNormalization")
def lp_normalization(op: Site) -> None:
    op.output(_within(op, [op.axis(op.attr("axis", -1), len(op.shape(0)))]))


@rule("MeanVarianceNormalization")
def mean_variance_normalization(op: Site) -> None:
    op.output(_within(op, [op.axis(a, len(op.shape(0))) for a in op.attr("axes", (0, 2, 3))]))


@rule("CumSum CumProd")
def cumulative(op: Site) -> None:
    op.output(_within(op, [op.axis(a, len(op.shape(0))) for a in op.ints(1) or ()], How.POSITION))


@lifts("CumSum CumProd")
def lift_cumulative(lift: Lift) -> None:
    lift.edit.operands[1] = scalar(shifted(lift.ints(1, ""))[0])


@rule("LogCumSumExp")
def cumulative_by_attribute(op: Site) -> None:
    op.output(_within(op, [op.axis(op.attr("axis", 0), len(op.shape(0)))], How.POSITION))


@rule("TopK")
def top_k(op: Site) -> None:
    shape, (count,) = op.shape(0), op.entries(1, "k")
    axis = op.axis(op.attr("axis", -1), len(shape))
    axes, dim = _within(op, [axis], How.POSITION), shape[axis]
    required: Size = count
    op.hinges_on(dim)
    if (read := read_cut(op, axis, op.elsewhere(1, "k"))) is not None:
        required = read[1]
    elif op.repairing and count.number == dim.traced and not dim.static:
        message = f"all {count} of {dim.size} are taken, as a sort would"
        required = dim.size if takes_whole(op, dim, message, dim.traced > NEAR or None) else count
    op.operand(1, [count], [required], attribute=("k", 10))
    op.at_least(dim.size, required)
    axes[axis] = dim if required == dim.size else Dim(required)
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
                op.across([op.equal(dim, scale)], How.CHANNELS)
    rows = broadcast(op, op.present(), skip=len(shape) - axis)
    op.output([*rows, *shape[axis:]])
    for index in (1, 2):
        op.output([*rows, *[1] * (len(shape) - axis)], index)


@lifts("TopK LpNormalization LayerNormalization RMSNormalization")
def lift_along_last_axis(lift: Lift) -> None:
    lift.shift_axis(-1)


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
    op.across([channels.dim], How.CHANNELS)
    op.output(axes)
    for index in range(1, len(op.results)):
        op.output([channels], index)


@rule("InstanceNormalization")
def instance_normalization(op: Site) -> None:
    shape = op.shape(0)
    op.across(shape[2:])
    channels = op.lane((0, 1), (1, 0), (2, 0))
    op.across([channels.dim], How.CHANNELS)
    op.output([op.lane((0, 0)), channels, *shape[2:]])


@rule("GroupNormalization LRN")
@rule("GroupNorm", domain="com.microsoft")
def per_sample(op: Site) -> None:
    op.output(_within(op, range(1, len(op.shape(0)))))


@rule("SkipGroupNorm", domain="com.microsoft")
def skip_group_norm(op: Site) -> None:
    within = op.shape(0)[1:]
    op.across(within)
    rows = op.lane((0, 0), (3, 0))
    for index in (0, 1):
        op.output([rows, *within], index)
