"""Repair an export of Ultralytics in each way, and run it through `YOLO(path).predict`.

The true boxes are those of the exporter's own static or dynamic file. The exit status is 1 if any
result differs, or takes several calls for a free batch.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnxruntime as ort
import torch

import onnxfix
from benchmarks.sweep.frameworks.torch import calibrate, randomise

SIZE, BOXES = 160, 5
# The input's shape, the export that has the true boxes, and the calls for three images.
# Ultralytics has one switch for both kinds of axis, so with a fixed batch it pads to a square.
KINDS: dict[str, tuple[list[int | str] | None, str, int]] = {
    "the batch, by default": (None, "static", 1),
    "the image size": ([1, 3, "height", "width"], "static", 3),
    "the batch and the image size": (["batch", 3, "height", "width"], "dynamic", 1),
}


def _yolo(path: Path | str) -> Any:
    os.environ["YOLO_OFFLINE"] = "true"  # or it looks for a network, and sends usage data
    os.environ["YOLO_AUTOINSTALL"] = "false"
    from ultralytics import YOLO

    return YOLO(path, task="detect", verbose=False)


def _export(folder: Path) -> None:
    torch.manual_seed(0)
    model = _yolo("yolo11n.yaml")
    with torch.no_grad():
        randomise(model.model.eval())
        calibrate(model.model, [torch.rand(4, 3, SIZE, SIZE)])
    model.model.pt_path = str(folder / "source.pt")
    for name in ("static", "dynamic"):
        written = model.export(format="onnx", imgsz=SIZE, dynamic=name == "dynamic")
        shutil.move(written, folder / f"{name}.onnx")


def _predict(path: Path, images: list[np.ndarray]) -> tuple[np.ndarray, int]:
    """Return the best boxes of each image, and how often the runtime was called for them."""
    model, run = _yolo(path), ort.InferenceSession.run
    options = {"conf": 1e-6, "max_det": BOXES, "imgsz": SIZE, "verbose": False}
    model.predict(images[0], **options)  # The first prediction also warms the model up.
    with mock.patch.object(ort.InferenceSession, "run", autospec=True, side_effect=run) as calls:
        results = model.predict(images, **options)
    return np.stack([result.boxes.data.numpy() for result in results]), calls.call_count


def main() -> int:
    images = list(np.random.default_rng(0).integers(0, 256, (3, 90, 200, 3), np.uint8))
    rows, failed = ["| Freed | Boxes | Calls for 3 images |", "|---|---|---:|"], False
    with tempfile.TemporaryDirectory() as scratch:
        _export(folder := Path(scratch))
        for kind, (shape, truth, wanted_calls) in KINDS.items():
            shapes = {"images": shape} if shape else {}
            onnxfix.repair_file(folder / "static.onnx", folder / "out.onnx", shapes=shapes)
            boxes, calls = _predict(folder / "out.onnx", images)
            expected, _ = _predict(folder / f"{truth}.onnx", images)
            is_right = boxes.shape == (3, BOXES, 6) and np.allclose(boxes, expected, atol=0.01)
            failed |= not is_right or calls != wanted_calls
            rows.append(f"| {kind} | {'right' if is_right else 'wrong'} | {calls} |")
    print("\n".join(rows))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
