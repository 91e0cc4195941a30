"""Choose each output's tolerance, from the types that it is computed in."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxfix._families import CARRIERS, UNARY
from onnxfix._graphs import downstream, real_inputs, with_bodies
from onnxfix._options import Options
from onnxfix._rewrite.emit import Emitter
from onnxfix._rewrite.expr import call, ref
from onnxfix._shapes.element_types import element_types
from onnxfix._verify.compare import HALF, ROUNDED, SINGLE, Tolerance, as_floats
from onnxfix._verify.runner import Feed, Outputs, Runner, StagedModel
from onnxfix._verify.runtime import RunError

# The gap between 1 and the next number.
STEPS = {ir.DataType.FLOAT16: 2.0**-10, ir.DataType.BFLOAT16: 2.0**-7}
EXACT = {*CARRIERS.difference(UNARY), "Identity", "Constant", "Concat", "Where"}  # they only copy
MARGIN = 4  # over what one trial with rounding errors has shown


def coarse_tolerance(model: ir.Model, options: Options) -> Tolerance:
    """Return the tolerance for the least exact value anywhere in the model."""
    graphs = (model.graph, *(function.graph for function in model.functions.values()))
    nodes = [node for graph in graphs for node in graph.all_nodes()]
    values = (value for node in nodes for value in (*node.inputs, *node.outputs) if value)
    types = {value.dtype for value in values}
    types |= {node.attributes["to"].value for node in nodes if "to" in node.attributes}
    rtol = SINGLE if types.isdisjoint(STEPS) else HALF
    is_given = options.rtol is not None or options.atol is not None
    norm = ROUNDED if any(map(_quantizes, nodes)) and not is_given else 0.0
    return Tolerance(rtol if options.rtol is None else options.rtol, options.atol, norm)


def by_output(
    runner: Runner, staged: StagedModel, feed: Feed, outputs: Outputs, options: Options
) -> Tolerance:
    """Return the runner's tolerance, tightened for each output that it is too loose for.

    A float16 weight that is cast to float32 rounds nothing. Where some values are computed in 16
    bits and the output is not, a run with rounding errors in those shows how far it can move.
    """
    tolerance, model = runner.tolerance, staged.model
    rtols = dict.fromkeys(staged.names, tolerance.rtol)
    if options.rtol is None and tolerance.rtol > SINGLE:
        rtols = dict(_relative_tolerances(runner, staged, feed, outputs))
    data = downstream(model, real_inputs(model) if tolerance.norm else ())
    quantizers = (n for n in model.graph if any(map(_quantizes, with_bodies(n))))
    stepped = downstream(model, (v for node in quantizers for v in node.outputs if v in data))
    tighter = {
        name: (rtols[name] / tolerance.rtol if tolerance.rtol else 1.0, float(value in stepped))
        for name, value in zip(staged.names, model.graph.outputs, strict=True)
    }
    return replace(tolerance, tighter=tighter)


def _quantizes(node: ir.Node) -> bool:
    return "Quantize" in node.op_type or node.op_type.startswith("QLinear")


def _relative_tolerances(
    runner: Runner, staged: StagedModel, feed: Feed, outputs: Outputs
) -> Iterator[tuple[str, float]]:
    model = staged.model
    rounded = _rounded_values(model)
    reached = downstream(model, rounded)
    in_bodies = downstream(model, (v for v in rounded if v.graph is not model.graph))
    mixed = [v for v in model.graph.outputs if v in reached - in_bodies and v.dtype not in STEPS]
    shaken = None
    with contextlib.suppress(RunError):
        shaken = _run_with_rounding_errors(runner, model, rounded, feed) if mixed else None
    for index, (name, value) in enumerate(zip(staged.names, model.graph.outputs, strict=True)):
        if value in mixed and shaken is not None:
            yield name, min(max(MARGIN * _movement(outputs[index], shaken[index]), SINGLE), HALF)
        else:
            yield name, HALF if value in reached else SINGLE


def _rounded_values(model: ir.Model) -> dict[ir.Value, ir.DataType]:
    """Return the values that a node computes in 16 bits, each with its type."""
    types, rounded = element_types(model), dict[ir.Value, ir.DataType]()
    for node in model.graph.all_nodes():
        operand = next((types[v] for v in node.inputs if v and types.get(v) in STEPS), None)
        for value in node.outputs:
            # Where no signature gives the type, as for the runtime's own operators, it is kept.
            dtype = types.get(value) or value.dtype or (operand if value.index() == 0 else None)
            if dtype in STEPS and value.name:
                types[value] = dtype
                rounded |= {} if node.op_type in EXACT else {value: dtype}
    return rounded


def _run_with_rounding_errors(
    runner: Runner, model: ir.Model, rounded: dict[ir.Value, ir.DataType], feed: Feed
) -> Outputs:
    model = runner.without_chance(model).clone()
    emitter = Emitter(model)
    emitter.move_to(model.graph)
    for seed, (name, dtype) in enumerate((value.name, dtype) for value, dtype in rounded.items()):
        value, step = emitter.values[name], 2 * STEPS[dtype]
        if value.graph is not model.graph:
            continue
        uses, wide = list(value.uses()), call("Cast", ref(value), to=int(ir.DataType.FLOAT))
        factors = call("RandomUniformLike", wide, low=1 - step, high=1 + step, seed=float(seed))
        # A mask's lowest number must not overflow.
        shaken = call("Mul", wide, call("Min", factors, call("Reciprocal", factors)))
        result = emitter.emit(call("Cast", shaken, to=int(dtype)))
        for use in uses:
            use.node.replace_input_with(use.idx, result)
    model.graph.sort()
    return runner.run(StagedModel(model, runner.document.stage(model), draws=True), feed)


def _movement(before: object, after: object) -> float:
    """Return the least `rtol` at which two results of one output agree."""
    if not isinstance(before, np.ndarray) or not isinstance(after, np.ndarray):
        return HALF
    if before.dtype.kind != "f" or before.shape != after.shape or not before.size:
        return HALF
    with np.errstate(all="ignore"):
        gaps = np.abs(as_floats(after) - as_floats(before)) / Tolerance().allowance(before)
    return SINGLE * float(np.nan_to_num(gaps).max())
