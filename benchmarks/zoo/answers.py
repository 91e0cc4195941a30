"""Run a model on probes and compare with the source's answers.

As a program, `RUNTIME MODEL IN.npz OUT.npz [IN.npz OUT.npz ...]` prints one line of JSON for each
probe, so that a model which crashes the runtime takes only this process with it.
"""

import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnxruntime as ort

# The largest error allowed, as a share of the root mean square of the true output.
TOLERANCE = 5e-4
Runner = Callable[[dict[str, np.ndarray]], Sequence[np.ndarray]]


def _in_onnxruntime(model: Path) -> Runner:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda feed: session.run(None, feed)


def _in_openvino(model: Path) -> Runner:
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    import openvino

    compiled = openvino.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda feed: list(compiled(feed).values())


RUNTIMES = {"onnxruntime": _in_onnxruntime, "openvino": _in_openvino}


def difference(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> str | None:
    """Say how the outputs differ, if they do."""
    if len(actual) != len(expected):
        return f"{len(actual)} outputs, not {len(expected)}"
    for index, (got, want) in enumerate(zip(actual, expected, strict=True)):
        if got.shape != want.shape:
            return f"output {index} has shape {got.shape}, not {want.shape}"
        error = np.abs(got - want).max() / np.sqrt(np.mean(np.square(want)))
        if not error <= TOLERANCE:
            return f"output {index} is off by {error:.2g} of its scale"
    return None


def check(run: Runner, inputs: Path, outputs: Path) -> tuple[str, str]:
    """Return "right", "failed" or "wrong", and the reason."""
    with np.load(inputs) as feed, np.load(outputs) as answers:
        arrays, expected = dict(feed), list(answers.values())
    try:
        actual = run(arrays)
    except Exception as error:  # The runtime's errors share no narrower base class.
        return "failed", str(error)
    reason = difference(actual, expected)
    return ("wrong", reason) if reason else ("right", "")


def parse(printed: str) -> list[tuple[str, str]]:
    """Read back what the program printed."""
    return [tuple(json.loads(line)) for line in printed.splitlines()]


def main() -> None:
    model, *files = map(Path, sys.argv[2:])
    run = RUNTIMES[sys.argv[1]](model)
    for inputs, outputs in zip(files[::2], files[1::2], strict=True):
        print(json.dumps(check(run, inputs, outputs)), flush=True)


if __name__ == "__main__":
    main()
