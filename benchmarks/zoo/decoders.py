"""Repair static decoders with a cache, and generate with them beside their sources."""

import argparse
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnxruntime as ort
import torch
import transformers

from benchmarks._cache import add_cache_option, staged
from benchmarks._process import ONNXFIX
from benchmarks.zoo.steppers import PAST, STEPPERS, Stepper

NEW, CACHED, STEPS = 5, 12, 40
FLAGS = ["--axis", "*:0=batch", "--axis", "input_ids:1=seq", "--axis", f"{PAST}.*:2=past"]
Call = Callable[[list[np.ndarray]], Sequence[np.ndarray]]


def export(stepper: Stepper, path: Path) -> None:
    with staged(path) as partial:
        torch.onnx.export(
            stepper,
            stepper.example(NEW, CACHED),
            str(partial),
            input_names=stepper.input_names,
            output_names=stepper.output_names,
            external_data=False,
            verbose=False,
        )


def generate(stepper: Stepper, call: Call) -> tuple[np.ndarray, np.ndarray]:
    """The greedy tokens and their logits, from a prefill with an empty cache on."""
    ids = stepper.prompts().numpy()
    cache = [np.zeros((len(ids), stepper.heads, 0, stepper.width), np.float32)] * len(
        stepper.cached
    )
    scores = []
    for _ in range(STEPS + 1):
        context = stepper.context(len(ids), cache[0].shape[2] + ids.shape[1]).numpy()
        logits, *cache = call([ids, context, *cache])
        ids = logits[:, -1:].argmax(-1)
        scores.append(logits[:, -1])
    return np.stack(scores, 1).argmax(-1), np.stack(scores, 1)


def compare(name: str, folder: Path) -> str:
    stepper = STEPPERS[name]()
    static, repaired = (folder / f"{name}-{kind}.onnx" for kind in ("static", "repaired"))
    if not static.exists():
        export(stepper, static)
    start = time.perf_counter()
    if subprocess.run([*ONNXFIX, static, repaired, *FLAGS], check=False).returncode:
        return f"| {name} | refused | | |"
    seconds = time.perf_counter() - start
    session = ort.InferenceSession(repaired, providers=["CPUExecutionProvider"])
    got = generate(
        stepper, lambda x: session.run(None, dict(zip(stepper.input_names, x, strict=True)))
    )
    want = generate(stepper, lambda x: [y.numpy() for y in stepper(*map(torch.from_numpy, x))])
    same, gap = (got[0] == want[0]).sum(), np.abs(got[1] - want[1]).max()
    return f"| {name} | {same} of {want[0].size} | {gap:.1e} | {seconds:.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.zoo.decoders", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=STEPPERS, default=list(STEPPERS))
    add_cache_option(parser)
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    rows = [compare(name, args.cache / "zoo" / "decoders") for name in args.models]
    print(
        "| Decoder | Equal tokens | Largest gap in a logit | Seconds to repair |\n|---|---|---|---|"
    )
    print("\n".join(rows))


if __name__ == "__main__":
    main()
