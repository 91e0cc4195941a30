"""Other readings of a size, which fit the trace as well, and which an answer must rule out."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator

import onnx_ir as ir

from onnxfix._graphs import label
from onnxfix._shapes.analysis import Origin
from onnxfix._shapes.ops import resize, slicing, trimming
from onnxfix._sizes.algebra import Size, ceil_div, minimum
from onnxfix._verify import remainders
from onnxfix._verify.exam import Exam

NEARBY = 256  # sizes among which two readings of one size must part, if they ever do
GUESSES = (resize.CODE, trimming.CODE, slicing.CUT)


def of_axis(exam: Exam, name: str) -> Iterator[tuple[str, Callable[[int], bool]]]:
    """Each node with another reading, and a test of whether that differs at a size of the axis."""
    analysis, symbol = exam.analysis, exam.binding.symbols[name]
    asked = (f for f in exam.candidate.findings if f.code in GUESSES)
    guessed = {f.node: f.code for f in asked if f.status == "assumed"}
    is_freed = exam.request.axes[name].needs_work and name != exam.request.batch
    gaps: dict[Size, ir.Node] = {}
    for node in analysis.nodes:
        code = guessed.get(label(node)) if guessed else None
        is_cut = is_freed and node.op_type in ("Slice", "Split")
        if not code and not (is_cut and analysis.operand(node, 0).origin is Origin.DATA):
            continue
        before = analysis.sizes(node.inputs[0]) or ()
        for after in (analysis.sizes(value) or () for value in node.outputs):
            for old, new in zip(before, after, strict=False):
                if old.symbols == (symbol,) and old.traced and set(new.symbols) <= {symbol}:
                    gaps = {new - other: node for other in _readings(code, old, new)} | gaps
    tests = [(n, functools.partial(_is_not_zero, gap)) for gap, n in gaps.items() if gap != 0]
    for pad, size, block in remainders.undone_paddings(exam, name):
        tests.append((pad, functools.partial(_is_multiple, size, block)))
    for node, test in tests:
        if nearest(exam, name, test) is not None:
            yield label(node), test


def nearest(exam: Exam, name: str, test: Callable[[int], bool]) -> int | None:
    """The size of the axis that passes a test, as close to the traced one as may be."""
    sizes = exam.request.sizes
    nearby = itertools.islice(exam.prober.fitting(sizes, name, sizes[name]), NEARBY)
    return next(filter(test, nearby), None)


def _readings(code: str | None, old: Size, new: Size) -> list[Size]:
    """What else a node may make of the length `old`. `code` is that of the guess, if it was one."""
    offset = old + new.traced - old.traced
    if code in (resize.CODE, trimming.CODE):
        # It goes back to the input's length, and may as well follow its own operand. The two are
        # the same at every length that a stride before it divides as it did the traced one.
        own = old * new.traced // old.traced if code == resize.CODE else offset
        return [own] if new.symbols else []
    # A share of the length is the same as a number or an offset, at sizes next to the traced one.
    plain = [new if new == new.traced else minimum(old, new.traced), offset]
    if new.traced == old.traced or (code is None and new not in plain):
        return []
    parts = [part for n in ((2, 3, 4) if code else (2,)) for part in (old // n, ceil_div(old, n))]
    shares = [share for part in parts for share in (part, old - part)]
    if code is None:
        return [share for share in shares if share.traced == new.traced]
    return plain + [share + new.traced - share.traced for share in shares]


def _is_not_zero(size: Size, at: int) -> bool:
    return bool(size.evaluate(dict.fromkeys(size.symbols, at)))


def _is_multiple(size: Size, block: int, at: int) -> bool:
    """There the source may pad nothing, whichever divisor of the block it pads to."""
    return int(size.evaluate(dict.fromkeys(size.symbols, at))) % block == 0
