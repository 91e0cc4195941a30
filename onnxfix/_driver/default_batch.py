"""The batch axis of a static model, when nobody named one."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace

import onnx_ir as ir

from onnxfix._driver.layouts import is_lone_image
from onnxfix._driver.search import Delivery, Failure, Search, Start, mixing_nodes
from onnxfix._driver.suggestion import suggest
from onnxfix._errors import InputError
from onnxfix._families import RECURRENT
from onnxfix._findings import NoVerdictError, SuspectError
from onnxfix._graphs import real_inputs
from onnxfix._options import Multiple
from onnxfix._results import Finding
from onnxfix._shapes.request import FreeAxis, Request
from onnxfix._shapes.roles import state_axes

NAME = "batch"


def free(search: Search, start: Start, check_only: bool) -> Delivery | Failure | Finding:
    """Free the batch. A refusal is only a note, unless a `--range` has asked for the batch."""
    is_asked_for = NAME in search.job.options.ranges
    if not (requests := list(_candidates(start))):
        if is_asked_for:
            raise InputError("--range: no axis holds independent samples; name one with --shape")
        return _stays_fixed(None, "no axis holds independent samples")
    if check_only:
        message = f"the batch is fixed at {requests[0].sizes[NAME]}"
        return Finding("fixed-batch", None, "note", message, advice="a repair will try to free it")
    result = search.run(start, requests)
    if is_asked_for or isinstance(result, Delivery):
        return result
    if isinstance(result.refusal, NoVerdictError | SuspectError):
        return result
    first = result.refusal.findings[0]
    if "loop_batch" in suggest(search, result, lambda keywords: True):
        return _stays_fixed(first.node, first.message, "--loop-batch frees it")
    return _stays_fixed(first.node, first.message, first.advice if first.id else None)


def _stays_fixed(node: str | None, why: str, advice: str | None = None) -> Finding:
    return Finding("fixed-batch", node, "note", f"the batch stays fixed: {why}", advice=advice)


def _candidates(start: Start) -> Iterator[Request]:
    """Axis 0, or axis 1 where rows along axis 0 mix and those along axis 1 do not."""
    values = _may_have_a_batch(start)
    if not values or any(map(is_lone_image, values)):
        return
    states = {}
    if any(node.op_type in RECURRENT for node in start.loop.model.graph.all_nodes()):
        states = state_axes(start.loop.job.analyse(start.loop.model, start.survey.request))
    lead = max(values, key=lambda value: (value not in states, min(len(value.shape or ()), 2)))
    terms = start.survey.request.inputs[lead.name or ""] or ()
    if not isinstance(terms[0], int) or NAME in start.survey.request.axes:
        return
    batched = functools.partial(_with_batch, start.survey.request, states, lead)
    first = batched(values, 0)
    mixing = mixing_nodes(start.loop, first)
    if mixing and len(terms) > 2 and isinstance(terms[1], int):
        second = batched(values, 1)
        if not mixing_nodes(start.loop, second):
            yield second
    # Statistics over a batch leave it a batch. Any other mixing means that it is none.
    if all(node.op_type.startswith(("Reduce", "BatchNorm")) for node in mixing):
        yield first
        vectors = [value for value in values if value is not lead and len(value.shape or ()) == 1]
        if any(value.name in first.batch_axes for value in vectors):  # they may be settings
            yield batched([value for value in values if value not in vectors], 0)


def _may_have_a_batch(start: Start) -> list[ir.Value]:
    """Return the inputs that have an axis, and do not set an operator up as its scales do."""
    sampler = start.loop.job.sampler
    settings = {name for name, role in sampler.roles.items() if role.entries} if sampler else set()
    tensors = (v for v in real_inputs(start.loop.model) if isinstance(v.type, ir.TensorType))
    return [value for value in tensors if value.shape and value.name not in settings]


def _with_batch(
    request: Request,
    states: Mapping[ir.Value, int],
    lead: ir.Value,
    values: list[ir.Value],
    axis: int,
) -> Request:
    rows = (request.inputs[lead.name or ""] or ())[axis]
    assert isinstance(rows, int)
    inputs = dict(request.inputs)
    for value in values:
        terms = list(inputs[value.name or ""] or ())
        order = (
            [axis] if value is lead else [states[value]] if value in states else [axis, 1 - axis]
        )
        if found := [a for a in order if a < len(terms) and terms[a] == rows]:
            terms[found[0]] = Multiple(NAME)
            inputs[value.name or ""] = tuple(terms)
    return replace(
        request, inputs=inputs, axes={NAME: FreeAxis(False, rows), **request.axes}, batch=NAME
    )
