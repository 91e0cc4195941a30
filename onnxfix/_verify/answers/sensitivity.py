"""Whether the true answers would have shown it if a number in the model follows a length.

A number behind a threshold that no input passed can be anything, and the answers still agree.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from onnxfix._graphs import label
from onnxfix._rewrite.apply import apply
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.expr import const
from onnxfix._verify.answers.scalars import numbers_of, scalars_like_size
from onnxfix._verify.exam import Exam
from onnxfix._verify.runtime import RunError

MOST_SIZES = 3  # each loads a model, for each number


def unseen_number(exam: Exam, name: str) -> str | None:
    """Why the answers say nothing about a number that is a simple function of this axis."""
    symbol, traced = exam.binding.symbols[name], exam.request.axes[name].traced
    sizes = {run.sizes[name] for run in exam.answered if name in run.sizes} - {traced}
    if traced is None or not sizes:
        return None
    users: dict[tuple[float, str], list[ir.Node]] = {}  # the layers of a model repeat their numbers
    for node, number in scalars_like_size(exam.analysis, symbol):
        users.setdefault((number, node.op_type), []).append(node)
    farthest = sorted(sizes, key=lambda size: -abs(math.log(max(size, 1) / traced)))[:MOST_SIZES]
    for (number, _), nodes in users.items():
        if not any(
            _would_show(exam, _moved(exam, nodes, number, max(size, 1) / traced), name, size)
            for size in farthest
        ):
            return f"a number at {label(nodes[0])} may follow it, and no answer depends on that"
    return None


def _moved(exam: Exam, nodes: list[ir.Node], number: float, ratio: float) -> Rewrite:
    """The nodes with this number moved as the root of the size is, and by a whole step at least."""
    rewrite, factor = Rewrite(), math.sqrt(ratio)
    whole = np.ceil if ratio > 1 else np.floor
    for node in nodes:
        if "alpha" in node.attributes:
            rewrite.edit(node).attributes["alpha"] = node.attributes["alpha"].value * factor
        for index, array in numbers_of(exam.analysis, node).items():
            if (held := np.abs(array.astype(float)) == number).any():
                moved = whole(number * factor) if array.dtype.kind in "iu" else number * factor
                moved = np.where(held, np.sign(array.astype(float)) * moved, array)
                rewrite.edit(node).operands[index] = const(np.asarray(moved, array.dtype))
    return rewrite


def _would_show(exam: Exam, rewrite: Rewrite, name: str, size: int) -> bool:
    """Whether an answer at this size changes with the rewrite, or the model then fails."""
    runner = exam.runner
    try:
        staged = runner.load(apply(exam.candidate.model, rewrite)[0])
        return any(
            runner.tolerance.first(staged.names, runner.run(staged, run.feed), run.outputs)
            for run in exam.answered
            if run.sizes.get(name) == size
        )
    except RunError as error:
        return error.kind == "run"
