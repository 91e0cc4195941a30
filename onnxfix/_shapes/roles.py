"""What a graph does with its inputs: their values, and their sizes."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from onnxfix._families import BROADCASTING, CARRIERS, MIXERS
from onnxfix._shapes.analysis import Across, How, Origin, ShapeAnalysis
from onnxfix._shapes.facts import Lengths
from onnxfix._sizes.algebra import Size, Symbol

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


def input_roles(analysis: ShapeAnalysis) -> dict[str, Role]:
    operands = [(i.node, i.index, i.dim, False) for i in analysis.indexings]
    operands += [(node, f.index, f.dim, True) for node, f in analysis.facts(Lengths).items()]
    roles: dict[str, Role] = {}
    for node, index, dim, lengths in operands:
        if analysis.operand(node, index).origin is not Origin.DATA:
            continue
        sources = behind(node, index)
        bounds = [dim.size]
        if analysis.operand(node, 0).stored is None:
            # An index to which row offsets are added must stay within its row, however short.
            added = (analysis.operand(*use).value for use in sources if use[0].op_type == "Add")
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


def mixing(analysis: ShapeAnalysis, symbol: Symbol) -> list[Across]:
    """Where different indices along an input axis meet."""
    return [
        across
        for across in analysis.across
        if across.how not in (How.CUT, How.CHANNELS)
        and symbol in analysis.solver.size(across.dim.size).atoms
    ]


def reader(analysis: ShapeAnalysis, symbol: Symbol) -> ir.Node | None:
    """The first node that computes with the size of an axis, as a mean does that divides by it."""
    tainted: set[ir.Value | None] = set()
    for node in analysis.nodes:
        if not node.outputs or (result := analysis.tensors[node.outputs[0]]).stored is not None:
            continue
        fed = tainted.intersection(node.inputs[:1] if node.op_type in CARRIERS else node.inputs)
        if result.origin is Origin.DATA:
            if fed and node.op_type in BROADCASTING:
                return node
        elif result.sizes is not None:
            computed = fed and node.op_type not in ("Gather", "Slice")
            if computed or any(symbol in size.atoms for size in result.sizes.flat):
                tainted.add(node.outputs[0])
    return None
