"""ultralytics: detectors and their relatives, with the heads set up as its exporter does."""

import functools
import os
from typing import Any

from benchmarks.sweep.family import Family


def _make(name: str) -> Any:
    os.environ["YOLO_OFFLINE"] = "true"  # or it looks for a network, and sends usage data
    from ultralytics import YOLO

    model = YOLO(f"{name}.yaml", verbose=False).model
    for layer in model.modules():
        if hasattr(layer, "export"):
            layer.export, layer.format, layer.max_det = True, "onnx", 20
    return model


def _family(name: str, **more: Any) -> Family:
    return Family(f"ultralytics/{name}", functools.partial(_make, name), 160, **more)


FAMILIES = [
    _family("yolov3-tiny", columns=1),
    _family("yolov5n", columns=1),
    _family("yolov8n-seg", columns=1),
    _family("yolov8n-pose", columns=1),
    _family("yolov9t", columns=1),
    _family("yolov10n", columns=2, unordered=1),
    _family("yolo11n-obb", columns=1),
    _family("yolo12n", columns=1),
    _family("yolo26n", columns=2, unordered=1),
]
