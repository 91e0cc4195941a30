"""Write a chain of nodes from `x` to `y`, as an exporter would at batch 1."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

Shapes = Mapping[str, Sequence[int | str]]


class Chain:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []

    def constant(self, value: np.ndarray) -> str:
        name = f"constant_{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(value, name))
        return name

    def many(self, op: str, count: int, *inputs: str, **attributes: Any) -> list[str]:
        name = f"{op}_{len(self.nodes)}"
        outputs = [f"{name}_{index}" for index in range(count)]
        self.nodes.append(helper.make_node(op, inputs, outputs, name, **attributes))
        return outputs

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        return self.many(op, 1, *inputs, **attributes)[0]

    def reshape(self, value: str, *target: int) -> str:
        return self.add("Reshape", value, self.constant(np.array(target, np.int64)))

    def model(self, shape: Sequence[int], result: Sequence[int] = ()) -> onnx.ModelProto:
        """The last node gives `y`, which has the shape `result`, or else that of `x`."""
        self.nodes[-1].output[0] = "y"
        return self.between({"x": shape}, {"y": result or shape})

    def between(self, inputs: Shapes, outputs: Shapes) -> onnx.ModelProto:
        x, y = (
            [
                helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, s)
                for name, s in side.items()
            ]
            for side in (inputs, outputs)
        )
        graph = helper.make_graph(self.nodes, "chain", x, y, self.initializers)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])
