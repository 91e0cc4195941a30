"""Move nodes into a Loop that runs them once for each row."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxfix._graphs import key, with_bodies
from onnxfix._rewrite.emit import Emitter
from onnxfix._rewrite.expr import Expr, call, const, ref, scalar, sizes
from onnxfix._sizes.algebra import Size


@dataclass(frozen=True)
class Rows:
    """Where a value's rows are read. With `copies`, the axis stays and has that many of one."""

    source: Expr
    axis: int = 0
    copies: int | None = None


@dataclass(frozen=True)
class Part:
    """The nodes of one Loop by their keys, and the values with rows that they read, by name."""

    name: str
    nodes: Sequence[str]
    reads: Mapping[str, Rows]


@dataclass(frozen=True)
class Ragged:
    """The axis of an output whose length depends on the data, and the output that has its rows."""

    axis: int
    index: str


def loop_over(
    parts: Iterable[Part],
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
        indices |= _Loop(emitter, part, [nodes[name] for name in part.nodes]).close(batch, ragged)
    for name, output in ragged.items():
        index = indices[name]
        index.name = output.index
        index.dtype, index.shape = ir.DataType.INT64, ir.Shape([None])
        graph.outputs.append(index)


class _Loop:
    def __init__(self, emitter: Emitter, part: Part, nodes: list[ir.Node]) -> None:
        self.emitter, self.name, self.nodes = emitter, part.name, nodes
        self.inside = {inner for node in nodes for inner in with_bodies(node)}
        self.row = ir.val(emitter.fresh("row"), ir.DataType.INT64, [])
        emitter.values[self.row.name] = self.row
        emitter.move_to(emitter.model.graph)
        sources = {name: emitter.emit(rows.source) for name, rows in part.reads.items()}
        emitter.model.graph.remove(nodes)
        going = ir.val(emitter.fresh("go"), ir.DataType.BOOL, [])
        self.body = ir.Graph([self.row, going], [], nodes=nodes, name="one_row")
        emitter.move_to(self.body)
        for name, rows in part.reads.items():
            uses = [use for use in emitter.values[name].uses() if use.node in self.inside]
            at: Expr = ref(self.row)
            at = at if rows.copies is None else call("Expand", at, sizes([rows.copies]))
            picks = emitter.node("Gather", [sources[name], emitter.emit(at)], {"axis": rows.axis})
            self.inside.add(picks)
            for use in uses:
                use.node.replace_input_with(use.idx, picks.outputs[0])
        self.body.outputs.append(self._copy(emitter.emit(const(True)), going))

    def close(self, batch: Size, ragged: Mapping[str, Ragged]) -> dict[str, ir.Value]:
        """Add the Loop to the model, and return the row of each entry of the ragged outputs."""
        emitter = self.emitter
        results = [v for node in self.nodes for v in node.outputs if self._leaves(v)]
        joined = [value for value in results if value.name in ragged]
        stacked = [value for value in results if value.name not in ragged]
        outer_uses = {v: [use for use in v.uses() if use.node not in self.inside] for v in results}
        for value in joined:
            axis = ragged[value.name or ""].axis
            count = call("Gather", call("Shape", ref(value)), sizes([axis]))
            self._collect(value, value.dtype)
            self._collect(emitter.emit(call("Expand", ref(self.row), count)), ir.DataType.INT64)
        self.body.outputs.extend([self._copy(value, value) for value in stacked])
        emitter.move_to(emitter.model.graph)
        lists = [
            emitter.node("SequenceEmpty", [], {"dtype": int(value.dtype or 0)}).outputs[0]
            for value in self.body.inputs[2:]
        ]
        start = [emitter.emit(scalar(batch)), emitter.emit(const(True)), *lists]
        count_out = len(self.body.outputs) - 1
        loop = emitter.node("Loop", start, {"body": self.body}, name=self.name, outputs=count_out)
        outputs, indices, successors = iter(loop.outputs), {}, {}
        for value in joined:
            successors[value] = self._join(next(outputs), ragged[value.name or ""].axis)
            indices[value.name or ""] = self._join(next(outputs), 0)
        for old, new in (successors | dict(zip(stacked, outputs, strict=True))).items():
            for use in outer_uses[old]:
                use.node.replace_input_with(use.idx, new)
            emitter.take_over(old, new)
        return indices

    def _leaves(self, value: ir.Value) -> bool:
        return value.is_graph_output() or not self.inside.issuperset(value.consumers())

    def _copy(self, value: ir.Value, like: ir.Value) -> ir.Value:
        copy = self.emitter.node("Identity", [value]).outputs[0]
        copy.type = like.type
        return copy

    def _collect(self, value: ir.Value, dtype: ir.DataType | None) -> None:
        assert dtype is not None
        kind = ir.SequenceType(ir.TensorType(dtype))
        self.body.inputs.append(ir.Value(name=self.emitter.fresh("list"), type=kind))
        longer = self.emitter.node("SequenceInsert", [self.body.inputs[-1], value]).outputs[0]
        longer.type = kind
        self.body.outputs.append(longer)

    def _join(self, pieces: ir.Value, axis: int) -> ir.Value:
        return self.emitter.node("ConcatFromSequence", [pieces], {"axis": axis}).outputs[0]
