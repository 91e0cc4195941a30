"""Numbers that a repair leaves as they are, although a source may compute them from a size.

Nothing speaks for that, so no question is asked. Each is still a guess, which true outputs must
confirm before its axis is verified.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import onnx_ir as ir

from onnxfix._families import BROADCASTING
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.expr import call, const, ref, sizes
from onnxfix._shapes import priors, roles
from onnxfix._shapes.analysis import Origin, ShapeAnalysis
from onnxfix._shapes.guesses import Expression, Formula, Guess, axes_of, other_roundings
from onnxfix._shapes.ops.windows import Sliding, Window
from onnxfix._sizes.algebra import Size, Symbol, ceil_div, minimum
from onnxfix._sizes.fitting import USUAL_DIVISORS

CODE, KEPT = "kept-number", "as it is"
SHORT = 8  # entries of a list of numbers, such as the [w, h, w, h] that boxes are divided by
# The operands that an operator writes into its result.
FILLS = {"Pad": slice(2, 3), "Expand": slice(1), "Tile": slice(1), "Concat": slice(None)}
FUNCTIONS: dict[str, Callable[[int], float]] = {
    "{}": lambda n: n,
    "{}-1": lambda n: n - 1,
    "{}+1": lambda n: n + 1,
    "{}/2": lambda n: n / 2,
    "({}-1)/2": lambda n: (n - 1) / 2,
    "sqrt({})": math.sqrt,
    "log({})": lambda n: math.log(max(n, 1)),
    "{0}*{0}": lambda n: n * n,
    "{0}/({0}-1)": lambda n: n / max(n - 1, 1),
}
Write = Callable[[Rewrite, float], None]


def guesses(analysis: ShapeAnalysis, name: str, is_freed: bool) -> Iterator[Guess]:
    """Yield those that concern one input axis. `is_freed` says that it had one size before."""
    binding = analysis.reading.binding
    symbol = binding.symbols[name]
    if symbol.recorded:
        yield from _scalars(analysis, symbol)
        yield from _constant_outputs(analysis, symbol)
    if symbol is not binding.batch:
        yield from _strided_windows(analysis, symbol)
    if symbol is not binding.batch and is_freed:
        yield from _lengths(analysis, symbol)
        yield from _equal_axes(analysis, symbol)


def _guess(
    node: ir.Node, kept: Size, others: Mapping[str, Size | Formula], write: Write | None = None
) -> Iterator[Guess]:
    if readings := {name: size for name, size in others.items() if size != kept}:
        axes = axes_of([kept, *readings.values()])
        yield Guess(CODE, node, {KEPT: kept, **readings}, KEPT, axes=axes, write=write)


def _scalars(analysis: ShapeAnalysis, symbol: Symbol) -> Iterator[Guess]:
    """`Mul(x, 0.25)` at seq=16 may be a division by `sqrt(seq)`."""
    if not (formulas := _formulas(analysis, symbol)):
        return
    values = np.array([formula.function(formula.size.traced) for formula in formulas.values()])
    # A division by a length that was 1 is a division by 1.
    plain = (0.0,) if symbol.traced == 1 else (0.0, 1.0)
    for node in analysis.nodes:
        for number, slack in _numbers(analysis, node):
            fitting = np.abs(values - number) <= slack * number
            if number in plain or not fitting.any():
                continue
            readings: dict[str, Expression] = {KEPT: number}
            readings |= {
                n: f for (n, f), fits in zip(formulas.items(), fitting, strict=True) if fits
            }
            write = functools.partial(_write_scalar, analysis, node, number)
            yield Guess(CODE, node, readings, KEPT, axes=frozenset([symbol.name]), write=write)


def _formulas(analysis: ShapeAnalysis, symbol: Symbol) -> dict[str, Formula]:
    """Return the simple functions of each size that follows the axis, by their text."""
    shapes = (analysis.sizes(value) or () for value in analysis.tensors)
    counts = {
        size for shape in shapes for size in shape if symbol in size.atoms and size.traced > 0
    }
    functions = FUNCTIONS
    if symbol is analysis.reading.binding.batch and not roles.mixing(analysis, symbol):
        # Samples that stay apart have little use for their number, and a 2 is everywhere.
        counts = {Size.of(symbol)} if symbol.traced > priors.NEAR else set()
        functions = {"{}": FUNCTIONS["{}"]}
    found = {}
    for size in sorted(counts, key=lambda size: size.key):
        for text, function in functions.items():
            name = text.format(size if size.symbol else f"({size})")
            found[name] = Formula(size, function)
            found[f"1/({name})"] = Formula(size, functools.partial(_inverse, function))
    return found


def _inverse(function: Callable[[int], float], count: int) -> float:
    return 1 / (function(count) or math.inf)


def _numbers(analysis: ShapeAnalysis, node: ir.Node) -> Iterator[tuple[float, float]]:
    """Yield the magnitude of each number that a node computes with, and its precision."""
    if node.op_type in ("Gemm", "FusedMatMul") and "alpha" in node.attributes:
        yield abs(node.attributes["alpha"].value), 1e-6
    for array in _constants(analysis, node).values():
        if array.size <= SHORT or (array == array.flat[0]).all():
            slack = 2e-3 if array.itemsize == 2 else 1e-6
            numbers = np.unique(np.abs(array.flat[:SHORT].astype(float)))
            yield from ((number, slack) for number in numbers[np.isfinite(numbers)].tolist())


def _constants(analysis: ShapeAnalysis, node: ir.Node) -> dict[int, np.ndarray]:
    """Return the constant operands that a node computes with, fills in, or gives as an output."""
    fills, result = FILLS.get(node.op_type), next(iter(node.outputs), None)
    if result is None:
        return {}
    # Arithmetic on shapes is followed by the analysis.
    computes = node.op_type in (*BROADCASTING, "Clip") and analysis.tensors[result].sizes is None
    if not (computes or fills or (node.op_type == "Identity" and result.is_graph_output())):
        return {}
    operands = list(enumerate(node.inputs))[fills or slice(None)]
    tensors = ((index, analysis.tensors[value]) for index, value in operands if value is not None)
    return {
        index: array
        for index, tensor in tensors
        if tensor.origin is Origin.CONSTANT and (array := tensor.value) is not None and array.size
        if array.dtype.kind == "f" or (not fills and array.dtype.kind in "iu")
    }


def _write_scalar(
    analysis: ShapeAnalysis, node: ir.Node, number: float, rewrite: Rewrite, value: float
) -> None:
    if abs(alpha := node.attributes.get_float("alpha", 0.0)) == number:
        rewrite.edit(node).attributes["alpha"] = math.copysign(value, alpha)
    for index, array in _constants(analysis, node).items():
        if (held := np.abs(floats := array.astype(float)) == number).any():
            moved = np.where(held, np.copysign(value, floats), floats)
            rewrite.edit(node).operands[index] = const(moved.astype(array.dtype))


def _constant_outputs(analysis: ShapeAnalysis, symbol: Symbol) -> Iterator[Guess]:
    """A mask of ones that is `[1, 12]` at seq=12, or `[1, 6]`, may have followed the axis."""
    of_data, traced = roles.outputs_of_data(analysis.model), symbol.traced
    for value in analysis.model.graph.outputs:
        if value in of_data or (node := value.producer()) is None:
            continue
        for count in (size.number or 1 for size in analysis.sizes(value) or ()):
            if min(count, traced) > 1 and max(count, traced) % min(count, traced) == 0:
                size = Size.of(symbol) * count // traced
                yield from _guess(node, Size.of(count), {f"an output of {size}": size})


def _lengths(analysis: ShapeAnalysis, symbol: Symbol) -> Iterator[Guess]:
    """A Pad of 3 at seq=13 may fill up to a multiple of 4. A cut at 6 of 12 may be at the half."""
    for node in analysis.nodes:
        source = _resized_operand(analysis, node)
        before = analysis.sizes(source) or ()
        for after in (analysis.sizes(value) or () for value in node.outputs if before):
            is_idle = node.op_type == "Pad" and after == before
            for axis, (old, new) in enumerate(zip(before, after, strict=False)):
                is_concerned = old.symbols == (symbol,) and set(new.symbols) <= {symbol}
                if not is_concerned or (new == old and not is_idle):
                    continue
                if node.op_type in ("Slice", "Split"):
                    yield from _guess(node, new, _halves(old, new))
                else:
                    write = _padding_writer(analysis, node, axis)
                    others = _idle_paddings(old) if is_idle else _paddings(old, new - old)
                    yield from _guess(node, new - old, others, write)
                    yield from _guess(node, new - old, _to_powers_of_two(old, new), write)


def _resized_operand(analysis: ShapeAnalysis, node: ir.Node) -> ir.Value | None:
    """Return the data that a node cuts or pads. A Concat pads with constants of a single number."""

    def is_filler(value: ir.Value) -> bool:
        tensor = analysis.tensors[value]
        array = None if tensor.origin is Origin.DATA else tensor.value
        return array is not None and bool((array == array.flat[:1]).all())

    if node.op_type == "Concat":
        operands = [value for value in node.inputs if value and not is_filler(value)]
    elif node.op_type in ("Slice", "Split", "Pad") and not _serves_a_window(analysis, node):
        operands = list(filter(None, node.inputs[:1]))
    else:
        return None
    is_data = len(operands) == 1 and analysis.tensors[operands[0]].origin is Origin.DATA
    return operands[0] if is_data else None


def _serves_a_window(analysis: ShapeAnalysis, node: ir.Node) -> bool:
    """Return whether a Pad starts in front, and the windows after it take off just what it adds."""
    pads, users = analysis.operands.get((node, 1)), node.successors()
    if (
        node.op_type != "Pad"
        or not pads
        or all(s == 0 for s in pads.stored[: len(pads.stored) // 2])
    ):
        return False
    lengths = (analysis.sizes(node.inputs[0]) or ())[2:]
    return bool(users) and all(
        user in analysis.facts(Sliding) and (analysis.sizes(user.outputs[0]) or ())[2:] == lengths
        for user in users
    )


def _halves(old: Size, new: Size) -> dict[str, Size]:
    is_plain = new.number is not None or (old - new).number is not None
    halves = (old // 2, ceil_div(old, 2)) if is_plain or new == minimum(old, new.traced) else ()
    return {str(half): half for half in halves if half.traced == new.traced != old.traced}


def _paddings(length: Size, added: Size) -> dict[str, Size]:
    """Return the other formulas for what is added to an axis."""
    if added.number is None:
        whole = length + added
        blocks = [k for k in USUAL_DIVISORS if -length.traced % k == added.traced]
        # Where the formula rounds to 8, the graph has shown that block, so 4 is ruled out.
        larger = (k for k in blocks if whole.number is not None or whole.divide(k) is None)
        multiples = (ceil_div(length, block) * block for block in larger)
        padded = (*other_roundings(whole, but=length.atoms), *multiples)
        return {f"padding to {size}": size - length for size in padded}
    blocks = priors.blocks(length.traced, length.traced + added.number) if added.number > 0 else []
    amounts = {b: b - length % b if b == added else -length % b for b in blocks}
    return {f"padding to a multiple of {block}": amount for block, amount in amounts.items()}


def _idle_paddings(length: Size) -> dict[str, Size]:
    """Return what a Pad that adds nothing at seq=16 may add at other lengths."""
    blocks = [k for k in USUAL_DIVISORS if length.traced % k == 0]
    return {f"padding to a multiple of {block}": -length % block for block in blocks}


def _to_powers_of_two(length: Size, padded: Size) -> dict[str, Formula]:
    """Return the paddings for an FFT that fit: 12 may go to 16, or for a convolution to 32."""

    def added(copies: int, count: int) -> int:
        return (1 << (copies * count - 1).bit_length()) - count

    return {
        f"padding to the power of two from {length * k}": Formula(
            length, functools.partial(added, k)
        )
        for k in (1, 2)
        if added(k, length.traced) == padded.traced - length.traced
    }


def _padding_writer(analysis: ShapeAnalysis, node: ir.Node, axis: int) -> Write | None:
    """Return what changes the amount at the end of one axis of a Pad."""
    pads, rank = analysis.operands.get((node, 1)), len(analysis.sizes(node.outputs[0]) or ())
    if pads is None or pads.attribute or len(pads.stored) != 2 * rank or any(node.inputs[3:]):
        return None

    def write(rewrite: Rewrite, amount: float) -> None:
        change = [Size.of(0)] * 2 * rank
        change[axis + rank] = int(amount) - pads.stored[axis] - pads.stored[axis + rank]
        operands = rewrite.edit(node).operands
        operands[1] = call("Add", operands.get(1) or ref(node.inputs[1]), sizes(change))

    return write


def _strided_windows(analysis: ShapeAnalysis, symbol: Symbol) -> Iterator[Guess]:
    """The padding of a convolution or a pool may fill its last window, as SAME padding does."""
    for node, fact in analysis.facts(Sliding).items():
        source = node.inputs[0].producer() if node.inputs[0] is not None else None
        unpadded = analysis.sizes(source.inputs[0]) if source and source.op_type == "Pad" else None
        for axis, window in enumerate(fact.windows, 2):
            size, total = window.dim.size, Size.of(window.before + window.after)
            if size.symbols != (symbol,):
                continue
            is_padded = unpadded is not None and bool((size - unpadded[axis]).number)
            if is_padded or _may_be_same(window):
                filled = total + (size.traced - size) % window.stride
                yield from _guess(node, total, {"padding that fills the last window": filled})
            if symbol.recorded:
                for own in _own_paddings(window):
                    yield from _guess(node, total - own, _paddings(size, total - own))


def _may_be_same(window: Window) -> bool:
    pads = window.before, window.after
    if all(symbol.recorded for symbol in window.dim.size.symbols):
        return any(pads) and pads == window.same_padding
    return window.before != window.after


def _own_paddings(window: Window) -> range:
    """Return what the window may have padded before an optimiser fused a Pad into it."""
    pads = window.before, window.after
    spare = sum(pads) + 1 - window.span.traced
    is_unusual = spare > 0 or (spare and pads[0] != pads[1] and pads != window.same_padding)
    return range(0, 2 * min(pads) + 1, 2) if is_unusual else range(0)


def _equal_axes(analysis: ShapeAnalysis, symbol: Symbol) -> Iterator[Guess]:
    """In a square example, any number that was taken for the height may be the width."""
    binding = analysis.reading.binding
    for other in binding.symbols.values():
        if other is not binding.batch and other.recorded and other.traced == symbol.traced:
            for node in analysis.nodes[-1:]:
                yield from _guess(
                    node,
                    Size.of(symbol),
                    {f"{other.name} in place of {symbol.name}": Size.of(other)},
                )
