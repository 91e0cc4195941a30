"""Write the Scan, and let it stand in for what left the unrolled loop."""

from __future__ import annotations

import onnx_ir as ir

from onnxfix._passes.sizes.steps.body import Computed, Key, Outer, Read, State, Term, key_of
from onnxfix._passes.sizes.steps.matching import Series, Stack, Steps
from onnxfix._rewrite.emit import Emitter
from onnxfix._rewrite.expr import Expr, call, const, ref, scalar, sizes


class ScanWriter:
    """The new nodes go at the end of the graph, which then has to be sorted."""

    def __init__(self, model: ir.Model, steps: Steps, terms: dict[Key, Term]) -> None:
        self.model, self.steps, self.terms, self.emitter = model, steps, terms, Emitter(model)
        self.body = ir.Graph([], [], nodes=[], name=self.emitter.fresh("step"))
        self.states = {key: term for key, term in terms.items() if isinstance(term, State)}
        self.values: dict[Key, ir.Value] = {}
        self.reads: dict[tuple[Expr, int, int], ir.Value] = {}  # by source, axis and steps ahead

    def write(self, stacks: list[Stack], finals: list[Series]) -> ir.Node:
        emitter, graph = self.emitter, self.model.graph
        emitter.move_to(self.body)
        self._fill_body()
        carried = [state.following for state in self.states.values()]
        kept = [series for series in finals if key_of(series) not in carried]
        axes = [self._axis(stack) for stack in stacks]
        results = [self.values[key] for key in carried]
        results += map(self._piece, stacks, axes)
        results += [self.values[key_of(series)] for series in kept]
        for value in results:
            self.body.outputs.append(self._as_output(value))
        emitter.move_to(graph)
        inputs = [*map(self._start, self.states), *(self._scanned(*read) for read in self.reads)]
        attributes = {
            "body": self.body,
            "num_scan_inputs": len(self.reads),
            "scan_input_axes": [axis for _, axis, _ in self.reads],
            "scan_input_directions": [int(self.steps.backward)] * len(self.reads),
            "scan_output_axes": axes + [0] * len(kept) or None,
            "scan_output_directions": [int(s.backward) for s in stacks] + [0] * len(kept) or None,
        }
        attributes = {name: value for name, value in attributes.items() if value is not None}
        scan = emitter.node(
            "Scan", list(map(emitter.emit, inputs)), attributes, outputs=len(results)
        )
        emitter.values |= {value.name: value for value in scan.outputs}
        outputs = iter(scan.outputs)
        last = dict(zip(carried, outputs, strict=False))
        stacked = list(zip(stacks, outputs, strict=False))
        for series, output in zip(kept, outputs, strict=True):
            last[key_of(series)] = emitter.emit(call("Gather", ref(output), scalar(-1), axis=0))
        self._join(stacked)
        for series in finals:
            self._replace(series[-1], last[key_of(series)])
        return scan

    def _fill_body(self) -> None:
        emitter, values = self.emitter, self.values
        for key in self.states:
            values[key] = self._input("state")
        for key, term in self.terms.items():
            if isinstance(term, Outer):
                values[key] = term.value
            elif isinstance(term, Read):
                pick = term.pick
                if (read := (term.source, pick.axis, term.ahead)) not in self.reads:
                    self.reads[read] = self._input("element")
                element: Expr = ref(self.reads[read])
                element = (
                    call("Unsqueeze", element, axes=[pick.axis]) if pick.keeps_axis else element
                )
                values[key] = emitter.emit(element)
        nodes: dict[tuple[ir.Node | None, ...], tuple[ir.Node, Computed]] = {}
        for key, term in self.terms.items():
            if isinstance(term, Computed) and (like := term.sample.producer()):
                if (sources := tuple(value.producer() for value in key)) not in nodes:
                    blank, count = [None] * len(like.inputs), len(like.outputs)
                    node = emitter.node(
                        like.op_type, blank, like.attributes, outputs=count, domain=like.domain
                    )
                    node.name, nodes[sources] = like.name, (node, term)
                values[key] = nodes[sources][0].outputs[term.sample.index() or 0]
        for node, term in nodes.values():
            emitter.values |= {value.name: value for value in node.outputs}
            for index, operand in enumerate(term.operands):
                node.replace_input_with(index, (operand and values[operand]) or None)

    def _input(self, stem: str) -> ir.Value:
        value = ir.Value(name=self.emitter.fresh(stem))
        self.body.inputs.append(value)
        self.emitter.values[value.name] = value
        return value

    def _as_output(self, value: ir.Value) -> ir.Value:
        """Each output of a body must be a value of its own, and be computed there."""
        node = value.producer()
        if node is not None and node.graph is self.body and not value.is_graph_output():
            return value
        return self.emitter.node("Identity", [value]).outputs[0]

    def _axis(self, stack: Stack) -> int:
        return stack.node.attributes["axis"].value % len(self.steps.shapes[stack.series[-1].name])

    def _piece(self, stack: Stack, axis: int) -> ir.Value:
        """A step's result without the axis that the Scan adds."""
        value = self.values[key_of(stack.series)]
        node, rank = value.producer(), len(self.steps.shapes[stack.series[-1].name])
        if node is not None and node.inputs[0] and _added_axes(node, rank) == [axis]:
            return node.inputs[0]
        return self.emitter.emit(call("Squeeze", ref(value), axes=[axis]))

    def _start(self, key: Key) -> Expr:
        """A state keeps its shape, where the unrolled first step may have broadcast it."""
        first, second = (self.steps.shapes.get(value.name) for value in key)
        start = ref(self.states[key].start)
        return start if first == second or not second else call("Expand", start, sizes(second))

    def _scanned(self, source: Expr, axis: int, ahead: int) -> Expr:
        """Read ahead, the last step wraps around. What it then computes is not used."""
        if not ahead:
            return source
        count = call("Gather", call("Shape", source), scalar(axis))
        shift = const(-ahead if self.steps.backward else ahead, "int64")
        moved = call("Add", call("Range", scalar(0), count, scalar(1)), shift)
        return call("Gather", source, call("Mod", moved, count), axis=axis)

    def _join(self, stacked: list[tuple[Stack, ir.Value]]) -> None:
        for node in dict.fromkeys(stack.node for stack, _ in stacked):
            own = sorted((p for p in stacked if p[0].node is node), key=lambda p: -p[0].start)
            pieces = list(own[0][0].pieces)
            for stack, output in own:
                pieces[stack.start : stack.start + len(stack.series)] = [output]
            joined = self.emitter.node("Concat", pieces, node.attributes) if pieces[1:] else None
            self._replace(node.outputs[0], joined.outputs[0] if joined else pieces[0])

    def _replace(self, old: ir.Value, new: ir.Value) -> None:
        """`new` takes over the uses of `old` and of its duplicates, and their names."""
        graph, first = self.model.graph, self.steps.graph.first
        for value in [v for node in graph for v in node.outputs if first(v) is old]:
            successor = self.emitter.node("Identity", [new]).outputs[0] if value is not old else new
            successor.type, successor.shape = value.type, value.shape
            successor.doc_string = value.doc_string
            successor.metadata_props.update(value.metadata_props)
            successor.name, value.name = value.name, self.emitter.fresh("unrolled")
            value.replace_all_uses_with(successor, replace_graph_outputs=True)


def _added_axes(node: ir.Node, rank: int) -> list[int]:
    if node.op_type != "Unsqueeze":
        return []
    operand = node.inputs[1] if len(node.inputs) > 1 else None
    stored = operand and ir.convenience.get_const_tensor(operand)
    axes = stored.numpy().ravel().tolist() if stored else node.attributes.get_ints("axes", [])
    return [axis % rank for axis in axes]
