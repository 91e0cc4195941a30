"""Follow sizes through a model, node by node."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxfix._budget import seconds_left
from onnxfix._graphs import key
from onnxfix._shapes import from_exports, ops, values
from onnxfix._shapes.analysis import Reading, Shape, ShapeAnalysis, Tensor
from onnxfix._shapes.facts import Unruled
from onnxfix._shapes.ops.creation import keep_as_number
from onnxfix._shapes.registry import operator_of
from onnxfix._shapes.roles import is_from_an_input
from onnxfix._shapes.site import Place, Setting, Site, UnderivableError, Unknowns
from onnxfix._sizes.algebra import Kind, SizeSource
from onnxfix._sizes.dims import Dim
from onnxfix._sizes.solver import Condition

logger = logging.getLogger("onnxfix")
MAX_WALKS = 4

# Sees each node before its shape rule does, on behalf of a pass whose repair changes shapes. It
# returns True if it gave the outputs their shapes, in place of the rule.
Recogniser = Callable[[Site], bool]


def analyse(
    model: ir.Model, reading: Reading, recognisers: Sequence[Recogniser] = ()
) -> ShapeAnalysis:
    """Analyse `model`, whose functions are inlined and whose value names are unique."""
    prior: dict[Place, Dim] = {}
    limits: list[Condition] = []
    for _ in range(MAX_WALKS):
        walk = _Walk(ShapeAnalysis(model, reading), Unknowns(prior), recognisers)
        for condition in limits:
            from_exports.limit(walk.analysis, condition)
        walk.run()
        if not (late := walk.freed_late()):
            break
        prior = prior | late
        # A size that is known from the start is not settled again, so its limits must stay too.
        nodes = {node for node, _, _ in prior}
        limits = [c for c in from_exports.limits(walk.analysis) if c.node in nodes]
    return walk.analysis


def _observe(site: Site, value: ir.Value, shape: Shape) -> None:
    source = site.analysis.used_shape(site.node, 0) if site.has(0) else None
    same_axes = source and len(source) == len(shape) and site.node.op_type != "Reshape"
    for axis, series in enumerate(site.analysis.others.axes(value, [d.traced for d in shape])):
        site.observe(shape[axis].size, series, source[axis].size if source and same_axes else None)


@dataclass(frozen=True)
class _Walk:
    analysis: ShapeAnalysis
    unknowns: Unknowns
    recognisers: Sequence[Recogniser]

    def run(self) -> None:
        analysis = self.analysis
        for value in analysis.model.graph.inputs:
            shape = analysis.reading.inputs.get(value.name or "")
            listed = isinstance(value.type, ir.SequenceType)
            analysis.tensors[value] = Tensor(element=shape) if listed else Tensor(shape)
            for dim in shape or ():
                for seen in (dim, *map(Dim.of, dim.size.symbols)):
                    analysis.see(seen)
        self._graph(analysis.model.graph)
        self._meet_outputs()
        from_exports.settle(analysis, self.unknowns.observations)
        self._apply_defaults()
        for symbol, (node, _, _) in self.unknowns.places.items():
            keep_as_number(analysis, symbol, node)

    def freed_late(self) -> dict[Place, Dim]:
        """The sizes at each node whose rule decided about one that was only later found free."""
        resolve, places = self.analysis.solver.resolve, self.unknowns.places

        def is_derived(dim: Dim) -> bool:
            return not dim.size.has(Kind.OPAQUE, Kind.DATA)

        early = ((places[s][0], resolve(Dim.of(s))) for s in self.unknowns.decided_early)
        nodes = {node for node, dim in early if is_derived(dim) and not dim.static}
        settled = {place: resolve(Dim.of(s)) for s, place in places.items() if place[0] in nodes}
        return {place: dim for place, dim in settled.items() if is_derived(dim)}

    def _meet_outputs(self) -> None:
        """What an output is said to be settles the maybe-baked sizes that it is made of."""
        for value, axis, size in self.analysis.output_demands():
            dim = (self.analysis.shape(value) or ())[axis]
            if dim.size.has(Kind.MAYBE_BAKED) and dim.traced == size.traced:
                node = value.producer() or self.analysis.nodes[-1]
                self.analysis.solver.unify(dim, Dim(size), node)

    def _apply_defaults(self) -> None:
        postponed = {}
        in_turn = sorted(enumerate(self.unknowns.defaults), key=lambda entry: entry[1][0])
        for order, (_, default, after) in in_turn:
            if after is not None and self.analysis.solver.size(after.size).has(Kind.MAYBE_BAKED):
                postponed[order] = default
            else:
                default()
        for order in sorted(postponed):
            postponed[order]()

    def _graph(self, graph: ir.Graph) -> None:
        analysis = self.analysis
        for value in graph.initializers.values():
            if value.const_value is not None:
                analysis.tensors[value] = values.stored(value.const_value)
        for node in graph:
            seconds_left()
            site = self._node(node)
            analysis.nodes.append(node)
            analysis.lanes[node] = site.lanes
            for value, tensor in zip(node.outputs, site.results, strict=True):
                analysis.tensors[value] = tensor
                if site.repairing and analysis.others:
                    _observe(site, value, tensor.shape or ())
                for axis, dim in enumerate(tensor.shape or ()):
                    if dim.static:
                        continue
                    analysis.see(analysis.solver.resolve(dim))
                    symbol = dim.size.symbol
                    readable = symbol and symbol.kind is not Kind.MAYBE_BAKED and value.name
                    if symbol and readable and not symbol.source:
                        symbol.source = SizeSource(value.name or "", axis)

    def _node(self, node: ir.Node) -> Site:
        site, rule = self._site(node), operator_of(node).shape
        unknown: Setting | None = None
        try:
            if rule is None or key(node) in self.analysis.reading.overruled:
                raise UnderivableError
            if not any(recognise(site) for recognise in self.recognisers):
                rule(site)
            values.fold(site)
            if len(site.results) != len(node.outputs):
                raise ValueError("its bodies give another number of outputs")
        except UnderivableError as error:
            site.note(Unruled())
            if error.setting and is_from_an_input(node, error.setting.operand):
                unknown = error.setting
        except (IndexError, ValueError) as error:
            # Either the node contradicts its operands, and the runtime will say so, or the rule
            # has a bug. The fact then ends in the finding `rule-failed`.
            logger.debug("the rule for %s raised", node.op_type, exc_info=True)
            site.note(Unruled(error))
        else:
            return site
        site = self._site(node)
        ops.observed(site, unknown)
        return site

    def _site(self, node: ir.Node) -> Site:
        return Site(self.analysis, self.unknowns, node, self._graph)
