"""The table of operators. Each has a shape rule, and may have a lift; see `ops`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from onnxfix._shapes.lift import Lift
from onnxfix._shapes.site import Site

ShapeRule = Callable[[Site], None]
LiftRule = Callable[[Lift], None]
ALL = 1 << 30


@dataclass
class Operator:
    """What is known of one operator."""

    shape: ShapeRule | None = None
    lift: LiftRule | None = None
    lifted_inputs: int = 0  # how many of the leading inputs may carry the batch in a lift
    lifts_beside_lanes: bool = True  # False where a lift serves only a node that has no lane


OPERATORS: dict[tuple[str, str], Operator] = {}


def operator_of(node: ir.Node) -> Operator:
    return OPERATORS.get((node.domain, node.op_type)) or Operator()


def _entries(op_types: tuple[str, ...], domain: str) -> list[Operator]:
    names = (name for names in op_types for name in names.split())
    return [OPERATORS.setdefault((domain, name), Operator()) for name in names]


def rule(*op_types: str, domain: str = "") -> Callable[[ShapeRule], ShapeRule]:
    """Register the shape rule of some operators. Each argument may list several, with spaces."""

    def register(function: ShapeRule) -> ShapeRule:
        for entry in _entries(op_types, domain):
            entry.shape = function
        return function

    return register


def lifts(
    *op_types: str, inputs: int = 1, beside_lanes: bool = True, domain: str = ""
) -> Callable[[LiftRule], LiftRule]:
    """Register how some operators run on a new batch axis in front of their first `inputs`."""

    def register(function: LiftRule) -> LiftRule:
        for entry in _entries(op_types, domain):
            entry.lift, entry.lifted_inputs = function, inputs
            entry.lifts_beside_lanes = beside_lanes
        return function

    return register
