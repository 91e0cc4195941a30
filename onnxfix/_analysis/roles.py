"""What a graph does with its inputs: their values, and their sizes."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from onnxfix._analysis.rules.elementwise import BROADCASTING, UNARY
from onnxfix._analysis.sizes import Size, Symbol
from onnxfix._analysis.trace import Across, Origin, Trace

VIEWS = "Reshape Flatten Squeeze Unsqueeze Transpose Expand Tile Slice Split Gather Pad"
MIXERS = frozenset(f"{BROADCASTING} Concat".split())  # every input's elements reach the output
CARRIERS = frozenset(f"{UNARY} {VIEWS}".split())  # those of the first input do
REACH = 200  # nodes searched behind an operand


def behind(node: ir.Node, index: int) -> list[tuple[ir.Node, int]]:
    """The operands whose elements flow into this one, itself included."""
    pending = [(node, index)]
    visited: dict[tuple[ir.Node, int], ir.Node | None] = {}
    while pending and len(visited) < REACH:
        use = pending.pop()
        value = use[0].inputs[use[1]]
        if value is None or use in visited:
            continue
        visited[use] = producer = value.producer()
        if producer is not None and producer.op_type in MIXERS:
            pending += [(producer, i) for i in range(len(producer.inputs))]
        elif producer is not None and producer.op_type in CARRIERS:
            pending.append((producer, 0))
    return list(visited)


@dataclass(frozen=True)
class Role:
    """The values of an input are indices below, or lengths up to, each of the `bounds`."""

    bounds: tuple[Size, ...]
    lengths: bool = False


def input_roles(trace: Trace) -> dict[str, Role]:
    operands = [(i.node, i.index, i.dim, False) for i in trace.indexings]
    operands += [(node, index, dim, True) for node, (index, dim) in trace.noted("lengths").items()]
    roles: dict[str, Role] = {}
    for node, index, dim, lengths in operands:
        if trace.operand(node, index).origin is not Origin.DATA:
            continue
        sources = behind(node, index)
        bounds = [dim.size]
        if trace.operand(node, 0).stored is None:
            # An index to which row offsets are added must stay within its row, however short.
            added = (trace.operand(*use).value for use in sources if use[0].op_type == "Add")
            rooms = (
                dim.traced - int(value.max()) for value in added if value is not None and value.size
            )
            bounds += [Size.of(min(room, 2)) for room in rooms]
        for owner, position in sources:
            value = owner.inputs[position]
            if value is not None and value.name and value.is_graph_input():
                earlier = roles[value.name].bounds if value.name in roles else ()
                roles[value.name] = Role((*earlier, *bounds), lengths)
    return roles


def mixing(trace: Trace, symbol: Symbol) -> list[Across]:
    """Where different indices along an input axis meet."""
    return [
        across
        for across in trace.across
        if across.how not in ("cut", "channels")
        and symbol in trace.solver.size(across.dim.size).atoms
    ]


def reader(trace: Trace, symbol: Symbol) -> ir.Node | None:
    """The first node that computes with the size of an axis, as a mean does that divides by it."""
    tainted: set[ir.Value | None] = set()
    for node in trace.nodes:
        if not node.outputs or (result := trace.tensors[node.outputs[0]]).stored is not None:
            continue
        fed = tainted.intersection(node.inputs[:1] if node.op_type in CARRIERS else node.inputs)
        if result.origin is Origin.DATA:
            if fed and node.op_type in BROADCASTING.split():
                return node
        elif result.sizes is not None:
            computed = fed and node.op_type not in ("Gather", "Slice")
            if computed or any(symbol in size.atoms for size in result.sizes.flat):
                tainted.add(node.outputs[0])
    return None
