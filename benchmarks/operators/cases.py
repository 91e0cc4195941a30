"""One operator test as a model for one row, and the rows to try it on.

y = Op(x, w)  ->  y[1, ...] = Unsqueeze(Op(Squeeze(x[1, ...]), w))
"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases

ROWS = 3
# For each operator, the inputs whose values decide a size of an output.
SIZED_BY = {
    "BlackmanWindow": (0,),
    "Compress": (1,),
    "ConstantOfShape": (0,),
    "HammingWindow": (0,),
    "HannWindow": (0,),
    "ImageDecoder": (0,),
    "Loop": (0, 1),
    "MelWeightMatrix": (0, 1),
    "NonMaxSuppression": (0, 1, 2, 3, 4),
    "NonZero": (0,),
    "OneHot": (1,),
    "Range": (0, 1, 2),
    "Resize": (1, 2),
    "StringNormalizer": (0,),
    "StringSplit": (0,),
    "Unique": (0,),
    "Upsample": (1,),
}


@dataclass(frozen=True)
class Case:
    """A test's model, and its inputs by name."""

    name: str
    model: onnx.ModelProto
    inputs: dict[str, np.ndarray]

    @property
    def operators(self) -> str:
        return "+".join(dict.fromkeys(node.op_type for node in self.model.graph.node))

    @property
    def sizing(self) -> set[str]:
        """The inputs whose values decide a size."""
        nodes = self.model.graph.node
        return {
            name
            for node in nodes
            for index, name in enumerate(node.input)
            if index in SIZED_BY.get(node.op_type, ())
        }

    def data(self, every_float: bool) -> list[str]:
        """The inputs that differ from row to row. The others become stored constants."""
        first, *others = self.inputs
        floats = (n for n in others if self.inputs[n].dtype.kind == "f" and n not in self.sizing)
        return [first, *(floats if every_float else ())]

    def rows(self, data: list[str]) -> dict[str, np.ndarray]:
        """The test's own values first, and then in other orders, which keeps them valid."""
        random = np.random.default_rng(0)
        found = {}
        for name in data:
            array = self.inputs[name]
            others = [random.permutation(array.ravel()) for _ in range(ROWS - 1)]
            found[name] = np.stack([array, *(row.reshape(array.shape) for row in others)])
            if array.dtype.kind == "f":  # or a single number would be the same in each row
                found[name][-1] *= array.dtype.type(0.5)
        return found

    def for_one_row(self, data: list[str], newest_opset: int) -> onnx.ModelProto:
        model = onnx.ModelProto.FromString(self.model.SerializeToString())
        graph = model.graph
        if not any(not entry.domain for entry in model.opset_import):
            model.opset_import.append(helper.make_opsetid("", 13))
        standard = next(entry for entry in model.opset_import if not entry.domain)
        standard.version = opset = min(standard.version, newest_opset)
        model.ir_version = max(model.ir_version, 4)
        if opset >= 13:
            graph.initializer.append(numpy_helper.from_array(np.array([0]), "front"))

        def view(op_type: str, source: str, target: str) -> onnx.NodeProto:
            if opset < 13:
                return helper.make_node(op_type, [source], [target], axes=[0])
            return helper.make_node(op_type, [source, "front"], [target])

        for value in list(graph.input):
            array = self.inputs[value.name]
            graph.input.remove(value)
            if value.name not in data:
                graph.initializer.append(numpy_helper.from_array(array, value.name))
                continue
            kind, shape = value.type.tensor_type.elem_type, [1, *array.shape]
            graph.input.append(helper.make_tensor_value_info(outer(value.name), kind, shape))
            graph.node.insert(0, view("Squeeze", outer(value.name), value.name))
        for value in graph.output:
            graph.node.append(view("Unsqueeze", value.name, outer(value.name)))
            value.name = outer(value.name)
            value.type.tensor_type.shape.dim.insert(0, onnx.TensorShapeProto.Dimension(dim_value=1))
        return model


def outer(name: str) -> str:
    return f"rows_of_{name}"


def collect() -> Iterator[Case]:
    """The tests that have inputs, and nothing but tensors. Expanded ones repeat the others."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some tests divide by zero on purpose
        tests = collect_testcases(None)
    for test in tests:
        graph = test.model.graph
        plain = all(v.type.HasField("tensor_type") for v in (*graph.input, *graph.output))
        if plain and graph.input and "_expanded" not in test.name:
            names, (given, _) = [value.name for value in graph.input], test.data_sets[0]
            arrays = map(_as_array, given)
            yield Case(test.name, test.model, dict(zip(names, arrays, strict=True)))


def _as_array(value: object) -> np.ndarray:
    is_proto = isinstance(value, onnx.TensorProto)
    return numpy_helper.to_array(value) if is_proto else np.asarray(value)
