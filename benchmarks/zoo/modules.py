"""Trained PyTorch modules by name, with tensors in and a tuple of tensors out."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers as tf
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from benchmarks.zoo.catalog import Source


@dataclass(frozen=True)
class Loader:
    load: Callable[..., torch.nn.Module]
    outputs: tuple[str, ...] = ("logits",)
    decodes: bool = False


class Wrapped(torch.nn.Module):
    def __init__(self, source: Source) -> None:
        super().__init__()
        loader = LOADERS[source.loader]
        self.model = loader.load(source.repo, dtype=torch.float32)
        self.input_names = [spec.name for spec in source.inputs]
        self.output_names = list(loader.outputs)
        self.options = {"use_cache": False} if loader.decodes else {}
        self.eval().requires_grad_(False)

    def forward(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        inputs = dict(zip(self.input_names, tensors, strict=True))
        results = dict(self.model(**inputs, **self.options))
        if "sentence_embedding" in self.output_names:
            mask = inputs["attention_mask"].unsqueeze(-1).float()
            mean = (results["last_hidden_state"] * mask).sum(1) / mask.sum(1).clamp(min=1e-9)
            results["sentence_embedding"] = torch.nn.functional.normalize(mean, dim=1)
        return tuple(results[name] for name in self.output_names)


def _detr(repo: str, **options: Any) -> torch.nn.Module:
    """Load DETR onto the ResNet of transformers, since its own backbone needs timm."""
    settings, _ = tf.DetrConfig.get_config_dict(repo)
    settings = {key: value for key, value in settings.items() if "backbone" not in key}
    backbone = tf.ResNetConfig(out_features=["stage1", "stage2", "stage3", "stage4"])
    weights = load_file(hf_hub_download(repo, "model.safetensors"))
    model, info = tf.DetrForObjectDetection.from_pretrained(
        None,
        config=tf.DetrConfig(**settings, backbone_config=backbone),
        state_dict={_from_timm(key): value for key, value in weights.items()},
        output_loading_info=True,
        **options,
    )
    if info["missing_keys"]:
        raise RuntimeError(f"{repo} has no weights for {sorted(info['missing_keys'])}")
    return model


def _from_timm(key: str) -> str:
    prefix, marker, name = key.partition("conv_encoder.model.")
    if not marker:
        return key
    parts = {"conv": "convolution", "bn": "normalization"}
    name = re.sub(r"^(conv|bn)1", lambda m: f"embedder.embedder.{parts[m[1]]}", name)
    name = re.sub(r"^layer(\d)", lambda m: f"encoder.stages.{int(m[1]) - 1}.layers", name)
    name = re.sub(r"(conv|bn)(\d)", lambda m: f"layer.{int(m[2]) - 1}.{parts[m[1]]}", name)
    name = name.replace("downsample.0", "shortcut.convolution")
    return prefix + marker + name.replace("downsample.1", "shortcut.normalization")


LOADERS = {
    "answerer": Loader(
        tf.AutoModelForQuestionAnswering.from_pretrained, ("start_logits", "end_logits")
    ),
    "causal": Loader(tf.AutoModelForCausalLM.from_pretrained, decodes=True),
    "classifier": Loader(tf.AutoModelForImageClassification.from_pretrained),
    "ctc": Loader(tf.AutoModelForCTC.from_pretrained),
    "detr": Loader(_detr, ("logits", "pred_boxes")),
    "encoder": Loader(tf.AutoModel.from_pretrained, ("last_hidden_state", "pooler_output")),
    "ranker": Loader(tf.AutoModelForSequenceClassification.from_pretrained),
    "sentence": Loader(tf.AutoModel.from_pretrained, ("last_hidden_state", "sentence_embedding")),
    "seq2seq": Loader(tf.AutoModelForSeq2SeqLM.from_pretrained, decodes=True),
    "t5-encoder": Loader(tf.T5EncoderModel.from_pretrained, ("last_hidden_state",)),
    "transcriber": Loader(tf.AutoModelForSpeechSeq2Seq.from_pretrained, decodes=True),
}
