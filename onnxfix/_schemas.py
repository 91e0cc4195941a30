"""What an operator's schema allows: its operands, their element types, and its attributes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import onnx
import onnx_ir as ir

# The opsets in which an operator kept its form and changed its meaning. No schema shows that.
MEANING_CHANGED = {"Softmax": 13, "LogSoftmax": 13, "Hardmax": 13, "Resize": 11, "RoiAlign": 16}
MEANING_CHANGED |= {"DFT": 20, "GroupNormalization": 21}

SURELY_LOADED_OPSET = 21  # every supported runtime takes it

_BY_NAME = {f"tensor({dtype.name.lower()})": dtype for dtype in ir.DataType}


@dataclass(frozen=True)
class Parameter:
    """An input or output. Those with one type `variable`, such as T, must have one type."""

    name: str
    variable: str | None  # None where the operands may all differ, as those of a Loop do
    types: frozenset[ir.DataType]  # of tensors; sequences and maps are left out
    is_required: bool


@dataclass(frozen=True)
class Signature:
    """The schema of an operator, from the opset `since` on."""

    since: int
    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]
    input_counts: range
    output_counts: range
    attributes: Mapping[str, ir.AttributeType]
    required: frozenset[str]  # attributes
    defaults: Mapping[str, Any] = field(default_factory=dict)
    is_deprecated: bool = False

    def input(self, index: int) -> Parameter:
        return self.inputs[min(index, len(self.inputs) - 1)]

    def output(self, index: int) -> Parameter:
        return self.outputs[min(index, len(self.outputs) - 1)]

    def fits(self, inputs: int, outputs: int, attributes: Iterable[str]) -> bool:
        """Whether a node with so many operands and these attributes has this form."""
        is_counted = inputs in self.input_counts and outputs in self.output_counts
        return is_counted and self.required <= set(attributes) <= self.attributes.keys()


# Finds the signature of a domain's operator in an opset.
Lookup = Callable[[str, str, int], Signature | None]


def tensor_types(names: Iterable[str]) -> frozenset[ir.DataType]:
    """Return the element types among names such as "tensor(float)" and "seq(tensor(int64))"."""
    return frozenset(_BY_NAME[name] for name in names if name in _BY_NAME)


@functools.cache
def standard(domain: str, op_type: str, opset: int) -> Signature | None:
    """Return the signature that ONNX itself defines, if it does."""
    if not 0 < opset < 2**31 or not onnx.defs.has(op_type, opset, domain):
        return None
    schema = onnx.defs.get_schema(op_type, opset, domain)

    def parameter(formal: onnx.defs.OpSchema.FormalParameter) -> Parameter:
        variable = formal.type_str if formal.is_homogeneous else None
        is_required = formal.option == onnx.defs.OpSchema.FormalParameterOption.Single
        return Parameter(formal.name, variable, tensor_types(formal.types), is_required)

    attributes = schema.attributes.values()
    return Signature(
        schema.since_version,
        tuple(map(parameter, schema.inputs)),
        tuple(map(parameter, schema.outputs)),
        range(schema.min_input, schema.max_input + 1),
        range(schema.min_output, schema.max_output + 1),
        {a.name: ir.AttributeType(int(cast(int, a.type))) for a in attributes},
        frozenset(a.name for a in attributes if a.required),
        {
            a.name: ir.serde.deserialize_attribute(a.default_value).value
            for a in attributes
            if a.default_value.type
        },
        schema.deprecated,
    )


@functools.cache
def history(domain: str, op_type: str) -> tuple[Signature, ...]:
    """Return every version of a standard operator, the oldest first."""
    opsets = range(1, onnx.defs.onnx_opset_version() + 1)
    found = filter(None, (standard(domain, op_type, opset) for opset in opsets))
    return tuple({signature.since: signature for signature in found}.values())
