"""Tell what an attribute that its schema does not take was meant to say."""

from __future__ import annotations

import re

import numpy as np
import onnx_ir as ir

from onnxfix._schemas import Signature

Kind = ir.AttributeType
# What frameworks note about types, names and memory. None of it changes a value.
BOOKKEEPING = re.compile(
    r"_.*|T|T[a-z_]+|T[A-Z]\w*|(Src|Dst)T|Index|N|(out|output|index)_(type|idx)|dtype|name"
    r"|use_cudnn_on_gpu|inplace|consumed_inputs|is_test|workspace|cudnn_\w+|grad_[abxy]"
)
CHANNELS_FIRST = ("NCW", "NCHW", "NCDHW", "channels_first")  # the layout that ONNX has
# Where an attribute has no default in its schema, the value that is the same as leaving it out.
NEUTRAL = {"dilations": 1, "strides": 1, "pads": 0, "output_padding": 0}
SYNONYMS = {"dim": "axis", "dims": "axes", "axis": "axes", "axes": "axis", "eps": "epsilon"}
SYNONYMS |= {"padding": "pads", "negative_slope": "alpha", "kernel_size": "kernel_shape"}


def holding(name: str, array: np.ndarray, kind: ir.AttributeType) -> ir.Attr | None:
    """Return an attribute of this kind with the array's numbers, if it can hold them."""
    is_whole, is_single = kind in (Kind.INT, Kind.INTS), kind in (Kind.INT, Kind.FLOAT)
    if not (is_whole or kind in (Kind.FLOAT, Kind.FLOATS)) or array.dtype.kind not in "biuf":
        return None
    if (is_single and array.size != 1) or (is_whole and not (np.mod(array, 1) == 0).all()):
        return None
    numbers = [int(x) if is_whole else float(x) for x in array.flat]
    return ir.Attr(name, kind, numbers[0] if is_single else numbers)


def retyped(attribute: ir.Attr, kind: ir.AttributeType) -> ir.Attr | None:
    """Return the attribute as another kind, such as `axis=1.0` as `axis=1`, if nothing is lost."""
    if attribute.type == Kind.STRING and attribute.name == "to" and kind == Kind.INT:
        dtype = ir.DataType.__members__.get(str(attribute.value).upper())
        return None if dtype is None else ir.AttrInt64("to", dtype)
    if attribute.type not in (Kind.INT, Kind.INTS, Kind.FLOAT, Kind.FLOATS):
        return None
    return holding(attribute.name, np.asarray(attribute.value), kind)


def is_default(attribute: ir.Attr, signature: Signature, node: ir.Node) -> bool:
    """Whether the attribute says nothing in the opset that `signature` is of."""
    name, value = attribute.name, attribute.value
    if name in signature.defaults:
        return bool(value == signature.defaults[name]) or name == "is_test"
    if name in NEUTRAL and attribute.type == Kind.INTS:
        return set(value) <= {NEUTRAL[name]}
    return name == "consumed_inputs" or (name == "num_outputs" and any(node.inputs[1:]))


def proper_name(name: str, node: ir.Node, signature: Signature) -> str | None:
    """Return `keepdims` for `keep_dims`, and `axis` for `dim`, if the node lacks that."""

    def stem(word: str) -> str:
        return word.replace("_", "").lower().removesuffix("s")

    known = [*signature.attributes, *(parameter.name for parameter in signature.inputs[1:])]
    wanted = [stem(name), stem(SYNONYMS.get(name, name)), "axe" * (name == "dim")]
    found = (own for word in wanted for own in known if stem(own) == word)
    return next((own for own in found if own != name and own not in node.attributes), None)


def is_idle(attribute: ir.Attr) -> bool:
    """Whether another framework's attribute can go: it is bookkeeping, or a switch that is off."""
    if BOOKKEEPING.fullmatch(attribute.name):
        return True
    if attribute.type == Kind.STRING:
        return attribute.value in ("", *CHANNELS_FIRST)
    is_place = attribute.name in SYNONYMS  # an axis of 0 is no switch
    return attribute.type in (Kind.INT, Kind.INTS) and not attribute.value and not is_place
