"""Ask a source for its true outputs, and make files of it. Only this needs torch."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort
import torch
import transformers
from huggingface_hub import hf_hub_download

from benchmarks.zoo.catalog import Maker, Source
from benchmarks.zoo.feeds import Feed
from benchmarks.zoo.modules import Wrapped


class TorchSource:
    def __init__(self, source: Source) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._module = Wrapped(source)

    def answer(self, feed: Feed) -> list[np.ndarray]:
        return [output.numpy() for output in self._module(*map(torch.from_numpy, feed.values()))]

    def write(self, maker: Maker, feed: Feed, path: Path, *, free_batch: bool = False) -> None:
        module = self._module
        options: dict[str, object] = {}
        if free_batch and maker == "export":
            batch = torch.export.Dim("batch")
            options["dynamic_shapes"] = (tuple({0: batch} for _ in feed),)
        elif free_batch:
            options["dynamic_axes"] = {name: {0: "batch"} for name in [*feed, *module.output_names]}
        torch.onnx.export(
            module,
            tuple(map(torch.from_numpy, feed.values())),
            str(path),
            input_names=module.input_names,
            output_names=module.output_names,
            dynamo=maker == "export",
            external_data=False,
            verbose=False,
            **options,
        )


class OnnxSource:
    def __init__(self, source: Source) -> None:
        self._path = hf_hub_download(source.repo, source.loader)
        self._session = ort.InferenceSession(self._path, providers=["CPUExecutionProvider"])

    def answer(self, feed: Feed) -> list[np.ndarray]:
        return self._session.run(None, feed)

    def write(self, maker: Maker, feed: Feed, path: Path) -> None:
        option = {"onnxsim": "--overwrite-input-shape", "onnxslim": "--input-shapes"}[maker]
        shapes = [f"{name}:{','.join(map(str, value.shape))}" for name, value in feed.items()]
        command = [sys.executable, "-m", maker, self._path, str(path), option, *shapes]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def open_source(source: Source) -> TorchSource | OnnxSource:
    return OnnxSource(source) if source.loader.endswith(".onnx") else TorchSource(source)
