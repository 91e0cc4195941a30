"""Lay exports at several sizes side by side, and compute each constant that moved.

Before: Div(sum, 12.0), Div(sum, 17.0) and Div(sum, 19.0), for lengths of 12, 17 and 19.
After:  Div(sum, Cast(Gather(Shape(x), 1))).

A constant whose shape moved is left to the engine, which knows ranges, masks and tables.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from onnxfix._driver import open_loop, open_model
from onnxfix._findings import RefusalError
from onnxfix._graphs import label
from onnxfix._options import Options
from onnxfix._passes import Stage
from onnxfix._passes.base import Context, Pass
from onnxfix._results import Finding, listed
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.expr import Expr, call, const, ref
from onnxfix._shapes.analysis import Reading, ShapeAnalysis
from onnxfix._shapes.request import Request
from onnxfix._shapes.walk import analyse
from onnxfix._sizes.algebra import Kind
from onnxfix.torch._exporters import Draft
from onnxfix.torch._formulas import Term, fit
from onnxfix.torch._reference import feed_of

MOST_ENTRIES = 16  # of a constant that is fitted entry by entry
Row = Sequence[ir.Node]  # the same node in each export


def refit(drafts: Sequence[Draft], remarks: list[Finding]) -> Draft:
    """The first draft with formulas for constants. What fits none is added to `remarks`."""
    first, others = drafts[0], [_analyse(draft) for draft in drafts[1:]]
    feed = feed_of(first.arguments, first.inputs, first.model)
    options = Options(inputs={name: array for name, array in feed.items() if array.size})
    request = _request(first)
    with open_model(first.model, options) as document, open_loop(document, options) as loop:
        loop.run(Stage.OPEN, request)
        loop.job.analyse(loop.model, request)
        loop.start_checks(request)
        loop.apply([Pass("moved-constant", functools.partial(_plan, others, remarks))], request)
        notes = (*first.notes, *loop.findings)
        return replace(first, model=document.to_ir(loop.model), notes=notes, passes=(*loop.runs,))


def _plan(others: Sequence[ShapeAnalysis], remarks: list[Finding], context: Context) -> Rewrite:
    rewrite, analyses = Rewrite(), [context.analysis, *others]
    sizes: dict[tuple[float, ...], Term] = {}
    for values in zip(*(analysis.model.graph.inputs for analysis in analyses), strict=False):
        _add_sizes(sizes, values, analyses)
    for row in _aligned([analysis.model for analysis in analyses]):
        node = row[0]
        remarks += _moved_attributes(row)
        for index, arrays in _moved_constants(row):
            message = f"operand {index} was {', '.join(map(_show, arrays))} in the exports"
            if (formula := _formula(arrays, list(sizes.values()))) is not None:
                rewrite.edit(node).operands[index] = formula[0]
                rewrite.found("moved-constant", node, message, _show(arrays[0]), formula[1])
            elif len({array.shape for array in arrays}) == 1:
                message += ", which fits no formula"
                remarks.append(Finding("moved-constant", label(node), "found", message))
        for values in zip(*(each.outputs for each in row), strict=True):
            _add_sizes(sizes, values, analyses)
    return rewrite


def _request(draft: Draft) -> Request:
    feed = feed_of(draft.arguments, draft.inputs, draft.model)
    return Request({name: array.shape for name, array in feed.items()})


def _analyse(draft: Draft) -> ShapeAnalysis:
    """The sizes of all tensors in a copy of the draft, at the sizes of its example."""
    model = InlinePass()(draft.model.clone()).model
    return analyse(model, Reading(_request(draft).bind()))


def _add_sizes(
    known: dict[tuple[float, ...], Term],
    values: Sequence[ir.Value],
    analyses: Sequence[ShapeAnalysis],
) -> None:
    """Note each axis of a tensor that moved in a way not seen before."""
    if not all(
        value.name and value in t.tensors for value, t in zip(values, analyses, strict=True)
    ):
        return
    shapes = [analysis.sizes(value) or () for value, analysis in zip(values, analyses, strict=True)]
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
