"""Find the static input axes that must follow the freed ones, as a mask follows its cache."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from onnxfix._driver.loop import PassLoop
from onnxfix._driver.request import dims_by_position
from onnxfix._graphs import dims_of, real_inputs
from onnxfix._options import Multiple
from onnxfix._results import Finding
from onnxfix._shapes import related_axes
from onnxfix._shapes.analysis import ShapeAnalysis
from onnxfix._shapes.request import FreeAxis, Request
from onnxfix._shapes.roles import is_mask
from onnxfix._sizes.algebra import Size

Place = tuple[str, int]  # an input, and one of its axes


def has_loose_mask(loop: PassLoop, request: Request) -> bool:
    """A mask that is read by index may be too long without an error, so no refusal shows it."""
    lengths = {
        n: a for n, a in request.independent.items() if n != request.batch and not a.declared
    }
    masks = {value.name for value in real_inputs(loop.model) if is_mask(value)}
    own = (n for n in lengths if {value for value, _, _ in request.places(n)} <= masks)
    return bool(lengths) and (any(own) or any(name in masks for name, _ in _unnamed(loop, request)))


def tie_names(loop: PassLoop, request: Request) -> Request:
    """Return the request with the axes tied that meet in a node, as in `a[batch, 8] + b[n, 8]`.

    Traced at 1, either would broadcast against the other, so no refusal shows that they are one.
    """
    while _may_meet_at_one(request):
        ties = _ties(loop.analyse_for_repair(request), request, [])
        if (found := next((tie for tie in ties if tie[1].symbol), None)) is None:
            break
        request = request.with_axes(follows=dict([found]))
    return request


def _may_meet_at_one(request: Request) -> bool:
    """Whether the batch and another input's axis may both have been 1, and one is to be freed."""
    if (batch := request.independent.get(request.batch or "")) is None:
        return False
    inputs = request.batch_axes.keys()
    return any(
        (batch.needs_work or axis.needs_work)
        and {batch.traced, axis.traced} <= {1, None}
        and inputs.isdisjoint(value for value, _, _ in request.places(name))
        for name, axis in request.independent.items()
    )


def derive(loop: PassLoop, request: Request) -> Request:
    """The request with each axis tied that the graph needs to be a sum or a multiple of others."""
    if len(request.inputs) < 2 or not request.to_free:
        return request
    unnamed, seen = _unnamed(loop, request), _analyse(loop, request).sizes_seen()
    numbers = {size.traced for size in seen}
    spots = {f"{n}[{a}]": (n, a) for (n, a), size in unnamed.items() if size in numbers}
    trial = _freeing(request, spots, unnamed)
    while found := next(_ties(_analyse(loop, trial), trial, list(spots)), None):
        trial = trial.with_axes(follows=dict([found]))
    loose = {name: trial.axes[name].size for name in spots if trial.axes[name].follows is None}
    tied = fixing(trial, loose)
    for name in (name for name in spots if name in tied.axes):
        tied = _renamed(tied, name, str(tied.axes[name].follows))
    return tied


def fixing(request: Request, pins: Mapping[str, int]) -> Request:
    """The request with these axes as numbers, also within the axes that follow from them."""
    fixed = request.fixing(pins)
    for name, axis in fixed.axes.items():
        if axis.follows is not None and axis.follows.number is not None:
            fixed = fixed.fixing({name: axis.follows.number})
        elif axis.follows is not None and name == str(request.axes[name].follows):
            fixed = _renamed(fixed, name, str(axis.follows))
    return fixed


def notes(asked: Request, tied: Request) -> Iterator[Finding]:
    """A note for each tie that `asked` does not spell out."""
    shapes, before = tied.bind().inputs, asked.dims()
    for name, axis in tied.axes.items():
        if axis.follows is None or (name in asked.axes and asked.axes[name].follows is not None):
            continue
        value, position = next(
            (value, position)
            for value, terms in tied.inputs.items()
            for position, term in enumerate(terms or ())
            if isinstance(term, Multiple) and term.name == name
        )
        size, old = (shapes[value] or ())[position].size, (before[value] or ())[position]
        message = f"axis {position} of {value!r} must follow other axes"
        yield Finding("related-axis", None, "note", message, str(old), str(size))


def _unnamed(loop: PassLoop, request: Request) -> dict[Place, int]:
    """The sizes above 1 that neither the file calls dynamic nor the options speak of."""
    found = {}
    for value in real_inputs(loop.model):
        name = value.name or ""
        given = dims_by_position(name, dims_of(value), loop.goal.options.shapes.get(name, {}))
        for axis, term in enumerate(request.inputs[name] or ()):
            if isinstance(term, int) and term > 1 and axis not in given:
                found[name, axis] = term
    return found


def _freeing(request: Request, spots: dict[str, Place], sizes: dict[Place, int]) -> Request:
    terms = {place: Multiple(name) for name, place in spots.items()}
    inputs = {
        name: old and tuple(terms.get((name, axis), term) for axis, term in enumerate(old))
        for name, old in request.inputs.items()
    }
    axes = {name: FreeAxis(False, sizes[place]) for name, place in spots.items()}
    return replace(request, inputs=inputs, axes={**request.axes, **axes})


def _analyse(loop: PassLoop, request: Request) -> ShapeAnalysis:
    at_one = request.batch is not None and request.axes[request.batch].size == 1
    return loop.analyse_for_repair(request.at_traced_batch() if at_one else request)


def _ties(
    analysis: ShapeAnalysis, request: Request, unnamed: list[str]
) -> Iterator[tuple[str, Size]]:
    for symbol, size in related_axes.ties(analysis):
        if size.symbol and (size.symbol.name in unnamed or symbol.name == request.batch):
            symbol, size = size.symbol, Size.of(symbol)
        if size.symbol and request.axes[symbol.name].declared and size.symbol.name != request.batch:
            symbol, size = size.symbol, Size.of(symbol)
        axis = request.axes[symbol.name]
        own = {value for value, _, _ in request.places(symbol.name)}
        others = {value for s in size.symbols for value, _, _ in request.places(s.name)}
        # Two axes of one input that must be equal are more likely a limit, as of a square image.
        may_follow = not axis.pin and (not axis.declared or size.symbol is not None)
        if may_follow and own.isdisjoint(others):
            yield symbol.name, size


def _renamed(request: Request, old: str, new: str) -> Request:
    inputs = {
        name: terms and tuple(Multiple(new) if term == Multiple(old) else term for term in terms)
        for name, terms in request.inputs.items()
    }
    axes = {name: axis for name, axis in request.axes.items() if name != old}
    return replace(request, inputs=inputs, axes={new: request.axes[old]} | axes)
