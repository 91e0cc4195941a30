"""Drawing a program, and the sizes and data to try it at."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from . import ops
from .choices import Choices, Unfit
from .dims import BATCH, Dim, Sizes, shape_at
from .graph import Graph, Node, Tensor, largest
from .steps import KINDS, Kind
from .steps.hidden import of_mixed_scale

OPSETS = (17, 13, 18, 11, 14, 21, 23, 9)
OPTIMISERS = ("onnxscript", "onnxsim", "onnxslim")
ASKS = (
    *["nothing"] * 4,
    "reference",
    "reference",
    "reference and range",
    "range up to the trace",
    "range up to the trace",
    "fixed size",
    "answer at the traced size",
    "answer at a new size",
)
MIN_STEPS, MAX_STEPS = 3, 15
VOCABULARY = 11
LOUD = 12
# A prime above the length of either table of kinds, so that it steps through every entry.
_STRIDE = 1009

# One letter for each axis of the first input; "c" is a fixed size.
_LAYOUTS = (
    *("btc", "bchw", "bct", "tbc", "bt", "bhwc", "bctc", "bc"),
    *("btc", "bchw", "tb", "cbt", "bhw", "btc", "tcb", "bccc"),
)
_AXES = {"t": "seq", "h": "height", "w": "width"}
_ROW_WISE = [kind for kind in KINDS if not kind.couples_rows for _ in range(kind.weight)]
_COUPLING = [kind for kind in KINDS if kind.couples_rows for _ in range(kind.weight)]


@dataclass(frozen=True)
class Step:
    kind: str
    nodes: Sequence[Node]


@dataclass(frozen=True)
class Style:
    """How the exporter wrote the file."""

    constant_nodes: bool
    shared_constants: bool
    unnamed_nodes: bool
    annotated: bool
    optimiser: str | None


@dataclass(frozen=True, repr=False)
class Program:
    graph: Graph
    steps: Sequence[Step]
    outputs: Sequence[Tensor]
    # False where a step couples the rows, even if earlier steps happen to have made them equal.
    independent: bool
    style: Style
    ask: str  # what the user gives besides the shapes; see `asks`
    # An output whose last axis has one column in thousands and one below 1.
    mixed: Tensor | None

    @property
    def traced(self) -> Sizes:
        return self.graph.traced

    def runs_at(self, sizes: Sizes) -> bool:
        return all(holds(sizes) for holds in self.graph.conditions)

    def feed(self, sizes: Sizes, seed: int = 0) -> dict[str, np.ndarray]:
        rng = np.random.default_rng([*sizes.values(), seed])
        feed = {}
        for x in self.graph.inputs:
            shape = shape_at(x.tensor.dims, sizes)
            feed[x.tensor.name] = (
                rng.standard_normal(shape, np.float32) * (LOUD if x.loud else 1)
                if x.bound is None
                else rng.integers(x.bound, size=shape)
            )
        return feed

    def other_sizes(self, free: Sequence[str]) -> list[Sizes]:
        """Sizes at which the program runs: smaller, larger and mixed, and unlike each other."""
        rng = random.Random(len(self.graph.nodes))
        found: list[Sizes] = []
        for grows in ((1, 1, 1), (0, 0, 0), (1, 0, 1), (0, 1, 0), (1, 1, 1)):
            sizes = dict(self.traced)
            for name, grow in zip(free, grows, strict=False):
                n = self.traced[name]
                options = range(n + 1, largest(name, n) + 1) if grow else range(1, n)
                options = [k for k in options if self.runs_at({**sizes, name: k})]
                unlike = [k for k in options if k not in sizes.values()]
                sizes[name] = rng.choice(unlike or options or [n])
            found.append(sizes)
        found.append({**self.traced, BATCH: 1})
        return [s for i, s in enumerate(found) if s != self.traced and s not in found[:i]]

    def __repr__(self) -> str:
        rows = "independent" if self.independent else "coupled"
        lines = [f"opset {self.graph.opset}, traced at {self.traced}, {rows} rows", str(self.style)]
        lines += [f"input {x.tensor.name}{list(x.tensor.dims)}" for x in self.graph.inputs]
        for step in self.steps:
            lines += [f"{step.kind}:", *(f"    {node}" for node in step.nodes)]
        lines += [f"output {x.name}{list(x.dims)}" for x in self.outputs]
        return "\n".join(lines)


def draw(choose: Choices, optimisers: Sequence[str] = OPTIMISERS) -> Program:
    batch = choose.pick([1, 2, 1, 3, 1, 4, 1, 2])
    g = Graph(choose, choose.pick(OPSETS), batch)
    steps = _start(g)
    count = MIN_STEPS + choose.below(MAX_STEPS - MIN_STEPS + 1)
    coupled_at = len(steps) + choose.below(count - len(steps))
    independent = batch == 1 or not choose.one_in(4)
    while len(steps) < count:
        couple = not independent and len(steps) == coupled_at
        steps.append(_step(g, _COUPLING if couple else _ROW_WISE))

    results = [g.history[-1]]
    while len(results) < 3 and choose.one_in(4):
        results.append(choose.pick(g.history[1:]))
    if not independent:
        # Later steps may cancel the coupling, so one output shows it directly.
        results.append(steps[coupled_at].nodes[-1].outputs[0])
    mark = len(g.nodes)
    outputs = [_present(g, x) for x in dict.fromkeys(results)]
    mixed = g.attempt(lambda g, _: of_mixed_scale(g, outputs[0])) if choose.one_in(8) else None
    outputs[0] = mixed or outputs[0]
    if g.nodes[mark:]:
        steps.append(Step("mixed_scale" if mixed else "output", g.nodes[mark:]))
    optimiser = choose.pick(optimisers) if optimisers and choose.one_in(3) else None
    style = Style(choose.one_in(2), choose.one_in(2), choose.one_in(4), choose.one_in(2), optimiser)
    return Program(g, steps, outputs, independent, style, choose.pick(ASKS), mixed)


def _start(g: Graph) -> list[Step]:
    layout = g.choose.pick(_LAYOUTS)
    named = {"b": Dim.named(BATCH)} | {k: g.new_axis(_AXES[k]) for k in layout if k in _AXES}
    dims = [named[k] if k in named else min(g.size(), 8) for k in layout]
    if layout in ("bt", "tb") and not g.choose.one_in(3):
        ids, width = g.new_input(dims, VOCABULARY), g.size()
        g.history.append(g.op("Gather", [g.weight(VOCABULARY, width), ids], [*dims, width]))
        return [Step("embedding", g.nodes[:])]
    g.history.append(g.new_input(dims))
    return []


def _step(g: Graph, kinds: Sequence[Kind]) -> Step:
    mark = len(g.nodes)
    # Walking on from the first pick ends even when every choice is zero, as in a shrunk example.
    first = g.choose.below(len(kinds))
    for attempt in range(len(kinds)):
        kind = kinds[(first + attempt * _STRIDE) % len(kinds)]
        result = g.attempt(kind.apply)
        if result is not None and g.nodes[mark:]:
            g.history.append(result)
            return Step(kind.name, g.nodes[mark:])
    raise AssertionError("an elementwise step fits every tensor")


def _present(g: Graph, x: Tensor) -> Tensor:
    """Give the batch an axis of its own: at batch 1, the leftmost axis of size 1."""
    batch, axis = Dim.named(BATCH), x.batch_axis
    if x.dims[axis] != batch:
        factors = x.dims[axis].factors
        at = factors.index(batch.factors[0])
        parts = [Dim.of(*part) for part in (factors[:at], factors[at : at + 1], factors[at + 1 :])]
        dims = x.resized(axis, *(part for part in parts if part.factors))
        try:
            x = ops.view(g, x, dims)
        except Unfit:
            outer, inner = Dim.of(*x.dims[:axis], parts[0]), Dim.of(parts[2], *x.dims[axis + 1 :])
            x = ops.view(g, x, [outer, batch, inner])
    if g.traced[BATCH] == 1 and 1 in shape_at(x.dims[: x.batch_axis], g.traced):
        x = ops.move(g, x, x.batch_axis, 0)
    return x
