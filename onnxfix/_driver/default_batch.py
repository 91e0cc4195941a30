"""The batch axis of a static model, when nobody named one."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace

import onnx_ir as ir

from onnxfix._driver.layouts import is_lone_image
from onnxfix._driver.search import Delivery, Search
from onnxfix._families import RECURRENT
from onnxfix._findings import NoVerdictError, RefusalError
from onnxfix._graphs import real_inputs
from onnxfix._options import Multiple
from onnxfix._results import Finding
from onnxfix._shapes.request import FreeAxis, Request
from onnxfix._shapes.roles import state_axes

NAME = "batch"


def free(search: Search, check_only: bool) -> Delivery | Finding:
    """Free the batch. Nobody asked for that, so a failure is only a note."""
    node, why, advice = None, "no axis holds independent rows", None
    for request in _candidates(search):
        if check_only:
            message = f"the batch is fixed at {request.sizes[NAME]}"
            return Finding("fixed-batch", None, "note", message, advice="a repair frees it")
        try:
            return search.deliver(request)
        except NoVerdictError:
            raise
        except RefusalError as refusal:
            node, why = refusal.findings[0].node, refusal.findings[0].message
            advice = refusal.findings[0].advice if refusal.findings[0].id else None
            advice = "--loop-batch frees it" if "loop_batch" in search.suggest(request) else advice
    return Finding("fixed-batch", node, "note", f"the batch stays fixed: {why}", advice=advice)


def _candidates(search: Search) -> Iterator[Request]:
    """Axis 0, or axis 1 where rows along axis 0 mix and those along axis 1 do not."""
    values = [
        v for v in real_inputs(search.start.model) if isinstance(v.type, ir.TensorType) and v.shape
    ]
    if not values or any(map(is_lone_image, values)):
        return
    states = {}
    if any(node.op_type in RECURRENT for node in search.start.model.graph.all_nodes()):
        states = state_axes(search.start.job.analyse(search.start.model, search.survey.request))
    lead = max(values, key=lambda value: (value not in states, min(len(value.shape or ()), 2)))
    terms = search.survey.request.inputs[lead.name or ""] or ()
    if not isinstance(terms[0], int) or NAME in search.survey.request.axes:
        return
    batched = functools.partial(_with_batch, search.survey.request, states, lead)
    first = batched(values, 0)
    mixers = search.mixers(first)
    if mixers and len(terms) > 2 and isinstance(terms[1], int):
        second = batched(values, 1)
        if not search.mixers(second):
            yield second
    # Statistics over a batch leave it a batch. Any other mixing means that it is none.
    if all(node.op_type.startswith(("Reduce", "BatchNorm")) for node in mixers):
        yield first
        vectors = [value for value in values if value is not lead and len(value.shape or ()) == 1]
        if any(value.name in first.batch_axes for value in vectors):  # they may be settings
            yield batched([value for value in values if value not in vectors], 0)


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
