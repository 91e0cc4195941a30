"""timm: the smallest variant of each architecture."""

import functools
from typing import Any

from benchmarks.sweep.family import Family

GRID = {"position-grid": "bicubic-antialias"}
SAME = {"same-padding": "same"}
VIT = {"embed_dim": 48, "num_heads": 3, "depth": 2, "img_size": 64}


def _make(variant: str, config: dict[str, Any]) -> Any:
    import timm

    return timm.create_model(variant, num_classes=10, **config)


def _scores_and_map(module: Any, image: Any) -> Any:
    """A fault in a few cells of the last map hardly moves the scores, so it is an output too."""
    features = module.forward_features(image)
    return module.forward_head(features), features


def _family(
    variant: str, size: int = 64, step: int = 32, assume: Any = None, **config: Any
) -> Family:
    make = functools.partial(_make, variant, config)
    return Family(f"timm/{variant}", make, size, step, call=_scores_and_map, assume=assume or {})


FAMILIES = [
    _family("beit_base_patch16_224", **VIT),
    _family("botnet26t_256", 256),
    _family("cait_xxs24_224", **VIT),
    _family("coat_lite_tiny", 224),
    _family("coatnet_pico_rw_224", 224),
    _family("convformer_s18"),
    _family("caformer_s18", 96),
    _family("convit_tiny", img_size=64),
    _family("convmixer_768_32", 56, 14),
    _family("convnext_atto"),
    _family("convnextv2_atto"),
    _family("cs3darknet_focus_s"),
    _family("davit_tiny", 224, 224, embed_dims=(24, 48, 96, 192)),
    _family("deit_tiny_distilled_patch16_224", 64, 16, GRID, dynamic_img_size=True, **VIT),
    _family("densenet121", block_config=(2, 2, 2, 2)),
    _family("dla46_c"),
    _family("dpn48b"),
    _family("eca_halonext26ts", 256, 256),
    _family("eca_nfnet_l0"),
    _family("edgenext_xx_small", 128),
    _family("efficientformerv2_s0", 224),
    _family("efficientnet_b0"),
    _family("efficientvit_b0", 128),
    _family("efficientvit_m0", 224),
    _family("ese_vovnet19b_slim_dw"),
    _family("eva02_tiny_patch14_224", 224, 14, GRID, dynamic_img_size=True, depth=2),
    _family("fasternet_t0"),
    _family("fastvit_sa12", 128, embed_dims=(16, 32, 64, 128)),
    _family("focalnet_tiny_srf"),
    _family("gcresnext26ts"),
    _family("gcvit_xxtiny", 224),
    _family("ghostnetv2_100", 128),
    _family("hgnetv2_b0"),
    _family("hiera_tiny_224", 224, embed_dim=16),
    _family("hrnet_w18_small"),
    _family("inception_next_atto"),
    _family("lambda_resnet26t"),
    _family("legacy_xception", 96),
    _family("levit_128s", 224),
    _family("mambaout_femto"),
    _family("maxvit_pico_rw_256", 128, 128, img_size=128),
    _family("mixer_s16_224", img_size=64),
    _family("mixnet_s"),
    _family("mobilenetv4_hybrid_medium", 128),
    _family("mobileone_s0"),
    _family("mobilevit_xxs", 128, 64),
    _family("mobilevitv2_050", 128, 64),
    _family("nextvit_small", 128),
    _family("pit_ti_224", img_size=64),
    _family("poolformer_s12"),
    _family("pvt_v2_b0", 128),
    _family("rdnet_tiny"),
    _family("regnety_002"),
    _family("repghostnet_050"),
    _family("repvit_m0_9"),
    _family("res2net50_14w_8s"),
    _family("resnest14d"),
    _family("resnetblur18"),
    _family("resnetv2_18"),
    _family("rexnet_100"),
    _family("sam2_hiera_tiny", 256, 128, embed_dim=16),
    _family("sequencer2d_s"),
    _family("shvit_s1", 128, 64),
    _family("skresnet18"),
    _family("starnet_s050"),
    _family("swiftformer_xs"),
    _family(
        "swin_tiny_patch4_window7_224",
        192,
        64,
        img_size=192,
        window_size=4,
        embed_dim=12,
        depths=(2, 2, 2),
        num_heads=(1, 2, 4),
        strict_img_size=False,
    ),
    _family(
        "swinv2_tiny_window8_256",
        128,
        128,
        img_size=128,
        window_size=4,
        embed_dim=12,
        strict_img_size=False,
    ),
    _family("tf_efficientnetv2_b0", assume=SAME, channel_multiplier=0.5),
    _family("tf_mobilenetv3_small_075", assume=SAME),
    _family("tiny_vit_5m_224", 224, 224),
    _family("tresnet_m"),
    _family("twins_pcpvt_small", 128, embed_dims=(16, 32, 40, 64)),
    _family("twins_svt_small", 224, 224, embed_dims=(16, 32, 64, 128)),
    _family(
        "vit_small_patch14_reg4_dinov2",
        56,
        14,
        GRID,
        **VIT | {"img_size": 56},
        dynamic_img_size=True,
    ),
    _family("vit_small_patch16_dinov3", 96, 16, **VIT),
    _family("vit_tiny_patch16_224", 64, 16, GRID, dynamic_img_size=True, **VIT),
    _family("volo_d1_224", img_size=64),
    _family("xcit_nano_12_p16_224", 96, 16),
]
