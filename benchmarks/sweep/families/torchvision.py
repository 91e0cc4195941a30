"""torchvision: classifiers, segmentation, detection, optical flow and video."""

import functools
from typing import Any

from benchmarks.sweep.family import IMAGE, Family, Input

NO_DOWNLOAD = {"weights_backbone": None, "num_classes": 4}
FRAMES = {"first": Input(IMAGE), "second": Input(IMAGE)}
VIDEO = {"video": Input(("batch", 3, 4, "height", "width"))}
UNIT = {"image": Input(IMAGE, "unit")}


def _make(name: str, config: dict[str, Any]) -> Any:
    import torchvision

    return torchvision.models.get_model(name, **config)


def _swin() -> Any:
    from torchvision.models.swin_transformer import SwinTransformer

    return SwinTransformer([4, 4], 12, [2, 2, 2], [1, 2, 4], [4, 4], num_classes=10)


def _family(name: str, config: dict[str, Any] | None = None, **more: Any) -> Family:
    config = {"num_classes": 10} if config is None else config
    return Family(f"torchvision/{name}", functools.partial(_make, name, config), **more)


def _mask(module: Any, image: Any) -> Any:
    return module(image)["out"]


def _boxes(module: Any, image: Any) -> Any:
    found = module(list(image))[0]
    return found["boxes"], found["scores"]


def _heads(module: Any, image: Any) -> Any:
    return tuple(module.head(list(module.backbone(image).values())).values())


def _flow(module: Any, first: Any, second: Any) -> Any:
    return module(first, second, num_flow_updates=2)[-1]


FAMILIES = [
    _family("deeplabv3_mobilenet_v3_large", NO_DOWNLOAD, call=_mask),
    _family(
        "fasterrcnn_mobilenet_v3_large_320_fpn",
        NO_DOWNLOAD | {"min_size": 128, "max_size": 256, "box_detections_per_img": 5},
        size=128,
        inputs=UNIT,
        call=_boxes,
        ragged=True,
    ),
    _family("fcos_resnet50_fpn", NO_DOWNLOAD, size=128, call=_heads),
    _family("googlenet", {"num_classes": 10, "aux_logits": False, "init_weights": False}),
    _family("lraspp_mobilenet_v3_large", NO_DOWNLOAD, call=_mask),
    _family("mnasnet0_5"),
    _family("mobilenet_v2", {"num_classes": 10, "width_mult": 0.25}),
    _family("r2plus1d_18", size=32, step=16, inputs=VIDEO),
    _family("raft_small", {}, size=160, inputs=FRAMES, call=_flow),
    _family("shufflenet_v2_x0_5"),
    _family("squeezenet1_1"),
    _family("ssdlite320_mobilenet_v3_large", NO_DOWNLOAD, size=320, step=64, call=_heads),
    Family("torchvision/swin", _swin, 192, 64),
]
