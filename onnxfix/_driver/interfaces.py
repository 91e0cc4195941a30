"""Pair the inputs and outputs of the two models of `--compare`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from onnxfix._findings import RefusalError, refused
from onnxfix._graphs import all_values, last_node, real_inputs, unused_name
from onnxfix._results import Finding, listed

CODE = "other-interface"
Values = Mapping[str, ir.Value]


def mismatch(model: ir.Model, message: str) -> RefusalError:
    """Return the error for two models whose inputs or outputs cannot be paired."""
    return RefusalError([refused(CODE, last_node(model), message, "")])


def aligned(first: ir.Model, second: ir.Model, names: Sequence[str]) -> list[Finding]:
    """Give the inputs and outputs of `second` the names of `first`, and return a note on each.

    Those that have the same name are the same. The others are paired in order.
    """
    notes = []
    for model in (first, second):
        _part_outputs_from_inputs(model)
    ends = {"inputs": real_inputs, "outputs": lambda model: list(model.graph.outputs)}
    for kind, values_of in ends.items():
        ours, theirs = ({v.name or "": v for v in values_of(model)} for model in (first, second))
        if len(ours) != len(theirs):
            message = f"{names[0]} has the {kind} {listed(ours)}, and {names[1]} {listed(theirs)}"
            raise mismatch(first, message)
        pairs = zip(
            (n for n in ours if n not in theirs), [n for n in theirs if n not in ours], strict=True
        )
        for name, old in pairs:
            taken = {value.name: value for value in all_values(second)}
            if name in taken:
                taken[name].name = unused_name(name, taken)
            theirs[old].name = name
            message = f"{old!r} of {names[1]} is taken for {name!r}"
            notes.append(Finding(CODE, None, "note", message))
        notes += _other_types(first, ours, {v.name or "": v for v in values_of(second)}, names)
    by_name = {value.name: value for value in second.graph.outputs}
    second.graph.outputs[:] = [by_name[value.name] for value in first.graph.outputs]
    return notes


def _part_outputs_from_inputs(model: ir.Model) -> None:
    """Put an Identity between an input and an output that are one value, so each has a name."""
    for position, value in enumerate(model.graph.outputs):
        if value.is_graph_input():
            name = unused_name(f"{value.name}_out", {v.name for v in all_values(model)})
            copy = ir.Value(name=name, type=value.type, shape=value.shape)
            model.graph.append(ir.node("Identity", [value], outputs=[copy]))
            model.graph.outputs[position] = copy


def _other_types(
    first: ir.Model, ours: Values, theirs: Values, names: Sequence[str]
) -> Iterator[Finding]:
    """Yield a note for each type of another width, and raise for one of another kind."""
    for name, value in ours.items():
        own, other = value.type, theirs[name].type
        if own is not None and other is not None and own != other:
            message = f"{name!r} is {own} in {names[0]}, and {other} in {names[1]}"
            if _kind(own) != _kind(other):
                raise mismatch(first, message)
            yield Finding(CODE, None, "note", message)


def _kind(of: ir.TypeProtocol) -> tuple[object, ...]:
    dtype = of.dtype or ir.DataType.UNDEFINED
    return type(of), dtype.is_floating_point(), dtype.is_integer(), dtype.is_string()
