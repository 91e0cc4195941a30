"""Matrix products and recurrences."""

from __future__ import annotations

import functools
from string import ascii_letters

import numpy as np

from onnxfix._rewrite.expr import (
    Expr,
    OwnOutput,
    call,
    const,
    ref,
    reshape,
)
from onnxfix._shapes.analysis import How, Lane, Origin
from onnxfix._shapes.facts import ByDistance
from onnxfix._shapes.lift import Lift
from onnxfix._shapes.ops.attention import rows_lane
from onnxfix._shapes.registry import ALL, lifts, rule
from onnxfix._shapes.site import Site
from onnxfix._sizes.algebra import Kind, Size
from onnxfix._sizes.dims import Dim, merged


def _is_layer(op: Site, operands: list[int]) -> bool:
    """Whether data is multiplied by weights, which have one shape in every export."""
    if op.node in op.analysis.facts(ByDistance):
        return False
    if not {op.tensor(index).origin for index in operands} >= {Origin.CONSTANT, Origin.DATA}:
        return False
    others, traced = op.analysis.others, {i: [d.traced for d in op.shape(i)] for i in operands}
    axes = (axis for i in operands for axis in others.constant_axes(op.node, i, traced[i]))
    return not any(axis.moves for axis in axes)


def _contract(op: Site, left: tuple[int, int], right: tuple[int, int]) -> None:
    dim = op.equal(*(op.shape(index)[axis] for index, axis in (left, right)))
    op.across([dim], How.DOT)
    if _is_layer(op, [left[0], right[0]]):
        op.fix(dim)


def _free_axis(op: Site, index: int, axis: int, other: int) -> Lane:
    """The axis of one operand that the product keeps. In a layer's weights it cannot grow."""
    layer = op.tensor(index).origin is Origin.CONSTANT and _is_layer(op, [index, other])
    dim = op.shape(index)[axis]
    if layer and dim.size.has(Kind.MAYBE_BAKED) and len(op.shape(index)) == 2:
        op.fix(dim)
    return op.lane((index, axis))


def _matrix_axes(op: Site, index: int, side: str) -> list[int]:
    """The axes of an operand in the order of a plain MatMul, after fused transposes."""
    axes = list(range(len(op.shape(index))))
    if op.attr(f"transBatch{side}", 0):
        axes[:-1] = [*axes[1:-1], 0]
    if op.attr(f"trans{side}", 0):
        axes[-2:] = axes[-2:][::-1]
    return axes


@rule("MatMul MatMulInteger QLinearMatMul")
@rule("FusedMatMul DynamicQuantizeMatMul MatMulIntegerToFloat", domain="com.microsoft")
def matmul(op: Site) -> None:
    kind = op.node.op_type
    right = 3 if kind == "QLinearMatMul" else 1
    left_axes, right_axes = _matrix_axes(op, 0, "A"), _matrix_axes(op, right, "B")
    a, b = len(left_axes), len(right_axes)
    _contract(op, (0, left_axes[-1]), (right, right_axes[-min(b, 2)]))
    stacks = {0: left_axes[:-2], right: right_axes[:-2]}
    axes = [
        op.lane(*((i, s[-k]) for i, s in stacks.items() if len(s) >= k), broadcasts=stacks)
        for k in range(max(a, b) - 2, 0, -1)
    ]
    axes += [_free_axis(op, 0, left_axes[-2], right)] if a > 1 else []
    axes += [_free_axis(op, right, right_axes[-1], 0)] if b > 1 else []
    if b > 1 and len(op.present()) > 2:
        op.lanes.remove(axes[-1])  # scales and biases may run along the columns
    op.output(axes)


@lifts("MatMul", inputs=2)
def lift_matmul(lift: Lift) -> None:
    ranks = [len(lift.row(index)) for index in (0, 1)]
    for index in (0, 1):
        row = lift.row(index)
        row = row if len(row) > 1 else (Size.of(1), *row) if index == 0 else (*row, Size.of(1))
        ones = [1] * (max(*ranks, 2) - len(row))
        if index in lift.batched:
            lift.edit.operands[index] = reshape(lift.batched[index], [lift.batch, *ones, *row])
        elif ranks[index] == 1:
            lift.edit.operands[index] = reshape(ref(lift.node.inputs[index]), row)
    if min(ranks) == 1:
        lift.edit.results[0] = reshape(OwnOutput(), [lift.batch, *lift.result])


@rule("Gemm")
@rule("FusedGemm QGemm", domain="com.microsoft")
def gemm(op: Site) -> None:
    right, bias = (3, 6) if op.node.op_type == "QGemm" else (1, 2)
    rows, columns = op.attr("transA", 0), 1 - op.attr("transB", 0)
    _contract(op, (0, 1 - rows), (right, 1 - columns))
    axes = [_free_axis(op, 0, rows, right), _free_axis(op, right, columns, 0)]
    rank = len(op.shape(bias)) if op.has(bias) else 0
    for k in range(1, rank + 1):
        op.lanes.remove(axes[-k])
        axes[-k] = op.lane(*axes[-k].inputs.items(), (bias, rank - k), broadcasts=[bias])
    op.output(axes)


@lifts("Gemm", inputs=3)
def lift_gemm(lift: Lift) -> None:
    def scaled(value: Expr, name: str) -> Expr:
        factor = lift.attr(name, 1.0)
        return (
            value
            if factor == 1
            else call("Mul", value, call("CastLike", const(factor, np.float32), value))
        )

    operands = [lift.widened(index, 2) for index in (0, 1)]
    for index, name in enumerate(("transA", "transB")):
        if lift.attr(name):
            order = [0, 2, 1] if index in lift.batched else [1, 0]
            operands[index] = call("Transpose", operands[index], perm=order)
    value = scaled(call("MatMul", *operands), "alpha")
    lift.edit.results[0] = (
        call("Add", value, scaled(lift.widened(2, 2), "beta")) if lift.has(2) else value
    )


@rule("MatMulNBits MatMulBnb4", domain="com.microsoft")
def matmul_packed(op: Site) -> None:
    shape, (inner, width) = op.shape(0), ("K", "N") if op.attr("transB", 1) else ("N", "K")
    op.across([op.equal(shape[-1], op.attr(inner))], How.DOT)
    op.output([*op.along(0, skip=[len(shape) - 1])[:-1], op.attr(width)])


def einsum_terms(equation: str, ranks: list[int]) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand and of the result. An ellipsis becomes the labels "1", "2"..."""
    left, arrow, right = equation.replace(" ", "").replace("...", ".").partition("->")
    terms = left.split(",")
    widths = [rank - len(term) + 1 for term, rank in zip(terms, ranks, strict=True)]
    if not arrow:
        right = "." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    widest = max((w for w, term in zip(widths, terms, strict=True) if "." in term), default=0)

    def labels(term: str, width: int) -> list[str]:
        return [x for c in term for x in (map(str, range(width, 0, -1)) if c == "." else c)]

    return list(map(labels, terms, widths)), labels(right, widest)


@rule("Einsum")
def einsum(op: Site) -> None:
    operands = op.present()
    terms, result = einsum_terms(op.attr("equation"), [len(op.shape(i)) for i in operands])
    axes: dict[str, Lane | Dim] = {}
    for name in dict.fromkeys(name for term in terms for name in term):
        members = [(i, a) for i, term in enumerate(terms) for a, n in enumerate(term) if n == name]
        distinct = dict(members)
        ones = {op.shape(index)[axis].size == 1 for index, axis in members}
        stretches = name.isdigit() or len(ones) > 1
        axes[name] = lane = op.lane(*distinct.items(), broadcasts=operands if stretches else ())
        if name not in result or len(distinct) < len(members):
            op.lanes.pop()
            for index, axis in members:
                if index in lane.inputs:
                    op.equal(lane.dim, op.shape(index)[axis])
            axes[name] = lane.dim
            op.across([lane.dim], How.DOT if len(members) > 1 else How.SUM)
            if _is_layer(op, list(distinct)):
                op.fix(lane.dim)
    op.output(axes[name] for name in result)


@lifts("Einsum", inputs=ALL)
def lift_einsum(lift: Lift) -> None:
    equation = lift.attr("equation").replace(" ", "")
    left, arrow, right = equation.partition("->")
    if not arrow:
        once = sorted(c for c in left if c.isalpha() and left.count(c) == 1)
        right = ("..." if "..." in left else "") + "".join(once)
    row = next(c for c in ascii_letters if c not in equation)
    terms = [row * (index in lift.batched) + term for index, term in enumerate(left.split(","))]
    lift.edit.attributes["equation"] = f"{','.join(terms)}->{row}{right}"


@rule("Det")
def determinant(op: Site) -> None:
    *_, rows, columns = shape = op.shape(0)
    op.across([op.equal(rows, columns)])
    op.output(op.along(0, skip=[len(shape) - 2, len(shape) - 1])[:-2])


@lifts("Det")
def lift_determinant(lift: Lift) -> None:
    """It takes any leading axes."""


@rule("MoE QMoE", domain="com.microsoft")
def mixture_of_experts(op: Site) -> None:
    """The router has a row for each token: `[batch*seq, experts]` for `[batch, seq, hidden]`."""
    *tokens, hidden = op.shape(0)
    if len(tokens) == 1:
        op.output([op.lane((0, 0), (1, 0)), hidden])
    else:
        op.equal(op.shape(1)[0], merged(tokens))
        op.output([*tokens, hidden])


@lifts("MoE QMoE", inputs=2, beside_lanes=False, domain="com.microsoft")
def lift_mixture_of_experts(lift: Lift) -> None:
    lift.edit.operands |= {index: lift.merged(index) for index in (0, 1)}
    lift.edit.results[0] = reshape(OwnOutput(), [lift.batch, *lift.result])


@rule("GroupedMatMul")
def grouped_matmul(op: Site) -> None:
    groups, *matrix = op.weights(1)
    inner, width = matrix[::-1] if op.attr("transB", 0) else matrix
    op.across([op.equal(op.shape(0)[1], inner)], How.DOT)
    op.indexes(2, groups)
    op.output([op.lane((0, 0), (2, 0)), op.shape(2)[1], width])


@rule("LinearAttention")
def linear_attention(op: Site) -> None:
    rows = op.lane(*((index, 0) for index in op.present()))
    steps = functools.reduce(op.equal, (op.shape(i)[1] for i in op.present() if i != 3))
    op.across([steps])
    heads = op.attr("v_num_heads") or op.attr("kv_num_heads")
    state = [heads, op.shape(1)[2].size // op.attr("kv_num_heads"), op.shape(2)[2].size // heads]
    op.output([rows, steps, state[2] * (op.attr("v_num_heads") or op.attr("q_num_heads"))])
    op.output([rows, *state], 1)
    op.output([rows, steps, *state], 2)


@rule("LSTM GRU RNN")
@rule("DynamicQuantizeLSTM", domain="com.microsoft")
def recurrence(op: Site) -> None:
    quantized, first = bool(op.node.domain), op.attr("layout", 0)
    shape, weights = op.shape(0), op.weights(1)
    op.equal(shape[2], weights[1 if quantized else 2])
    hidden = op.attr("hidden_size") or op.weights(2)[2]
    states = [(index, 1 - first) for index in (5, 6) if op.has(index)]
    for index, _ in states:
        op.equal(op.shape(index)[2], hidden)
        op.equal(op.shape(index)[first], weights[0])
    steps, directions = shape[first], weights[0]
    members = [(0, 1 - first), *states, *([(4, 0)] if op.has(4) else [])]
    rows = rows_lane(op, dict(members), steps, {4: 0})
    op.across([steps])
    op.output([rows, steps, directions, hidden] if first else [steps, directions, rows, hidden])
    for index in (1, 2):
        op.output([rows, directions, hidden] if first else [directions, rows, hidden], index)
