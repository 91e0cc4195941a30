"""Trained decoders as they are exported for generation: tokens and a cache in, and the same out."""

from collections.abc import Sequence

import torch
import transformers as tf

PAST = "past_key_values"


class Stepper(torch.nn.Module):
    """One call of a decoder. It works out its positions from the length of the cache."""

    extra: str  # the input between the tokens and the cache

    def __init__(self, model: torch.nn.Module, layers: int, heads: int, width: int) -> None:
        super().__init__()
        self.model, self.heads, self.width = model, heads, width
        self.cached = [f"{k}.{kind}" for k in range(layers) for kind in ("key", "value")]
        self.input_names = ["input_ids", self.extra, *(f"{PAST}.{n}" for n in self.cached)]
        self.output_names = ["logits", *(f"present.{name}" for name in self.cached)]
        self.eval().requires_grad_(False)

    def forward(
        self, ids: torch.Tensor, extra: torch.Tensor, *past: torch.Tensor
    ) -> Sequence[torch.Tensor]:
        cache = tf.DynamicCache()
        for layer, pair in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(*pair, layer)
        logits = self.decode(ids, extra, cache)
        return logits, *(t for layer in cache.layers for t in (layer.keys, layer.values))

    def decode(self, ids: torch.Tensor, extra: torch.Tensor, cache: tf.Cache) -> torch.Tensor:
        raise NotImplementedError

    def context(self, batch: int, total: int) -> torch.Tensor:
        """The input `extra`, for `total` tokens in all."""
        raise NotImplementedError

    def prompts(self) -> torch.Tensor:
        raise NotImplementedError

    def example(self, new: int, past: int) -> tuple[torch.Tensor, ...]:
        cache = (torch.randn(1, self.heads, past, self.width) for _ in self.cached)
        return torch.arange(100, 100 + new)[None], self.context(1, past + new), *cache


class SmolLM2(Stepper):
    repo, extra = "HuggingFaceTB/SmolLM2-135M-Instruct", "attention_mask"

    def __init__(self) -> None:
        model = tf.AutoModelForCausalLM.from_pretrained(self.repo, dtype=torch.float32)
        config = model.config
        super().__init__(
            model, config.num_hidden_layers, config.num_key_value_heads, config.head_dim
        )

    def decode(self, ids: torch.Tensor, extra: torch.Tensor, cache: tf.Cache) -> torch.Tensor:
        return self.model(ids, extra, past_key_values=cache, use_cache=True).logits

    def context(self, batch: int, total: int) -> torch.Tensor:
        return torch.ones(batch, total, dtype=torch.int64)

    def prompts(self) -> torch.Tensor:
        texts = [
            "The old lighthouse keeper climbed the stairs and saw that",
            "To bake a simple loaf of bread, you first need to",
            "The three largest rivers in the world, by their length, are",
        ]
        rows = tf.AutoTokenizer.from_pretrained(self.repo)(texts)["input_ids"]
        return torch.tensor([row[:9] for row in rows])


class Whisper(Stepper):
    repo, extra = "openai/whisper-tiny", "encoder_hidden_states"

    def __init__(self) -> None:
        model = tf.AutoModelForSpeechSeq2Seq.from_pretrained(self.repo, dtype=torch.float32)
        config, heads = model.config, model.config.decoder_attention_heads
        super().__init__(model, config.decoder_layers, heads, config.d_model // heads)
        noise = torch.randn(3, 80, 3000, generator=torch.Generator().manual_seed(0))
        self.encoded = model.model.encoder(noise).last_hidden_state

    def decode(self, ids: torch.Tensor, extra: torch.Tensor, cache: tf.Cache) -> torch.Tensor:
        both = tf.EncoderDecoderCache(cache, tf.DynamicCache())
        hidden = self.model.model.decoder(
            ids, encoder_hidden_states=extra, past_key_values=both, use_cache=True
        )
        return self.model.proj_out(hidden.last_hidden_state)

    def context(self, batch: int, total: int) -> torch.Tensor:
        return self.encoded[:batch]

    def prompts(self) -> torch.Tensor:
        """The audio is noise, so each row is given some words to go on from."""
        tokenizer = tf.AutoTokenizer.from_pretrained(self.repo, language="en", task="transcribe")
        texts = [
            " Once upon a time there was",
            " The weather today will be very",
            " I would like to thank all",
        ]
        return torch.tensor([row[:9] for row in tokenizer(texts)["input_ids"]])


STEPPERS = {"smollm2": SmolLM2, "whisper": Whisper}
