"""transformers: vision, text and audio, with narrow configurations."""

import functools
from collections.abc import Callable
from typing import Any

from benchmarks.sweep.family import Family, Input

NARROW = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 64,
}
VIT = NARROW | {"image_size": 64, "patch_size": 16}
TEXT = NARROW | {"vocab_size": 100, "pad_token_id": 0}
DECODER = TEXT | {"num_key_value_heads": 1, "head_dim": 16, "use_cache": False}
SWIN = {"embed_dim": 12, "depths": [2, 2], "num_heads": [1, 2], "window_size": 4}
RESNET = {
    "model_type": "resnet",
    "embedding_size": 8,
    "hidden_sizes": [8, 16, 24, 32],
    "depths": [1, 1, 1, 1],
    "out_features": ["stage1", "stage2", "stage3", "stage4"],
}
DETR = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "num_queries": 10,
    "num_labels": 3,
}
WAVE = NARROW | {"conv_dim": [16] * 7, "num_conv_pos_embeddings": 16}
BICUBIC = {"position-grid": "bicubic"}
TOKENS = {
    "input_ids": Input(("batch", "seq"), "ids"),
    "attention_mask": Input(("batch", "seq"), "mask"),
}


def _make(name: str, config: dict[str, Any]) -> Any:
    import transformers

    model = getattr(transformers, name)
    if "backbone_config" in config:
        backbone = transformers.AutoConfig.for_model(**config["backbone_config"])
        config = config | {"backbone_config": backbone}
    return model(model.config_class(**config))


def _taking(*fields: str, **keywords: Any) -> Callable[..., Any]:
    def call(module: Any, *inputs: Any) -> Any:
        result = module(*inputs, **keywords)
        return tuple(result[name] for name in fields or ["last_hidden_state"])

    return call


def _with_mask(module: Any, input_ids: Any, attention_mask: Any) -> Any:
    return module(input_ids=input_ids, attention_mask=attention_mask)[0]


def _family(name: str, config: dict[str, Any], *sizes: int, **more: Any) -> Family:
    more.setdefault("call", _taking())
    return Family(f"transformers/{name}", functools.partial(_make, name, config), *sizes, **more)


def _text(name: str, config: dict[str, Any]) -> Family:
    return _family(name, config, 21, 3, inputs=TOKENS, call=_with_mask)


def _audio(name: str, config: dict[str, Any]) -> Family:
    return _family(name, config, 8000, 1000, inputs={"audio": Input(("batch", "samples"))})


RESIZING = _taking(interpolate_pos_encoding=True)
LOGITS = _taking("logits")
BOXES = _taking("logits", "pred_boxes")
DEPTH = _taking("predicted_depth")
DINO = NARROW | {"image_size": 56, "patch_size": 14}

FAMILIES = [
    _text("AlbertModel", TEXT | {"embedding_size": 16}),
    _text("BertModel", TEXT),
    _text("BloomModel", {"hidden_size": 32, "n_head": 2, "vocab_size": 100, "use_cache": False}),
    _family("CLIPVisionModel", VIT, 64, 16, call=RESIZING, assume=BICUBIC),
    _family(
        "ConditionalDetrForObjectDetection", DETR | {"backbone_config": RESNET}, 160, call=BOXES
    ),
    _text("ConvBertModel", TEXT | {"embedding_size": 32}),
    _family("CvtModel", {"embed_dim": [16, 24, 36], "depth": [1, 2, 3]}, 96),
    _text("DebertaV2Model", TEXT | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}),
    _family(
        "DepthAnythingForDepthEstimation",
        {
            "backbone_config": DINO
            | {
                "model_type": "dinov2",
                "image_size": 84,
                "num_hidden_layers": 4,
                "out_indices": [1, 2, 3, 4],
                "reshape_hidden_states": False,
            },
            "reassemble_hidden_size": 32,
            "neck_hidden_sizes": [8, 16, 24, 32],
            "fusion_hidden_size": 16,
        },
        84,
        14,
        call=DEPTH,
        assume=BICUBIC,
    ),
    _family("DetrForObjectDetection", DETR | {"backbone_config": RESNET}, 160, call=BOXES),
    _family("Dinov2Model", DINO, 56, 14, assume=BICUBIC),
    _text("Gemma2Model", DECODER),
    _family(
        "GLPNForDepthEstimation",
        {"hidden_sizes": [8, 16, 20, 32], "depths": [1] * 4, "decoder_hidden_size": 16},
        128,
        call=DEPTH,
    ),
    _text(
        "GPT2Model",
        {"n_embd": 32, "n_layer": 2, "n_head": 2, "vocab_size": 100, "use_cache": False},
    ),
    _audio("HubertModel", WAVE),
    _text("LlamaModel", DECODER),
    _family("MobileNetV2Model", {"depth_multiplier": 0.25}, assume={"same-padding": "same"}),
    _family(
        "MobileViTModel",
        {"hidden_sizes": [16, 24, 32], "neck_hidden_sizes": [8, 8, 8, 16, 16, 24, 32]},
        128,
        64,
    ),
    _text("ModernBertModel", TEXT | {"local_attention": 8}),
    _text("MPNetModel", TEXT),
    _text("RobertaModel", TEXT),
    _family(
        "RTDetrForObjectDetection",
        DETR
        | {
            "backbone_config": RESNET
            | {"model_type": "rt_detr_resnet", "out_features": ["stage2", "stage3", "stage4"]},
            "encoder_hidden_dim": 32,
            "encoder_in_channels": [16, 24, 32],
            "decoder_in_channels": [32, 32, 32],
        },
        160,
        call=BOXES,
        unordered=1,
    ),
    _family(
        "SegformerForSemanticSegmentation",
        {"hidden_sizes": [8, 16, 20, 32], "depths": [1] * 4, "decoder_hidden_size": 16},
        128,
        call=LOGITS,
    ),
    _family("SiglipVisionModel", VIT, 64, 16, call=RESIZING, assume=BICUBIC),
    _family("Swin2SRForImageSuperResolution", SWIN, 24, 4, call=_taking("reconstruction")),
    _family("SwinModel", SWIN | {"image_size": 96}, 96),
    _text(
        "T5EncoderModel",
        {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "vocab_size": 100},
    ),
    _family(
        "UperNetForSemanticSegmentation",
        {"backbone_config": RESNET, "hidden_size": 16, "use_auxiliary_head": False},
        192,
        192,
        call=LOGITS,
    ),
    _family("ViTModel", VIT, 64, 16, call=RESIZING, assume=BICUBIC),
    _audio("Wav2Vec2Model", WAVE),
    _audio("WavLMModel", WAVE),
    _family(
        "YolosForObjectDetection",
        VIT | {"image_size": [64, 64], "num_detection_tokens": 5},
        64,
        16,
        call=BOXES,
        assume=BICUBIC,
    ),
]
