"""Where an inverse STFT ends: as far from its last frame as it began, or with the model's input.

The two are the same number if the input was a whole number of hops, as examples mostly are.
"""

from __future__ import annotations

from onnxfix._shapes import from_exports
from onnxfix._shapes.ops.slicing import END_READERS
from onnxfix._shapes.roles import overlap_add_behind
from onnxfix._shapes.site import Site, Turn
from onnxfix._sizes.algebra import Kind, Size
from onnxfix._sizes.dims import Dim
from onnxfix._sizes.solver import Condition

CODE = "overlap-add-length"


def end_of_overlap_add(op: Site, dim: Dim, start: Size, end: Size) -> Size | None:
    """What the end of a Slice stands for, if it trims the result of an overlap-add."""
    if dim.static or overlap_add_behind(op.node, 0) is None:
        return None
    if start.number is None or end.number is None or not 0 < start.number < end.number < dim.traced:
        return None
    inputs = (symbol.traced for symbol in op.analysis.reading.binding.symbols.values())
    if start + end != dim.traced and end.number - start.number not in inputs:
        return None
    position = op.maybe_baked(end.number)
    op.later(Turn.CUTS, lambda: _settle(op, dim, start, position), after=dim)
    return position.size


def _settle(op: Site, dim: Dim, start: Size, position: Dim) -> None:
    size, end = op.solver.size(dim.size), position.traced
    if not op.solver.size(position.size).has(Kind.MAYBE_BAKED):
        return
    if not size.has(Kind.FREE):
        op.fix(position)
        return
    options = {"frames": size - (size.traced - end)}
    lengths = [s for s in size.symbols if s.kind is Kind.FREE and start + s.traced == end]
    default = "frames" if start + end == size.traced else None
    if lengths and start + Size.of(lengths[0]) != options["frames"]:
        options["input"] = options["limit"] = start + Size.of(lengths[0])
        default = "limit" if default else "input"
    elif lengths:
        default = "frames"
    options["fixed"] = Size.of(end)
    meanings = " or ".join(dict.fromkeys(str(last - start) for last in options.values()))
    message = f"{end - start} samples of an overlap-add are kept, which could mean {meanings}"
    choice = op.choices.ask(CODE, op.node, message, options, default=default)
    op.equal(position, options[choice])
    if choice == "limit":
        from_exports.limit(
            op.analysis, Condition(options["input"], options["frames"], True, op.node)
        )


END_READERS.append(end_of_overlap_add)
