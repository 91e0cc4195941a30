"""Follow sizes through a model, node by node."""

from __future__ import annotations

import functools

import onnx_ir as ir

from onnxfix._analysis import rules, values
from onnxfix._analysis.dims import Dim
from onnxfix._analysis.site import RULES, Site, UnderivableError
from onnxfix._analysis.sizes import Kind, Size, Source
from onnxfix._analysis.trace import Place, Reading, Tensor, Trace

MAX_WALKS = 4


def analyse(model: ir.Model, reading: Reading) -> Trace:
    """Trace `model`, whose functions are inlined and whose value names are unique."""
    foreseen: dict[Place, Dim] = {}
    for _ in range(MAX_WALKS - 1):
        trace = _analyse(model, reading, foreseen)
        settled = {
            place: dim
            for symbol, place in trace.opens.items()
            if not (dim := trace.solver.resolve(Dim.of(symbol))).size.has(Kind.OPAQUE, Kind.DATA)
        }
        places = (trace.opens[symbol] for symbol in trace.premature)
        late = {place[0] for place in places if place in settled and not settled[place].static}
        if not late:
            return trace
        foreseen |= {place: dim for place, dim in settled.items() if place[0] in late}
    return _analyse(model, reading, foreseen)


def _analyse(model: ir.Model, reading: Reading, foreseen: dict[Place, Dim]) -> Trace:
    trace = Trace(model, reading, foreseen=foreseen)
    for value in model.graph.inputs:
        shape = reading.inputs.get(value.name or "")
        listed = isinstance(value.type, ir.SequenceType)
        trace.tensors[value] = Tensor(element=shape) if listed else Tensor(shape)
        for dim in shape or ():
            for seen in (dim, *map(Dim.of, dim.size.symbols)):
                trace.see(seen)
    _walk(trace, model.graph)
    _apply_defaults(trace)
    _close(trace)
    return trace


def _apply_defaults(trace: Trace) -> None:
    postponed = {}
    for order, (_, default, after) in sorted(enumerate(trace.defaults), key=lambda e: e[1][0]):
        if after is not None and trace.solver.size(after.size).has(Kind.OPEN):
            postponed[order] = default
        else:
            default()
    for order in sorted(postponed):
        postponed[order]()


def _close(trace: Trace) -> None:
    """Whatever is still open was a plain number after all."""
    solver, choices = trace.solver, trace.reading.choices
    for symbol, (node, _, _) in trace.opens.items():
        if solver.size(Size.of(symbol)).symbol is not symbol:
            continue
        partners = (s for gap in solver.pending(symbol) for s in gap.symbols)
        free = {s.name for s in partners if s.kind is Kind.FREE}
        if free and choices is not None:
            message = f"{symbol.traced} or another number must follow {' and '.join(sorted(free))}"
            choices.ask("ambiguous-size", node, message, ["fixed"])
        solver.unify(Dim.of(symbol), Dim.of(symbol.traced), node)


def _walk(trace: Trace, graph: ir.Graph) -> None:
    for value in graph.initializers.values():
        if value.const_value is not None:
            trace.tensors[value] = values.stored(value.const_value)
    walk = functools.partial(_walk, trace)
    for node in graph:
        site = Site(trace, node, walk)
        try:
            RULES.get((node.domain, node.op_type), rules.observed)(site)
            values.fold(site)
        except (UnderivableError, IndexError, ValueError):
            # The last two mean that the node contradicts its operands, which the runtime reports.
            site = Site(trace, node, walk)
            rules.observed(site)
        trace.nodes.append(node)
        trace.lanes[node] = site.lanes
        for value, tensor in zip(node.outputs, site.results, strict=True):
            trace.tensors[value] = tensor
            for axis, dim in enumerate(tensor.shape or ()):
                if dim.static:
                    continue
                trace.see(trace.solver.resolve(dim))
                symbol = dim.size.symbol
                if symbol and symbol.kind is not Kind.OPEN and value.name and not symbol.source:
                    symbol.source = Source(value.name, axis)
