"""Follow sizes through a model, node by node."""

from __future__ import annotations

import functools

import onnx_ir as ir

from onnxfix._analysis import rules, values
from onnxfix._analysis.dims import Dim
from onnxfix._analysis.sizes import Kind, Size, Source
from onnxfix._analysis.site import RULES, Site, UnderivableError
from onnxfix._analysis.trace import Reading, Tensor, Trace


def analyse(model: ir.Model, reading: Reading) -> Trace:
    """Trace `model`, whose functions are inlined and whose value names are unique."""
    trace = Trace(model, reading)
    for value in model.graph.inputs:
        shape = reading.inputs.get(value.name or "")
        trace.tensors[value] = Tensor(shape)
        for dim in shape or ():
            trace.see(dim)
    _walk(trace, model.graph)
    for _, default in sorted(trace.defaults, key=lambda entry: entry[0]):
        default()
    for dim, node in trace.opens:  # whatever is still open was a plain number after all
        for symbol in trace.solver.size(dim.size).symbols:
            if symbol.kind is Kind.OPEN and trace.solver.size(Size.of(symbol)).symbol is symbol:
                trace.solver.unify(Dim.of(symbol), Dim.of(symbol.traced), node)
    return trace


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
