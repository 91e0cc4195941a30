"""Numbers in and just after a Scan that equal the number of its steps, as in a mean over them."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from onnxfix._passes.sizes.scalars.forms import ONE, Form, Match, constant, is_uniform
from onnxfix._shapes.analysis import ShapeAnalysis
from onnxfix._shapes.priors import NEAR, SMALL
from onnxfix._sizes.algebra import Kind

AFTER = 3  # nodes


def find(analysis: ShapeAnalysis) -> Iterator[Match]:
    for across in (a for a in analysis.across if a.node.op_type == "Scan"):
        scan, size = across.node, analysis.solver.size(across.dim.size)
        if not size.has(Kind.FREE) or size.traced <= NEAR:
            continue
        sums = {user for value in _sums(scan) for user in value.consumers()}
        near = list(scan.successors())
        for _ in range(AFTER - 1):
            near += [user for node in near for user in node.successors()]
        for node in dict.fromkeys([*scan.attributes["body"].value, *near]):
            for index in {"Mul": (0, 1), "Div": (1,)}.get(node.op_type, ()):
                form = Form(ONE, size, sure=node in sums)
                form = form.inverse() if node.op_type == "Div" else form
                array = constant(analysis, node, index)
                if array is not None and is_uniform(array) and form.fits(array.flat[0]):
                    common = size.traced <= SMALL and node not in sums
                    yield Match(node, index, array, [[form]], common)


def _sums(scan: ir.Node) -> Iterator[ir.Value]:
    """The final states to which each step only adds something."""
    body = scan.attributes["body"].value
    count = len(scan.inputs) - scan.attributes["num_scan_inputs"].value
    for state, following, final in zip(
        body.inputs[:count], body.outputs, scan.outputs, strict=False
    ):
        node = following.producer()
        while node is not None and node.op_type == "Identity":
            node = node.inputs[0].producer()
        if node is not None and node.op_type == "Add" and state in node.inputs:
            yield final
