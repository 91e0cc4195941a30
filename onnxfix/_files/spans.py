"""Where the bytes of a tensor lie, and how a TensorProto points at them."""

import math
import os
from pathlib import Path
from typing import BinaryIO, NamedTuple

import onnx
import onnx_ir as ir

SMALL = 1024
_MEBIBYTE = 1 << 20
_INDEX_TYPES = (onnx.TensorProto.INT32, onnx.TensorProto.INT64)
_DATA_FIELDS = ("raw_data", "float_data", "double_data", "int32_data", "int64_data", "uint64_data")


class Span(NamedTuple):
    """A range of bytes in a file."""

    path: Path
    offset: int
    length: int

    def read(self) -> bytes:
        with open(self.path, "rb") as file:
            file.seek(self.offset)
            return file.read(self.length)

    def tofile(self, file: BinaryIO) -> None:
        """Append the bytes to `file` without holding them in memory."""
        shape = ir.Shape([self.length])
        ir.ExternalTensor(
            self.path, self.offset, self.length, ir.DataType.UINT8, shape=shape, name=""
        ).tofile(file)


class WeightWriter:
    """Appends tensors to a weight file. Bytes that several tensors share are written once."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._offsets: dict[Span, int] = {}

    def add(self, data: Span | ir.TensorProtocol) -> int:
        """Return the offset of `data` in the file."""
        if isinstance(data, Span) and data in self._offsets:
            return self._offsets[data]
        size = data.length if isinstance(data, Span) else data.nbytes
        # Windows maps at multiples of 64 KiB; the standard asks for whole pages.
        self._file.write(bytes(-self._file.tell() % (65536 if size >= _MEBIBYTE else 4096)))
        offset = self._file.tell()
        if isinstance(data, Span):
            data.tofile(self._file)
            self._offsets[data] = offset
        else:
            self._file.write(data.tobytes())
        return offset


def byte_size(tensor: onnx.TensorProto) -> int:
    return (math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth + 7) // 8


def is_large(tensor: onnx.TensorProto) -> bool:
    """Whether `tensor` belongs in a weight file."""
    if tensor.data_type == onnx.TensorProto.STRING:
        return False
    # Shape inference cannot read weight files, and a Split may list thousands of sizes.
    may_be_sizes = tensor.data_type in _INDEX_TYPES and len(tensor.dims) <= 1
    return byte_size(tensor) > (_MEBIBYTE if may_be_sizes else SMALL)


def is_external(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location == onnx.TensorProto.EXTERNAL


def reference(tensor: onnx.TensorProto) -> dict[str, str]:
    """The location, offset and length of an external tensor; empty for any other."""
    return {e.key: e.value for e in tensor.external_data} if is_external(tensor) else {}


def point_at(tensor: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    for field in (*_DATA_FIELDS, "external_data"):
        tensor.ClearField(field)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def embed(tensor: onnx.TensorProto, data: bytes) -> None:
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
    tensor.raw_data = data


def same_file(first: Path, second: Path) -> bool:
    try:
        return os.path.samefile(first, second)
    except OSError:
        return False
