"""Check that a model is a graph at all, and within the budget; put its nodes in order."""

import graphlib
from collections import ChainMap
from collections.abc import Iterator

import onnx
import onnx_ir as ir

from onnxfix._budget import Budget
from onnxfix._errors import InputError
from onnxfix._files import mending, walk
from onnxfix._files.messages import quote
from onnxfix._results import Finding

_FunctionId = tuple[str, str, str]


def check_structure(model: onnx.ModelProto, budget: Budget) -> list[Finding]:
    """Mend what can be, and raise InputError for what no later step could make sense of."""
    if not model.HasField("graph"):
        raise InputError("the model has no graph")
    if not model.graph.output:
        raise InputError("the model has no outputs")
    _check_budget(model, budget)
    findings = mending.mend(model)
    if findings:
        _check_budget(model, budget)  # a body that had no type was not counted
    for body in (model.graph, *model.functions):
        _check_names(body, ChainMap())
    return findings


def _check_budget(model: onnx.ModelProto, budget: Budget) -> None:
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    if len(functions) < len(model.functions):
        raise InputError("two functions of the model have the same name")
    contents = {key: list(_operators(function, budget)) for key, function in functions.items()}
    calls = {key: {op for op, _ in ops if op in functions} for key, ops in contents.items()}
    try:
        callees_first = list(graphlib.TopologicalSorter(calls).static_order())
    except graphlib.CycleError as error:
        raise InputError(
            f"function {quote(error.args[1][0][1])} is recursive: it calls itself, "
            "so it nests deeper than any --max-depth"
        ) from None
    costs: dict[_FunctionId, tuple[int, int]] = {}

    def cost(operators: list[tuple[_FunctionId, int]]) -> tuple[int, int]:
        nodes = depth = 0
        for operator, level in operators:
            inner_nodes, inner_depth = costs.get(operator, (1, -1))
            nodes += max(inner_nodes, 1)
            depth = max(depth, level + inner_depth + 1)
        _check_depth(depth, budget)
        if nodes > budget.max_nodes:
            raise InputError(
                f"the model has more than {budget.max_nodes:,} nodes, counting subgraphs and "
                "function calls; raise the limit with --max-nodes"
            )
        return nodes, depth

    for key in callees_first:
        costs[key] = cost(contents[key])
    cost(list(_operators(model.graph, budget)))


def _operators(body: walk.Body, budget: Budget) -> Iterator[tuple[_FunctionId, int]]:
    """The operator of each node, and how many subgraphs lie around it."""
    pending = [(body, 0)]
    for graph, level in pending:
        _check_depth(level, budget)
        for node in graph.node:
            yield (node.domain, node.op_type, node.overload), level
            pending.extend((subgraph, level + 1) for subgraph in walk.subgraphs(node))


def _check_depth(depth: int, budget: Budget) -> None:
    if depth > budget.max_depth:
        raise InputError(
            f"the model nests subgraphs and function calls more than {budget.max_depth} deep; "
            "raise the limit with --max-depth"
        )


def _check_names(body: walk.Body, outer: ChainMap[str, None]) -> None:
    if isinstance(body, onnx.GraphProto):
        inputs, outputs = [v.name for v in body.input], [v.name for v in body.output]
        stored = {tensor.name for tensor in body.initializer}
        stored.update(sparse.values.name for sparse in body.sparse_initializer)
    else:
        inputs, outputs, stored = list(body.input), list(body.output), set()
    if "" in stored:
        raise InputError(f"an initializer of {quote(body.name)} has no name")
    local: dict[str, None] = {}
    produced = (name for node in body.node for name in node.output if name)
    for name in (*inputs, *stored.difference(inputs), *produced):
        if name in local:
            raise InputError(f"the value {quote(name)} is defined twice")
        _check_text(name)
        local[name] = None
    scope = outer.new_child(local)
    for node in body.node:
        _check_text(node.name, node.op_type, node.domain)
        for name in node.input:
            if name and name not in local and name not in outer:
                label = _label(node.name, node.op_type, next(iter(node.output), ""))
                raise InputError(f"{label} reads the undefined value {quote(name)}")
        for attribute in node.attribute:
            if not attribute.type and not attribute.ref_attr_name:
                label = _label(node.name, node.op_type, next(iter(node.output), ""))
                raise InputError(f"attribute {quote(attribute.name)} of {label} has no type")
        for subgraph in walk.subgraphs(node):
            _check_names(subgraph, scope)
    for name in outputs:
        if name not in local:
            raise InputError(
                f"the output {quote(name)} is undefined: nothing in {quote(body.name)} produces it"
            )


def _check_text(*names: str | bytes) -> None:
    for name in names:
        if isinstance(name, bytes):  # how protobuf hands over a string that it cannot decode
            raise InputError(f"the name {quote(name)} is not valid UTF-8")


def _label(name: str | None, operator: str, output: str | None) -> str:
    return f"node {quote(name)}" if name else f"the {quote(operator)} node of {quote(output or '')}"


def all_graphs(model: ir.Model) -> list[ir.Graph]:
    """The main graph, the functions' bodies and every subgraph."""
    found = [model.graph, *(function.graph for function in model.functions.values())]
    for graph in found:
        found.extend(subgraph for node in graph for subgraph in _subgraphs(node))
    return found


def sort(model: ir.Model) -> None:
    """Sort every graph in place. Nodes that are in order keep it."""
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        if _in_order(graph, set()):
            continue
        try:
            graph.sort()
        except ValueError:
            raise InputError(f"the graph has a cycle through {_on_cycle(graph)}") from None


def _in_order(graph: ir.Graph, done: set[ir.Node | None]) -> bool:
    done.add(None)
    for node in graph:
        if any(value is not None and value.producer() not in done for value in node.inputs):
            return False
        if not all(_in_order(subgraph, done) for subgraph in _subgraphs(node)):
            return False
        done.add(node)
    return True


def _subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH and not attribute.is_ref():
            yield attribute.as_graph()
        elif attribute.type == ir.AttributeType.GRAPHS and not attribute.is_ref():
            yield from attribute.as_graphs()


def _on_cycle(graph: ir.Graph) -> str:
    needs = {
        node: [*node.predecessors(), *(inner for body in _subgraphs(node) for inner in body)]
        for node in graph.all_nodes()
    }
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError as error:
        node = error.args[1][0]
        return _label(node.name, node.op_type, node.outputs[0].name if node.outputs else "")
    return "its nodes"
