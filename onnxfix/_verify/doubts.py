"""What agreeing with the original cannot show, since the repair and the check share a guess."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping

from onnxfix._findings import suspects
from onnxfix._graphs import label
from onnxfix._results import Finding
from onnxfix._shapes.baked_axes import pins_of
from onnxfix._shapes.ops import padding, pieces, resize, trimming
from onnxfix._sizes.algebra import Size
from onnxfix._sizes.limits import holds
from onnxfix._verify import output_doubts
from onnxfix._verify.evidence import Answer, Comparison
from onnxfix._verify.exam import Exam, where

NEARBY = 256  # sizes among which two readings of one size must part, if they ever do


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
    if axis.traced == 1 and axis.needs_work:
        return (
            output_doubts.other_layout(exam, name)
            or output_doubts.other_order(exam, name)
            or output_doubts.after_squeeze(exam)
        )
    return None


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


def other_readings(exam: Exam, name: str) -> Iterator[tuple[str, Callable[[int], bool]]]:
    """Each node whose size was a guess, with a test of whether the other reading differs at a size.

    A Resize or a cut that goes back to the input's length may as well follow its own operand. The
    two are the same at every length that a stride before it divides as it did the traced one.
    """
    symbol, sizes = exam.binding.symbols[name], exam.request.sizes
    asked = (f for f in exam.candidate.findings if f.code in (resize.CODE, trimming.CODE))
    guessed = {f.node: f.code for f in asked if f.status == "assumed"}
    for node in (n for n in exam.analysis.nodes if guessed and label(n) in guessed):
        before, after = (exam.analysis.sizes(v) or () for v in (node.inputs[0], node.outputs[0]))
        for old, new in zip(before, after, strict=False):
            if old.symbols == new.symbols == (symbol,) and old.traced:
                resized = guessed[label(node)] == resize.CODE
                own = old * new.traced // old.traced if resized else old + new.traced - old.traced
                test = functools.partial(_is_not_zero, new - own)
                nearby = itertools.islice(exam.prober.fitting(sizes, name, sizes[name]), NEARBY)
                yield from [(label(node), test)] if any(map(test, nearby)) else []


def _is_not_zero(size: Size, at: int) -> bool:
    return bool(size.evaluate(dict.fromkeys(size.symbols, at)))


def _guesses_the_rows(exam: Exam, finding: Finding, name: str) -> bool:
    """The rows are compared in the layout that the repair gave them, so any layout would pass."""
    is_told = not exam.job.options.assume.keys().isdisjoint((finding.id, finding.code))
    return finding.code == pieces.CODE and finding.id == f"{finding.node}:{name}" and not is_told
