"""Find where a model makes NaN or infinity, and check a change that is to end that."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix._graphs import key, last_node, real_inputs, with_bodies
from onnxfix._rewrite.saved_shapes import stripped
from onnxfix._shapes.request import Request
from onnxfix._verify.baseline import EVALUATED, ORIGINAL, UNCOMPARED, BaselineRun, Verdict
from onnxfix._verify.feeds import STYLES, amplified, signals
from onnxfix._verify.job import Job
from onnxfix._verify.runner import Feed, Outputs
from onnxfix._verify.runtime import RunError

FACTORS = (16, 256, 0)  # louder inputs, and zeros


def bad_entries(result: Any) -> np.ndarray:
    """Return which elements are NaN or infinite."""
    is_float = isinstance(result, np.ndarray) and result.dtype.kind in "fV"
    return ~np.isfinite(result) if is_float else np.zeros((), bool)


def _is_finite(results: Sequence[Any]) -> bool:
    return not any(bad_entries(result).any() for result in results)


def _feeds(job: Job, model: ir.Model, request: Request) -> Iterator[Feed]:
    """Yield an ordinary input with a padded mask, harder ones, and the user's own."""
    assert job.sampler is not None
    binding = request.bind()
    yield job.feed(binding, {})
    plain = job.feed(binding, {}, sampler=replace(job.sampler, style=STYLES[0]))
    names = signals(plain, real_inputs(model))
    yield plain
    yield from (amplified(plain, names, factor, signed=True) for factor in FACTORS)
    yield job.feed(binding, {}, sampler=replace(job.sampler, style="zeros"))
    yield from (example.inputs for example in job.given)


def overflowing(job: Job, model: ir.Model, request: Request, names: Sequence[str]) -> set[str]:
    """Return each of these nodes that, for some input, is the first of them not to be finite.

    It counts only where an output is then not finite either. A node in a body is judged by the
    node that holds the body.
    """
    model, found = stripped(model), set[str]()
    owners = {key(inner): node for node in model.graph for inner in with_bodies(node)}
    nodes = list(dict.fromkeys(owners[name] for name in names))
    outputs = [value.name or "" for value in model.graph.outputs if value.producer()]
    exposed = list(dict.fromkeys([*outputs, *(key(node) for node in nodes)]))
    staged = job.runner.exposing(model, exposed)
    for feed in _feeds(job, model, request):
        with contextlib.suppress(RunError):
            results = dict(zip(exposed, job.runner.run(staged, feed), strict=True))
            if not _is_finite([results[name] for name in outputs]):
                bad = [node for node in nodes if not _is_finite([results[key(node)]])]
                found |= {name for name in names if owners[name] in bad[:1]}
    return found


def check_twin(job: Job, request: Request, before: ir.Model, after: ir.Model) -> Verdict:
    """The new model must agree with the old one wherever that is finite, on an ordinary input."""
    runner, models = job.runner, [stripped(before), stripped(after)]
    old, new = map(runner.load, models)
    against = f"{ORIGINAL}, wherever that is finite"
    try:
        feed = job.first_run(old, request.bind())[0]
        want, got = (runner.run(staged, feed) for staged in (old, new))
    except RunError as error:
        return Verdict(against, str(error), last_node(after), error)
    if all(bad_entries(result).all() for result in want):
        return UNCOMPARED
    if (why := runner.tolerance.first(new.names, got, _filled(want, got))) is None:
        return Verdict(against)
    with contextlib.suppress(RunError):  # the runtime's Sigmoid has few digits far from 0
        want, got = (runner.evaluate(staged, feed) for staged in (old, new))
        if runner.tolerance.first(new.names, got, _filled(want, got)) is None:
            return EVALUATED
    return Verdict(against, why, last_node(after))


def _filled(want: Outputs, got: Outputs) -> Outputs:
    return [
        np.where(bad, b, a) if (bad := bad_entries(a)).any() and a.shape == np.shape(b) else a
        for a, b in zip(want, got, strict=True)
    ]


def first_source(job: Job, baseline: BaselineRun) -> ir.Node | None:
    """Return the first node that makes the NaN or infinity which the baseline gives.

    An infinity that is stored, as for masked logits, is meant, and has no such node.
    """
    model, runs = baseline.staged.model, [run for run in baseline.runs if not _is_finite(run[1])]
    if not runs:
        return None
    feed, outputs = runs[-1]
    nodes = [node for node in model.graph if key(node)]
    try:
        results = job.runner.run(job.runner.exposing(model, [key(n) for n in nodes]), feed)
    except RunError:
        return last_node(model)
    values = {node.outputs[0]: result for node, result in zip(nodes, results, strict=True)}
    has_nan = any(np.isnan(out[bad]).any() for out in outputs if (bad := bad_entries(out)).any())
    ends = [v for v, out in zip(model.graph.outputs, outputs, strict=True) if _is_bad(out, has_nan)]
    sources = set(_sources(ends, values, only_nan=has_nan))
    return next((node for node in model.graph if node in sources), None)


def _sources(
    ends: Sequence[ir.Value], values: Mapping[ir.Value, Any], *, only_nan: bool
) -> Iterator[ir.Node]:
    """Yield the nodes that make such a number out of finite ones.

    The search goes back from the outputs, so that a NaN which a Where drops is passed over.
    """
    pending = list(ends)
    for value in pending:
        if (node := value.producer()) is None:
            continue
        operands = [v for inner in with_bodies(node) for v in inner.inputs if v]
        causes = [v for v in operands if _is_bad(values.get(v), only_nan)]
        pending += [v for v in causes if v not in pending]
        is_stored = node.op_type in ("Constant", "ConstantOfShape")
        is_stored = is_stored or any(_is_bad(_stored(v), only_nan) for v in operands)
        if not causes and (only_nan or not is_stored):
            yield node


def _stored(value: ir.Value) -> np.ndarray | None:
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def _is_bad(result: Any, only_nan: bool) -> bool:
    bad = bad_entries(result)
    return bool(bad.any() and (not only_nan or np.isnan(result[bad]).any()))
