"""Carry what onnx-ir drops or rejects through it, and back.

A sparse tensor travels as a dense external tensor, a map type as metadata on its value.
"""

import math

import numpy as np
import onnx
import onnx_ir as ir

from onnxfix._errors import InputError
from onnxfix._files import spans, walk
from onnxfix._files.messages import quote

_TYPE_KEY = "onnxfix.type"
_Attribute = onnx.AttributeProto


class StandIns:
    """Swaps the parts of one model out before onnx-ir reads it, and back in afterwards."""

    def __init__(self, location: str) -> None:
        self.location = location
        self._sparse: list[onnx.SparseTensorProto] = []  # a stand-in's offset is its index here
        self._training: list[onnx.TrainingInfoProto] = []
        self._has_types = False

    def hide(self, model: onnx.ModelProto) -> None:
        self._training = list(model.training_info)
        model.ClearField("training_info")
        for opsets in (model.opset_import, *(f.opset_import for f in model.functions)):
            for opset in opsets:
                if opset.domain == "ai.onnx":  # onnx-ir renames it on nodes, but not here
                    opset.domain = ""
        for body in walk.bodies(model):
            for part in (model, body, *body.node):
                if isinstance(part.doc_string, bytes):  # a stack trace in a legacy encoding
                    part.doc_string = part.doc_string.decode(errors="replace")
            for value in walk.annotations(body):
                if not _normalize(value.type):
                    value.metadata_props.add(
                        key=_TYPE_KEY, value=value.type.SerializeToString().hex()
                    )
                    value.ClearField("type")
                    self._has_types = True
            if isinstance(body, onnx.GraphProto):
                body.initializer.extend(map(self._stand_in, body.sparse_initializer))
                body.ClearField("sparse_initializer")
                _tidy_initializers(body)
            for constant, attribute in walk.attributes(body):
                if attribute.HasField("sparse_tensor"):
                    attribute.t.CopyFrom(self._stand_in(attribute.sparse_tensor))
                    attribute.ClearField("sparse_tensor")
                    attribute.type = _Attribute.TENSOR
                    attribute.name = "value" if constant else attribute.name
                elif attribute.sparse_tensors:
                    attribute.tensors.extend(map(self._stand_in, attribute.sparse_tensors))
                    attribute.ClearField("sparse_tensors")
                    attribute.type = _Attribute.TENSORS

    def restore(self, model: onnx.ModelProto) -> None:
        for body in walk.bodies(model):
            if isinstance(body, onnx.GraphProto):
                _tidy_initializers(body)
            if self._has_types:
                for value in walk.annotations(body):
                    _restore_type(value)
            if self._sparse:
                self._restore_sparse(body)
        model.training_info.extend(self._training)

    def array(self, tensor: ir.ExternalTensor) -> np.ndarray:
        """The dense values of the sparse tensor that `tensor` stands for."""
        sparse = self._sparse[tensor.offset or 0]
        values = onnx.numpy_helper.to_array(sparse.values)
        dense = np.zeros(math.prod(sparse.dims), values.dtype)
        if values.dtype == object:
            dense[:] = ""
        dense[_positions(sparse)] = values
        return dense.reshape(tuple(sparse.dims))

    def _stand_in(self, sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
        values = sparse.values
        try:
            _positions(sparse)
        except (ValueError, TypeError):
            raise InputError(
                f"the sparse tensor {quote(values.name)} has invalid indices"
            ) from None
        tensor = onnx.TensorProto(name=values.name, data_type=values.data_type, dims=sparse.dims)
        spans.point_at(tensor, self.location, len(self._sparse), 0)
        self._sparse.append(sparse)
        return tensor

    def _original(self, tensor: onnx.TensorProto) -> onnx.SparseTensorProto | None:
        entries = spans.reference(tensor)
        if entries.get("location") != self.location:
            return None
        sparse = onnx.SparseTensorProto()
        sparse.CopyFrom(self._sparse[int(entries["offset"])])
        if tensor.name:
            sparse.values.name = tensor.name
        return sparse

    def _restore_sparse(self, body: walk.Body) -> None:
        if isinstance(body, onnx.GraphProto):
            for index in reversed(range(len(body.initializer))):
                if (sparse := self._original(body.initializer[index])) is not None:
                    body.sparse_initializer.insert(0, sparse)
                    del body.initializer[index]
        for constant, attribute in walk.attributes(body):
            if (sparse := self._original(attribute.t)) is not None:
                attribute.sparse_tensor.CopyFrom(sparse)
                attribute.ClearField("t")
                attribute.type = _Attribute.SPARSE_TENSOR
                attribute.name = "sparse_value" if constant else attribute.name
            elif several := [s for t in attribute.tensors if (s := self._original(t)) is not None]:
                attribute.sparse_tensors.extend(several)
                attribute.ClearField("tensors")
                attribute.type = _Attribute.SPARSE_TENSORS


def _positions(sparse: onnx.SparseTensorProto) -> np.ndarray:
    """Where the values go in the flattened dense tensor."""
    count = math.prod(sparse.values.dims)
    if any(dim < 0 for dim in sparse.dims) or len(sparse.values.dims) != 1:
        raise ValueError
    if count == 0:
        return np.zeros(0, np.int64)
    indices = onnx.numpy_helper.to_array(sparse.indices)
    dims = tuple(sparse.dims) if indices.ndim == 2 else (math.prod(sparse.dims),)
    return np.ravel_multi_index(tuple(indices.reshape(count, len(dims)).T), dims)


def _normalize(type_: onnx.TypeProto) -> bool:
    """Make negative dims unknown. Return whether onnx-ir can hold the type."""
    kind = type_.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        element = getattr(type_, kind).elem_type
        return element.WhichOneof("value") is not None and _normalize(element)
    if kind in ("tensor_type", "sparse_tensor_type"):
        tensor = getattr(type_, kind)
        for dim in tensor.shape.dim:
            if dim.dim_value < 0 or (dim.HasField("dim_param") and not dim.dim_param):
                dim.ClearField("value")
        return tensor.elem_type != onnx.TensorProto.UNDEFINED
    return kind != "map_type"


def _restore_type(value: onnx.ValueInfoProto) -> None:
    for index, entry in enumerate(value.metadata_props):
        if entry.key == _TYPE_KEY:
            if not value.HasField("type"):
                value.type.ParseFromString(bytes.fromhex(entry.value))
            del value.metadata_props[index]
            return


def _tidy_initializers(graph: onnx.GraphProto) -> None:
    """Drop repeats: of an initializer, of its metadata, and of its type in `value_info`."""
    names = set()
    for index in reversed(range(len(graph.initializer))):
        tensor = graph.initializer[index]
        if tensor.name in names:  # the runtime takes the last
            del graph.initializer[index]
            continue
        names.add(tensor.name)
        if len(tensor.metadata_props) > 1:
            entries = {entry.key: entry.value for entry in tensor.metadata_props}
            tensor.ClearField("metadata_props")
            for key, text in entries.items():
                tensor.metadata_props.add(key=key, value=text)
    kept = [v for v in graph.value_info if v.name not in names or v.metadata_props or v.doc_string]
    if len(kept) < len(graph.value_info):
        graph.ClearField("value_info")
        graph.value_info.extend(kept)
