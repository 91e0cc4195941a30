"""MONAI and segmentation_models_pytorch."""

import functools
from typing import Any

from benchmarks.sweep.family import Family, Input

VOLUME = {"image": Input(("batch", 3, 8, "height", "width"))}
LEVELS = {"channels": (4, 8, 16), "strides": (2, 2)}


def _monai(name: str, dims: int, **config: Any) -> Any:
    from monai.networks import nets

    return getattr(nets, name)(spatial_dims=dims, in_channels=3, out_channels=2, **config)


def _smp(name: str, encoder: str) -> Any:
    import segmentation_models_pytorch as smp

    return getattr(smp, name)(encoder, encoder_weights=None, classes=2)


def _medical(name: str, dims: int, **config: Any) -> Family:
    make = functools.partial(_monai, name, dims, **config)
    return Family(f"monai/{name}", make, 48, 16, **({"inputs": VOLUME} if dims == 3 else {}))


def _segmenter(name: str, encoder: str = "resnet18", size: int = 96) -> Family:
    return Family(f"smp/{name}", functools.partial(_smp, name, encoder), size)


FAMILIES = [
    _medical("UNet", 3, num_res_units=1, **LEVELS),
    _medical("SegResNet", 3, blocks_down=(1, 1, 1), blocks_up=(1, 1)),
    _medical("AttentionUnet", 2, **LEVELS),
    _medical("BasicUNet", 2, features=(4, 4, 8, 8, 16, 4)),
    _medical("DynUNet", 2, kernel_size=[3] * 3, strides=[1, 2, 2], upsample_kernel_size=[2, 2]),
    _segmenter("UnetPlusPlus"),
    _segmenter("FPN"),
    _segmenter("PSPNet"),
    _segmenter("DeepLabV3Plus", "mobilenet_v2"),
    _segmenter("PAN", size=160),
    _segmenter("MAnet"),
    _segmenter("Segformer", "mit_b0"),
]
