"""Multiply all the steps' inputs by a layer's weights at once, before the Scan.

That more than makes up for what a Scan costs in each step.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from onnxfix._passes.sizes.steps.body import Computed, Key, Outer, Read, State, Term
from onnxfix._passes.sizes.steps.matching import Shapes
from onnxfix._rewrite.expr import Expr, call, ref


def hoisted(terms: dict[Key, Term], results: Iterable[Key], shapes: Shapes) -> dict[Key, Term]:
    """The terms that the results need, with each such product as a read of its own."""
    kept: dict[Key, Term] = {}
    pending = list(results)
    while pending:
        if (key := pending.pop()) in kept:
            continue
        term = terms[key]
        kept[key] = term = (isinstance(term, Computed) and _product(term, terms, shapes)) or term
        if isinstance(term, Computed):
            pending += filter(None, term.operands)
        elif isinstance(term, State):
            pending.append(term.following)
    return kept


def _product(term: Computed, terms: dict[Key, Term], shapes: Shapes) -> Read | None:
    node = term.sample.producer()
    if node is None or node.domain or node.op_type not in ("Gemm", "MatMul"):
        return None
    read, *others = (terms[key] for key in term.operands if key)
    stored = [other.value for other in others if isinstance(other, Outer)]
    ranks = [len(shapes.get(value.name, ())) for value in stored]
    if not isinstance(read, Read) or len(stored) < len(others) or ranks not in ([2], [2, 1]):
        return None
    scales = {node.attributes.get_float(name, 1.0) for name in ("alpha", "beta")}
    is_last = read.pick.axis == len(shapes[read.pick.source]) - 1
    if is_last or scales != {1.0} or node.attributes.get_int("transA"):
        return None
    weights: Expr = ref(stored[0])
    weights = call("Transpose", weights) if node.attributes.get_int("transB") else weights
    product = call("MatMul", read.source, weights)
    return replace(read, source=call("Add", product, ref(stored[1])) if stored[1:] else product)
