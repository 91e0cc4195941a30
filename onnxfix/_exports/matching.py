"""Match the nodes of two exports by what they compute from, never by position or name.

Exporters and optimisers merge equal constants, fold some of them, and drop a node that does
nothing at the traced size, such as a Pad of zeros.
"""

from __future__ import annotations

import functools
import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
import onnx_ir as ir

from onnxfix._families import LAYERS, VIEWS, family
from onnxfix._files.store import slabs
from onnxfix._graphs import bodies
from onnxfix._shapes.analysis import Origin, ShapeAnalysis, Tensor

# What may do nothing at some sizes, and so be missing from an export.
RESIZING = family("Pad Slice Resize Expand Tile")
DROPPABLE = (*RESIZING, *VIEWS, *family("Identity Cast Transpose Concat Add Sub Mul Div Split"))
DEPTH = 3  # of the nodes that are looked through, and ahead to


def digest(tensor: Tensor) -> bytes | None:
    """Return a hash of a constant's shape and all its elements, or None for any other value."""
    parts: Iterable[np.ndarray]
    if tensor.stored is not None and tensor.value is None:
        shape, parts = tuple(tensor.stored.shape.numpy()), slabs(tensor.stored)
    elif tensor.value is not None and tensor.origin is Origin.CONSTANT:
        shape, parts = tensor.value.shape, [tensor.value.reshape(-1)]
    else:
        return None
    hashed = hashlib.sha1(repr(shape).encode(), usedforsecurity=False)
    for part in parts:
        hashed.update(repr(part.tolist()).encode() if part.dtype.kind == "O" else part.tobytes())
    return hashed.digest()


class Side:
    """One of the two exports, analysed at its own sizes."""

    def __init__(self, analysis: ShapeAnalysis) -> None:
        self.analysis = analysis
        self.nodes = [n for n in analysis.model.graph.all_nodes() if self.is_data(n.outputs[0])]
        self.order = {node: position for position, node in enumerate(self.nodes)}
        self.digest = functools.cache(self._digest)
        self.ahead = functools.cache(self._ahead)

    def is_data(self, value: ir.Value | None) -> bool:
        tensors = self.analysis.tensors
        return value in tensors and tensors[value].origin is Origin.DATA

    def _digest(self, value: ir.Value | None) -> bytes | None:
        return digest(self.analysis.tensors[value]) if value in self.analysis.tensors else None

    def _ahead(self, node: ir.Node, depth: int) -> int:
        """A hash of the operators that follow a node."""
        uses = (use for value in node.outputs for use in value.uses() if depth)
        following = sorted(hash((use.idx, self.ahead(use.node, depth - 1))) for use in uses)
        final = [value.name for value in node.outputs if value in self.analysis.model.graph.outputs]
        return hash((node.op_type, *following, *final))

    def weights(self, node: ir.Node) -> frozenset[bytes | None]:
        tensors = ((v, self.analysis.tensors[v].stored) for v in node.inputs if v is not None)
        large = (
            v for v, t in tensors if t is not None and t.size > 4 and t.dtype != ir.DataType.INT64
        )
        return frozenset(map(self.digest, large))


class Matching:
    """For the nodes and values of `ours`, those of `theirs`."""

    def __init__(self, ours: Side, theirs: Side) -> None:
        self.ours, self.theirs = ours, theirs
        inputs = {value.name: value for value in theirs.analysis.model.graph.inputs}
        own = (v for v in ours.analysis.model.graph.inputs if ours.is_data(v) and v.name in inputs)
        self.values: dict[ir.Value | None, ir.Value] = {value: inputs[value.name] for value in own}
        self.nodes: dict[ir.Node, ir.Node] = {}
        self.operands: dict[tuple[ir.Node, int], ir.Value] = {}  # those that are no data
        self.dropped: list[ir.Node] = []
        self._taken: set[ir.Node] = set()
        self._by_weights: dict[object, list[ir.Node]] = defaultdict(list)
        for node in theirs.nodes:
            self._by_weights[node.op_type, theirs.weights(node)].append(node)
        for node in ours.nodes:
            self._match(node)

    def _match(self, node: ir.Node) -> None:
        data = [value for value in node.inputs if self.ours.is_data(value)]
        reached = [dict(self._reach(self.values[value])) for value in data if value in self.values]
        users = (use.node for sources in reached for source in sources for use in source.uses())
        found = [
            n for n in dict.fromkeys(users) if n.op_type == node.op_type and n in self.theirs.order
        ]
        may_drop = node.op_type in DROPPABLE and len(data) == len(reached) == len(node.outputs) == 1
        if (self.ours.weights(node) or not data) and (node.op_type in LAYERS or not found):
            alike = self._by_weights[node.op_type, self.ours.weights(node)]
            found += [other for other in alike if other not in self._taken][:1]
        best = max(found, key=lambda other: self._score(node, other, reached), default=None)
        if best is not None and not (may_drop and self._belongs_to_another(node, best, data[0])):
            self._pair(node, best)
        elif may_drop:
            self.values[node.outputs[0]] = self.values[data[0]]
            self.dropped.append(node)

    def _reach(self, value: ir.Value, depth: int = 0) -> Iterator[tuple[ir.Value, int]]:
        """The value, and what comes of it through nodes that our export may lack."""
        for user in (use.node for use in value.uses() if depth < DEPTH):
            alone = sum(map(self.theirs.is_data, user.inputs)) == 1
            if alone and user.op_type in DROPPABLE and user not in self._taken:
                yield from self._reach(user.outputs[0], depth + 1)
        yield value, depth

    def _score(
        self, node: ir.Node, other: ir.Node, reached: list[dict[ir.Value, int]]
    ) -> tuple[int, ...]:
        ours, theirs = self.ours, self.theirs
        pairs = list(zip(node.inputs, other.inputs, strict=False))
        depths = [min((s[v] for v in other.inputs if v in s), default=None) for s in reached]
        return (
            node.op_type in LAYERS and ours.weights(node) == theirs.weights(other),
            sum(depth is not None for depth in depths),
            len(ours.weights(node) & theirs.weights(other)),
            other not in self._taken,
            sum(ours.ahead(node, k) == theirs.ahead(other, k) for k in range(1, DEPTH + 1)),
            -sum(filter(None, depths)),
            sum(self.values.get(a) is b for a, b in pairs),
            sum(ours.digest(a) == theirs.digest(b) for a, b in pairs),
            sum(attributes(other).get(name) == value for name, value in attributes(node).items()),
            -theirs.order[other],
        )

    def _belongs_to_another(self, node: ir.Node, other: ir.Node, data: ir.Value | None) -> bool:
        """Whether `other` is rather the next node of this operator, or a sibling of `node`."""
        ours, theirs = self.ours, self.theirs
        if ours.ahead(node, 2) == theirs.ahead(other, 2):
            return False
        candidates = [*node.successors(), *(use.node for use in (data.uses() if data else ()))]
        for _ in range(DEPTH - 1):
            candidates += [
                n
                for candidate in candidates
                if candidate.op_type in DROPPABLE
                for n in candidate.successors()
            ]
        direct = self.values[data] in other.inputs
        same = any(ours.ahead(candidate, 2) == theirs.ahead(other, 2) for candidate in candidates)
        return same or (not direct and ours.ahead(node, 1) != theirs.ahead(other, 1))

    def _pair(self, node: ir.Node, other: ir.Node) -> None:
        self.nodes[node] = other
        self._taken.add(other)
        self.values |= zip(node.outputs, other.outputs, strict=False)
        for name, body in bodies(node).items():
            self.values |= zip(body.inputs, bodies(other).get(name, body).inputs, strict=False)
        operands = list(other.inputs)
        kinds = [
            list(map(s.is_data, n.inputs)) for s, n in ((self.ours, node), (self.theirs, other))
        ]
        if len(operands) == 2 and kinds[0] != kinds[1] == kinds[0][::-1]:
            operands.reverse()
        for index, (value, theirs) in enumerate(zip(node.inputs, operands, strict=False)):
            if value is None or theirs is None or self.ours.is_data(value):
                continue
            self.operands[node, index] = theirs
            source, origin = value.producer(), theirs.producer()
            computed = source and origin and source.inputs and source.op_type == origin.op_type
            if computed and source and origin and source not in self.nodes:
                self._pair(source, origin)


def attributes(node: ir.Node) -> dict[str, object]:
    """The attributes that are numbers, text, or lists of those."""
    plain = ("INT", "FLOAT", "STRING", "INTS", "FLOATS", "STRINGS")
    found = {a.name: a.value for a in node.attributes.values() if a.type.name in plain}
    return {n: list(v) if isinstance(v, list | tuple) else v for n, v in found.items()}
