"""Turn any source into a private ModelProto whose large tensors lie in the store."""

import math
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

import onnx
import onnx_ir as ir

from onnxfix._budget import Budget
from onnxfix._errors import InputError
from onnxfix._files import external, opset_imports, spans, walk
from onnxfix._files.messages import quote, reason
from onnxfix._files.reading import parse_model, read_model, require_file
from onnxfix._files.store import Store
from onnxfix._files.structure import all_graphs, check_structure
from onnxfix._results import Finding

ModelSource = str | os.PathLike[str] | bytes | onnx.ModelProto | ir.Model


@dataclass
class Provenance:
    """The files that a model came from."""

    path: Path | None = None
    weight_files: set[Path] = field(default_factory=set)
    # For a tensor in the store: the location and offset at which the source has its bytes.
    places: dict[spans.Span, tuple[str, int]] = field(default_factory=dict)
    weight_suffix: str | None = None  # "_data" or ".data", after the first weight file's name

    @property
    def files(self) -> list[Path]:
        return [*filter(None, [self.path]), *self.weight_files]


class Intake:
    """Reads one source into `store`, and notes its `provenance`."""

    def __init__(self, store: Store) -> None:
        self.provenance = Provenance()
        self.mended: list[Finding] = []
        self._store = store
        self._itself = f"{store.path.name}-source"  # the location of the model's own file
        self._real: Path | None = None  # that file, where no link leads to it
        self._folders: dict[str, Path] = {}  # by location, for an ir.Model
        self._files: dict[tuple[Path, str], Path] = {}

    def read(self, source: ModelSource, budget: Budget) -> onnx.ModelProto:
        if isinstance(source, ir.Model):
            model = self._from_ir(source)
        elif isinstance(source, onnx.ModelProto):
            model = onnx.ModelProto()
            model.CopyFrom(source)
        elif isinstance(source, bytes):
            model = parse_model(source)
        elif isinstance(source, str | os.PathLike):
            require_file(source)
            self._real = Path(source).resolve()
            self._store.watch(self._real)
            model = read_model(Path(source), self._itself)
            self.provenance.path = Path(source).absolute()
        else:
            raise InputError(
                f"expected a path, an onnx.ModelProto or an ir.Model, not {type(source).__name__}"
            )
        self.mended = check_structure(model, budget)
        training = onnx.ModelProto(training_info=model.training_info)
        model.ClearField("training_info")
        for tensor, movable in walk.tensors(walk.bodies(model)):
            self._settle(tensor, movable)
        for tensor, _ in walk.tensors(walk.bodies(training)):
            self._settle(tensor, movable=False)
        model.training_info.extend(training.training_info)
        # A message never gives memory back; a fresh copy lets go of the cleared weights.
        lean = onnx.ModelProto()
        lean.CopyFrom(model)
        self.mended += opset_imports.add_missing(lean)
        return lean

    def _settle(self, tensor: onnx.TensorProto, movable: bool, folder: Path | None = None) -> None:
        """Check `tensor`, and leave its data in the store if it is large, else in itself."""
        _check_header(tensor)
        large = movable and spans.is_large(tensor)
        if not spans.is_external(tensor):
            _check_data(tensor)
            if large:
                self._store.put(tensor, ir.serde.TensorProtoTensor(tensor))
            return
        location = spans.reference(tensor).get("location", "")
        if self.provenance.path is None and (span := self._store.find(tensor)):  # by `_private`
            if not large:
                spans.embed(tensor, span.read())
            return
        if tensor.data_type == onnx.TensorProto.STRING:
            raise InputError(f"tensor {quote(tensor.name)} has strings stored as raw bytes")
        if spans.byte_size(tensor) == 0:
            spans.embed(tensor, b"")
            return
        span = external.span_of(tensor, self._file(location, folder))
        if not large:
            spans.embed(tensor, span.read())
            return
        if location != self._itself:
            self.provenance.places[self._store.refer(tensor, span)] = (location, span.offset)
        elif os.name == "nt":  # the file may be OUT too, and Windows replaces none that is mapped
            self._store.put(tensor, span)
        else:
            self._store.refer(tensor, span)

    def _file(self, location: str, folder: Path | None) -> Path:
        path = self.provenance.path
        if self._real is not None and location == self._itself:
            return self._real
        folder = path.parent if path else folder or self._folders.get(location)
        if folder is None:
            raise InputError(
                f"the model's weights are in {quote(location)}, and a ModelProto does not say "
                "in which folder; pass the model's path, or load it with its external data"
            )
        if (folder, location) not in self._files:
            self._files[folder, location] = external.resolve(location, folder, path)
            self.provenance.weight_files.add(self._files[folder, location])
            suffix = "_data" if re.search(r"_data(_\d+)?$", location) else ".data"
            self.provenance.weight_suffix = self.provenance.weight_suffix or suffix
        return self._files[folder, location]

    def _from_ir(self, source: ir.Model) -> onnx.ModelProto:
        graphs = all_graphs(source)
        tensors = [v.const_value for graph in graphs for v in graph.initializers.values()]
        for attribute in (a for graph in graphs for n in graph for a in n.attributes.values()):
            if attribute.type == ir.AttributeType.TENSOR:
                tensors.append(attribute.value)
        outside = [tensor for tensor in tensors if isinstance(tensor, ir.ExternalTensor)]
        # ir.load leaves base_dir empty on the tensors in functions.
        usual = next((tensor.base_dir for tensor in outside if tensor.base_dir), "")
        self._folders = {
            os.fspath(t.location): Path(t.base_dir or usual).absolute() for t in outside
        }
        try:
            clone = source.clone()
        except RuntimeError:  # unsorted or invalid; the checks on the proto tell which
            names = [(tensor, tensor.name) for tensor in tensors if tensor is not None]
            try:
                return _serialize(source)
            finally:
                for tensor, name in names:  # serialising names each tensor after its value
                    if tensor.name != name:
                        tensor.name = name
        for graph in all_graphs(clone):
            for value in graph.initializers.values():
                if value.const_value is not None:
                    value.const_value = self._private(value.const_value)
        return _serialize(clone)

    def _private(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        """A copy of `tensor`, made one at a time so that the weights are never all doubled."""
        proto = ir.serde.serialize_tensor(tensor)
        folder = getattr(tensor, "base_dir", None)
        self._settle(proto, True, Path(folder).absolute() if folder else None)
        return ir.serde.deserialize_tensor(onnx.TensorProto.FromString(proto.SerializeToString()))


def _serialize(model: ir.Model) -> onnx.ModelProto:
    try:
        return ir.serde.serialize_model(model)
    except ir.serde.SerdeError as error:
        raise InputError(f"the ir.Model cannot be written as ONNX: {reason(error)}") from error


_DATA_TYPES = frozenset(ir.DataType) - {ir.DataType.UNDEFINED}


def _check_header(tensor: onnx.TensorProto) -> None:
    if tensor.data_type not in _DATA_TYPES:
        raise InputError(
            f"tensor {quote(tensor.name)} has the unknown data type {tensor.data_type}"
        )
    if any(dim < 0 for dim in tensor.dims):
        raise InputError(f"tensor {quote(tensor.name)} has a negative dimension")


def _check_data(tensor: onnx.TensorProto) -> None:
    dtype, needed = ir.DataType(tensor.data_type), math.prod(tensor.dims)
    if dtype != ir.DataType.STRING and tensor.HasField("raw_data"):
        found, needed, unit = len(tensor.raw_data), spans.byte_size(tensor), "bytes"
    else:
        found, unit = len(getattr(tensor, onnx.helper.tensor_dtype_to_field(dtype))), "values"
        if dtype in (ir.DataType.COMPLEX64, ir.DataType.COMPLEX128):
            needed *= 2
        elif dtype != ir.DataType.STRING and dtype.bitwidth in (2, 4):
            needed = spans.byte_size(tensor)
    if found != needed:
        raise external.wrong_size(tensor, found, needed, unit)
