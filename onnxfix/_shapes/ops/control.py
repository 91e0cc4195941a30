"""If, Loop and Scan. Their bodies are analysed like any other graph."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import onnx_ir as ir

from onnxfix._shapes.analysis import Origin, Shape, Tensor
from onnxfix._shapes.facts import TakenBranch, TripCount
from onnxfix._shapes.registry import rule
from onnxfix._shapes.site import Site, UnderivableError
from onnxfix._sizes.algebra import Kind, Size
from onnxfix._sizes.dims import Dim

SQUEEZING = ("Squeeze", "Identity", "Constant")
LATEST_START = 8  # of a counter whose first steps were taken before the loop
# Each operand that limits the trips, with the start of the counter that it limits.
Bounds = dict[tuple[ir.Node, int], int]


def _shapes(op: Site, graph: ir.Graph) -> list[Shape | None]:
    return [op.analysis.shape(value) for value in graph.outputs]


def _either(op: Site, a: Shape, b: Shape) -> Shape:
    """The shape of a value that is sometimes `a` and sometimes `b`."""
    return tuple(
        x
        if x.size == y.size
        else op.equal(x, y)
        if x.traced == y.traced and (x.size - y.size).has(Kind.MAYBE_BAKED)
        else op.unknown()
        for x, y in zip(a, b, strict=True)
    )


@rule("If")
def if_(op: Site) -> None:
    condition, branches = op.tensor(0), [op.attr("else_branch"), op.attr("then_branch")]
    taken = None if condition.value is None else int(bool(condition.value.item()))
    if taken is not None and condition.sizes is None:
        op.note(TakenBranch(branches[taken]))
        op.walk(branches[taken])
        op.results = [op.analysis.tensors[value] for value in branches[taken].outputs]
        return
    if taken is not None and all(n.op_type in SQUEEZING for graph in branches for n in graph):
        # "Squeeze if the size is 1". What follows was written for the rank that was traced.
        op.note(TakenBranch(branches[taken]))
        branches = [branches[taken]] * 2
    for branch in dict.fromkeys(branches):
        op.walk(branch)
    for index, (a, b) in enumerate(zip(*(_shapes(op, g) for g in branches), strict=True)):
        op.results[index].origin = Origin.DATA
        if a is not None and b is not None and len(a) == len(b):
            op.output(_either(op, a, b), index)


def _run_body(op: Site, body: ir.Graph, states: list[int], first_in: int, first_out: int) -> None:
    """Analyse a body whose carried states start as the node's inputs `states`."""
    shapes = [None if op.tensor(index).shape is None else op.shape(index) for index in states]
    inputs = list(body.inputs)[first_in : first_in + len(states)]
    outputs = list(body.outputs)[first_out : first_out + len(states)]
    walked, before = len(op.analysis.nodes), [op.analysis.tensors.get(value) for value in inputs]
    for _ in range(3):
        del op.analysis.nodes[walked:]
        for value, shape, seeded in zip(inputs, shapes, before, strict=True):
            op.analysis.tensors[value] = Tensor(shape, counts=seeded.counts if seeded else None)
        op.walk(body)
        widened = [
            _carried(op, a, op.analysis.shape(v)) for a, v in zip(shapes, outputs, strict=True)
        ]
        if widened == shapes:
            break
        shapes = widened
    for index, shape in enumerate(shapes):
        op.results[index] = Tensor(shape, element=op.analysis.tensors[outputs[index]].element)


def _carried(op: Site, start: Shape | None, end: Shape | None) -> Shape | None:
    if start is None or end is None or len(start) != len(end):
        return None
    found = _either(op, tuple(map(op.solver.resolve, start)), end)
    return tuple(
        new if new.size.has(Kind.DATA) and not old.size.has(Kind.DATA) else old
        for old, new in zip(start, found, strict=True)
    )


def _strip(value: ir.Value | None) -> ir.Value | None:
    """`value` before any Cast or Identity."""
    while value is not None and (node := value.producer()) and node.op_type in ("Cast", "Identity"):
        value = node.inputs[0]
    return value


def _number(op: Site, value: ir.Value | None) -> float | None:
    if value is None:
        return None
    known = op.analysis.tensors.get(value)
    stored = ir.convenience.get_const_tensor(value) if known is None else None
    array = known.value if known is not None else stored.numpy() if stored is not None else None
    return array.item() if array is not None and array.size == 1 else None


@dataclass(frozen=True)
class _Counter:
    """A body input that goes up by 1 in each trip."""

    value: ir.Value
    tested: ir.Value | None  # what a condition compares: its next count, or the trip's number
    start: int = 0


def _counters(op: Site, body: ir.Graph) -> list[_Counter]:
    found = [_Counter(body.inputs[0], body.inputs[0])]
    for index in range(2, len(body.inputs)):
        following = _strip(body.outputs[index - 1])
        step = following.producer() if following is not None else None
        start = _number(op, op.node.inputs[index])
        if step is None or step.op_type != "Add" or start not in range(LATEST_START + 1):
            continue
        operands = [_strip(value) for value in step.inputs]
        if body.inputs[index] in operands and 1 in (_number(op, value) for value in operands):
            found.append(_Counter(body.inputs[index], following, int(start or 0)))
    return found


def _bounds(op: Site, body: ir.Graph, counters: list[_Counter]) -> Bounds:
    """Return the operands that limit the trips, or none if the data can end the loop."""
    bounds = {(op.node, 0): 0} if op.has(0) else {}
    starts = {counter.tested: counter.start for counter in counters}
    tests = [_strip(body.outputs[0])] if op.has(1) else []
    while tests:
        test = tests.pop()
        node = test.producer() if test is not None else None
        if test is body.inputs[1] or _number(op, test) == 1:
            continue
        if node is not None and node.op_type == "And":
            tests += map(_strip, node.inputs)
            continue
        counted = _strip(node.inputs[0]) if node is not None and node.op_type == "Less" else None
        if node is None or counted is None or counted not in starts:
            return {}
        limit = _strip(node.inputs[1])
        index = body.inputs.index(limit) if limit in body.inputs else None
        if index is not None and _strip(body.outputs[index - 1]) is not limit:
            return {}
        bounds[(node, 1) if index is None else (op.node, index)] = starts[counted]
    return bounds


def _lets_one_more_pass(bound: tuple[ir.Node, int], body: ir.Graph) -> bool:
    """Whether it tests the number of the trip that just ended, and not that of the next."""
    return bound[0].op_type == "Less" and _strip(bound[0].inputs[0]) is body.inputs[0]


def _first_tests(op: Site, count: int, starts: Collection[int]) -> list[tuple[ir.Node, int]]:
    """Return the operands with which the condition before the first trip asks `start < end`."""
    ranges = [[start, start + count] for start in starts]
    found, tests = [], [_strip(op.node.inputs[1])] if op.has(1) else []
    for node in (node for test in tests if test is not None and (node := test.producer())):
        tests += map(_strip, node.inputs) if node.op_type == "And" else ()
        if node.op_type == "Less" and [_number(op, value) for value in node.inputs] in ranges:
            found.append((node, 1))
    return list(dict.fromkeys(found))


def _trips(op: Site, body: ir.Graph, bounds: Bounds) -> Dim:
    """Return the number of trips, as far as it is known before the body is analysed."""
    outer = {index: start for (node, index), start in bounds.items() if node is op.node}
    for index, start in outer.items():
        if sizes := [size for size in op.entries(index) if size.symbols]:
            return Dim(sizes[0] - start)
    numbers = {bound: _number(op, _strip(bound[0].inputs[bound[1]])) for bound in bounds}
    if not numbers or None in numbers.values():
        return op.unknown()
    spans = {bound: (number or 0) - bounds[bound] for bound, number in numbers.items()}
    count = int(min(span + _lets_one_more_pass(bound, body) for bound, span in spans.items()))
    holders = [bound for bound in bounds if spans[bound] == count]
    if not holders or not 0 <= count < 2**31 - 1:
        return op.unknown()
    trips = op.maybe_baked(count)
    op.note(TripCount(trips, [*holders, *_first_tests(op, count, {0, *bounds.values()})]))
    return trips


def _trips_from_the_body(op: Site, body: ir.Graph, bounds: Bounds) -> Dim | None:
    """Return the number of trips where the body's one test reads a size, as in `i < seq`."""
    if len(bounds) != 1:
        return None
    ((bound, start),) = bounds.items()
    entries = op.analysis.operand(*bound).sizes
    if entries is None or entries.size != 1 or (end := Size.of(entries.item())).has(Kind.DATA):
        return None
    return Dim(end - start + _lets_one_more_pass(bound, body))


@rule("Loop")
def loop(op: Site) -> None:
    body = op.attr("body")
    counters = _counters(op, body)
    bounds = _bounds(op, body, counters)
    trips = _trips(op, body, bounds)
    op.analysis.tensors[body.inputs[1]] = Tensor(())
    for counter in counters:
        end = Dim(trips.size + counter.start) if counter.start else trips
        op.analysis.tensors[counter.value] = Tensor((), counts=end)
    states = list(range(2, len(op.node.inputs)))
    _run_body(op, body, states, 2, 1)
    if trips.size.has(Kind.DATA):
        trips = _trips_from_the_body(op, body, bounds) or trips
    for index, shape in list(enumerate(_shapes(op, body)[1:]))[len(states) :]:
        op.results[index] = Tensor(None if shape is None else (trips, *shape))


@rule("Optional OptionalGetElement")
def optional(op: Site) -> None:
    op.output(op.along(0))


@rule("OptionalHasElement SequenceLength")
def presence(op: Site) -> None:
    op.output([]).origin = Origin.DATA


@rule("SequenceEmpty SequenceInsert")
def sequence(op: Site) -> None:
    op.results[0] = Tensor(element=op.shape(1) if op.has(1) else None)


@rule("ConcatFromSequence")
def concat_from_sequence(op: Site) -> None:
    element, stacks = op.tensor(0).element, op.attr("new_axis", 0)
    if element is None:
        raise UnderivableError
    axis = op.axis(op.attr("axis"), len(element) + stacks)
    op.output([*element[:axis], op.unknown(), *element[axis + 1 - stacks :]])


@rule("Scan")
def scan(op: Site) -> None:
    body, count = op.attr("body"), op.attr("num_scan_inputs")
    states = list(range(len(op.node.inputs) - count))
    if op.opset < 9:
        raise UnderivableError
    steps: Dim | None = None
    for index, axis in enumerate(op.attr("scan_input_axes") or [0] * count, len(states)):
        dims = list(op.shape(index))
        dim = dims.pop(axis)
        steps = dim if steps is None else op.equal(steps, dim)
        op.analysis.tensors[body.inputs[index]] = Tensor(tuple(dims))
    assert steps is not None
    op.across([steps])
    _run_body(op, body, states, 0, 0)
    stacked = _shapes(op, body)[len(states) :]
    for k, shape in enumerate(stacked):
        op.results[len(states) + k] = Tensor()
        if shape is not None:
            axis = op.axis((op.attr("scan_output_axes") or [0] * len(stacked))[k], len(shape) + 1)
            op.output([*shape[:axis], steps, *shape[axis:]], len(states) + k)
