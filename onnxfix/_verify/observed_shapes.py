"""Where the runtime runs a model that the analysis says cannot run, the analysis is wrong."""

from __future__ import annotations

import contextlib

import numpy as np
import onnx_ir as ir

from onnxfix._graphs import key
from onnxfix._rewrite.saved_shapes import stripped
from onnxfix._shapes import traced
from onnxfix._shapes.analysis import ShapeAnalysis
from onnxfix._shapes.facts import Unenforced, Unruled
from onnxfix._shapes.request import Request
from onnxfix._sizes.algebra import Kind
from onnxfix._sizes.limits import holds, pinned
from onnxfix._sizes.solver import Condition
from onnxfix._verify.job import Job
from onnxfix._verify.runner import Feed
from onnxfix._verify.runtime import RunError


def overrule_rules(job: Job, model: ir.Model, request: Request) -> None:
    """Run `model` at sizes that it is said not to take, and overrule each rule that said so."""
    overruled: set[str] = set()
    while job.options.verify and (
        restrictions := _restrictions(analysis := job.analyse(model, request))
    ):
        binding = analysis.reading.binding
        others = [c for c in analysis.solver.conditions() if c not in restrictions]
        known = {symbol: symbol.traced for symbol in binding.symbols.values() if symbol.recorded}
        sizes = traced.size_hints(list(binding.symbols.values()), others, known, {})
        if not (broken := [c for c in restrictions if not holds([c], sizes)]):
            return
        working = request.with_axes(size_hint={symbol.name: n for symbol, n in sizes.items()})
        bare = stripped(model)
        try:
            if broken[0].gap.symbols:  # most often a baked size, for which one try is enough
                job.runner.run(job.runner.load(bare), feed := job.feed(working.bind(), {}))
            else:
                feed = job.first_run(job.runner.load(bare), working.bind())[0]
        except RunError:
            return
        node = _first_misprediction(job, job.analyse(bare, working), feed, key(broken[0].node))
        if key(node := node or broken[0].node) in overruled:
            return
        overruled.add(key(node))
        job.overrule(node)


def _restrictions(analysis: ShapeAnalysis) -> list[Condition]:
    """The conditions that hold at no size, or at one, and that the runtime would stop at."""
    graph, unenforced = analysis.model.graph, analysis.facts(Unenforced)
    conditions = [c for c in analysis.solver.conditions() if c.node not in unenforced]
    # A run says nothing of a baked size in a body, which it may not have entered.
    gaps = {(c.gap, c.equal): c for c in conditions if c.node.graph is graph}
    denied = {gap for gap, condition in gaps.items() if pinned(condition)}
    return [
        c
        for c in conditions
        if c.gap.number is not None or (c.node.graph is graph and (c.gap, c.equal) in denied)
    ]


def _first_misprediction(
    job: Job, analysis: ShapeAnalysis, feed: Feed, last: str
) -> ir.Node | None:
    """The first node before `last` whose result has another shape than its rule gives."""
    values = []
    for node in analysis.model.graph:
        if key(node) == last:
            break
        values += [v for v in node.outputs if v.name and node not in analysis.facts(Unruled)]
    with contextlib.suppress(RunError):
        staged = job.runner.exposing(analysis.model, [value.name or "" for value in values])
        for value, result in zip(values, job.runner.run(staged, feed), strict=True):
            sizes = analysis.sizes(value)
            if sizes is None or not isinstance(result, np.ndarray):
                continue
            pairs = zip(sizes, result.shape, strict=False)
            if len(sizes) != result.ndim or any(
                size.traced != n and not size.has(Kind.DATA, Kind.OPAQUE) for size, n in pairs
            ):
                return value.producer()
    return None
