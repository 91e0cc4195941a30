"""Whether the true answers would have shown it if a number in the model follows a length.

A number behind a threshold that no input passed can be anything, and the answers still agree.
"""

from __future__ import annotations

import contextlib
import math

import numpy as np
import onnx_ir as ir

from onnxfix._graphs import key, label
from onnxfix._rewrite.apply import apply
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.expr import const
from onnxfix._shapes.analysis import Origin
from onnxfix._verify.answers.scalars import scalars_like_size
from onnxfix._verify.exam import Exam
from onnxfix._verify.runtime import RunError

MOST_NUMBERS, MOST_SIZES = 4, 3  # each pair of them loads a model


def unseen_number(exam: Exam, name: str) -> str | None:
    """Why the answers say nothing about a number that is a simple function of this axis."""
    symbol, traced = exam.binding.symbols[name], exam.request.axes[name].traced
    sizes = {run.sizes[name] for run in exam.answered if name in run.sizes} - {traced}
    if traced is None or not sizes:
        return None
    users: dict[float, list[ir.Node]] = {}
    for node, number in scalars_like_size(exam.analysis, symbol):
        users.setdefault(number, []).append(node)
    farthest = sorted(sizes, key=lambda size: -abs(math.log(max(size, 1) / traced)))[:MOST_SIZES]
    for nodes in list(users.values())[:MOST_NUMBERS]:
        if not any(_would_show(exam, nodes, name, size, traced) for size in farthest):
            return f"a number at {label(nodes[0])} may follow it, and no answer depends on that"
    return None


def _would_show(exam: Exam, nodes: list[ir.Node], name: str, size: int, traced: int) -> bool:
    """Whether an answer at this size changes if the numbers move as the root of the size does."""
    rewrite, runner = Rewrite(), exam.runner
    for node in nodes:
        for index, value in enumerate(node.inputs):
            tensor = exam.analysis.tensors[value] if value is not None else None
            array = tensor.value if tensor and tensor.origin is Origin.CONSTANT else None
            if array is not None and array.dtype.kind == "f":
                moved = np.asarray(array * math.sqrt(max(size, 1) / traced), array.dtype)
                rewrite.edit(node).operands[index] = const(moved)
    if not any(key(node) in rewrite.edits for node in nodes):
        return True  # integers count positions, which shapes and indices check
    with contextlib.suppress(RunError):
        staged = runner.load(apply(exam.candidate.model, rewrite)[0])
        for run in (run for run in exam.answered if run.sizes.get(name) == size):
            found = runner.tolerance.compare_all(
                staged.names, runner.run(staged, run.feed), run.outputs
            )
            if found is not None and found.certain:
                return True
    return False
