"""What agreeing with the original cannot show, since the repair and the check share a guess."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping

from onnxfix._findings import suspects
from onnxfix._graphs import label
from onnxfix._results import Finding
from onnxfix._shapes.baked_axes import pins_of
from onnxfix._shapes.ops import padding, pieces
from onnxfix._sizes.algebra import Size
from onnxfix._sizes.limits import holds
from onnxfix._verify import output_doubts
from onnxfix._verify.evidence import Answer, Comparison
from onnxfix._verify.exam import Exam, where


def maybe_traced(exam: Exam, comparisons: Iterable[Comparison]) -> list[Mapping[str, int]]:
    """The sizes of the true answers that a baked original takes. Any may be the traced ones."""
    request, given = exam.baseline.request.as_declared(), exam.job.options.traced
    answered = [c.sizes for c in comparisons if c.answer is Answer.TRUE]
    if not answered or not any(a.baked and n not in given for n, a in request.axes.items()):
        return []
    analysis = exam.job.analyse(exam.baseline.staged.model, request)
    conditions, binding = analysis.solver.conditions(), analysis.reading.binding
    pinned = any(condition in conditions for condition in pins_of(analysis))
    static = exam.request.axes.keys() - request.axes.keys()
    return [
        sizes
        for sizes in answered
        if pinned and holds(conditions, binding.at(sizes))
        if all(sizes[name] == exam.request.sizes[name] for name in static & sizes.keys())
    ]


def doubt(exam: Exam, name: str, taken: Iterable[Mapping[str, int]]) -> str | None:
    """Why only a true answer can verify the axis. `taken` is from `maybe_traced`."""
    for finding in (f for f in suspects(exam.candidate.findings) if name in f.axes):
        return f"{finding.node} is suspect"
    if not exam.data_outputs:
        return "no output rests on the data"
    if output := output_doubts.frozen(exam, name):
        return f"{output!r} rests on no data, and may have followed {name}"
    axis = exam.request.axes[name]
    if name != exam.request.batch:
        return None
    for sizes in (s for s in taken if axis.baked and s.get(name, axis.size) != axis.size):
        return f"the model may have been traced at {where(dict(sizes))}"
    for finding in (f for f in exam.candidate.findings if _guesses_the_rows(exam, f, name)):
        return f"another piece of {finding.node} may hold the rows"
    holds_sizes = axis.needs_work or any(other.baked for other in exam.request.axes.values())
    if axis.traced not in (1, None) or not holds_sizes:
        return None
    return (
        output_doubts.other_layout(exam, name)
        or output_doubts.other_order(exam, name)
        or output_doubts.other_source(exam, name)
        or output_doubts.left_at_one(exam, name)
    )


def beyond_lone_blocks(exam: Exam, name: str) -> Iterator[Callable[[int], bool]]:
    """For each Pad to what may be one block of several, whether a size would need a second."""
    symbol, (_, top) = exam.binding.symbols[name], exam.prober.bounds(name)
    findings = exam.candidate.findings
    kept = {f.node for f in findings if (f.code, f.after) == (padding.CODE, "fixed")}
    for node in (n for n in exam.analysis.nodes if n.op_type == "Pad" and label(n) in kept):
        for size in exam.analysis.sizes(node.outputs[0]) or ():
            old = (s for s in exam.analysis.sizes(node.inputs[0]) or () if s.symbols == (symbol,))
            for length in (s for s in old if ((size - s).number or 0) > 0):
                test = functools.partial(_exceeds, length, size.traced)
                yield from [test] if top is None or test(top) else []


def _exceeds(size: Size, block: int, at: int) -> bool:
    return int(size.evaluate(dict.fromkeys(size.symbols, at))) > block


def _guesses_the_rows(exam: Exam, finding: Finding, name: str) -> bool:
    """The rows are compared in the layout that the repair gave them, so any layout would pass."""
    is_told = not exam.job.options.assume.keys().isdisjoint((finding.id, finding.code))
    return finding.code == pieces.CODE and finding.id == f"{finding.node}:{name}" and not is_told
