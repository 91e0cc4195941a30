"""Choose how each node handles the batch, so that it has to be moved as rarely as possible.

One sweep forward lists each node's options, one backward prices them by what they cost their
consumers, and one forward picks. Every pick is correct; only speed depends on the prices.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxfix._families import RANDOM, REGROUPING, UNARY
from onnxfix._findings import RefusalError, refused
from onnxfix._graphs import bodies
from onnxfix._passes.batch import layouts
from onnxfix._passes.batch.layouts import LIFTED, ONE, Layout
from onnxfix._passes.batch.location import On, locate
from onnxfix._passes.batch.obstacles import (
    batched_inputs,
    batched_outputs,
    can_lift,
    is_reached,
    is_view,
    obstacle,
    usable_lanes,
    why_ragged,
)
from onnxfix._passes.batch.reach import carried, reach
from onnxfix._shapes.analysis import Lane, ShapeAnalysis
from onnxfix._shapes.lift import Row
from onnxfix._shapes.registry import operator_of
from onnxfix._shapes.roles import axis_origin, holds_no_rows
from onnxfix._sizes.algebra import Size, product

LIFT_COST, REPEAT_COST, MERGE_COST = 4.0, 3.0, 0.01
MAX_OPTIONS, MAX_REGRET = 12, 40.0


@dataclass(frozen=True)
class Option:
    """One way for a node to handle the batch: along a lane, as a view, or on a new axis."""

    inputs: Mapping[int, Layout]
    outputs: Mapping[int, Layout]
    cost: float = 0.0
    lane: Lane | None = None
    lifted: bool = False


class Placement:
    """The option taken at each node that the batch reaches, and the layout of each value."""

    def __init__(
        self,
        analysis: ShapeAnalysis,
        inputs: Mapping[ir.Value, Layout],
        looped: Collection[ir.Node] = (),
    ) -> None:
        """The nodes in `looped` get no option: a Loop stacks their results along a new axis."""
        self.analysis = analysis
        stacked = {value: LIFTED for node in looped for value in node.outputs}
        self.batched = reach(analysis, [*inputs, *stacked])
        self.layouts: dict[ir.Value, Layout] = {**inputs, **stacked}
        self.chosen: dict[ir.Node, Option] = {}
        self.wanted: dict[ir.Value, Layout] = {}  # by the outputs of the model
        self._rows: dict[ir.Value, Row] = {}
        axes = {value.name or "": layout.axis for value, layout in inputs.items()}
        self._locations = locate(analysis, axes)
        self._squeezed = {x.axis for v, x in inputs.items() if _is_squeezed(v, analysis, x.axis)}
        self._nodes = [n for n in analysis.nodes if is_reached(n, self.batched) and n not in looped]
        for node in self._nodes:
            if why := obstacle(analysis, node, self.batched):
                raise no_batch_rule(node, why)
        self._ragged = {value for value in stacked if why_ragged(analysis, value)}

    def row(self, value: ir.Value | None) -> Row:
        assert value is not None
        if value not in self._rows:
            shape, why = self.analysis.sizes(value), why_ragged(self.analysis, value)
            if why and (shape is None or value in self.batched):
                raise no_batch_rule(value.producer() or next(iter(value.consumers()), None), why)
            self._rows[value] = shape or ()
        return self._rows[value]

    def restored_axis(self, value: ir.Value) -> int | None:
        """Where an output gets back the axis that a Squeeze took from an input, as the batch."""
        node = value.producer()
        if node is None or node.op_type != "Unsqueeze":
            return None
        return min(self._squeezed & _axes_without_lane(self.analysis, node), default=None)

    def solve(self, outputs: Mapping[ir.Value, Layout]) -> None:
        for node in self._nodes:
            self._fix_body_inputs(node)
        reachable = defaultdict(dict, {v: {layout: None} for v, layout in self.layouts.items()})
        options = {}
        for node in self._nodes:
            options[node] = self._options(node, reachable)
            for option in options[node]:
                for index, layout in option.outputs.items():
                    reachable[node.outputs[index]][layout] = None
        regret: dict[tuple[ir.Value, Layout], float] = defaultdict(float)
        for value in self.analysis.model.graph.outputs:
            if value in self.batched and value not in self._ragged:
                row = self.row(value)
                self.wanted[value] = outputs.get(value) or self._for_output(value, reachable[value])
                for layout in reachable[value]:
                    regret[value, layout] += layouts.cost(row, layout, self.wanted[value])
        totals = {}
        for node in reversed(self._nodes):
            totals[node] = [
                option.cost + sum(regret[node.outputs[i], x] for i, x in option.outputs.items())
                for option in options[node]
            ]
            for index, value in self._batched_inputs(node).items():
                best = {
                    layout: min(
                        total + layouts.cost(self.row(value), layout, option.inputs[index])
                        for option, total in zip(options[node], totals[node], strict=True)
                    )
                    for layout in reachable[value]
                }
                for layout, price in best.items():
                    regret[value, layout] += min(price - min(best.values()), MAX_REGRET)
        for node in self._nodes:
            prices = [
                t + self._moves(node, o) for o, t in zip(options[node], totals[node], strict=True)
            ]
            self.chosen[node] = option = options[node][prices.index(min(prices))]
            self.layouts.update({node.outputs[i]: x for i, x in option.outputs.items()})

    def _batched_inputs(self, node: ir.Node) -> dict[int, ir.Value]:
        return batched_inputs(node, self.batched)

    def _moves(self, node: ir.Node, option: Option) -> float:
        return sum(
            layouts.cost(self.row(value), self.layouts[value], option.inputs[index])
            for index, value in self._batched_inputs(node).items()
        )

    def _for_output(self, value: ir.Value, arrives: Collection[Layout]) -> Layout:
        row, axis = self.row(value), self.restored_axis(value)
        if (
            axis is None
            and isinstance(place := self._locations.get(value), On)
            and place.is_evident
        ):
            axis = place.axis
        if axis is not None and row[axis] == 1:
            return Layout(axis)
        if self._has_merged_rows(value):
            return Layout(0)
        outputs = (v for v in self.analysis.model.graph.outputs if v not in self._ragged)
        siblings = (self.row(v) for v in outputs if v in self.batched)
        flattened = Layout(last := len(row) - 1) not in arrives and (
            self._takes_any_count(value) or holds_no_rows(self.analysis, value, last)
        )
        return layouts.for_output(row, siblings, flattened)

    def _has_merged_rows(self, value: ir.Value) -> bool:
        """Whether a view made the first axis, and each axis of size 1 is another node's own."""
        row = self.row(value)
        view = axis_origin(self.analysis, value, 0) if row else None
        ones = (axis for axis, size in enumerate(row) if size == ONE)
        is_viewed = view is not None and view.op_type in REGROUPING
        return is_viewed and all(holds_no_rows(self.analysis, value, axis) for axis in ones)

    def _takes_any_count(self, value: ir.Value) -> bool:
        """Whether the value comes from a Reshape whose first axis is a -1."""
        while (node := value.producer()) is not None and node.op_type in UNARY and node.inputs[0]:
            value = node.inputs[0]
        target = (
            self.analysis.operands.get((node, 1)) if node and node.op_type == "Reshape" else None
        )
        return target is not None and target.stored[:1] == [-1]

    def _options(
        self, node: ir.Node, reachable: Mapping[ir.Value, Mapping[Layout, None]]
    ) -> list[Option]:
        if bodies(node):
            return [self._around_body(node)]
        inputs, outputs = self._batched_inputs(node), batched_outputs(node, self.batched)
        if node.op_type in RANDOM and not node.inputs:
            return [Option({}, {0: layouts.home(self.row(node.outputs[0]))})]
        lanes = usable_lanes(self.analysis, node, self.batched)
        arriving = [
            (index, blocks)
            for index, value in inputs.items()
            for blocks in dict.fromkeys(
                layouts.prefix(self.row(value), x) for x in reachable[value]
            )
        ]
        found = {
            (id(lane), layout.outer): self._along(node, lane, layout.outer)
            for index, blocks in arriving
            for layout in layouts.layouts_at(self.row(inputs[index]), blocks)
            for lane in lanes
            if lane.inputs[index] == layout.axis
        }
        options = list(found.values())
        if is_view(node, self.batched):
            options += self._views(node, list(reachable[inputs[0]]))
        elif not options or len(inputs) > 1:
            options += [self._along(node, x, ONE) for x in lanes if (id(x), ONE) not in found]
        options = sorted(options, key=lambda option: option.cost)[:MAX_OPTIONS]
        is_cheap = any(option.cost < REPEAT_COST for option in found.values())
        needs_lift = not (is_cheap if operator_of(node).lifts_beside_lanes else lanes)
        if needs_lift and can_lift(self.analysis, node, self.batched):
            lifted = dict.fromkeys(inputs, LIFTED), dict.fromkeys(outputs, LIFTED)
            options.append(Option(*lifted, LIFT_COST, lifted=True))
        return options

    def _along(self, node: ir.Node, lane: Lane, outer: Size) -> Option:
        price, inputs = 0.0 if lane.dim.size == 1 else MERGE_COST, {}
        for index, axis in lane.inputs.items():
            value = node.inputs[index]
            if value not in self.batched:
                if index in lane.broadcasts and lane.dim.size == 1 and self._batched_inputs(node):
                    continue
                price += REPEAT_COST + product(self.row(value)).traced / 4096
            inputs[index] = Layout(axis, outer)
        outputs = {i: Layout(lane.outputs[i], outer) for i in batched_outputs(node, self.batched)}
        return Option(inputs, outputs, price, lane)

    def _views(self, node: ir.Node, sources: list[Layout]) -> Iterator[Option]:
        before, after = self.row(node.inputs[0]), self.row(node.outputs[0])
        price = 0.0 if node.op_type == "Reshape" else 0.3
        outermost = layouts.layouts_at(before, ONE)[0]
        fallback = all(layouts.prefix(before, source) != ONE for source in sources)
        for source in [*sources, *([outermost] if fallback else [])]:
            for target in layouts.layouts_at(after, layouts.prefix(before, source)):
                merged = target != LIFTED and after[target.axis] != 1
                tie_break = MERGE_COST * (2 * merged + (target.outer != 1) + target.axis / 100)
                yield Option({0: source}, {0: target}, price + tie_break)

    def _fix_body_inputs(self, node: ir.Node) -> None:
        for body in bodies(node).values():
            batched = (value for value in body.inputs if value in self.batched)
            self.layouts.update({value: layouts.home(self.row(value)) for value in batched})

    def _around_body(self, node: ir.Node) -> Option:
        """Values cross the border of a body in their home layout."""
        body = next(iter(bodies(node).values()))
        inputs, outputs = {}, {}
        for group in (group for group in carried(node) if self.batched.intersection(group)):
            inner = group[-1] if node.op_type == "If" else group[group[0] in node.inputs]
            for value in group:
                for index in (i for i, v in enumerate(node.outputs) if v is value):
                    outputs[index] = self._stacked(node, inner, value, "scan_output_axes", index)
        for index, (value, inner) in enumerate(zip(node.inputs, body.inputs, strict=False)):
            if inner in self.batched:
                inputs[index] = self._stacked(node, inner, value, "scan_input_axes", index)
        return Option(inputs, outputs)

    def _stacked(
        self, node: ir.Node, inner: ir.Value | None, outer: ir.Value | None, axes: str, index: int
    ) -> Layout:
        """The layout outside a body, where the steps may add an axis."""
        layout = layouts.home(self.row(inner))
        if len(self.row(inner)) == len(self.row(outer)):
            return layout
        listed = node.attributes.get_ints(axes)
        count = len(node.inputs) if axes == "scan_input_axes" else len(node.outputs)
        steps = listed[index - count] % len(self.row(outer)) if listed else 0
        return Layout(layout.axis + (steps <= layout.axis))


def no_batch_rule(node: ir.Node | None, why: str) -> RefusalError:
    return RefusalError([refused("no-batch-rule", node, why, "")])


def _is_squeezed(value: ir.Value, analysis: ShapeAnalysis, axis: int) -> bool:
    """Whether an input is read only by Squeezes that drop this axis."""
    users = [node for node in value.consumers() if node in analysis.lanes]
    return bool(users) and all(
        node.op_type == "Squeeze" and axis in _axes_without_lane(analysis, node) for node in users
    )


def _axes_without_lane(analysis: ShapeAnalysis, node: ir.Node) -> set[int]:
    """The axes that a Squeeze drops, or that an Unsqueeze adds."""
    drops = node.op_type == "Squeeze"
    kept = {(lane.inputs if drops else lane.outputs).get(0) for lane in analysis.lanes[node]}
    shape = analysis.sizes(node.inputs[0] if drops else node.outputs[0]) or ()
    return {axis for axis in range(len(shape)) if axis not in kept}
