"""The shift that turns scores by relative position into scores by key.

x[T,P] -> a column of zeros in front -> Reshape [P+1,T] -> Slice [1:] -> Reshape [T,P]

These Reshapes skew the rows on purpose, so strides say nothing about them. The shift works for
P = 2*T - 1 distances, or for P = T.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnxfix._shapes.analysis import Origin
from onnxfix._shapes.facts import Shifted
from onnxfix._shapes.site import Site
from onnxfix._sizes.algebra import Kind
from onnxfix._sizes.dims import Dim

STEPS = (
    ("Pad", "Concat"),
    ("Reshape",),
    ("Slice",),
)  # where P = T, an exporter may drop the last Reshape


def recognise(op: Site) -> bool:
    node = op.node
    if node.op_type == "MatMul" and op.tensor(1).origin is Origin.CONSTANT and leads(node, STEPS):
        # The product's rule would take a stored matrix for a layer's weights, which cannot grow.
        left, right = op.shape(0), op.shape(1)
        if min(len(left), len(right)) > 1:
            relate(op, left[-2], right[-1])
    if node.op_type != "Reshape" or not op.tensor(0).shape or len(shape := op.shape(0)) < 2:
        return False
    source = source_of(node)
    if source is not None and source.op_type in STEPS[0] and leads(node, STEPS[2:]):
        queries, parts = shape[-2], shape[-1].parts
        if len(parts) < 2 or parts[0].size != 1 or not _swaps(op):
            return False
        fact = Shifted(queries, Dim(shape[-1].size - 1))
        if not relate(op, queries, fact.distances):
            op.fix(queries)
    elif (first := source_of(source)) and first in op.analysis.facts(Shifted) and _swaps(op):
        fact = op.analysis.facts(Shifted)[first]
    else:
        return False
    op.note(fact)
    dims = [*shape[:-2], shape[-1], shape[-2]]
    op.operand(1, op.entries(1), [dim.size for dim in dims])
    op.output(dims)
    return True


def source_of(node: ir.Node | None) -> ir.Node | None:
    return None if node is None or node.inputs[0] is None else node.inputs[0].producer()


def leads(node: ir.Node, steps: Sequence[tuple[str, ...]]) -> bool:
    """Whether a chain of nodes with these operators follows the node."""
    return not steps or any(
        user.op_type in steps[0] and leads(user, steps[1:]) for user in node.successors()
    )


def _swaps(op: Site) -> bool:
    """Whether a Reshape exchanges the lengths of the last two axes, and keeps the others."""
    *outer, rows, columns = (dim.traced for dim in op.shape(0))
    wanted, stored = [*outer, columns, rows], [size.traced for size in op.entries(1)]
    pairs = zip(stored, wanted, strict=False)
    return len(stored) == len(wanted) and all(entry in (n, -1, 0) for entry, n in pairs)


def relate(op: Site, queries: Dim, distances: Dim) -> bool:
    """Make the number of distances follow that of the queries. False if it cannot."""
    size = op.solver.size(distances.size)
    if queries.static or size.has(Kind.FREE):
        return True
    for wanted in (queries.size * 2 - 1, queries.size):
        if wanted.traced == size.traced and size.has(Kind.MAYBE_BAKED):
            op.equal(distances, wanted)
            return True
    return False
