"""Repair a model whose weights, above 2 GB, are external data."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx

from benchmarks._cache import staged
from benchmarks._process import ONNXFIX, shape_options
from benchmarks.speed.figures import Figure, require_right, succeed
from benchmarks.speed.graphs import Chain
from onnxfix._budget import Budget
from onnxfix._files import Document

LAYERS, TOKENS, WIDTH = 36, 8, 4096
OTHER_TOKENS = (11, 19)  # of further exports, which read the same weight file
WEIGHTS = "weights.data"


def _folder(cache: Path) -> Path:
    return cache / "speed" / "large"


def prepare(cache: Path) -> None:
    folder = _folder(cache)
    if all((folder / f"{name}.onnx").exists() for name in ("model", *OTHER_TOKENS)):
        return
    rng = np.random.default_rng(0)
    x = y = rng.standard_normal((3, TOKENS, WIDTH), np.float32)
    weights = []
    with staged(folder / "model.onnx") as path, open(folder / WEIGHTS, "wb") as data:
        for layer in range(LAYERS):
            weight = (rng.random((WIDTH, WIDTH), np.float32) - 0.5) / WIDTH**0.5
            weights.append(_external(f"weight_{layer}", data.tell(), weight))
            weight.tofile(data)
            y = y + np.tanh(y @ weight)
        np.savez(folder / "in.npz", x=x)
        np.savez(folder / "out.npz", y)
        for tokens in OTHER_TOKENS:
            onnx.save(_model(weights, tokens), folder / f"{tokens}.onnx")
        onnx.save(_model(weights, TOKENS), path)


def _model(weights: list[onnx.TensorProto], tokens: int) -> onnx.ModelProto:
    chain, value = Chain(), "x"
    chain.initializers += weights
    for weight in weights:
        product = chain.add("MatMul", chain.reshape(value, tokens, WIDTH), weight.name)
        update = chain.reshape(chain.add("Tanh", product), 1, tokens, WIDTH)
        value = chain.add("Add", value, update)
    return chain.model([1, tokens, WIDTH])


def _external(name: str, offset: int, weight: np.ndarray) -> onnx.TensorProto:
    tensor = onnx.TensorProto(name=name, dims=weight.shape, data_type=onnx.TensorProto.FLOAT)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": WEIGHTS, "offset": offset, "length": weight.nbytes}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def measure(cache: Path, scratch: Path) -> Iterator[Figure]:
    folder, written, moved = _folder(cache), scratch / "written", scratch / "another" / "folder"
    written.mkdir()
    options = shape_options({"x": ["batch", TOKENS, WIDTH]})
    command = [*ONNXFIX, folder / "model.onnx", written / "out.onnx", *options]
    done = succeed(command, watch_memory=True)
    moved.parent.mkdir()
    written.rename(moved)
    require_right(moved / "out.onnx", folder / "in.npz", folder / "out.npz")
    weights = (folder / WEIGHTS).stat().st_size / 1e6
    what = "peak sum of {} over all processes, against the weights"
    yield Figure(what.format("PSS"), done.peak_pss / 1e6, weights, "MB", 1.5)
    with Document(folder / "model.onnx", Budget()) as document:
        copied = sum(file.stat().st_size for file in document.scratch.iterdir()) / 1e6
    yield Figure("scratch disk, against the weights", copied, weights, "MB", 1e-3)
    also = [word for tokens in OTHER_TOKENS for word in ("--also", folder / f"{tokens}.onnx")]
    done = succeed([*ONNXFIX, folder / "model.onnx", moved / "out.onnx", *also], watch_memory=True)
    require_right(moved / "out.onnx", folder / "in.npz", folder / "out.npz")
    yield Figure(what.format("PSS") + ", three exports", done.peak_pss / 1e6, weights, "MB", 1.5)
