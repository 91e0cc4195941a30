"""Say in words how the samples lie along an output axis that they share with something else."""

from __future__ import annotations

from collections.abc import Iterator

from onnxfix._driver.loop import PassLoop
from onnxfix._results import Finding, listed
from onnxfix._shapes.guesses import Choices
from onnxfix._sizes.algebra import Kind, Size
from onnxfix._sizes.dims import Dim

ROWS = 7  # at which the samples of a flattened axis are found by their stride


def notes(loop: PassLoop) -> Iterator[Finding]:
    """Yield a note for each axis such as `7*batch`, where the repair has freed the batch."""
    request = loop.goal.request
    if request.batch not in request.to_free:
        return
    names = (str(dim) for value in loop.model.graph.outputs for dim in value.shape or ())
    if all(name.isdigit() or name in request.axes or name == "None" for name in names):
        return
    request = request.with_axes(traced={request.batch or "": ROWS})
    analysis = loop.analyse_for_repair(request, Choices({}))  # the answers were about the original
    batch = analysis.reading.batch
    assert batch is not None
    for value in loop.model.graph.outputs:
        for axis, dim in enumerate(map(analysis.solver.structured, analysis.shape(value) or ())):
            if (
                analysis.reading.holds_batch(dim.size)
                and dim.size != batch
                and not dim.size.has(Kind.DATA)
            ):
                message = f"axis {axis} of {value.name!r} is {dim.size}, and {_order(dim, batch)}"
                yield Finding("merged-batch", None, "note", message)


def _order(dim: Dim, batch: Size) -> str:
    if dim.parts:
        return f"joins pieces of {listed(part.size for part in dim.parts)}, one after the other"
    factors = [factor.size for factor in dim.factors]
    if batch not in factors:
        return "the file does not show in which order the samples lie along it"
    if factors[0] == batch:
        return "holds all of one sample before the next"
    return f"interleaves the samples, in the order of {listed(factors)}"
