"""An output that `--shape` names must have that shape. That may limit an axis.

y[batch,4*(samples//4)], asked to be [batch,samples]  ->  samples is a multiple of 4
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from onnxfix._findings import refused
from onnxfix._passes.base import Context, Pass
from onnxfix._results import Finding, listed
from onnxfix._rewrite.edits import Guard, Rewrite
from onnxfix._shapes.request import Request
from onnxfix._sizes.algebra import Kind
from onnxfix._sizes.limits import holds, pinned, sizes_to_try
from onnxfix._sizes.solver import Condition


def plan(context: Context) -> Rewrite:
    rewrite, request = Rewrite(), context.goal.request
    for value in binding_outputs(context.model, request):
        analysis = context.analysis
        shape, wanted = analysis.sizes(value), analysis.reading.binding.outputs[value.name or ""]
        if shape is None:
            continue  # the runs will show
        known = analysis.solver.conditions()
        conditions = [
            Condition(size, demand, True, value.producer() or analysis.nodes[-1])
            for size, demand in zip(shape, wanted, strict=False)
            if demand is not None and size != demand and not size.has(Kind.OPAQUE, Kind.DATA)
        ]
        narrowing = [c for c in conditions if not c.gap.symbols or _narrows(c, known)]
        if len(shape) != len(wanted) or any(map(_is_hopeless, narrowing)):
            rewrite.findings.append(refusal(value, request, listed(shape)))
        else:
            rewrite.guards += [Guard(c.left, c.right, True, str(c)) for c in narrowing]
    return rewrite


def binding_outputs(model: ir.Model, request: Request) -> Iterator[ir.Value]:
    """The outputs whose shapes are required as the model now stands, so not before it is pinned."""
    if not any(axis.pin for axis in request.axes.values()):
        yield from (value for value in model.graph.outputs if value.name in request.required)


def refusal(value: ir.Value, request: Request, found: str) -> Finding:
    wanted = listed("?" if term is None else term for term in request.outputs[value.name or ""])
    message = f"{value.name!r} must be {wanted}, and the graph gives {found}"
    advice = "correct that shape; if it is right, export the model again at other sizes"
    return refused("output-shape", value.producer(), message, advice)


def _narrows(condition: Condition, known: Sequence[Condition]) -> bool:
    grids = ({symbol: sizes_to_try(symbol)} for symbol in condition.gap.symbols)
    return any((holds(known, grid) & ~holds([condition], grid)).any() for grid in grids)


def _is_hopeless(condition: Condition) -> bool:
    """Whether it holds at one size, or only while an axis is cut off or equals another."""
    symbols = condition.gap.symbols
    far = ({symbol: sizes_to_try(symbol) + 2**20} for symbol in symbols)
    recurs = all(holds([condition], grid).sum() > 1 for grid in far)
    return not symbols or not recurs or bool(pinned(condition))


PASS = Pass("output-shape", plan)
