"""Mend the faults that keep a file from being read as a graph at all.

They are mended in the protobuf, since an `ir.Model` has no way to hold an attribute without a type,
two values of one name, or an operand that nothing defines.
"""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import onnx

from onnxfix._files import walk
from onnxfix._graphs import unused_name
from onnxfix._results import Finding, listed
from onnxfix._schemas import standard

Attribute = onnx.AttributeProto
LOST_TARGET, REDEFINED = "lost-target", "redefined-value"
_FIELDS = {
    "f": Attribute.FLOAT,
    "i": Attribute.INT,
    "s": Attribute.STRING,
    "t": Attribute.TENSOR,
    "g": Attribute.GRAPH,
    "floats": Attribute.FLOATS,
    "ints": Attribute.INTS,
    "strings": Attribute.STRINGS,
    "tensors": Attribute.TENSORS,
    "graphs": Attribute.GRAPHS,
}


def mend(model: onnx.ModelProto) -> list[Finding]:
    """Change `model` in place. What cannot be told is left for `check_structure` to name."""
    findings: list[Finding] = []
    pending: list[walk.Body] = [model.graph, *model.functions]
    for body in pending:
        for node in body.node:
            findings += _type_attributes(node)
            pending += walk.subgraphs(node)
    names = {name for body in pending for name in _names(body)}
    if not _is_text(names):
        return findings
    for body in pending:
        findings += _rename_nodes(body, names)
    findings += _rename_values(model.graph, {}, names)
    defined = {name for body in pending for name in _definitions(body)}
    return [*findings, *_restore_targets(model, defined)]


def fixed(
    code: str, node: onnx.NodeProto, message: str, old: str | None = None, new: str | None = None
) -> Finding:
    label = node.name or f"{node.op_type}->{next(iter(node.output), '')}"
    return Finding(code, label, "fixed", message, old, new)


def _is_text(names: set[str]) -> bool:
    return not any(isinstance(name, bytes) for name in names)


def _given(body: walk.Body) -> list[str]:
    if isinstance(body, onnx.FunctionProto):
        return list(body.input)
    sparse = (tensor.values for tensor in body.sparse_initializer)
    return [item.name for item in (*body.input, *body.initializer, *sparse)]


def _definitions(body: walk.Body) -> list[str]:
    return [*_given(body), *(name for node in body.node for name in node.output)]


def _names(body: walk.Body) -> list[str]:
    return [*_definitions(body), *(name for n in body.node for name in (n.name, *n.input))]


def _claim(stem: str, names: set[str]) -> str:
    names.add(name := unused_name(stem, names))
    return name


def _type_attributes(node: onnx.NodeProto) -> Iterator[Finding]:
    """The field that is filled gives the type. Where none is, the value is a 0 or an empty list."""
    for attribute in (a for a in node.attribute if not a.type and not a.ref_attr_name):
        kinds = [_FIELDS[f.name] for f, _ in attribute.ListFields() if f.name in _FIELDS]
        if not kinds and _is_text({node.domain, node.op_type}):
            signature = standard(node.domain, node.op_type, onnx.defs.onnx_opset_version())
            wanted = signature.attributes.get(attribute.name) if signature else None
            kinds = [k for k in (Attribute.INT, Attribute.FLOAT, Attribute.INTS) if k == wanted]
        if len(kinds) == 1:
            attribute.type = kinds[0]
            message = f"the attribute {attribute.name} has no type, and its value shows it"
            yield fixed("untyped-attribute", node, message)


def _rename_nodes(body: walk.Body, names: set[str]) -> Iterator[Finding]:
    seen = set()
    for node in (node for node in body.node if node.name):
        if (old := node.name) in seen:
            node.name = _claim(old, names)
            yield fixed("duplicate-name", node, "another node has this name", old, node.name)
        seen.add(old)


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for body in walk.subgraphs(node):
        yield from (name for inner in body.node for name in _reads(inner))


def _rename_values(
    graph: onnx.GraphProto, outer: dict[str, str], names: set[str]
) -> Iterator[Finding]:
    """Read the nodes as a program does: a name stands for what was last assigned to it."""
    given, outputs = set(_given(graph)), {value.name for value in graph.output}
    current = outer | {name: name for name in given}
    last = {name: index for index, node in enumerate(graph.node) for name in node.output}
    # An input that is also an output must keep its name for both.
    unclear = _ambiguous(graph, set(current)) | (given & outputs)
    for index, node in enumerate(graph.node):
        for position, name in enumerate(node.input):
            if current.get(name, name) != name:
                node.input[position] = current[name]
        for body in walk.subgraphs(node):
            yield from _rename_values(body, current, names)
        for position, name in enumerate(node.output):
            current[name] = name
            if (
                name
                and name not in unclear
                and (name in given or name in outer or last[name] > index)
            ):
                current[name] = node.output[position] = _claim(name, names)
                message = "its output has the name of another value"
                yield fixed(REDEFINED, node, message, name, current[name])
    for value in (v for v in graph.output if v.name in last and current[v.name] != v.name):
        value.name = current[value.name]


def _ambiguous(graph: onnx.GraphProto, before: set[str]) -> set[str]:
    """Return the names that are assigned twice with no read between, or read before any is."""
    counts = Counter(name for node in graph.node for name in node.output if name)
    repeated = {name for name, count in counts.items() if count > 1}
    found, unread, assigned = set[str](), set[str](), set(before)
    if not repeated:
        return found
    for node in graph.node:
        read, written = repeated.intersection(_reads(node)), repeated.intersection(node.output)
        found |= (read - assigned) | (written & (unread - read))
        unread, assigned = (unread - read) | written, assigned | written
    return found


def _restore_targets(model: onnx.ModelProto, defined: set[str]) -> Iterator[Finding]:
    """Give a Reshape whose target is gone the shape that is saved for its output."""
    graph = model.graph
    for node in (n for n in graph.node if n.op_type == "Reshape" and len(n.input) == 2):
        if node.input[1] in defined or not node.input[1] or len(node.output) != 1:
            continue
        if sum(name == node.input[1] for other in graph.node for name in _reads(other)) > 1:
            name = _claim(node.input[1], defined)  # each Reshape has a saved shape of its own
        else:
            name = node.input[1]
        saved = {value.name: value.type.tensor_type for value in walk.annotations(graph)}
        if (target := _target(saved.get(node.input[0]), saved.get(node.output[0]))) is not None:
            node.input[1] = name
            graph.initializer.append(onnx.numpy_helper.from_array(np.array(target, np.int64), name))
            message = "the target of the Reshape is missing, and its saved shape gives it"
            yield fixed(LOST_TARGET, node, message, "nothing", listed(target))


def _target(
    before: onnx.TypeProto.Tensor | None, after: onnx.TypeProto.Tensor | None
) -> list[int] | None:
    """Return `[0, 0, 2, 3]` for `[batch, seq, 6]` and `[batch, seq, 2, 3]`."""
    if after is None or not after.HasField("shape"):
        return None
    old = [dim.dim_param for dim in before.shape.dim] if before else []
    target = []
    for axis, dim in enumerate(after.shape.dim):
        is_copied = bool(dim.dim_param) and old[axis : axis + 1] == [dim.dim_param]
        unknown = 0 if is_copied else -1
        target.append(dim.dim_value if dim.dim_value > 0 else unknown)
    return target if target.count(-1) < 2 else None
