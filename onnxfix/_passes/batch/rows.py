"""Turn a placement of the batch into edits."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping
from dataclasses import replace

import onnx_ir as ir

from onnxfix._families import VIEWS
from onnxfix._graphs import bodies, key
from onnxfix._passes.base import Context, Pass
from onnxfix._passes.batch import layouts, squeezed
from onnxfix._passes.batch.layouts import Layout
from onnxfix._passes.batch.placement import Option, Placement
from onnxfix._passes.batch.reach import carried
from onnxfix._passes.sizes import baked_reshape, baked_size, bare_squeeze, folded_constant
from onnxfix._results import Finding, listed
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.emit import NEW_NAMES
from onnxfix._rewrite.expr import (
    Expr,
    arange,
    call,
    ref,
    scalar,
    sizes,
)
from onnxfix._shapes.analysis import Origin, ShapeAnalysis
from onnxfix._shapes.lift import Lift, Row
from onnxfix._shapes.registry import operator_of
from onnxfix._sizes.algebra import Size, ceil_div, product


def plan(context: Context) -> Rewrite:
    """Batch a model that the analysis shows at its traced batch.

    If that is above 1, the model is applied to groups of that many rows, the last group being
    filled up with repeats.
    """
    request = context.goal.request
    batch = request.bind().batch
    assert batch is not None
    outputs = context.goal.batch_outputs
    rewrite = Batcher(context.analysis, Size.of(batch), request.batch_axes, outputs).run()
    if batch.traced > 1:
        message = f"the samples run in groups of {batch.traced}, the last one filled up with copies"
        rewrite.findings.append(Finding("grouped-rows", None, "note", message))
    return rewrite


class Batcher:
    """Edits every node that the rows reach, but for those that are to run in a Loop."""

    def __init__(
        self,
        analysis: ShapeAnalysis,
        batch: Size,
        inputs: Mapping[str, int],
        outputs: Mapping[str, int],
        looped: Collection[ir.Node] = (),
    ) -> None:
        graph = analysis.model.graph
        self.analysis, self.rows, self.rewrite = analysis, batch, Rewrite()
        self.batch = ceil_div(batch, batch.traced)
        self.inputs = {v: inputs[v.name or ""] for v in graph.inputs if v.name in inputs}
        self.outputs = {v: outputs[v.name or ""] for v in graph.outputs if v.name in outputs}
        self.placement = Placement(analysis, {v: Layout(a) for v, a in self.inputs.items()}, looped)
        self.looped = looped
        self.placement.solve({value: Layout(axis) for value, axis in self.outputs.items()})
        self.grouped = batch.traced > 1

    def run(self) -> Rewrite:
        for node in (node for node in self.analysis.nodes if node not in self.looped):
            if node in self.placement.chosen:
                self._node(node, self.placement.chosen[node])
            elif node.op_type in ("Shape", "Size") and node.inputs[0] in self.placement.batched:
                self._shape(node)
        for position, value in enumerate(self.analysis.model.graph.outputs):
            expr = self._output(value)
            if expr != ref(value):
                self.rewrite.outputs["", "", position] = expr
        longer = (v for v, layout in self.placement.wanted.items() if layout == layouts.LIFTED)
        squeezed.add_first_axis(self.rewrite, {v: self.placement.row(v) for v in longer}, self.rows)
        # The nodes that an earlier pass added are no faults of the model.
        own = [f for f in self.rewrite.findings if not (f.node or "").startswith(NEW_NAMES)]
        return replace(self.rewrite, findings=own)

    def _shown(self, value: ir.Value | None, layout: Layout) -> Row:
        return layouts.batched_shape(self.placement.row(value), layout, self.batch)

    def in_layout(self, value: ir.Value | None, layout: Layout) -> Expr:
        assert value is not None
        expr: Expr = ref(value)
        if self.grouped and value in self.inputs:
            filled = call("Mod", arange(self.batch * self.rows.traced), scalar(self.rows))
            expr = call("Gather", expr, filled, axis=self.inputs[value])
        source = self.placement.layouts.get(value)
        return layouts.convert(expr, self.placement.row(value), source, layout, self.batch)

    def _output(self, value: ir.Value) -> Expr:
        if value not in self.placement.wanted:
            if value in self.placement.batched:  # a Loop has joined its rows
                return ref(value)
            axis = self.outputs.get(value, self.placement.restored_axis(value))
            if axis is not None and not self.grouped:
                return self.in_layout(value, Layout(axis))
            row, is_input = self.analysis.sizes(value), value.is_graph_input()
            shared = self.grouped or is_input or self.analysis.tensors[value].origin is Origin.DATA
            if shared or not row or len(row) < 2 or row[0] != 1:
                return ref(value)
            return self.in_layout(value, Layout(0))
        if value in self.inputs:
            return ref(value)
        self._report_reordering(value)
        expr = self.in_layout(value, self.placement.wanted[value])
        return (
            call("Gather", expr, arange(self.rows), axis=self.outputs[value])
            if self.grouped
            else expr
        )

    def _report_reordering(self, value: ir.Value) -> None:
        """Say so if an output's rows are moved, to an axis of their own or along a longer one."""
        row, node = self.placement.row(value), value.producer()
        have, want = self.placement.layouts[value], self.placement.wanted[value]
        is_moved = layouts.prefix(row, have) != layouts.prefix(row, want)
        if node and is_moved and want != layouts.LIFTED:
            before, after = (listed(self._shown(value, layout)) for layout in (have, want))
            how = "on an axis of their own" if row[want.axis] == 1 else "one after the other"
            message = f"{value.name!r} gets its samples {how}"
            self.rewrite.found("batch-moved", node, message, before, after)

    def _shape(self, node: ir.Node) -> None:
        """What follows was written for one row, so it must go on seeing the shape of one."""
        result = node.outputs[0]
        if (result.uses() or not result.is_graph_output()) and not self._skips_the_batch(node):
            row = self.placement.row(node.inputs[0])
            start, end = node.attributes.get_int("start", 0), node.attributes.get_int("end")
            expr = sizes(row[start:end]) if node.op_type == "Shape" else scalar(product(row))
            self.rewrite.edit(node).results[0] = call("Identity", expr)

    def _skips_the_batch(self, node: ir.Node) -> bool:
        """Whether only other axes are read from the Shape of an input, so that it can stay."""
        value, result = node.inputs[0], node.outputs[0]
        if value not in self.inputs or node.attributes or result.is_graph_output():
            return False
        assert value is not None
        rank, uses = len(self.placement.row(value)), result.uses()
        if any((user.op_type, index) != ("Gather", 0) for user, index in uses) or not rank:
            return False
        picks = [self.analysis.operand(user, 1).value for user, _ in uses]
        return all(at is not None and (at % rank != self.inputs[value]).all() for at in picks)

    def _node(self, node: ir.Node, option: Option) -> None:
        operands = {i: self.in_layout(node.inputs[i], x) for i, x in option.inputs.items()}
        for index, expr in operands.items():
            value = node.inputs[index]
            if expr == ref(value):
                continue
            self.rewrite.edit(node).operands[index] = expr
            after = listed(self._shown(value, option.inputs[index]))
            if value not in self.placement.batched:
                before = listed(self.placement.row(value))
                self.rewrite.findings.append(folded_constant.repeated_for_rows(node, before, after))
            elif not option.lifted and not self.grouped:
                before = listed(self._shown(value, self.placement.layouts[value]))
                message = f"{node.op_type} needs the batch on another axis"
                self.rewrite.found("batch-moved", node, message, before, after)
        if bodies(node):
            self._body_outputs(node)
        elif option.lifted:
            edit = self.rewrite.edit(node)
            lift = operator_of(node).lift
            assert lift is not None
            lift(Lift(self.analysis, node, edit, self.batch, operands))
            self.rewrite.found("batch-moved", node, f"{node.op_type} was written for a batch of 1")
        elif option.lane is not None:
            self._along_lane(node, option)
        elif node.op_type in VIEWS:
            self._view(node, option)
        else:
            shape = self._shown(node.outputs[0], option.outputs[0])
            baked_size.resize_random(self.rewrite, node, shape)

    def _along_lane(self, node: ir.Node, option: Option) -> None:
        assert option.lane is not None
        bare_squeeze.name_axes(self.rewrite, self.analysis, node)
        if option.lane.entry is None:
            return
        index, position = option.lane.entry
        operand = self.analysis.operands[node, index]
        wanted = list(operand.stored)
        wanted[position] = option.lane.dim.size * self.batch
        baked = self._is_baked(node, index, position)
        baked_size.resize(self.rewrite, self.analysis, operand, wanted, baked)

    def _is_baked(self, node: ir.Node, index: int, position: int) -> bool:
        """False where the graph derived that entry, which then only changes its source."""
        value = node.inputs[index] if index < len(node.inputs) else None
        source = value.producer() if value is not None else None
        if source is not None and source.op_type == "Concat":
            counts = (product(self.analysis.sizes(piece) or ()).traced for piece in source.inputs)
            ends = zip(source.inputs, itertools.accumulate(counts), strict=True)
            value = next((piece for piece, end in ends if position < end), value)
        return value is None or not _reads_shape(value)

    def _view(self, node: ir.Node, option: Option) -> None:
        source = self._shown(node.inputs[0], option.inputs[0])
        target = self._shown(node.outputs[0], option.outputs[0])
        baked = self._is_baked(node, 1, max(option.outputs[0].axis, 0))
        baked_reshape.retarget(self.rewrite, self.analysis, node, source, target, baked)

    def _body_outputs(self, node: ir.Node) -> None:
        batched = {v for g in carried(node) if self.placement.batched.intersection(g) for v in g}
        for name, body in bodies(node).items():
            for position, value in enumerate(body.outputs):
                if value in batched and (node.op_type != "Loop" or position > 0):
                    expr = self.in_layout(value, layouts.home(self.placement.row(value)))
                    if expr != ref(value):
                        self.rewrite.outputs[key(node), name, position] = expr


def _reads_shape(value: ir.Value, depth: int = 6) -> bool:
    node = value.producer()
    if node is None or not depth:
        return False
    return node.op_type == "Shape" or any(v and _reads_shape(v, depth - 1) for v in node.inputs)


PASS = Pass("batch", plan)
