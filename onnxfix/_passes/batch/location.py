"""Follow the batch through a graph, where its size does not give its place away.

A batch of 1 looks like any other axis of size 1, and a batch that a view has merged into
`[4*batch]` may be the outer or the inner factor. Placement, the outputs that a Squeeze stripped of
the batch, and the signs of a hidden trace all read this one analysis.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxfix._families import LENGTHENING, RECURRENT, REGROUPING, VIEWS
from onnxfix._graphs import downstream
from onnxfix._shapes.analysis import ShapeAnalysis
from onnxfix._shapes.facts import SqueezedAxes
from onnxfix._sizes.algebra import Kind

OWN_BATCH = {"Conv": 0, "ConvTranspose": 0} | dict.fromkeys(RECURRENT, 1)  # of the first input


@dataclass(frozen=True)
class On:
    """The batch lies on `axis`. In `[12, batch*4, 8]`, it is interleaved into 12 `blocks`."""

    axis: int
    blocks: int
    is_evident: bool = True  # False after a view that may as well have meant another axis


@dataclass(frozen=True)
class Dropped:
    """A Squeeze took the axis of a batch of 1, and a view may have `regrouped` the rest since."""

    regrouped: bool = False


Locations = dict[ir.Value | None, On | Dropped]


def locate(analysis: ShapeAnalysis, inputs: Mapping[str, int]) -> Locations:
    """Return where the batch is in each value, given its axis in these inputs.

    The analysis has the batch either as a symbol or at size 1. Values that have lost it are
    left out.
    """
    walk = _Walk(analysis, {})
    for value in (value for value in analysis.model.graph.inputs if value.name in inputs):
        walk.found[value] = walk.on(value, inputs[value.name or ""])
    batched = downstream(analysis.model, filter(None, walk.found))
    for node in analysis.nodes:
        if analysis.reading.batch is not None:
            walk.follow_symbol(node)
        elif not batched.isdisjoint(node.outputs):
            walk.follow_one(node)
    return walk.found


def axis_with_batch(analysis: ShapeAnalysis, value: ir.Value | None) -> int | None:
    """Return the one axis that grows with a symbolic batch, in a shape that is known."""
    sizes = analysis.sizes(value) or ()
    axes = [axis for axis, size in enumerate(sizes) if analysis.reading.holds_batch(size)]
    return axes[0] if len(axes) == 1 and not any(s.has(Kind.DATA) for s in sizes) else None


@dataclass(frozen=True)
class _Walk:
    analysis: ShapeAnalysis
    found: Locations

    def on(self, value: ir.Value | None, axis: int, within: int = 1, is_evident: bool = True) -> On:
        before = (self.analysis.sizes(value) or ())[:axis]
        return On(axis, math.prod(size.traced for size in before) * within, is_evident)

    def _along_lanes(self, node: ir.Node, places: Mapping[int, On]) -> Locations:
        """Return the places of the batch in the results, given those in the operands."""
        for index, place in sorted(places.items(), key=lambda item: not item[1].is_evident):
            lanes = (x for x in self.analysis.lanes[node] if x.inputs.get(index) == place.axis)
            if (lane := next(lanes, None)) is not None:
                within = place.blocks // max(self.on(node.inputs[index], place.axis).blocks, 1)
                outputs = (
                    (v, lane.outputs[i]) for i, v in enumerate(node.outputs) if i in lane.outputs
                )
                return {v: self.on(v, axis, within, place.is_evident) for v, axis in outputs}
        return {}

    def _places(self, node: ir.Node) -> dict[int, On]:
        found = ((index, self.found.get(value)) for index, value in enumerate(node.inputs))
        return {index: place for index, place in found if isinstance(place, On)}

    def follow_symbol(self, node: ir.Node) -> None:
        """The sizes show the axis, so only the number of blocks has to be followed."""
        analysis, places = self.analysis, self._places(node)
        carried = self._along_lanes(node, places)
        for value in node.outputs:
            if (axis := axis_with_batch(analysis, value)) is None:
                continue
            shape, first = analysis.sizes(value) or (), places.get(0)
            if first and node.op_type in VIEWS:
                self.found[value] = replace(first, axis=axis)
            elif shape[axis] == analysis.reading.batch:
                self.found[value] = self.on(value, axis)
            elif value in carried:
                self.found[value] = carried[value]
            elif first and node.op_type in LENGTHENING and first.axis == axis:
                copies = shape[axis].divide((analysis.sizes(node.inputs[0]) or ())[axis])
                if copies is not None and copies.number:
                    self.found[value] = replace(first, blocks=first.blocks * copies.number)

    def follow_one(self, node: ir.Node) -> None:
        places, result = self._places(node), node.outputs[0]
        dropped = [p for value in node.inputs if isinstance(p := self.found.get(value), Dropped)]
        if dropped and self._adds_first_axis(node):
            self.found[result] = On(0, 1, is_evident=False)
            return
        # A layer with a batch axis of its own could not take one more, so it gets the samples.
        is_back = isinstance(self.found.get(node.inputs[0]), Dropped) and not _is_unsqueezed(
            node.inputs[0]
        )
        if node.op_type in RECURRENT and not (dropped and not is_back):
            places = {0: self.on(node.inputs[0], 1 - node.attributes.get_int("layout", 0))}
        elif node.op_type in OWN_BATCH and is_back:
            places = {0: self.on(node.inputs[0], OWN_BATCH[node.op_type], is_evident=False)}
        if node.op_type in REGROUPING:
            carried = self._through_view(node, places.get(0))
        else:
            carried = self._along_lanes(node, places)
        if carried:
            self.found.update(carried)
        elif dropped or self._drops_batch(node, places.get(0)):
            regrouped = node.op_type in REGROUPING or any(loss.regrouped for loss in dropped)
            self.found.update(dict.fromkeys(node.outputs, Dropped(regrouped)))

    def _through_view(self, node: ir.Node, place: On | None) -> Locations:
        """The batch is taken to be an axis of size 1, if possible the one in its old place."""
        result, target = node.outputs[0], self.analysis.operands.get((node, 1))
        ones = [axis for axis, size in enumerate(self.analysis.sizes(result) or ()) if size == 1]
        if place and target and target.stored[: place.axis + 1] == [0] * (place.axis + 1):
            return {result: place}  # a 0 copies the axis, whatever its size
        if not ones:
            return {}
        in_place = [a for a in ones if place and self.on(result, a).blocks == place.blocks]
        is_evident = place == On(0, 1) and in_place == [0]
        return {result: self.on(result, (in_place or ones)[0], is_evident=is_evident)}

    def _adds_first_axis(self, node: ir.Node) -> bool:
        """An axis that is counted from the end would stand behind the batch."""
        return node.op_type == "Unsqueeze" and 0 in self.analysis.ints(node, 1, "axes")

    def _drops_batch(self, node: ir.Node, place: On | None) -> bool:
        """Return whether a Squeeze drops the batch, with all the axes before it.

        One that names no axes does so even where the trail of the batch was lost.
        """
        if node.op_type != "Squeeze":
            return False
        is_bare = node in self.analysis.facts(SqueezedAxes) and not _is_unsqueezed(node.inputs[0])
        if place is None and not is_bare:
            return False
        axis, shape = place.axis if place else 0, self.analysis.sizes(node.inputs[0]) or ()
        is_first = all(lane.inputs[0] > axis for lane in self.analysis.lanes[node])
        return is_first and 1 in shape[axis : axis + 1]


def _is_unsqueezed(value: ir.Value | None) -> bool:
    source = None if value is None else value.producer()
    return source is not None and source.op_type == "Unsqueeze"
