"""A loop over a free axis that the exporter unrolled.

h1 = cell(x[0], h0), h2 = cell(x[1], h1), ..., Concat(h1, h2, ...)  ->  Scan(h0, x, body=cell)

One whose steps differ is refused, once the axes are followed.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import onnx_ir as ir

from onnxfix._graphs import downstream
from onnxfix._passes.base import Context, Pass
from onnxfix._passes.sizes.steps import body, picks
from onnxfix._passes.sizes.steps.hoisting import hoisted
from onnxfix._passes.sizes.steps.matching import Shapes, Stack, Steps
from onnxfix._passes.sizes.steps.numbering import Numbering
from onnxfix._passes.sizes.steps.picks import Pick
from onnxfix._passes.sizes.steps.scan import ScanWriter
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.tidy import drop_unused
from onnxfix._shapes.guesses import Choices
from onnxfix._sizes.algebra import Kind, Size

CODE = "unrolled-loop"
OPSET = 11


def plan_scans(context: Context) -> Rewrite:
    rewrite, request = Rewrite(opset=OPSET), context.goal.request
    if not set(request.to_free) - {request.batch} or not context.nodes("Gather", "Slice", "Split"):
        return rewrite
    if not (found := picks.find(context.analysis)):
        return rewrite
    # Most transformers pick queries, keys and values, which is not worth an analysis for a repair.
    only_three = all(pick.count == picks.FEWEST for pick in found.values())
    if only_three and not _rolled_up(context, found, {picks.FEWEST}):
        return rewrite
    return _rolled_up(context, found, _free_counts(context, found))


def _rolled_up(context: Context, found: Mapping[str, Pick], counts: set[int]) -> Rewrite:
    """A Scan for each loop with one of these numbers of steps, or else no change."""
    rewrite, analysis = Rewrite(opset=OPSET), context.analysis
    if not (found := {name: pick for name, pick in found.items() if pick.count in counts}):
        return rewrite
    shapes = {
        value.name: tuple(size.traced for size in shape)
        for value in analysis.tensors
        if (shape := analysis.sizes(value)) is not None
    }
    model = context.model.clone()
    try:
        scans = [(scan, n) for n in sorted(counts) for scan in _roll_up(model, found, n, shapes)]
    except ValueError:  # a cycle: one loop starts from the end of another over the same tensor
        return rewrite
    if scans and _is_whole(model, found):
        rewrite.transform = lambda _: model
        for scan, count in scans:
            rewrite.found(CODE, scan, "a loop was unrolled", f"{count} steps", "a Scan")
    return rewrite


def _free_counts(context: Context, found: Mapping[str, Pick]) -> set[int]:
    """The numbers of steps of the loops over a free length. A later layer's axis is still fixed."""
    analysis = context.analyse_for_repair()
    values = {value.name: value for value in analysis.tensors}
    axes = {(pick.source, pick.axis) for pick in found.values()}
    sizes = [shape[axis] for name, axis in axes if (shape := analysis.sizes(values.get(name)))]
    # The stacked results have a fixed length, which may have been taken for that of the source.
    sizes += [side for c in analysis.solver.conditions() if c.equal for side in (c.left, c.right)]
    return {s.traced for s in sizes if s.has(Kind.FREE) and not analysis.reading.holds_batch(s)}


def _roll_up(
    model: ir.Model, found: Mapping[str, Pick], count: int, shapes: Shapes
) -> Iterator[ir.Node]:
    """Each round takes the loops that no other one feeds."""
    waiting = {name: pick for name, pick in found.items() if pick.count == count}
    while values := _present(model, waiting):
        fed = {value.name for value in downstream(model, values)}
        ready = {name: pick for name, pick in waiting.items() if pick.source not in fed}
        for backward in (False, True):
            if (scan := _scan(model, ready, shapes, backward)) is not None:
                yield scan
        waiting = {name: pick for name, pick in waiting.items() if name not in ready}


def _scan(
    model: ir.Model, ready: Mapping[str, Pick], shapes: Shapes, backward: bool
) -> ir.Node | None:
    graph = Numbering(model.graph, ready)
    present = {graph.first(value): pick for value, pick in _present(model, ready).items()}
    complete = picks.complete({value.name or "": pick for value, pick in present.items()})
    if not complete:
        return None
    steps = Steps(graph, {v: p for v, p in present.items() if v.name in complete}, shapes, backward)
    stacks, finals = [], []
    for leaving in steps.exits():
        terms = body.derive(steps, [leaving.series if isinstance(leaving, Stack) else leaving])
        if terms is not None and isinstance(leaving, Stack):
            stacks.append(leaving)
        elif terms is not None and not isinstance(leaving, Stack) and body.has_state(terms):
            finals.append(leaving)  # without a state, the last step alone gives it
    results = [*(stack.series for stack in stacks), *finals]
    if not (terms := body.derive(steps, results)):
        return None
    terms = hoisted(terms, map(body.key_of, results), shapes)
    scan = ScanWriter(model, steps, terms).write(stacks, finals)
    model.graph.sort()
    drop_unused(model)
    return scan


def _present(model: ir.Model, found: Mapping[str, Pick]) -> dict[ir.Value, Pick]:
    used = (v for node in model.graph for v in node.outputs if v.uses() or v.is_graph_output())
    return {value: found[value.name or ""] for value in used if value.name in found}


def _is_whole(model: ir.Model, found: Mapping[str, Pick]) -> bool:
    """Whether no loop was rolled up in part, which would leave its other steps as fixed indices."""
    left = {value.name or "": pick for value, pick in _present(model, found).items()}
    untouched = picks.complete(left)
    return all(name in untouched or p.position in (0, p.count - 1) for name, p in left.items())


def plan_refusals(context: Context) -> Rewrite:
    """Find a Split into one piece for each step. `baked_index` finds a Gather for each."""
    for node in context.nodes("Split"):
        shape, steps = context.analysis.used_shape(node, 0), len(node.outputs)
        size = shape[node.attributes.get_int("axis", 0) % len(shape)].size if shape else None
        if size is not None and size.traced == steps > 2 and size.has(Kind.FREE):
            refuse(context.choices, node, size)
    return Rewrite()


def refuse(choices: Choices, node: ir.Node, size: Size) -> None:
    message = f"a loop over {size} was unrolled into {size.traced} steps that are not all alike"
    advice = "give that axis a fixed size in --shape, or export with a loop or a recurrent operator"
    choices.refuse(CODE, node, message, advice)


SCAN_PASS = Pass("roll-up", plan_scans)
PASS = Pass(CODE, plan_refusals)
