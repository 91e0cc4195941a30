"""Turn a placement of the batch into edits."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

import onnx_ir as ir

from onnxfix._analysis.sizes import Size, ceil_div, product
from onnxfix._analysis.trace import Origin, Trace
from onnxfix._findings import key, listed
from onnxfix._plan import targets
from onnxfix._plan.alignment import name_axes
from onnxfix._plan.batch import layouts, lifts
from onnxfix._plan.batch.layouts import Layout, Row
from onnxfix._plan.batch.placement import VIEWS, Option, Placement
from onnxfix._plan.batch.reach import bodies, carried
from onnxfix._plan.expr import Expr, Repair, arange, call, ref, scalar, sizes


def plan(
    trace: Trace, batch: Size, inputs: Mapping[str, int], outputs: Mapping[str, int] | None = None
) -> Repair:
    """Batch a model that `trace` shows at a fixed batch. The mappings give each value's batch axis.

    At a traced batch above 1 the outputs' axes are needed, and the model is applied to groups of
    that many rows, the last group being filled up with repeats.
    """
    return _Batcher(trace, batch, inputs, outputs or {}).run()


class _Batcher:
    def __init__(
        self, trace: Trace, batch: Size, inputs: Mapping[str, int], outputs: Mapping[str, int]
    ) -> None:
        graph = trace.model.graph
        self.trace, self.rows, self.repair = trace, batch, Repair("batch")
        self.batch = ceil_div(batch, batch.traced)
        self.inputs = {v: inputs[v.name or ""] for v in graph.inputs if v.name in inputs}
        self.outputs = {v: outputs[v.name or ""] for v in graph.outputs if v.name in outputs}
        self.placement = Placement(trace, {v: Layout(a) for v, a in self.inputs.items()})
        self.placement.solve({value: Layout(axis) for value, axis in self.outputs.items()})
        self.grouped = batch.traced > 1

    def run(self) -> Repair:
        for node in self.trace.nodes:
            if node in self.placement.chosen:
                self._node(node, self.placement.chosen[node])
            elif node.op_type in ("Shape", "Size") and node.inputs[0] in self.placement.batched:
                self._shape(node)
        for position, value in enumerate(self.trace.model.graph.outputs):
            expr = self._output(value)
            if expr != ref(value):
                self.repair.outputs["", "", position] = expr
        return self.repair

    def _shown(self, value: ir.Value | None, layout: Layout) -> Row:
        return layouts.batched_shape(self.placement.row(value), layout, self.batch)

    def _in_layout(self, value: ir.Value | None, layout: Layout) -> Expr:
        assert value is not None
        expr: Expr = ref(value)
        if self.grouped and value in self.inputs:
            filled = call("Mod", arange(self.batch * self.rows.traced), scalar(self.rows))
            expr = call("Gather", expr, filled, axis=self.inputs[value])
        source = self.placement.layouts.get(value)
        return layouts.convert(expr, self.placement.row(value), source, layout, self.batch)

    def _output(self, value: ir.Value) -> Expr:
        if value not in self.placement.wanted:
            row, is_input = self.trace.sizes(value), value.is_graph_input()
            shared = self.grouped or is_input or self.trace.tensors[value].origin is Origin.DATA
            if shared or not row or len(row) < 2 or row[0] != 1:
                return ref(value)
            return self._in_layout(value, Layout(0))
        if value in self.inputs:
            return ref(value)
        expr = self._in_layout(value, self.placement.wanted[value])
        return (
            call("Gather", expr, arange(self.rows), axis=self.outputs[value])
            if self.grouped
            else expr
        )

    def _shape(self, node: ir.Node) -> None:
        """What follows was written for one row, so it must go on seeing the shape of one."""
        result = node.outputs[0]
        if result.uses() or not result.is_graph_output():
            row = self.placement.row(node.inputs[0])
            start, end = node.attributes.get_int("start", 0), node.attributes.get_int("end")
            expr = sizes(row[start:end]) if node.op_type == "Shape" else scalar(product(row))
            self.repair.edit(node).results[0] = call("Identity", expr)

    def _node(self, node: ir.Node, option: Option) -> None:
        operands = {i: self._in_layout(node.inputs[i], x) for i, x in option.inputs.items()}
        for index, expr in operands.items():
            value = node.inputs[index]
            if expr == ref(value):
                continue
            self.repair.edit(node).operands[index] = expr
            after = listed(self._shown(value, option.inputs[index]))
            if value not in self.placement.batched:
                message = "an operand must be repeated for each row"
                self.repair.found(
                    "folded-constant", node, message, listed(self.placement.row(value)), after
                )
            elif not option.lifted and not self.grouped:
                before = listed(self._shown(value, self.placement.layouts[value]))
                message = f"{node.op_type} needs the batch on another axis"
                self.repair.found("batch-moved", node, message, before, after)
        if bodies(node):
            self._body_outputs(node)
        elif option.lifted:
            edit = self.repair.edit(node)
            lifts.apply(lifts.Lift(self.trace, node, edit, self.batch, operands))
            self.repair.found("batch-moved", node, f"{node.op_type} was written for a single row")
        elif option.lane is not None:
            self._along_lane(node, option)
        elif node.op_type in VIEWS:
            self._view(node, option)
        else:
            shape = self._shown(node.outputs[0], option.outputs[0])
            targets.random_like(self.repair, node, shape)
            self.repair.found("baked-size", node, "the shape is baked", after=listed(shape))

    def _along_lane(self, node: ir.Node, option: Option) -> None:
        assert option.lane is not None
        if node in self.trace.noted("bare-squeeze"):
            name_axes(self.repair, node, self.trace.noted("bare-squeeze")[node])
        if option.lane.entry is None:
            return
        index, position = option.lane.entry
        operand = self.trace.operands[node, index]
        wanted = list(operand.held)
        wanted[position] = option.lane.dim.size * self.batch
        baked = self._is_baked(node, index, position)
        targets.rewrite(self.repair, self.trace, operand, wanted, baked)

    def _is_baked(self, node: ir.Node, index: int, position: int) -> bool:
        """False where the graph derived that entry, which then only changes its source."""
        value = node.inputs[index] if index < len(node.inputs) else None
        source = value.producer() if value is not None else None
        if source is not None and source.op_type == "Concat":
            counts = (product(self.trace.sizes(piece) or ()).traced for piece in source.inputs)
            ends = zip(source.inputs, itertools.accumulate(counts), strict=True)
            value = next((piece for piece, end in ends if position < end), value)
        return value is None or not _reads_shape(value)

    def _view(self, node: ir.Node, option: Option) -> None:
        source = self._shown(node.inputs[0], option.inputs[0])
        target = self._shown(node.outputs[0], option.outputs[0])
        if (operand := self.trace.operands.get((node, 1))) is not None:
            if not targets.spells(operand.held, target, source):
                baked = self._is_baked(node, 1, max(option.outputs[0].axis, 0))
                targets.rewrite(self.repair, self.trace, operand, target, baked)
            return
        axis = node.attributes.get_int("axis", 1)
        flattened = (product(source[:axis]), product(source[axis:]))
        if node.op_type != "Flatten" or flattened != target:
            edit = self.repair.edit(node)
            edit.op_type, edit.attributes = "Reshape", dict.fromkeys(node.attributes)
            edit.operands[1] = sizes(target)
            message = f"{node.op_type} was written for a single row"
            self.repair.found("baked-reshape", node, message, after=listed(target))

    def _body_outputs(self, node: ir.Node) -> None:
        batched = {v for g in carried(node) if self.placement.batched.intersection(g) for v in g}
        for name, body in bodies(node).items():
            for position, value in enumerate(body.outputs):
                if value in batched and (node.op_type != "Loop" or position > 0):
                    expr = self._in_layout(value, layouts.home(self.placement.row(value)))
                    if expr != ref(value):
                        self.repair.outputs[key(node), name, position] = expr


def _reads_shape(value: ir.Value, depth: int = 6) -> bool:
    node = value.producer()
    if node is None or not depth:
        return False
    return node.op_type == "Shape" or any(v and _reads_shape(v, depth - 1) for v in node.inputs)
