"""Move nodes into a Loop that runs them once for each row."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxfix._graphs import key, with_bodies
from onnxfix._rewrite.emit import Emitter
from onnxfix._rewrite.expr import Expr, arange, call, const, ref, scalar, sizes
from onnxfix._sizes.algebra import Size, ceil_div, minimum

# The runtime copies a sequence to add an item, so joining n rows in one Loop takes n*n steps.
# Ragged rows are therefore joined in blocks, and a second Loop runs over the blocks.
BLOCK = 256
SEQUENCE_OPSET = 13  # the first in which a Loop carries a sequence


@dataclass(frozen=True)
class RowAxis:
    """Where a value's rows are read. With `copies`, the axis stays and has that many of one."""

    source: Expr
    axis: int = 0
    copies: int | None = None


@dataclass(frozen=True)
class LoopedNodes:
    """The nodes of one Loop by their keys, and the values with rows that they read, by name."""

    name: str
    nodes: Sequence[str]
    reads: Mapping[str, RowAxis]


@dataclass(frozen=True)
class Ragged:
    """The axis of an output whose length depends on the data, and the output that has its rows."""

    axis: int
    index: str


@dataclass(frozen=True)
class Joined:
    """A value whose versions from all steps of a Loop are concatenated along `axis`."""

    value: ir.Value
    dtype: ir.DataType
    axis: int


def loop_over(
    parts: Iterable[LoopedNodes],
    batch: Size,
    ragged: Mapping[str, Ragged],
    types: Mapping[str, ir.DataType],
    emitter: Emitter,
) -> None:
    """A value that leaves a part keeps its name, and has the rows along a new first axis.

    An output in `ragged` has them joined along that axis, and a further output gives the row of
    each entry.
    """
    graph, indices = emitter.model.graph, dict[str, ir.Value]()
    nodes = {key(node): node for node in graph}
    for name, dtype in types.items():
        emitter.values[name].type = ir.TensorType(dtype)
    for part in parts:
        indices |= _Loop(emitter, part, [nodes[name] for name in part.nodes], ragged).close(batch)
    for name, output in ragged.items():
        index = indices[name]
        index.name = output.index
        index.dtype, index.shape = ir.DataType.INT64, ir.Shape([None])
        graph.outputs.append(index)


class _Body:
    """The body of a Loop, which hands on some values as sequences, and stacks others."""

    def __init__(self, emitter: Emitter, name: str, nodes: Sequence[ir.Node] = ()) -> None:
        self.emitter = emitter
        self.counter = ir.val(emitter.fresh("counter"), ir.DataType.INT64, [])
        emitter.values[self.counter.name] = self.counter
        going = ir.val(emitter.fresh("go"), ir.DataType.BOOL, [])
        self.graph = ir.Graph([self.counter, going], [], nodes=nodes, name=name)
        emitter.move_to(self.graph)
        self.graph.outputs.append(self._copy(emitter.emit(const(True)), going))

    def close(
        self,
        outer: ir.Graph,
        trips: Expr,
        joined: Sequence[Joined],
        stacked: Sequence[ir.Value],
        name: str | None = None,
    ) -> tuple[list[Joined], list[ir.Value]]:
        """Add the Loop to `outer`, and return the joined and the stacked results there."""
        emitter = self.emitter
        for piece in joined:
            emitter.opset = max(emitter.opset, SEQUENCE_OPSET)
            kind = ir.SequenceType(ir.TensorType(piece.dtype))
            self.graph.inputs.append(ir.Value(name=emitter.fresh("list"), type=kind))
            longer = emitter.node("SequenceInsert", [self.graph.inputs[-1], piece.value]).outputs[0]
            longer.type = kind
            self.graph.outputs.append(longer)
        self.graph.outputs.extend([self._copy(value, value) for value in stacked])
        emitter.move_to(outer)
        empty = (call("SequenceEmpty", dtype=int(piece.dtype)) for piece in joined)
        start = [emitter.emit(expr) for expr in (trips, const(True), *empty)]
        count = len(joined) + len(stacked)
        results = emitter.node(
            "Loop", start, {"body": self.graph}, name=name, outputs=count
        ).outputs
        wholes = []
        for piece, pieces in zip(joined, results, strict=False):
            whole = emitter.node("ConcatFromSequence", [pieces], {"axis": piece.axis}).outputs[0]
            wholes.append(replace(piece, value=whole))
        return wholes, list(results[len(joined) :])

    def _copy(self, value: ir.Value, like: ir.Value) -> ir.Value:
        copy = self.emitter.node("Identity", [value]).outputs[0]
        copy.type = like.type
        return copy


class _Loop:
    def __init__(
        self,
        emitter: Emitter,
        part: LoopedNodes,
        nodes: list[ir.Node],
        ragged: Mapping[str, Ragged],
    ) -> None:
        self.emitter, self.name, graph = emitter, part.name, emitter.model.graph
        self.inside = {inner for node in nodes for inner in with_bodies(node)}
        results = [v for node in nodes for v in node.outputs if self._leaves(v)]
        self.axes = {v: ragged[v.name or ""].axis for v in results if v.name in ragged}
        self.stacked = [value for value in results if value not in self.axes]
        emitter.move_to(graph)
        sources = {name: emitter.emit(rows.source) for name, rows in part.reads.items()}
        graph.remove(nodes)
        self.blocks = _Body(emitter, "one_block") if self.axes else None
        self.rows = _Body(emitter, "one_row", nodes)
        self.row: Expr = ref(self.rows.counter)
        if self.blocks:
            self.row = call("Add", self.row, _first_row(self.blocks))
        emitter.move_to(self.rows.graph, nodes[0])
        for name, rows in part.reads.items():
            uses = [use for use in emitter.values[name].uses() if use.node in self.inside]
            at = self.row if rows.copies is None else call("Expand", self.row, sizes([rows.copies]))
            picks = emitter.node("Gather", [sources[name], emitter.emit(at)], {"axis": rows.axis})
            self.inside.add(picks)
            for use in uses:
                use.node.replace_input_with(use.idx, picks.outputs[0])

    def close(self, batch: Size) -> dict[str, ir.Value]:
        """Add the Loop to the model, and return the row of each entry of the ragged outputs."""
        emitter, olds = self.emitter, [*self.axes, *self.stacked]
        outer_uses = {v: [use for use in v.uses() if use.node not in self.inside] for v in olds}
        emitter.move_to(self.rows.graph)
        pieces = [piece for value in self.axes for piece in self._with_rows(value)]
        if self.blocks is None:
            graph = emitter.model.graph
            joined, stacked = self.rows.close(graph, scalar(batch), [], self.stacked, self.name)
        else:
            joined, stacked = self._in_blocks(self.blocks, batch, pieces)
        entries, rows = ([piece.value for piece in joined[k::2]] for k in range(2))
        indices = {old.name or "": index for old, index in zip(self.axes, rows, strict=True)}
        for old, new in zip(olds, [*entries, *stacked], strict=True):
            for use in outer_uses[old]:
                use.node.replace_input_with(use.idx, new)
            emitter.take_over(old, new)
        return indices

    def _with_rows(self, value: ir.Value) -> tuple[Joined, Joined]:
        """Return one row's ragged value, and the row's number once for each of its entries."""
        assert value.dtype is not None
        count = call("Gather", call("Shape", ref(value)), sizes([self.axes[value]]))
        numbers = self.emitter.emit(call("Expand", self.row, count))
        return Joined(value, value.dtype, self.axes[value]), Joined(numbers, ir.DataType.INT64, 0)

    def _in_blocks(
        self, blocks: _Body, batch: Size, pieces: list[Joined]
    ) -> tuple[list[Joined], list[ir.Value]]:
        emitter, full = self.emitter, scalar(BLOCK)
        count = call("Min", call("Sub", scalar(batch), _first_row(blocks)), full)
        joined, stacked = self.rows.close(blocks.graph, count, pieces, self.stacked)
        # A Loop stacks only equal shapes, so a short last block is filled with repeats.
        repeats = call("Mod", arange(minimum(batch, BLOCK)), count)
        filled = [emitter.node("Gather", [v, emitter.emit(repeats)]).outputs[0] for v in stacked]
        trips = scalar(ceil_div(batch, BLOCK))
        joined, stacked = blocks.close(emitter.model.graph, trips, joined, filled, self.name)
        rows = arange(batch, rank=2)
        places = call("Concat", call("Div", rows, full), call("Mod", rows, full), axis=1)
        return joined, [
            emitter.node("GatherND", [value, emitter.emit(places)]).outputs[0] for value in stacked
        ]

    def _leaves(self, value: ir.Value) -> bool:
        return value.is_graph_output() or not self.inside.issuperset(value.consumers())


def _first_row(blocks: _Body) -> Expr:
    return call("Mul", ref(blocks.counter), scalar(BLOCK))
