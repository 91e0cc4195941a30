"""diffusers: denoisers at one time step, and autoencoders."""

import functools
from collections.abc import Callable
from typing import Any

from benchmarks.sweep.family import Family, Input

LATENT = {"latent": Input(("batch", 4, "height", "width"))}
PROMPTED = LATENT | {"prompt": Input(("batch", 7, 16))}
BLOCKS = {"block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 4}


def _make(name: str, config: dict[str, Any]) -> Any:
    import diffusers

    return getattr(diffusers, name)(**config)


def _family(name: str, config: dict[str, Any], call: Callable[..., Any], **more: Any) -> Family:
    make = functools.partial(_make, name, config)
    return Family(f"diffusers/{name}", make, 24, 4, call=call, **more)


FAMILIES = [
    _family(
        "AutoencoderKL",
        BLOCKS
        | {
            "down_block_types": ["DownEncoderBlock2D"] * 2,
            "up_block_types": ["UpDecoderBlock2D"] * 2,
        },
        lambda module, image: module(image).sample,
    ),
    _family(
        "UNet2DConditionModel",
        BLOCKS
        | {
            "down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"],
            "up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D"],
            "cross_attention_dim": 16,
            "attention_head_dim": 2,
        },
        lambda module, latent, prompt: module(latent, 10, prompt).sample,
        inputs=PROMPTED,
    ),
    _family(
        "UNet2DModel",
        BLOCKS
        | {
            "down_block_types": ["DownBlock2D", "AttnDownBlock2D"],
            "up_block_types": ["AttnUpBlock2D", "UpBlock2D"],
        },
        lambda module, image: module(image, 10).sample,
    ),
]
