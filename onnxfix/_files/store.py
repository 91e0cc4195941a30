"""The scratch copy of a model's large tensors, which onnxfix and the runtime both map."""

import contextlib
import gc
import mmap
import secrets
import shutil
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxfix._files.spans import Span, WeightWriter, point_at, reference

SLAB = 1 << 20  # elements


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
    """One weight file: filled while a model loads, sealed, and then only read."""

    def __init__(self, folder: Path) -> None:
        # No model can guess this name and pass its own tensors off as stored ones.
        self.location = f"weights-{secrets.token_hex(8)}"
        self.path = folder / self.location
        self._file = open(self.path, "xb")  # noqa: SIM115
        self._writer = WeightWriter(self._file)
        self._map: mmap.mmap | None = None

    def put(self, tensor: onnx.TensorProto, data: Span | ir.TensorProtocol) -> int:
        """Store `data`, point `tensor` at it and return the offset."""
        length = data.length if isinstance(data, Span) else data.nbytes
        offset = self._writer.add(data)
        self._file.flush()
        point_at(tensor, self.location, offset, length)
        return offset

    def seal(self) -> None:
        self._file.close()
        if self.path.stat().st_size:
            with open(self.path, "rb") as file:
                self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def find(self, tensor: onnx.TensorProto) -> Span | None:
        entries = reference(tensor)
        if entries.get("location") != self.location:
            return None
        return Span(self.path, int(entries["offset"]), int(entries["length"]))

    def array(self, tensor: ir.ExternalTensor) -> np.ndarray:
        if self._map is None:
            raise ValueError(f"tensor {tensor.name!r} was read after its Document closed")
        data = np.frombuffer(self._map, np.uint8, tensor.nbytes, tensor.offset or 0)
        dims = tensor.shape.numpy()
        if tensor.dtype.bitwidth < 8:
            packed = onnx.TensorProto(data_type=tensor.dtype, dims=dims, raw_data=data.tobytes())
            return ir.serde.TensorProtoTensor(packed).numpy()
        return data.view(tensor.dtype.numpy().newbyteorder("<")).reshape(dims)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # a full disk has been reported already
            self._file.close()
        if self._map is None:
            return
        mapped, self._map = self._map, None
        with contextlib.suppress(BufferError):  # an array still views it, and keeps it open
            mapped.close()
        try:
            self.path.unlink(missing_ok=True)
        except PermissionError:
            # Windows keeps a mapped file, so it goes with the last view. Most are garbage by now.
            weakref.finalize(mapped, shutil.rmtree, self.path.parent, ignore_errors=True)
            del mapped
            gc.collect()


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
