"""Shapes and orders of the outputs that the source may have had, and the original cannot show."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnxfix._families import LAYERS, LENGTHENING, RECURRENT, REGROUPING, VIEWS
from onnxfix._graphs import downstream, label
from onnxfix._passes.batch import squeezed
from onnxfix._passes.batch.layouts import ONE
from onnxfix._shapes.analysis import ShapeAnalysis
from onnxfix._shapes.roles import behind, holds_no_rows, maker
from onnxfix._sizes.algebra import Size, product
from onnxfix._verify.exam import Exam

Shape = Sequence[Size]
FIRST_STATES = (5, 6)  # operands of a recurrence


def frozen(exam: Exam, name: str) -> str | None:
    """An output that rests on no data and lacks the axis. Its size or its values may hold it."""
    analysis, axis, symbol = exam.analysis, exam.request.axes[name], exam.binding.symbols[name]
    for value in exam.outputs_without_data:
        shape, said = analysis.sizes(value) or (), exam.binding.outputs.get(value.name or "", ())
        is_declared = len(said) == len(shape) and any(s and symbol in s.symbols for s in said)
        if (is_declared or axis.needs_work) and not any(symbol in s.symbols for s in shape):
            return value.name
    return None


def left_at_one(exam: Exam, name: str) -> str | None:
    """An output with a 1 and no batch."""
    symbol = exam.binding.symbols[name]
    for value in (v for v in exam.analysis.model.graph.outputs if v.name in exam.data_outputs):
        shape = exam.analysis.sizes(value) or ()
        if ONE in shape and not any(symbol in size.symbols for size in shape):
            return f"an axis of size 1 in {value.name!r} may be the batch"
    return None


def other_order(exam: Exam, name: str) -> str | None:
    """Rows that were moved to lie one after the other. Left alone, they would take turns."""
    analysis, batch = exam.analysis, Size.of(exam.binding.symbols[name])
    moved, lifted = _moved_and_lifted(exam)
    flat = [v for v in analysis.model.graph.outputs if _joins(analysis.sizes(v) or (), batch)]
    for node in (n for n in analysis.nodes if flat and (moved or lifted)):
        joined = [v for v in node.outputs if _joins(analysis.sizes(v) or (), batch)]
        joined = joined if label(node) in moved else []
        if node.op_type in LENGTHENING and label(node) in lifted:
            joined = list(node.outputs)
        reached = downstream(analysis.model, joined)
        for value in (v for v in flat if v in reached):
            return f"the rows in {value.name!r} may take turns, from {label(node)} on"
    return None


def _moved_and_lifted(exam: Exam) -> tuple[set[str | None], set[str | None]]:
    """The nodes at which the batch changed its axis, and those that were shifted to make room."""
    found = [f for f in exam.candidate.findings if f.code == "batch-moved"]
    return {f.node for f in found if f.before}, {f.node for f in found if not f.before}


def other_source(exam: Exam, name: str) -> str | None:
    """The graph of a single row may show that the source puts a larger batch elsewhere."""
    if (model := exam.candidate.unbatched) is None:
        return None
    analysis = exam.job.analyse(model, exam.request.at_traced_batch())
    axes, lost = squeezed.follow(analysis, exam.request.batch_axes)
    batch = Size.of(exam.binding.symbols[name])
    shapes = {v.name: exam.analysis.sizes(v) or () for v in exam.analysis.model.graph.outputs}
    longer = (n for n in analysis.nodes if n.op_type in LENGTHENING and n.outputs[0] not in axes)
    lengthened = downstream(model, (n.outputs[0] for n in longer if axes.keys() & set(n.inputs)))
    views = (node for node in analysis.nodes if node.op_type in REGROUPING)
    guessed = squeezed.after_several_ones(analysis, views)
    turning, columns = _after_inner_batch(analysis, axes)
    for value in (v for v in model.graph.outputs if v.name not in exam.request.required):
        row, shape = analysis.sizes(value) or (), shapes.get(value.name, ())
        if row and value in lost and (node := lost[value].rearranged) is not None:
            return f"{label(node)} may put the batch elsewhere in {value.name!r}"
        if value in lost and value in guessed and ONE in row:
            return f"an axis of size 1 in {value.name!r} may be the batch"
        if value in columns and shape[1:][-1:] == (batch,):
            return f"the last axis of {value.name!r} may be a 1, after rows that take turns"
        if (value in lengthened or value in turning) and _joins(shape, batch):
            return f"the rows in {value.name!r} may take turns"
        axis = shape.index(batch) if batch in shape and len(row) == len(shape) else None
        if axis is None or not holds_no_rows(analysis, value, axis):
            continue
        node = maker(analysis, value, axis)
        # Code for a single row may well put the batch back in front.
        if node and (axis or node.op_type in LAYERS or value in turning):
            return f"the batch of {value.name!r} is on an axis that {label(node)} made"
    return None


def _after_inner_batch(
    analysis: ShapeAnalysis, axes: Mapping[ir.Value, int]
) -> tuple[set[ir.Value], set[ir.Value]]:
    """What follows from the views of a single row that have the batch behind a longer axis.

    First from those that drop it, up to where it is back, and then from those that end in a 1.
    """
    dropped, columns = [], []
    for node in (n for n in analysis.nodes if n.op_type in VIEWS):
        source, result = node.inputs[0], node.outputs[0]
        old, new = (analysis.sizes(value) or () for value in (source, result))
        if source is None or product(old[: axes.get(source, 0)]) == ONE:
            continue
        if not axes.get(result):  # a 1 in front may be a literal one
            dropped.append(result)
        elif node.op_type in REGROUPING and axes[result] == len(new) - 1:
            columns.append(result)
    regaining = [node for node in analysis.nodes if any(axes.get(v) for v in node.outputs)]
    return downstream(analysis.model, dropped, regaining), downstream(analysis.model, columns)


def _joins(shape: Shape, batch: Size) -> bool:
    """Whether the batch shares its axis with something else."""
    return batch not in shape and any(size.divide(batch) is not None for size in shape)


def other_layout(exam: Exam, name: str) -> str | None:
    """An optimiser may drop a view that only moves axes of size 1, and with it the batch."""
    analysis, batch = exam.analysis, Size.of(exam.binding.symbols[name])
    shapes = {v.name: shape for v in analysis.model.graph.outputs if (shape := analysis.sizes(v))}
    # A view that ends the graph shows that the layout was changed, and not how.
    viewed = {v.name for v in analysis.model.graph.outputs if _only_moves_ones(analysis, v, batch)}
    declared = {v.name: axis for v, axis, size in analysis.output_demands() if size == batch}
    states = _states(analysis)
    given = (shape for key, shape in exam.binding.inputs.items() if key not in states)
    inputs = [[dim.size for dim in shape or ()] for shape in given]
    like_input = any(_stands_behind_ones(shape, batch) for shape in inputs)
    swapped = _swapped_with_a_length(exam, batch, inputs)
    for output, shape in shapes.items():
        if output in declared and shape[declared[output]] == batch:
            continue
        first, last = shape[0], shape[-1]
        is_usual = like_input or (output in states and len(shape) == 3 and shape[1] == batch)
        if (first, last) == (1, batch) or (_stands_behind_ones(shape, batch) and not is_usual):
            return f"an earlier axis of {output!r} may be the batch"
        if output in viewed:
            return f"another axis of size 1 in {output!r} may be the batch"
        if output in swapped:
            return f"the batch of {output!r} was moved past a length that may have been traced at 1"
        others = (other for other in shapes.values() if other is not shape)
        alone = not any(other[0] == first and 1 not in other for other in others)
        if _joins(shape, batch) and alone and any(size.traced == 1 for size in shape):
            return f"an axis of size 1 in {output!r} may be the batch"
    return None


def _swapped_with_a_length(exam: Exam, batch: Size, inputs: Sequence[Shape]) -> set[str | None]:
    """Outputs after a move of the batch, which have it on another side of a length than any input.

    If the length was traced at 1 too, a Reshape's `[-1, 1]` fits both orders.
    """
    analysis, symbols = exam.analysis, exam.binding.symbols
    lengths = [Size.of(symbols[n]) for n, a in exam.request.independent.items() if a.traced is None]
    moved, _ = _moved_and_lifted(exam)
    starts = (value for node in analysis.nodes if label(node) in moved for value in node.outputs)
    reached = downstream(analysis.model, starts)

    def orders(shape: Shape) -> set[tuple[Size, bool]]:
        found = (length for length in lengths if length in shape and batch in shape)
        return {(length, shape.index(length) < shape.index(batch)) for length in found}

    given = {order for shape in inputs for order in orders(shape)}
    opposite = {(length, not is_first) for length, is_first in given} - given
    outputs = (value for value in analysis.model.graph.outputs if value in reached)
    return {value.name for value in outputs if opposite & orders(analysis.sizes(value) or ())}


def _states(analysis: ShapeAnalysis) -> set[str | None]:
    """The names of what goes into the first state of a recurrence, or comes from its last."""
    cells = [node for node in analysis.nodes if node.op_type in RECURRENT]
    if not cells:
        return set()
    lasts = downstream(analysis.model, (v for node in cells for v in node.outputs[1:]), but=cells)
    steps = downstream(analysis.model, (v for node in cells for v in node.outputs[:1]), but=cells)
    uses = (
        use for node in cells for i in FIRST_STATES if node.inputs[i:] for use in behind(node, i)
    )
    return {v.name for v in (*(lasts - steps), *(node.inputs[i] for node, i in uses)) if v}


def _only_moves_ones(analysis: ShapeAnalysis, value: ir.Value, batch: Size) -> bool:
    """Whether a view made the value, had the batch behind a 1, and kept the shape up to there."""
    node = value.producer()
    if node is None or node.op_type not in ("Reshape", "Transpose"):
        return False
    old, new = (analysis.sizes(v) or () for v in (node.inputs[0], value))
    end = old.index(batch) + 1 if node.op_type == "Reshape" and batch in old[1:] else None
    is_kept = [size.traced for size in old[:end]] == [size.traced for size in new[:end]]
    sides = (old, new) if node.op_type == "Reshape" else (new,)  # a Transpose says where it goes
    return is_kept and any(_stands_behind_ones(shape, batch) for shape in sides)


def _stands_behind_ones(shape: Shape, batch: Size) -> bool:
    return batch in shape and any(size.traced == 1 for size in shape[: shape.index(batch)])
