"""Messages between onnxfix and its worker: a JSON header, then raw buffers. No pickle."""

import json
import struct
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

GREETING = b"onnxfix worker\n"
_LENGTH = struct.Struct("<Q")


def pack(message: Any) -> list[Any]:
    """Encode nested lists, dicts, arrays, bytes and JSON scalars, without copying arrays."""
    buffers: list[Any] = []
    header = json.dumps(_encode(message, buffers)).encode()
    return [_LENGTH.pack(len(header)), header, *buffers]


def send(stream: IO[bytes], packed: list[Any]) -> None:
    stream.writelines(packed)
    stream.flush()


def receive(stream: IO[bytes]) -> Any:
    """Read one message. Raises EOFError when the other side has gone."""
    (length,) = _LENGTH.unpack(_read(stream, _LENGTH.size))
    return _decode(json.loads(_read(stream, length)), stream)


def _encode(value: Any, buffers: list[Any]) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        if array.dtype.kind in "OSUT":
            texts = [s.decode() if isinstance(s, bytes) else str(s) for s in array.flat]
            return {"strings": texts, "shape": array.shape}
        flat = np.ascontiguousarray(array, array.dtype.newbyteorder("=")).reshape(-1)
        buffers.append(flat.view(np.uint8).data)
        return {"dtype": array.dtype.name, "shape": array.shape}
    if isinstance(value, bytes):
        buffers.append(value)
        return {"bytes": len(value)}
    if isinstance(value, Mapping):
        # Pairs, because JSON would turn integer keys into strings.
        return {"items": [[_plain(k), _encode(v, buffers)] for k, v in value.items()]}
    if isinstance(value, list | tuple):
        return [_encode(item, buffers) for item in value]
    return value


def _plain(key: Any) -> Any:
    return key.item() if isinstance(key, np.generic) else key


def _decode(value: Any, stream: IO[bytes]) -> Any:
    match value:
        case list():
            return [_decode(item, stream) for item in value]
        case {"items": items}:
            return {key: _decode(item, stream) for key, item in items}
        case {"bytes": length}:
            return _read(stream, length)
        case {"strings": texts, "shape": shape}:
            return np.array(texts, dtype=object).reshape(shape)
        case {"dtype": name, "shape": shape}:
            array = np.empty(shape, _dtype(name))
            if stream.readinto(array.reshape(-1).view(np.uint8)) < array.nbytes:  # type: ignore[attr-defined]
                raise EOFError
            return array
    return value


def _dtype(name: str) -> np.dtype:
    try:
        return np.dtype(name)
    except TypeError:
        import ml_dtypes  # comes with onnx; slow to import, and rarely needed

        return np.dtype(getattr(ml_dtypes, name))


def _read(stream: IO[bytes], length: int) -> bytes:
    data = stream.read(length)
    if len(data) < length:
        raise EOFError
    return data
