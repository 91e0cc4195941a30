"""Convert published models to float16 with onnxconverter-common, repair them, and compare."""

import importlib.metadata
import sys
import time
import warnings
from collections.abc import Iterator

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnxconverter_common import float16

import onnxfix
from benchmarks.generated import runtime

BAR = 0.02  # the error's norm, as a share of the output's


def _models() -> Iterator[tuple[str, str, dict[str, np.ndarray]]]:
    random = np.random.default_rng(0)
    tokens = {
        "input_ids": random.integers(1000, 20000, (3, 40)),
        "attention_mask": (np.arange(40) < [[40], [25], [9]]).astype(np.int64),
        "token_type_ids": np.zeros((3, 40), np.int64),
    }
    name = "Xenova/all-MiniLM-L6-v2"
    yield name, hf_hub_download(name, "onnx/model.onnx"), tokens
    detector = importlib.metadata.distribution("nudenet").locate_file("nudenet/320n.onnx")
    yield "nudenet 320n", str(detector), {"images": random.random((2, 3, 320, 320), np.float32)}


def _loads(model: onnx.ModelProto) -> bool:
    try:
        runtime.load(model)
    except Exception:  # the runtime's exceptions share no base class
        return False
    return True


def main() -> int:
    print("| model | loads as converted | faults | seconds | error |\n|---|---|---:|---:|---:|")
    errors = []
    for name, path, feed in _models():
        want = runtime.load(onnx.load(path)).run(None, feed)[0]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # one for each weight that it rounds
            half = float16.convert_float_to_float16(onnx.load(path), keep_io_types=True)
        start = time.perf_counter()
        fixed, report = onnxfix.repair_with_report(half)
        seconds = time.perf_counter() - start
        got = runtime.load(fixed).run(None, feed)[0]
        errors.append(np.linalg.norm(got - want) / np.linalg.norm(want))
        loads = "yes" if _loads(half) else "no"
        print(f"| {name} | {loads} | {len(report.faults)} | {seconds:.1f} | {errors[-1]:.2%} |")
    return int(not max(errors) < BAR)


if __name__ == "__main__":
    sys.exit(main())
