"""Check two published speech models, whose runs are slow and whose lengths follow the data."""

from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import hf_hub_download

from benchmarks._process import ONNXFIX
from benchmarks.speed.figures import Figure, succeed

# With the exit status: Kokoro gives an STFT a signal of rank 2.
VOICES = {
    "Piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx", 0),
    "Kokoro": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx", 1),
}


def prepare(cache: Path) -> None:
    for repository, name, _ in VOICES.values():
        hf_hub_download(repository, name)


def measure(cache: Path, scratch: Path) -> Iterator[Figure]:
    for voice, (repository, name, code) in VOICES.items():
        command = [*ONNXFIX, hf_hub_download(repository, name), "--check"]
        checked, read = (succeed([*command, *more], code=code) for more in ([], ["--no-verify"]))
        yield Figure(
            f"{voice}: `--check`, against `--no-verify`", checked.seconds, read.seconds, "s"
        )
