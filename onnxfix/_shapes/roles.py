"""What a graph does with its inputs: their values, and their sizes."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfix._families import BROADCASTING, CARRIERS, MIXERS, RECURRENT, REDUCTIONS, REGROUPING
from onnxfix._graphs import downstream, real_inputs
from onnxfix._shapes import settings
from onnxfix._shapes.analysis import Across, How, Indexing, Origin, ShapeAnalysis
from onnxfix._shapes.facts import Lengths
from onnxfix._sizes.algebra import Kind, Size, Symbol, product
from onnxfix._sizes.dims import Dim

ORDERINGS = ("Less", "Greater", "LessOrEqual", "GreaterOrEqual")
LENGTHS = re.compile(r"(^|[_.])(len|lens|length|lengths)$", re.IGNORECASE)
PICKERS = ("GatherND", "GatherElements", "Compress")
REACH = 200  # nodes searched behind an operand


def behind(node: ir.Node, index: int) -> list[tuple[ir.Node, int]]:
    """The operands whose elements flow into this one, itself included."""
    pending = [(node, index)]
    visited: dict[tuple[ir.Node, int], ir.Node | None] = {}
    while pending and len(visited) < REACH:
        use = pending.pop()
        value = use[0].inputs[use[1]]
        if value is None or use in visited:
            continue
        visited[use] = producer = value.producer()
        if producer is not None and producer.op_type in MIXERS:
            pending += [(producer, i) for i in range(len(producer.inputs))]
        elif producer is not None and producer.op_type in (*CARRIERS, *PICKERS):
            pending.append((producer, 0))
    return list(visited)


def listed_axes(analysis: ShapeAnalysis, node: ir.Node, index: int) -> Iterator[Dim]:
    """The axes along which a NonZero found the positions that an operand holds."""
    for owner, position in behind(node, index):
        source = value.producer() if (value := owner.inputs[position]) else None
        if source is not None and source.op_type == "NonZero":
            yield from analysis.shape(source.inputs[0]) or ()


def axis_origin(analysis: ShapeAnalysis, value: ir.Value, axis: int) -> ir.Node | None:
    """The node at which an axis begins. None for an axis of an input."""
    while (node := value.producer()) is not None:
        index = node.outputs.index(value)
        lanes = (lane for lane in analysis.lanes.get(node, ()) if lane.outputs.get(index) == axis)
        sources = ((node.inputs[i], a) for lane in lanes for i, a in lane.inputs.items())
        data = [(v, a) for v, a in sources if v and analysis.tensors[v].origin is Origin.DATA]
        if not data:
            return node
        value, axis = data[0]
    return None


def holds_no_rows(analysis: ShapeAnalysis, value: ir.Value, axis: int) -> bool:
    """Return whether the axis is a node's own, and so cannot be the batch.

    That holds for the features of a Gemm, and for the 1 that `ReduceMean<keepdims=1>` leaves.
    """
    node = axis_origin(analysis, value, axis)
    return node is not None and node.op_type not in REGROUPING and bool(analysis.lanes.get(node))


def overlap_add_behind(node: ir.Node, index: int) -> ir.Node | None:
    """The node that made the operand by adding up overlapping frames, if one did."""
    values = (owner.inputs[position] for owner, position in behind(node, index))
    sources = (value.producer() for value in values if value is not None)
    return next((source for source in sources if source and _adds_frames(source)), None)


def _adds_frames(node: ir.Node) -> bool:
    adds = node.op_type.startswith("Scatter") and node.attributes.get_string("reduction") == "add"
    return adds or node.op_type in ("Col2Im", "ConvTranspose")


@dataclass(frozen=True)
class Role:
    """What the values of an input must be for the model to make sense of them."""

    below: tuple[Size, ...] = ()  # they are indices below each of these
    up_to: tuple[Size, ...] = ()  # they are lengths of at most each of these
    entries: tuple[Size, ...] = ()  # they set an operator up, and it takes these


def input_roles(analysis: ShapeAnalysis) -> dict[str, Role]:
    below: dict[str, list[Size]] = defaultdict(list)
    up_to: dict[str, list[Size]] = defaultdict(list)
    for indexing in analysis.indexings:
        use = _coordinate(analysis, indexing)
        if analysis.operand(*use).origin is not Origin.DATA:
            continue
        sources, bounds = behind(*use), [indexing.dim.size]
        if analysis.operand(indexing.node, 0).stored is None:
            bounds += _rows_between_offsets(analysis, sources, indexing.dim)
        for value in _inputs_among(sources):
            below[value.name or ""] += bounds
    for node, index, length in _length_operands(analysis):
        sources = behind(node, index)
        # A length that is subsampled on the way counts the frames of the input.
        divided = any(owner.op_type == "Div" for owner, _ in sources)
        for value in filter(_has_a_number_per_row, _inputs_among(sources)):
            up_to[value.name or ""].append((divided and _frames(analysis)) or length)
    for value in filter(_has_a_number_per_row, analysis.model.graph.inputs):
        name = value.name or ""
        if LENGTHS.search(name) and name not in up_to and (frames := _frames(analysis)):
            up_to[name].append(frames)
    bounded = {name: Role(tuple(below[name]), tuple(up_to[name])) for name in [*below, *up_to]}
    return {name: Role(entries=entries) for name, entries in settings.of_inputs(analysis)} | bounded


def _coordinate(analysis: ShapeAnalysis, indexing: Indexing) -> tuple[ir.Node, int]:
    """The operand with the positions along this axis: its own column, where columns are joined."""
    joined = indexing.node.inputs[indexing.index]
    concat = joined.producer() if joined else None
    rank = len(analysis.sizes(joined) or ())
    if indexing.component is not None and concat is not None and concat.op_type == "Concat":
        columns = all((analysis.sizes(piece) or (0,))[-1] == 1 for piece in concat.inputs)
        if columns and concat.attributes.get_int("axis") in (-1, rank - 1):
            return concat, indexing.component
    return indexing.node, indexing.index


def _rows_between_offsets(
    analysis: ShapeAnalysis, sources: list[tuple[ir.Node, int]], dim: Dim
) -> Iterator[Size]:
    """An index to which row offsets are added must stay within its row, or within a short one."""
    for node, index in (use for use in sources if use[0].op_type == "Add"):
        offsets = analysis.operand(node, index)
        row = dim.size.divide(product(analysis.sizes(node.inputs[index]) or ()))
        if offsets.value is not None and offsets.value.size:
            room = dim.traced - int(offsets.value.max())
            yield row if row is not None and row.traced == room else Size.of(min(room, 2))
        elif offsets.origin is not Origin.DATA and row is not None and row != 1:
            yield row


def _inputs_among(uses: list[tuple[ir.Node, int]]) -> list[ir.Value]:
    values = (node.inputs[index] for node, index in uses)
    return [value for value in values if value is not None and value.is_graph_input()]


def is_from_an_input(node: ir.Node, index: int) -> bool:
    """Return whether the elements of a graph input flow into this operand."""
    return bool(_inputs_among(behind(node, index)))


def _has_a_number_per_row(value: ir.Value) -> bool:
    whole = value.dtype is not None and value.dtype.is_integer()
    return whole and value.shape is not None and all(dim == 1 for dim in value.shape[1:])


def _length_operands(analysis: ShapeAnalysis) -> Iterator[tuple[ir.Node, int, Size]]:
    """The operands that hold lengths, as `lengths` in `arange(seq) < lengths`, with that size."""
    for node, fact in analysis.facts(Lengths).items():
        yield node, fact.index, fact.dim.size
    for node in analysis.nodes:
        if node.op_type not in ORDERINGS:
            continue
        for index in (0, 1):
            ramp = analysis.operand(node, 1 - index)
            if (
                ramp.origin is Origin.DATA
                or analysis.operand(node, index).origin is not Origin.DATA
            ):
                continue
            sizes = [size for size in analysis.sizes(node.inputs[1 - index]) or () if size != 1]
            counts = ramp.value is not None and bool((np.diff(ramp.value.ravel()) == 1).all())
            if len(sizes) == 1 and (counts or ramp.origin is Origin.SHAPES):
                yield node, index, sizes[0]


def _frames(analysis: ShapeAnalysis) -> Size | None:
    """The likeliest axis of time among the inputs: a free one, or else the longest."""
    shapes = [shape for shape in analysis.reading.inputs.values() if shape and len(shape) > 1]
    sizes = [dim.size for shape in shapes for dim in shape if dim.size != analysis.reading.batch]
    return max(sizes, key=lambda size: (size.number is None, size.traced), default=None)


def is_mask(value: ir.Value) -> bool:
    return value.dtype == ir.DataType.BOOL or "mask" in (value.name or "").lower()


def outputs_of_data(model: ir.Model, inputs: Collection[str] | None = None) -> list[ir.Value]:
    """The outputs that the values of these inputs, or of any, reach, and not only their shapes."""
    sources = (value for value in real_inputs(model) if inputs is None or value.name in inputs)
    reached = downstream(model, sources)
    return [value for value in model.graph.outputs if value in reached]


def mixing(analysis: ShapeAnalysis, symbol: Symbol) -> list[Across]:
    """Where different indices along an input axis meet."""
    return [
        across
        for across in analysis.across
        if across.how not in (How.CUT, How.CHANNELS)
        and symbol in analysis.solver.size(across.dim.size).atoms
    ]


def first_merging_reshape(analysis: ShapeAnalysis, symbol: Symbol) -> ir.Node | None:
    """A Reshape whose -1 takes an axis along with others, before a node works across them all.

    Traced at 1, the axis may as well have belonged to the number beside it: `[5, batch, seq]` gives
    the target `[5, -1]` both for `[5, batch*seq]` and for `[5*batch, seq]`.
    """
    size, own = analysis.solver.size, Size.of(symbol)
    crossing = {across.node for across in mixing(analysis, symbol) if size(across.dim.size) != own}
    if not crossing:
        return None
    read = {value for node in crossing for value in node.inputs}
    for (node, _), operand in analysis.operands.items():
        if node.op_type != "Reshape" or -1 not in operand.stored:
            continue
        old, new = (analysis.sizes(value) or () for value in (node.inputs[0], node.outputs[0]))
        at = operand.stored.index(Size.of(-1))
        rows = next((axis for axis, length in enumerate(old) if symbol in length.atoms), None)
        if rows is None or not new or symbol not in new[at].atoms or new[at] == own:
            continue
        # What lies between each number of the target and the axis that had the rows.
        gaps = (
            product(old[:rows]).divide(product(new[: k + 1]))
            if k < at
            else product(old[rows + 1 :]).divide(product(new[k:]))
            for k, entry in enumerate(operand.stored)
            if k != at and entry.number
        )
        is_beside = any(gap is None or gap == 1 for gap in gaps)
        if is_beside and not read.isdisjoint(downstream(analysis.model, node.outputs)):
            return node
    return None


def only_routes(analysis: ShapeAnalysis, symbol: Symbol) -> bool:
    """Whether indices along an axis meet only in lists of those that are chosen, and are put back.

    So it is with tokens that are sent to experts, unless an expert has a capacity.
    """

    def is_listed(value: ir.Value | None) -> bool:
        shape = analysis.sizes(value)
        return shape is None or any(size.has(Kind.DATA) for size in shape)

    def keeps_apart(across: Across) -> bool:
        ends = across.node.inputs[2:3] if across.node.op_type == "Slice" else ()
        return any(end and analysis.tensors[end].origin is not Origin.CONSTANT for end in ends)

    lists = (a for a in analysis.across if analysis.solver.size(a.dim.size).has(Kind.DATA))
    return (
        {across.node.op_type for across in mixing(analysis, symbol)} == {"NonZero"}
        and all(map(keeps_apart, lists))
        and not any(map(is_listed, analysis.model.graph.outputs))
    )


def first_constant_index(analysis: ShapeAnalysis, symbol: Symbol) -> ir.Node | None:
    """The first node that takes some indices along an axis by their number, as `x[0]` does."""
    size = Size.of(symbol)
    for across in analysis.across:
        node = across.node
        if across.how is not How.CUT or symbol not in analysis.solver.size(across.dim.size).atoms:
            continue
        if node.op_type in ("Slice", "Split"):  # cutting `[x, y]` into x and y keeps every row
            shapes = (analysis.sizes(value) or () for value in node.outputs)
            if not all(any(s.divide(size) for s in shape) for shape in shapes):
                return node
        elif node.op_type != "RoiAlign" and analysis.operand(node, 1).origin is Origin.CONSTANT:
            indices = analysis.used_shape(node, 1) or ()
            if not any(symbol in dim.size.atoms for dim in indices):
                return node
    return None


def first_size_use(analysis: ShapeAnalysis, symbol: Symbol) -> ir.Node | None:
    """The first node that computes with the size of an axis, as a mean does that divides by it."""
    tainted: set[ir.Value | None] = set()
    for node in analysis.nodes:
        if not node.outputs or (result := analysis.tensors[node.outputs[0]]).stored is not None:
            continue
        fed = tainted.intersection(node.inputs[:1] if node.op_type in CARRIERS else node.inputs)
        if result.origin is Origin.DATA:
            if fed and node.op_type in BROADCASTING:
                return node
        elif result.sizes is not None:
            computed = fed and node.op_type not in ("Gather", "Slice")
            if computed or any(symbol in size.atoms for size in result.sizes.flat):
                tainted.add(node.outputs[0])
        elif fed and result.value is None and node.op_type in (*REDUCTIONS, *CARRIERS):
            tainted.add(node.outputs[0])  # a known value is the size of a fixed axis
    return None


def state_axes(analysis: ShapeAnalysis) -> dict[ir.Value, int]:
    """Return the inputs that start a recurrence, each with the axis that is its batch.

    For `GRU(x, w, r, initial_h=Slice(h))` with `h[2, 1, 8]`, that is `{h: 1}`.
    """
    found = {}
    for cell in (node for node in analysis.nodes if node.op_type in RECURRENT):
        lanes = analysis.lanes[cell][:1]
        pending = [(cell.inputs[i], a) for lane in lanes for i, a in lane.inputs.items() if i > 4]
        for value, axis in pending:
            if value is None or len(pending) > REACH:
                continue
            if value in analysis.model.graph.inputs and not value.is_initializer():
                found[value] = axis
            elif (node := value.producer()) is not None and node.op_type in CARRIERS | MIXERS:
                pending += _same_axis_before(analysis, node, value.index() or 0, axis)
    return found


def _same_axis_before(
    analysis: ShapeAnalysis, node: ir.Node, output: int, axis: int
) -> list[tuple[ir.Value | None, int]]:
    """Return the operands that have this axis of an output, each with its position there."""
    if node.op_type in REGROUPING:
        old, new = (analysis.sizes(value) or () for value in (node.inputs[0], node.outputs[0]))
        alike = (a for a in range(len(old)) if product(old[a + 1 :]) == product(new[axis + 1 :]))
        return [(node.inputs[0], a) for a in alike if old[a] == new[axis]][-1:]
    lanes = (lane for lane in analysis.lanes[node] if lane.outputs.get(output) == axis)
    return [(node.inputs[index], a) for lane in lanes for index, a in lane.inputs.items()]


def last_states(analysis: ShapeAnalysis) -> set[ir.Value]:
    """Return the values that hold the last state of a recurrence, moved or joined but unchanged."""
    cells = (node for node in analysis.nodes if node.op_type in RECURRENT)
    states = {value for cell in cells for value in cell.outputs}
    if states:
        for node in analysis.nodes:
            if node.op_type in (*CARRIERS, "Concat") and states.intersection(node.inputs):
                states.update(node.outputs)
    return states
