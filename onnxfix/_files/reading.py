"""Parse a model file, or say what the file is instead."""

import os
import re
import stat
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from onnxfix._errors import InputError
from onnxfix._files import splice
from onnxfix._files.messages import quote, reason

LFS_POINTER = b"version https://git-lfs"
_EXPORT = "export it to ONNX first"
# The offset and bytes that give a format away, and what to tell the user.
_SIGNATURES = [
    (0, LFS_POINTER, "a Git LFS pointer, not the model; fetch the model with `git lfs pull`"),
    (0, b"PK\x03\x04", f"a zip archive, such as a PyTorch checkpoint; unpack it or {_EXPORT}"),
    *(
        (0, bytes([0x80, protocol]), f"a pickle, such as a PyTorch checkpoint; {_EXPORT}")
        for protocol in range(2, 6)
    ),
    (4, b"TFL3", "a TFLite model; convert it to ONNX first"),
    (4, b"ORTM", "in ONNX Runtime's .ort format; use the .onnx file that it was made from"),
    (0, b"\x89HDF", f"an HDF5 file, such as a Keras model; {_EXPORT}"),
    (0, b"GGUF", "a GGUF file, not an ONNX model"),
    (0, b"\x93NUMPY", "a NumPy array, not an ONNX model"),
    (0, b"\x1f\x8b", "compressed with gzip; unpack it first"),
    (6, b'\0\0{"', "a safetensors file, which holds weights but no graph"),
]


def require_file(path: str | os.PathLike[str]) -> None:
    """Raise InputError unless `path` is a readable regular file with something in it."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            kind = "a folder" if stat.S_ISDIR(status.st_mode) else "not a regular file"
            raise InputError(f"{quote(path)} is {kind}")
        open(path, "rb").close()
    except FileNotFoundError:
        raise InputError(f"{quote(path)} does not exist") from None
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {quote(path)}: {reason(error)}") from error
    if status.st_size == 0:
        raise InputError(f"{quote(path)} is empty")


def format_of(path: Path) -> str:
    registry = onnx.serialization.registry
    return registry.get_format_from_file_extension(path.suffix.lower()) or "protobuf"


def read_model(path: Path, location: str) -> onnx.ModelProto:
    """Parse `path`. Large inline tensors stay in the file, and refer to it as `location`."""
    require_file(path)
    form = format_of(path)
    try:
        model = _read_binary(path, location) if form == "protobuf" else _read_text(path, form)
    except OSError as error:
        raise InputError(f"cannot read {quote(path)}: {reason(error)}") from error
    except Exception as error:  # each format's parser has exceptions of its own
        raise InputError(f"{quote(path)} is {_explain(path, form, error)}") from error
    if not model.HasField("graph"):
        raise InputError(f"{quote(path)} is {_explain(path, form, None)}")
    return model


def parse_model(data: bytes) -> onnx.ModelProto:
    try:
        model = onnx.ModelProto.FromString(data)
    except DecodeError as error:
        raise InputError("the bytes are not an ONNX model: protobuf cannot parse them") from error
    if not model.HasField("graph"):
        raise InputError("the bytes are not an ONNX model: it has no graph")
    return model


def _read_binary(path: Path, location: str) -> onnx.ModelProto:
    with open(path, "rb") as file:
        return onnx.ModelProto.FromString(splice.without_weights(file, location))


def _read_text(path: Path, form: str) -> onnx.ModelProto:
    text = path.read_text(encoding="utf-8-sig")
    if form == "onnxtxt":
        return onnx.parser.parse_model(text)  # the serializer would warn on stderr
    return onnx.load_model_from_string(text, format=form)


def _explain(path: Path, form: str, error: Exception | None) -> str:
    with open(path, "rb") as file:
        head = file.read(512)
    for offset, signature, explanation in _SIGNATURES:
        if head.startswith(signature, offset):
            return explanation
    if b"<!doctype html" in head.lower() or b"<html" in head.lower():
        return "an HTML page, not a model; download the raw file instead"
    if error is None:
        return "not an ONNX model: it has no graph"
    if isinstance(error, RecursionError) or re.search("MaxDepth|recursion depth", str(error)):
        return "nested more deeply than protobuf can read, whatever --max-depth allows"
    if form != "protobuf":
        return f"not valid {form}, the format that its extension names: {reason(error)}"
    if not head.startswith(b"\x08"):  # every writer begins with ir_version
        if b"ir_version" in head or b"irVersion" in head:
            return "a model in a text format; name it .textproto, .json or .onnxtxt to match"
        return "not an ONNX model"
    if isinstance(error, splice.Truncated):
        return f"truncated or damaged: it ends early, at {path.stat().st_size:,} bytes"
    return "damaged: " + (
        "protobuf cannot parse it" if type(error) is DecodeError else reason(error)
    )
