"""Give a model the opset imports that it lacks. The forms of its nodes show which they were."""

from collections.abc import Iterator

import onnx

from onnxfix._errors import InputError
from onnxfix._files import walk
from onnxfix._files.mending import fixed
from onnxfix._files.messages import quote
from onnxfix._results import Finding
from onnxfix._schemas import MEANING_CHANGED, SURELY_LOADED_OPSET, history, standard

CODE = "missing-opset"


def add_missing(model: onnx.ModelProto) -> Iterator[Finding]:
    imported = {entry.domain for entry in model.opset_import}
    for entry in model.opset_import:
        if entry.domain == "ai.onnx" and "" not in imported:
            entry.domain = ""  # two names for one domain
    nodes: dict[str, list[onnx.NodeProto]] = {}
    for body in _graphs(model.graph):
        for node in body.node:
            nodes.setdefault("" if node.domain == "ai.onnx" else node.domain, []).append(node)
    for domain in sorted(nodes.keys() - {entry.domain for entry in model.opset_import}):
        version = _version(model, domain, nodes[domain])
        model.opset_import.add(domain=domain, version=version)
        message = f"the model imports no opset for {domain or 'the standard operators'}"
        yield fixed(CODE, nodes[domain][0], message, "none", str(version))


def _graphs(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    found = [graph]
    for body in found:
        found += (inner for node in body.node for inner in walk.subgraphs(node))
    return found


def _version(model: onnx.ModelProto, domain: str, nodes: list[onnx.NodeProto]) -> int:
    """Return the newest opset of the model's time among those that the most nodes fit."""
    nodes = [node for node in nodes if history(domain, node.op_type)]
    if not nodes:
        return 1 if domain else SURELY_LOADED_OPSET
    column = 3 if domain else 2  # of ai.onnx.ml, and of the standard operators
    releases = [row for row in onnx.helper.VERSION_TABLE if row[1] <= max(model.ir_version, 3)]
    usual = min(int(releases[-1][column]), SURELY_LOADED_OPSET)
    opsets = range(1, int(onnx.helper.VERSION_TABLE[-1][column]) + 1)
    counts = {opset: sum(_fits(node, domain, opset) for node in nodes) for opset in opsets}
    best = [opset for opset, count in counts.items() if count == max(counts.values())]
    best = [opset for opset in best if opset <= usual] or best[:1]  # newer only if needed
    for node in nodes:
        change = MEANING_CHANGED.get(node.op_type, 0)
        if best[0] < change <= best[-1] and not _is_along_last_axis(model, node, best[-1]):
            raise InputError(
                f"the model imports no opset, and the {node.op_type} of {quote(node.output[0])} "
                f"means something else before opset {change}; add its opset_import, or export again"
            )
    return best[-1]


def _fits(node: onnx.NodeProto, domain: str, opset: int) -> bool:
    signature = standard(domain, node.op_type, opset)
    if signature is None or signature.is_deprecated:
        return False
    return signature.fits(len(node.input), len(node.output), [a.name for a in node.attribute])


def _is_along_last_axis(model: onnx.ModelProto, node: onnx.NodeProto, opset: int) -> bool:
    """Whether the node is a Softmax, or its kin, that means the same in every opset."""
    axis = next((a.i for a in node.attribute if a.name == "axis"), None)
    if not node.op_type.endswith("max") or axis == -1:
        return axis == -1 and node.op_type != "DFT"
    trial = onnx.ModelProto()
    trial.CopyFrom(model)
    trial.opset_import.add(domain="", version=opset)
    graph = onnx.shape_inference.infer_shapes(trial).graph
    shapes = {value.name: value.type.tensor_type.shape for value in walk.annotations(graph)}
    rank = len(shapes[node.input[0]].dim) if node.input[0] in shapes else 0
    return rank == (1 if axis is None else axis) + 1
