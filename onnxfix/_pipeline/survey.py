"""Read a model as it stands: what was traced, what is baked, and what is misaligned."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from onnxfix._analysis import traced as recovery
from onnxfix._analysis.limits import holds, pinned, tie
from onnxfix._analysis.sizes import Kind, Size, Symbol, product
from onnxfix._analysis.solver import Condition
from onnxfix._analysis.trace import Trace
from onnxfix._findings import Choices, Finding, RefusalError, key, label, listed, refused
from onnxfix._passes import annotate, rewriting, versions
from onnxfix._pipeline.job import Baseline, Job
from onnxfix._pipeline.request import Binding, Request
from onnxfix._plan import alignment, strides

OLDEST_OPSET = 7  # that the runtime loads
# Sizes for axes whose traced size is unknown. The first are unlike those that layers have. The
# others suit models with a short table, or a limit that cannot be derived, such as a square image.
STAND_INS = ((67, 71, 79, 83, 89, 97), (11, 13, 17, 19), (64,), (224,), (1024,))
STAND_IN_BATCH = 5
MAX_RIVALS = 2


def survey(job: Job, model: ir.Model, request: Request, stand_ins: Sequence[int]) -> Baseline:
    job.progress("reading the graph")
    sizes = dict(zip(request.axes, itertools.cycle(stand_ins)))
    request = request.with_axes(stand_in=sizes | {n: STAND_IN_BATCH for n in [request.batch] if n})
    baseline = _modernise(job, Baseline(model, request))
    baseline = _realign(job, baseline)
    baseline = _recover(job, _tie(job, baseline))
    model, request = baseline.model, baseline.request
    trace = job.trace(model, _as_declared(request).bind())
    findings = [*baseline.findings, *_stale(trace)]
    if mismatches := [f for f in strides.conflicts(trace) if f.code == "shape-mismatch"]:
        raise RefusalError([*mismatches, *findings])
    model = model.clone()
    annotate.strip(model)
    return replace(baseline, model=model, findings=tuple(findings))


def _as_declared(request: Request) -> Request:
    return request.fixing({n: axis.size for n, axis in request.axes.items() if not axis.declared})


def _modernise(job: Job, baseline: Baseline) -> Baseline:
    """Raise an opset that the runtime cannot load."""
    model, old = baseline.model, baseline.model.opset_imports[""]
    if old >= OLDEST_OPSET:
        return baseline
    repair = alignment.legacy_broadcasts(job.trace(model, _as_declared(baseline.request).bind()))
    # The converter turns down broadcasts over dynamic axes, so it is not shown those nodes.
    hidden = rewriting.apply(model, repair)
    for node in (node for node in hidden.graph.all_nodes() if key(node) in repair.edits):
        node.domain = "onnxfix.hidden"
    hidden.opset_imports["onnxfix.hidden"] = 1
    model = versions.raise_opset(hidden, OLDEST_OPSET)
    del model.opset_imports["onnxfix.hidden"]
    for node in (node for node in model.graph.all_nodes() if node.domain == "onnxfix.hidden"):
        node.domain = ""
    message = "the runtime does not load the model's opset, which was raised"
    note = Finding("opset-raised", None, "note", message, str(old), str(OLDEST_OPSET))
    return replace(baseline, model=model, findings=(*repair.findings, note), edited=True)


def _realign(job: Job, baseline: Baseline) -> Baseline:
    binding = _as_declared(baseline.request).bind()
    trace = job.trace(baseline.model, binding, realign=lambda node: True)
    if not trace.misaligned:
        return baseline
    # An operand that fits at the traced size is not misaligned but folded at that size.
    known = _solutions(trace, binding)[0] | {
        s: s.traced for s in binding.symbols.values() if s.recorded
    }
    fitting = {node for node, index in trace.misaligned if _fits(trace, node, index, known)}
    if fitting:
        trace = job.trace(baseline.model, binding, realign=lambda node: node not in fitting)
    choices = Choices(job.options.assume)
    repair = alignment.realign(trace, choices)
    findings = (*baseline.findings, *choices.findings.values(), *repair.findings)
    if any(finding.status == "refused" for finding in findings):
        raise RefusalError(sorted(findings, key=lambda finding: finding.status != "refused"))
    if not repair:
        return baseline
    model = rewriting.apply(baseline.model, repair)
    return replace(baseline, model=model, findings=findings, trusted=False, edited=True)


def _fits(trace: Trace, node: ir.Node, index: int, known: dict[Symbol, int]) -> bool:
    operand, result = trace.sizes(node.inputs[index]) or (), trace.sizes(node.outputs[0]) or ()
    gaps = [a - b for a, b in zip(operand[::-1], result[::-1], strict=False) if 1 not in (a, b)]
    return all(set(gap.symbols) <= set(known) and gap.evaluate(known) == 0 for gap in gaps)


def _tie(job: Job, baseline: Baseline) -> Baseline:
    """Find the declared axes that must follow from others, as a mask's length does."""
    request = baseline.request
    while sum(axis.declared for axis in request.independent.values()) > 1:
        conditions = job.trace(baseline.model, _as_declared(request).bind()).solver.conditions()
        found = next(filter(None, map(tie, conditions)), None)
        if found is None:
            break
        symbol, size = found
        if symbol.name == request.batch and size.symbol:
            symbol, size = size.symbol, Size.of(symbol)
        request = request.with_axes(follows={symbol.name: size})
    return replace(baseline, request=request)


def _suspects(trace: Trace, batch: Symbol | None) -> list[Condition]:
    """`batch == 1`, if the rows are lost in a way that only makes sense for a single one."""
    outputs = trace.model.graph.outputs
    if batch is None or (batch.recorded and batch.traced > 1):
        return []
    shapes = [(value, trace.sizes(value)) for value in outputs]
    lost = any(s is not None and Size.of(batch) not in s for _, s in shapes)
    ranks_differ = any(
        s is not None and v.shape is not None and len(s) != len(v.shape) for v, s in shapes
    )
    culprits = list(trace.noted("bare-squeeze")) if ranks_differ else []
    if lost:
        culprits += [
            node
            for (node, _), operand in trace.operands.items()
            if node.op_type == "Reshape"
            and operand.held[:1] == [1]
            and (trace.sizes(node.inputs[0]) or [None])[0] == Size.of(batch)
            and Size.of(batch) not in operand.wanted
        ]
        if (Size.of(batch), 1) in recovery.hints(trace):
            culprits += [a.node for a in trace.across if batch in a.dim.size.atoms]
            culprits += [
                n
                for n in trace.nodes
                if n.op_type == "Flatten" and n.attributes.get_int("axis") == 0
            ]
    return [Condition(Size.of(batch), Size.of(1), True, node) for node in culprits[:1]]


def _flattenings(trace: Trace, batch: Symbol | None) -> list[Condition]:
    """Reshapes to `[-1, n]` that deal one sample into several rows, which no output undoes."""
    shapes = (trace.sizes(value) for value in trace.model.graph.outputs)
    if batch is None or not any(
        shape and batch in shape[0].atoms and shape[0].divide(Size.of(batch)) is None
        for shape in shapes
    ):
        return []
    found = []
    for (node, _), operand in trace.operands.items():
        before = trace.sizes(node.inputs[0]) if node.op_type == "Reshape" else None
        if before and before[0] == Size.of(batch) and operand.held[:1] == [-1]:
            row, width = product(before[1:]), product(operand.means[1:])
            if row.has(Kind.FREE) and width.number and row.divide(width) is None:
                found.append(Condition(row, width, True, node))
    return found[:1]


def _pins(trace: Trace, binding: Binding) -> dict[Condition, list[Symbol]]:
    conditions = [*trace.solver.conditions(), *_flattenings(trace, binding.batch)]
    by_gap = {(c.gap, c.equal): c for c in reversed(conditions)}
    pins = {c: symbols for c in by_gap.values() if (symbols := pinned(c))}
    if not any(binding.batch in symbols for symbols in pins.values()):
        pins |= {c: list(c.gap.symbols) for c in _suspects(trace, binding.batch)}
    return pins


def _solutions(trace: Trace, binding: Binding) -> list[dict[Symbol, int]]:
    """The likeliest traced sizes of the axes that baked numbers or stale annotations speak of."""
    pins = _pins(trace, binding)
    unknowns = list({s: None for symbols in pins.values() for s in symbols if not s.recorded})
    equations = [c for c, symbols in pins.items() if set(symbols) & set(unknowns)]
    # An annotation alone shows what an axis was traced at, but not that the batch is broken.
    for size, number in recovery.hints(trace):
        symbol = size.symbols[0]
        if (
            len(size.symbols) == 1
            and not symbol.recorded
            and symbol not in (*unknowns, binding.batch)
        ):
            unknowns.append(symbol)
            equations.append(Condition(size, Size.of(number), True, trace.nodes[0]))
    return recovery.solve(trace, unknowns, equations) or [{}]


def _recover(job: Job, baseline: Baseline) -> Baseline:
    request = baseline.request
    binding = _as_declared(request).bind()
    if not binding.symbols:
        return baseline
    trace = job.trace(baseline.model, binding)
    pins, (best, *rivals) = _pins(trace, binding), _solutions(trace, binding)
    known = {s: s.traced for s in binding.symbols.values() if s.recorded} | best
    for condition, symbols in pins.items():
        if not set(symbols) <= set(known) or not holds([condition], known):
            message = f"{condition.node.op_type} needs {condition}, and no sizes satisfy every node"
            advice = "if the model does run at some size, give it with --traced NAME=N"
            if given := [s.name for s in symbols if s.name in job.options.traced]:
                message = f"{condition.node.op_type} needs {condition}, which --traced contradicts"
                advice = f"correct --traced {given[0]}, or leave it out"
            raise RefusalError([refused("unknown-trace", condition.node, message, advice)])
    ranges = {
        s: job.options.ranges[n] for n, s in binding.symbols.items() if n in job.options.ranges
    }
    wanted = {s: min(max(s.traced, low), high) for s, (low, high) in ranges.items()}
    sizes = recovery.stand_ins(
        list(binding.symbols.values()), trace.solver.conditions(), known, wanted
    )
    request = request.with_axes(
        traced={s.name: n for s, n in best.items()}, stand_in={s.name: n for s, n in sizes.items()}
    )
    baked = {s.name for symbols in pins.values() for s in symbols} | {s.name for s in best}
    baked |= set(job.options.traced) - {request.batch}
    others = tuple({s.name: n for s, n in row.items()} for row in _distinct(trace, best, rivals))
    return replace(baseline, request=request, baked=frozenset(baked), rivals=others)


def _distinct(
    trace: Trace, best: dict[Symbol, int], rivals: list[dict[Symbol, int]]
) -> list[dict[Symbol, int]]:
    """A few rivals that give the tensors other shapes, and leave no axis at 1 that was not."""
    sizes = list({d.size for t in trace.tensors.values() for d in t.shape or () if not d.static})
    sizes = [size for size in sizes if not size.has(Kind.OPAQUE, Kind.DATA)]
    first = tuple(size.evaluate(best) for size in sizes)
    found = {first: best}
    for row in rivals[:2000]:
        numbers = tuple(size.evaluate(row) for size in sizes)
        near = all(abs(a - b) < max(a, b) / 4 for a, b in zip(first, numbers, strict=True))
        if not near and all((a == 1) == (b == 1) for a, b in zip(first, numbers, strict=True)):
            found.setdefault(numbers, row)
        if len(found) > MAX_RIVALS:
            break
    return list(found.values())[1:]


def _stale(trace: Trace) -> list[Finding]:
    """A finding where an annotation first contradicts the graph."""
    findings, stale = [], set[ir.Value | None]()
    meanings = {str(d.size): d.size for s in trace.reading.inputs.values() for d in s or ()}
    if trace.unruled:
        return []
    for node in trace.nodes:
        for value in node.outputs:
            noted, sizes = annotate.dims_of(value), trace.sizes(value)
            if noted is None or sizes is None or not _contradicts(noted, sizes, meanings):
                continue
            stale.add(value)
            if not stale.intersection(node.inputs):
                message = f"the saved shape of {value.name!r} is not the true one"
                shapes = listed("?" if dim is None else dim for dim in noted), listed(sizes)
                findings.append(Finding("stale-annotation", label(node), "fixed", message, *shapes))
    return findings


def _contradicts(
    noted: tuple[int | str | None, ...], sizes: tuple[Size, ...], meanings: dict[str, Size]
) -> bool:
    def clashes(dim: int | str | None, size: Size) -> bool:
        if dim is None or size.has(Kind.OPAQUE, Kind.DATA):
            return False
        if isinstance(dim, int):
            return size != dim
        return meanings.setdefault(dim, size).traced != size.traced

    return len(noted) != len(sizes) or any(map(clashes, noted, sizes))
