"""Lay exports at several sizes side by side, and compute each constant that moved.

Before: Div(sum, 12.0), Div(sum, 17.0) and Div(sum, 19.0), for lengths of 12, 17 and 19.
After:  Div(sum, Cast(Gather(Shape(x), 1))).

A constant whose shape moved is left to the engine, which knows ranges, masks and tables.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxfix._analysis.sizes import Kind
from onnxfix._analysis.trace import Reading, Trace
from onnxfix._analysis.walk import analyse
from onnxfix._findings import Finding, RefusalError, label, listed
from onnxfix._passes import annotate, tidy
from onnxfix._passes.emit import Emitter
from onnxfix._pipeline.request import Request
from onnxfix._plan.expr import Expr, call, const, ref
from onnxfix.torch._exporters import Draft
from onnxfix.torch._formulas import Term, fit
from onnxfix.torch._reference import feed_of

MOST_ENTRIES = 16  # of a constant that is fitted entry by entry
Row = Sequence[ir.Node]  # the same node in each export


def refit(drafts: Sequence[Draft], remarks: list[Finding]) -> Draft:
    """The first draft with formulas for constants. What fits none is added to `remarks`."""
    traces = [_trace(draft) for draft in drafts]
    model = traces[0].model
    emitter = Emitter(model)
    sizes: dict[tuple[float, ...], Term] = {}
    for values in zip(*(trace.model.graph.inputs for trace in traces), strict=False):
        _add_sizes(sizes, values, traces)
    findings = []
    for row in _aligned([trace.model for trace in traces]):
        node = row[0]
        remarks += _moved_attributes(row)
        for index, arrays in _moved_constants(row):
            shown = ", ".join(map(_show, arrays))
            if (formula := _formula(arrays, list(sizes.values()))) is not None:
                emitter.move_to(model.graph, node)
                node.replace_input_with(index, emitter.emit(formula[0]))
                message = f"operand {index} was {shown} in the exports"
                before = _show(arrays[0])
                findings.append(
                    Finding("moved-constant", label(node), "fixed", message, before, formula[1])
                )
            elif len({array.shape for array in arrays}) == 1:
                message = f"operand {index} was {shown} in the exports, which fits no formula"
                remarks.append(Finding("moved-constant", label(node), "found", message))
        for values in zip(*(each.outputs for each in row), strict=True):
            _add_sizes(sizes, values, traces)
    tidy.drop_unused(model)
    return replace(drafts[0], model=model, notes=(*drafts[0].notes, *findings))


def _trace(draft: Draft) -> Trace:
    """The sizes of all tensors in a copy of the draft, at the sizes of its example."""
    model = tidy.prepare(draft.model)[0]
    annotate.strip(model)
    feed = feed_of(draft.arguments, draft.inputs, model)
    request = Request({name: array.shape for name, array in feed.items()})
    return analyse(model, Reading(request.bind().inputs))


def _add_sizes(
    known: dict[tuple[float, ...], Term], values: Sequence[ir.Value], traces: Sequence[Trace]
) -> None:
    """Note each axis of a tensor that moved in a way not seen before."""
    if not all(value.name and value in t.tensors for value, t in zip(values, traces, strict=True)):
        return
    shapes = [trace.sizes(value) or () for value, trace in zip(values, traces, strict=True)]
    if len(set(map(len, shapes))) > 1:
        return
    for axis, column in enumerate(zip(*shapes, strict=True)):
        numbers = tuple(float(size.traced) for size in column)
        if len(set(numbers)) > 1 and not any(s.has(Kind.DATA, Kind.OPAQUE) for s in column):
            expr = call("Gather", call("Shape", ref(values[0])), const([axis], np.int64))
            known.setdefault(numbers, Term(numbers, expr, f"{values[0].name}.shape[{axis}]"))


def _constant(value: ir.Value | None) -> ir.TensorProtocol | None:
    """Exporters merge equal constants, some of them through an Identity."""
    while value is not None and (node := value.producer()) and node.op_type == "Identity":
        value = node.inputs[0]
    return None if value is None else ir.convenience.get_const_tensor(value)


def _aligned(models: Sequence[ir.Model]) -> list[Row]:
    columns = [[n for n in model.graph if _constant(n.outputs[0]) is None] for model in models]
    kinds = [[(n.op_type, len(n.inputs), len(n.outputs)) for n in nodes] for nodes in columns]
    if any(other != kinds[0] for other in kinds):
        counts = listed(map(len, columns))
        message = f"at other sizes the exporter writes other nodes ({counts} of them)"
        advice = "a Python loop or branch follows a size; write it with tensor operations"
        raise RefusalError([Finding("graph-varies", None, "found", message, advice=advice)])
    return list(zip(*columns, strict=True))


def _moved_constants(row: Row) -> Iterator[tuple[int, list[np.ndarray]]]:
    for index, operands in enumerate(zip(*(node.inputs for node in row), strict=True)):
        arrays = [tensor.numpy() for value in operands if (tensor := _constant(value)) is not None]
        if len(arrays) == len(row) and len({array.tobytes() for array in arrays}) > 1:
            yield index, arrays


def _moved_attributes(row: Row) -> Iterator[Finding]:
    for name, attribute in row[0].attributes.items():
        if attribute.type.name in ("INT", "INTS", "FLOAT", "FLOATS"):
            shown = [str(getattr(node.attributes.get(name), "value", None)) for node in row]
            if len(set(shown)) > 1:
                message = f"the attribute {name} was {', '.join(shown)} in the exports"
                yield Finding("moved-attribute", label(row[0]), "found", message)


def _formula(arrays: Sequence[np.ndarray], sizes: Sequence[Term]) -> tuple[Expr, str] | None:
    first = arrays[0]
    if first.dtype.kind not in "iuf" or not all(array.size for array in arrays):
        return None
    if first.size > 1 and all((array == array.flat[0]).all() for array in arrays):
        column = np.array([array.flat[0] for array in arrays])
        term = fit(column, sizes) if len(set(column)) > 1 else None
        ones = const(np.ones_like(first))
        return None if term is None else (call("Mul", ones, term.expr), f"all {term.text}")
    if first.size > MOST_ENTRIES or any(array.shape != first.shape for array in arrays):
        return None
    terms = []
    for column in np.stack([array.ravel() for array in arrays], axis=1):
        still = Term((), const(column[:1]), f"{column[0]:g}")
        if (term := still if len(set(column)) == 1 else fit(column, sizes)) is None:
            return None
        terms.append(term)
    expr = call("Concat", *(t.expr for t in terms), axis=0) if len(terms) > 1 else terms[0].expr
    if first.ndim != 1:
        expr = call("Reshape", expr, const(first.shape, np.int64))
    return expr, listed(term.text for term in terms) if first.ndim else terms[0].text


def _show(array: np.ndarray) -> str:
    if array.size > MOST_ENTRIES:
        return f"a tensor of {listed(array.shape)}"
    entries = [f"{entry:g}" for entry in array.ravel().tolist()]
    return listed(entries) if array.ndim else entries[0]
