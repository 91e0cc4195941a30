"""A program as the static ONNX model that tracing it at some sizes would give."""

import contextlib
import importlib
import io
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from . import runtime
from .dims import Sizes, shape_at
from .graph import Constant, Tensor
from .program import Program


def build(program: Program, sizes: Sizes) -> onnx.ModelProto:
    style = program.style
    renamed = {x.name: f"y{i or ''}" for i, x in enumerate(program.outputs)}
    nodes: list[onnx.NodeProto] = []
    initializers: list[TensorProto] = []
    constants: dict[object, str] = {}

    def store(name: str, value: np.ndarray) -> None:
        if style.constant_nodes and (value.dtype != np.float32 or value.ndim == 0):
            tensor = numpy_helper.from_array(value)
            nodes.append(helper.make_node("Constant", [], [name], value=tensor))
        else:
            initializers.append(numpy_helper.from_array(value, name))

    def name_of(x: Tensor | Constant | None) -> str:
        if not isinstance(x, Constant):
            return renamed.get(x.name, x.name) if x else ""
        value = x.value(sizes)
        key = (value.dtype, value.shape, value.tobytes()) if style.shared_constants else object()
        if key not in constants:
            constants[key] = f"c{len(constants)}"
            store(constants[key], value)
        return constants[key]

    def resolve(value: Any) -> Any:
        return shape_at(value, sizes) if isinstance(value, list) else value

    def declare(x: Tensor, element: int = TensorProto.FLOAT) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name_of(x), element, shape_at(x.dims, sizes))

    for index, node in enumerate(program.graph.nodes):
        inputs, outputs = [name_of(x) for x in node.inputs], [name_of(x) for x in node.outputs]
        if node.op == "Constant":
            store(outputs[0], node.attributes["value"].value(sizes))
            continue
        name = None if style.unnamed_nodes else f"{node.op}_{index}"
        attributes = {key: resolve(value) for key, value in node.attributes.items()}
        nodes.append(helper.make_node(node.op, inputs, outputs, name, **attributes))

    declared = [
        declare(x.tensor, TensorProto.FLOAT if x.bound is None else TensorProto.INT64)
        for x in program.graph.inputs
    ]
    results = [declare(x) for x in program.outputs]
    graph = helper.make_graph(nodes, "generated", declared, results, initializers)
    opsets = [helper.make_opsetid("", program.graph.opset)]
    ir_version = max(4, helper.find_min_ir_version_for(opsets))
    return helper.make_model(graph, opset_imports=opsets, ir_version=ir_version)


def trace(program: Program, sizes: Sizes | None = None) -> tuple[onnx.ModelProto, str | None]:
    """The file that a user would bring, and the optimiser that it went through."""
    sizes = sizes or program.traced
    model = build(program, sizes)
    if program.style.annotated:
        model = onnx.shape_inference.infer_shapes(model)
    optimiser = program.style.optimiser
    if optimiser is None:
        return model, None
    feed = program.feed(sizes)
    expected = runtime.run(model, feed)
    # An optimiser that is missing, fails or changes the answers is not what is being tested.
    with contextlib.suppress(Exception):
        with contextlib.redirect_stdout(io.StringIO()):
            optimised = _optimise(build(program, sizes), optimiser)
        onnx.checker.check_model(optimised, full_check=True)
        if runtime.difference(runtime.run(optimised, feed), expected) is None:
            return optimised, optimiser
    return model, None


def _optimise(model: onnx.ModelProto, optimiser: str) -> onnx.ModelProto:
    if optimiser == "onnxscript":
        return importlib.import_module("onnxscript.optimizer").optimize(model)
    module = importlib.import_module(optimiser)
    return module.simplify(model)[0] if optimiser == "onnxsim" else module.slim(model)
