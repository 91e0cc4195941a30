"""Run int8 MiniLM with a quantization scale for each sample, beside one for the whole batch."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks._process import ONNXFIX
from benchmarks.speed.figures import Figure, MeasurementError, succeed
from benchmarks.speed.latency import median_pair, open_session

MODEL = ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
BATCH, TOKENS = 8, 128


def prepare(cache: Path) -> None:
    hf_hub_download(*MODEL)


def measure(cache: Path, scratch: Path) -> Iterator[Figure]:
    static = scratch / "static.onnx"
    succeed([*ONNXFIX, hf_hub_download(*MODEL), static, "--shape", f"*:1,{TOKENS}"])
    sessions = []
    for choice in ("own", "shared"):
        out = scratch / f"{choice}.onnx"
        succeed([*ONNXFIX, static, out, "--assume", f"shared-scale={choice}"])
        sessions.append(open_session(out))
    ids = np.random.default_rng(0).integers(1000, 30000, (BATCH, TOKENS))
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    # The optimiser's fusions move the original itself by whole quantization steps.
    batched, original = (
        open_session(path, optimize=False) for path in (scratch / "own.onnx", static)
    )
    together = batched.run(None, feed)[0]
    for row in range(BATCH):
        alone = original.run(None, {name: array[[row]] for name, array in feed.items()})[0]
        if (gap := np.abs(together[row] - alone).max()) > 1e-3:
            raise MeasurementError(f"sample {row} is {gap:.3g} from what it gets alone")
    own, shared = median_pair(sessions, feed)
    what = f"int8 MiniLM at batch {BATCH}, against a shared scale"
    yield Figure(what, 1e3 * own, 1e3 * shared, "ms", 1.2)
