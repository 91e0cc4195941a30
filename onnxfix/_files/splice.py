"""Take tensor data out of an encoded model, or put it back, without decoding the model.

Protobuf holds a message twice while it parses or serialises it, and cannot stream: loading and
saving BERT-base (439 MB) peaks at 1,373 MB with `onnx.load` and `onnx.save`, and at 96 MB this way.
Only the framing is read here: a field is a key, then a number or a length and that many bytes.
"""

import os
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from onnxfix._files.spans import SMALL, Span, point_at

Piece = bytes | Span

# The fields that lead from a model to its dense tensors, by number in onnx.proto.
_ROUTES = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 11: "graph"},
}
_RAW_DATA = 9
_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_LONGEST_VARINT = 10
_DEEPEST = 100  # protobuf's own limit


class Truncated(DecodeError):
    """A field runs past the end of its message."""


class _FileBytes:
    """A file that can be sliced. With mmap, each header touched makes megabytes resident."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def __getitem__(self, part: slice) -> bytes:
        self._file.seek(part.start)
        return self._file.read(part.stop - part.start)


Buffer = bytes | _FileBytes


class _Field(NamedTuple):
    number: int
    sized: bool
    start: int
    payload: int
    end: int


def without_weights(file: BinaryIO, location: str) -> bytes:
    """The model, with each large `raw_data` replaced by a reference to its place in `file`."""
    data, size = _FileBytes(file), file.seek(0, os.SEEK_END)

    def lift(start: int, end: int) -> list[Piece]:
        raw = [f for f in _fields(data, start, end) if f.number == _RAW_DATA and f.sized]
        if len(raw) != 1:
            return [data[start:end]]
        tensor = onnx.TensorProto.FromString(data[start : raw[0].start] + data[raw[0].end : end])
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            point_at(tensor, location, raw[0].payload, raw[0].end - raw[0].payload)
        return [tensor.SerializeToString()]

    pieces = _rewrite(data, 0, size, "model", lambda start, end: end - start > SMALL, lift)
    return b"".join(piece for piece in pieces if isinstance(piece, bytes))


def with_weights(data: bytes, find: Callable[[onnx.TensorProto], Span | None]) -> list[Piece]:
    """The pieces of the model in which the tensors that `find` knows hold their data."""

    def lower(start: int, end: int) -> list[Piece]:
        tensor = onnx.TensorProto.FromString(data[start:end])
        if (span := find(tensor)) is None:
            return [data[start:end]]
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
        return [tensor.SerializeToString() + _header(_RAW_DATA, span.length), span]

    mark = b"location"  # the key in each reference to a weight file
    return _rewrite(data, 0, len(data), "model", lambda a, b: data.find(mark, a, b) >= 0, lower)


def total_size(pieces: list[Piece]) -> int:
    return sum(piece.length if isinstance(piece, Span) else len(piece) for piece in pieces)


def _rewrite(
    data: Buffer,
    start: int,
    end: int,
    kind: str,
    wanted: Callable[[int, int], bool],
    edit: Callable[[int, int], list[Piece]],
    depth: int = 0,
) -> list[Piece]:
    if kind == "tensor":
        return edit(start, end)
    if depth > _DEEPEST:
        raise DecodeError("Exceeded MaxDepth")
    pieces: list[Piece] = []
    done = start
    for field in _fields(data, start, end):
        inner = _ROUTES[kind].get(field.number)
        if inner and field.sized and wanted(field.payload, field.end):
            body = _rewrite(data, field.payload, field.end, inner, wanted, edit, depth + 1)
            pieces += [data[done : field.start], _header(field.number, total_size(body)), *body]
            done = field.end
    return [*pieces, data[done:end]]


def _fields(data: Buffer, at: int, end: int) -> Iterator[_Field]:
    while at < end:
        key, payload = _varint(data, at, end)
        number, form = key >> 3, key & 7
        if number == 0 or form not in (_VARINT, _FIXED64, _SIZED, _FIXED32):
            raise DecodeError("not a protobuf field")
        if form == _VARINT:
            after = _varint(data, payload, end)[1]
        elif form == _SIZED:
            length, payload = _varint(data, payload, end)
            after = payload + length
        else:
            after = payload + (8 if form == _FIXED64 else 4)
        if after > end:
            raise Truncated
        yield _Field(number, form == _SIZED, at, payload, after)
        at = after


def _varint(data: Buffer, at: int, end: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[at : min(at + _LONGEST_VARINT, end)]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise Truncated


def _header(number: int, length: int) -> bytes:
    encoded = bytearray()
    for value in (number << 3 | _SIZED, length):
        while value >= 0x80:
            encoded.append(value & 0x7F | 0x80)
            value >>= 7
        encoded.append(value)
    return bytes(encoded)
