"""Find the bytes that an external tensor refers to, inside the model's folder only."""

import os
from pathlib import Path, PureWindowsPath

import onnx

from onnxfix._errors import InputError
from onnxfix._files.messages import quote
from onnxfix._files.reading import LFS_POINTER, require_file
from onnxfix._files.spans import Span, byte_size, reference

SHARED_BLOBS = ".huggingface-shared-blobs"


def resolve(location: str, folder: Path, model: Path | None = None) -> Path:
    """The real weight file that `location` names in `folder`."""
    if not isinstance(location, str) or not location or "\0" in location:
        raise InputError(f"a tensor has the unusable weight location {quote(location)}")
    outside = f"the weight location {quote(location)} leads outside the model's folder"
    # Windows rules read both kinds of separator, and know drives.
    if PureWindowsPath(location).anchor or Path(os.path.normpath(location)).parts[:1] == ("..",):
        raise InputError(outside)
    real = Path(os.path.realpath(folder / location))
    homes = [folder.resolve()]
    if model is not None:
        # A Hugging Face cache links the model and its weights into one folder of blobs.
        homes.append(model.resolve().parent)
    store = real.parent.parent
    if (store / SHARED_BLOBS).is_file() and folder.resolve().is_relative_to(store.parent):
        homes.append(store)  # or into one for all its models, with a folder for each hash
    if not any(real.is_relative_to(home) for home in homes):
        raise InputError(f"{outside} through a link; copy the file there")
    try:
        require_file(folder / location)
    except InputError as error:
        raise InputError(f"the weight file {error}") from error
    if Span(real, 0, len(LFS_POINTER)).read() == LFS_POINTER:
        raise InputError(
            f"the weight file {quote(location)} is a Git LFS pointer; fetch it with `git lfs pull`"
        )
    return real


def span_of(tensor: onnx.TensorProto, file: Path) -> Span:
    """The bytes of `tensor` in `file`, which must all be there."""
    entries, needed = reference(tensor), byte_size(tensor)
    try:
        offset, length = int(entries.get("offset") or 0), int(entries.get("length") or 0) or needed
    except ValueError:
        offset = length = -1
    if offset < 0 or length < 0:
        raise InputError(f"tensor {quote(tensor.name)} has an invalid offset or length")
    if length != needed:
        raise wrong_size(tensor, length, needed, "bytes")
    if (size := file.stat().st_size) < offset + needed:
        raise InputError(
            f"the weight file {quote(entries['location'])} is too short: it has {size:,} bytes, "
            f"but tensor {quote(tensor.name)} ends at byte {offset + needed:,}"
        )
    return Span(file, offset, needed)


def wrong_size(tensor: onnx.TensorProto, found: int, needed: int, unit: str) -> InputError:
    return InputError(
        f"tensor {quote(tensor.name)} holds {found:,} {unit}, but its shape needs {needed:,}"
    )
