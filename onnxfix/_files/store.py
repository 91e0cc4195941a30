"""A model's large tensors, which onnxfix and the runtime both map."""

import contextlib
import functools
import gc
import mmap
import os
import secrets
import shutil
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxfix._errors import InputError
from onnxfix._files.messages import quote
from onnxfix._files.spans import Span, WeightWriter, point_at, reference

SLAB = 1 << 20  # elements
MOST_MAPS = 16


class DeferredTensor(ir.ExternalTensor):
    """An external tensor whose array comes from `load`.

    The base class maps its file once per tensor, and a large model runs out of descriptors.
    """

    __slots__ = ("_loader",)

    def __init__(self, like: ir.ExternalTensor, folder: Path, load: Callable[[], np.ndarray]):
        super().__init__(
            like.location,
            like.offset,
            like.length,
            like.dtype,
            shape=like.shape,
            name=like.name,
            doc_string=like.doc_string,
            metadata_props=dict(like.metadata_props),
            base_dir=folder,
        )
        self._loader = load

    def numpy(self) -> np.ndarray:
        return self._loader()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype) if copy else np.asarray(self.numpy(), dtype)

    def tobytes(self) -> bytes:
        return ir.Tensor(self.numpy(), self.dtype).tobytes()


class Store:
    """A model's large tensors: in the files where they lie, or else in one scratch file.

    The runtime reads only below one folder, so that is the root of the file system, and a location
    is the path from there. The store is filled while a model loads, sealed, and then only read.
    """

    def __init__(self, folder: Path) -> None:
        # No model can guess this name and pass its own tensors off as stored ones.
        self.path = folder / f"weights-{secrets.token_hex(8)}"
        self.root = Path(folder.anchor) if _is_text(folder) else folder
        self.location = self.path.relative_to(self.root).as_posix()
        self.files = {self.location: self.path}  # by their location
        self._file = open(self.path, "xb")  # noqa: SIM115
        self._writer = WeightWriter(self._file)
        self._maps: dict[str, mmap.mmap] | None = {}
        self._states: dict[Path, tuple[int, ...]] = {}

    def put(self, tensor: onnx.TensorProto, data: Span | ir.TensorProtocol) -> Span:
        """Copy `data` to the scratch file, point `tensor` at it and return where that is."""
        length = data.length if isinstance(data, Span) else data.nbytes
        offset = self._writer.add(data)
        self._file.flush()
        point_at(tensor, self.location, offset, length)
        return Span(self.path, offset, length)

    def refer(self, tensor: onnx.TensorProto, span: Span) -> Span:
        """The same with no copy, if the runtime can reach the file."""
        if not (span.path.is_relative_to(self.root) and _is_text(span.path)):
            return self.put(tensor, span)
        location = span.path.relative_to(self.root).as_posix()
        self.files[location] = span.path
        self.watch(span.path)
        point_at(tensor, location, span.offset, span.length)
        return span

    def watch(self, path: Path) -> None:
        if path not in self._states:
            self._states[path] = _state(path)

    def seal(self) -> None:
        self._file.close()

    def require_unchanged(self) -> None:
        """Raise if a file with weights is no longer the one that the checks have read."""
        for path in self._states.keys() & self.files.values():
            if _state(path) != self._states[path]:
                raise InputError(f"{quote(path)} changed during the repair")

    def find(self, tensor: onnx.TensorProto) -> Span | None:
        entries = reference(tensor)
        if (path := self.files.get(entries.get("location", ""))) is None:
            return None
        return Span(path, int(entries["offset"]), int(entries["length"]))

    def array(self, tensor: ir.ExternalTensor) -> np.ndarray:
        if self._maps is None:
            raise ValueError(f"tensor {tensor.name!r} was read after its Document closed")
        if (location := os.fspath(tensor.location)) not in self._maps:
            self.require_unchanged()
            with open(self.files[location], "rb") as file:
                self._maps[location] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        data = np.frombuffer(self._maps[location], np.uint8, tensor.nbytes, tensor.offset or 0)
        if len(self._maps) > MOST_MAPS:  # each holds a descriptor, and a file may be one weight
            data, _ = data.copy(), self._maps.pop(location)
        dims = tensor.shape.numpy()
        if tensor.dtype.bitwidth < 8:
            packed = onnx.TensorProto(data_type=tensor.dtype, dims=dims, raw_data=data.tobytes())
            return ir.serde.TensorProtoTensor(packed).numpy()
        return data.view(tensor.dtype.numpy().newbyteorder("<")).reshape(dims)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # a full disk has been reported already
            self._file.close()
        maps, self._maps = self._maps or {}, None
        for location in maps:
            with contextlib.suppress(BufferError):  # an array still views it, and keeps it open
                maps[location].close()
        try:
            self.path.unlink(missing_ok=True)
        except PermissionError:
            # Windows keeps a mapped file, so it goes with the last view. Most are garbage by now.
            if self.location in maps:
                remove = functools.partial(shutil.rmtree, self.path.parent, ignore_errors=True)
                weakref.finalize(maps.pop(self.location), remove)
            gc.collect()


def _is_text(path: Path) -> bool:
    """Whether a model can hold this path, which it takes only in UTF-8."""
    return str(path).encode(errors="replace").decode() == str(path)


def _state(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns


def slabs(tensor: ir.TensorProtocol) -> Iterator[np.ndarray]:
    """Yield the flattened elements, a few MiB at a time.

    Those in the store are read from its file, since mapped pages would stay in memory.
    """
    is_stored = isinstance(tensor, DeferredTensor) and tensor.length == tensor.nbytes
    if not isinstance(tensor, DeferredTensor) or not is_stored or tensor.dtype.bitwidth < 8:
        flat = np.asarray(tensor.numpy()).reshape(-1)
        yield from (flat[start : start + SLAB] for start in range(0, flat.size, SLAB))
        return
    with open(tensor.path, "rb") as file:
        file.seek(tensor.offset or 0)
        for start in range(0, tensor.size, SLAB):
            data = file.read(min(SLAB, tensor.size - start) * int(tensor.dtype.itemsize))
            yield np.frombuffer(data, tensor.dtype.numpy().newbyteorder("<"))
