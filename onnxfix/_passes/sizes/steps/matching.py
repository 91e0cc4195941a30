"""Find what leaves an unrolled loop, and the value that each earlier step has in its place."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxfix._passes.sizes.steps.numbering import Numbering
from onnxfix._passes.sizes.steps.picks import Pick

Series = tuple[ir.Value, ...]  # a value for each step, from the first
Shapes = Mapping[str | None, tuple[int, ...]]  # at the traced sizes, by name
BEFORE = -1  # the step of a value that rests on no pick


@dataclass(frozen=True)
class Stack:
    """A Concat that has a whole series among its pieces, from the piece `start` on."""

    node: ir.Node
    pieces: Series
    start: int
    series: Series
    backward: bool


class Steps:
    """The steps that read `picks`, from the first position to the last or else `backward`."""

    def __init__(
        self, graph: Numbering, picks: Mapping[ir.Value, Pick], shapes: Shapes, backward: bool
    ) -> None:
        self.graph, self.picks, self.shapes, self.backward = graph, picks, shapes, backward
        self.count = next(iter(picks.values())).count
        last = self.count - 1
        self._step = {v: last - p.position if backward else p.position for v, p in picks.items()}
        places = {(pick.tensor, self._step[value]): value for value, pick in picks.items()}
        self._previous = {v: places[tensor, k - 1] for (tensor, k), v in places.items() if k}
        self._last = dict.fromkeys(v for v in picks if self._step[v] == last)
        for node in graph.nodes:
            read = () if node.op_type == "Shape" else filter(None, graph.operands(node))
            step = max(map(self.step, read), default=BEFORE)
            self._step |= {value: step for value in node.outputs if value not in picks}
        # The last step comes first, since pairing it also pairs the states of all the others.
        for node in sorted(graph.nodes, key=lambda node: self.step(node.outputs[0]) != last):
            if self._has_partner(node) and self.step(node.outputs[0]) == last:
                self._last |= dict.fromkeys(node.outputs)

    def step(self, value: ir.Value) -> int:
        """The latest step whose pick the value rests on."""
        return self._step.get(value, BEFORE)

    def exits(self) -> Iterator[Stack | Series]:
        """The stacks of all steps' results, and the series of which only the last is used."""
        for value in self._last:
            series = [value]
            while len(series) < self.count and series[-1] in self._previous:
                series.append(self._previous[series[-1]])
            if len(series) < self.count:
                continue
            outside = [n for n in self.graph.users[value] if n.outputs[0] not in self._last]
            stacks = [self._stack(node, tuple(reversed(series))) for node in outside]
            yield from filter(None, stacks)
            if None in stacks or value.is_graph_output():
                yield tuple(reversed(series))

    def _has_partner(self, node: ir.Node) -> bool:
        """Pair a node with one like it in the step before, if there is one."""
        step = self.step(node.outputs[0])
        operands = filter(None, self.graph.operands(node))
        anchor = next((v for v in operands if self.step(v) == step and v in self._previous), None)
        users = self.graph.users[self._previous[anchor]] if anchor else []
        form = self.graph.form(node.outputs[0])
        alike = (user for user in users if self.graph.form(user.outputs[0]) == form)
        return any(user is not node and self._pair(node, user) for user in alike)

    def _pair(self, later: ir.Node, earlier: ir.Node) -> bool:
        """Pair two nodes and all that they are computed from, unless that is a contradiction."""
        found: dict[ir.Value, ir.Value] = {}
        pending = list(zip(later.outputs, earlier.outputs, strict=True))
        while pending:
            a, b = pending.pop()
            if a is b or self.step(a) == self.step(b) == BEFORE:
                continue
            if (known := self._previous.get(a) or found.get(a)) is not None:
                if known is not b:
                    return False
                continue
            if self.step(a) != self.step(b) + 1:
                return False
            found[a], (first, second) = b, (a.producer(), b.producer())
            alike = self.graph.form(a) == self.graph.form(b)
            alike &= self.shapes.get(a.name) == self.shapes.get(b.name)
            if alike and first and second and a not in self.picks:
                pairs = zip(self.graph.operands(first), self.graph.operands(second), strict=True)
                pending += [(x, y) for x, y in pairs if x and y]
                pending += zip(first.outputs, second.outputs, strict=True)
            elif self.step(b) > 0:  # only in the first step may a state have been folded
                return False
        self._previous |= found
        return True

    def _stack(self, node: ir.Node, series: Series) -> Stack | None:
        shape = self.shapes.get(series[-1].name)
        if node.op_type != "Concat" or not shape or shape[node.attributes["axis"].value] != 1:
            return None
        pieces = self._pieces(node)
        for backward, run in ((False, series), (True, series[::-1])):
            for start in (k for k, piece in enumerate(pieces) if piece is run[0]):
                if pieces[start : start + len(run)] == run:
                    return Stack(node, pieces, start, series, backward)
        return None

    def _pieces(self, node: ir.Node) -> Series:
        """The inputs of a Concat, also where each step appends its result to those before."""
        pieces, pending = [], [node.outputs[0]]
        while pending:
            source = (value := pending.pop()).producer()
            axis = (
                source.attributes.get_int("axis") if source and source.op_type == "Concat" else None
            )
            if source is not None and axis == node.attributes["axis"].value:
                pending += filter(None, reversed(self.graph.operands(source)))
            else:
                pieces.append(value)
        return tuple(pieces)
