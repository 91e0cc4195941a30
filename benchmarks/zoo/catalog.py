"""The models of the zoo, the static files made from them, and the cases that are scored."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

Sizes = Mapping[str, int]
Kind = Literal["batch", "length", "image"]
Maker = Literal["torchscript", "export", "onnxsim", "onnxslim"]
Content = Literal["image", "audio", "mel", "tokens", "mask", "segments", "lengths", "scales"]

KINDS: tuple[Kind, ...] = ("batch", "length", "image")
BATCHES = (1, 3, 4)


@dataclass(frozen=True)
class Input:
    name: str
    dims: tuple[int | str, ...]
    content: Content


@dataclass(frozen=True)
class Source:
    """A trained model that takes any batch size.

    Attributes:
        loader: A key of `modules.LOADERS`, or the path of an ONNX file inside `repo`.
        traced: The size of each named axis but the batch in the static files.
        resized: Other sizes that the source takes, batch included.
        vocabulary: The range that token ids are drawn from.
        data_dependent: The length of an output depends on the values of the inputs.
    """

    name: str
    repo: str
    loader: str
    inputs: tuple[Input, ...]
    traced: Sizes = field(default_factory=dict)
    resized: tuple[Sizes, ...] = ()
    vocabulary: tuple[int, int] = (1000, 20000)
    data_dependent: bool = False


@dataclass(frozen=True)
class Static:
    """A file in which every input size is fixed."""

    source: Source
    maker: Maker
    batch: int = 1

    @property
    def name(self) -> str:
        return f"{self.source.name}-{self.maker}-b{self.batch}"

    @property
    def sizes(self) -> Sizes:
        return {"batch": self.batch, **self.source.traced}

    def path(self, cache: Path) -> Path:
        return cache / "zoo" / "models" / f"{self.name}.onnx"


@dataclass(frozen=True)
class Probe:
    """Inputs of given sizes with the source's answers. An optional one may fail, but loudly."""

    source: Source
    sizes: Sizes
    required: bool = True

    @property
    def label(self) -> str:
        return ",".join(f"{axis}={size}" for axis, size in self.sizes.items())

    def paths(self, cache: Path) -> tuple[Path, Path]:
        """The .npz files of the inputs, by name, and of the outputs, in order."""
        folder = cache / "zoo" / "probes" / self.source.name
        return folder / f"{self.label}.in.npz", folder / f"{self.label}.out.npz"


@dataclass(frozen=True)
class Case:
    """A static file and the axes to free in it."""

    static: Static
    kind: Kind

    @property
    def name(self) -> str:
        return f"{self.static.name}-{self.kind}"

    @property
    def shapes(self) -> dict[str, list[int | str]]:
        """The shape asked for, for each input that has an axis to free."""
        source = self.static.source
        fixed = source.traced if self.kind == "batch" else {}
        return {
            spec.name: [fixed.get(dim, dim) if isinstance(dim, str) else dim for dim in spec.dims]
            for spec in source.inputs
            if "batch" in spec.dims
        }

    @property
    def traced_probe(self) -> Probe:
        return Probe(self.static.source, self.static.sizes)

    @property
    def probes(self) -> list[Probe]:
        source = self.static.source
        if self.kind == "batch":
            return [Probe(source, {"batch": size, **source.traced}) for size in BATCHES]
        probes = [self.traced_probe]
        for sizes in source.resized:
            # A table by position that was folded at the traced length cannot be extended.
            longer = any(sizes[axis] > size for axis, size in source.traced.items())
            probes.append(Probe(source, sizes, required=self.kind == "image" or not longer))
        return probes


_IDS = Input("input_ids", ("batch", "seq"), "tokens")
_MASK = Input("attention_mask", ("batch", "seq"), "mask")
_SEGMENTS = Input("token_type_ids", ("batch", "seq"), "segments")
_TARGET = Input("decoder_input_ids", ("batch", "target"), "tokens")
_SEQS = ({"batch": 3, "seq": 19}, {"batch": 1, "seq": 7}, {"batch": 2, "seq": 45})


def _text(name: str, repo: str, loader: str, *extra: Input) -> Source:
    return Source(name, repo, loader, (_IDS, _MASK, *extra), {"seq": 32}, _SEQS)


def _vision(name: str, repo: str, loader: str, *sizes: tuple[int, int]) -> Source:
    """The first size is the traced one."""
    traced, *others = ({"height": height, "width": width} for height, width in sizes)
    pixels = Input("pixel_values", ("batch", 3, "height", "width"), "image")
    resized = tuple({"batch": batch, **size} for batch, size in enumerate(others, 1))
    return Source(name, repo, loader, (pixels,), traced, resized)


RESNET = _vision("resnet", "microsoft/resnet-50", "classifier", (224, 224), (288, 256), (161, 199))
VIT = _vision("vit", "google/vit-base-patch16-224", "classifier", (224, 224))
DINOV2 = _vision("dinov2", "facebook/dinov2-small", "encoder", (224, 224), (280, 252), (154, 196))
DETR = _vision("detr", "facebook/detr-resnet-50", "detr", (256, 256), (288, 320), (224, 160))
MINILM = _text("minilm", "sentence-transformers/all-MiniLM-L6-v2", "sentence")
MINILM_ONNX = _text("minilm-onnx", "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", _SEGMENTS)
E5 = _text("e5", "intfloat/e5-small-v2", "sentence")
MARCO = _text("marco", "cross-encoder/ms-marco-MiniLM-L6-v2", "ranker", _SEGMENTS)
BERT = _text("bert", "google-bert/bert-base-uncased", "encoder", _SEGMENTS)
DISTILBERT = _text("distilbert", "distilbert/distilbert-base-cased-distilled-squad", "answerer")
GPT2 = _text("gpt2", "openai-community/gpt2", "causal")
SMOLLM = _text("smollm2", "HuggingFaceTB/SmolLM2-135M-Instruct", "causal")
FLAN = _text("flan-t5-encoder", "google/flan-t5-small", "t5-encoder")
T5 = Source(
    "t5",
    "google-t5/t5-small",
    "seq2seq",
    (_IDS, _MASK, _TARGET),
    {"seq": 32, "target": 12},
    tuple({**sizes, "target": target} for sizes, target in zip(_SEQS, (5, 9, 17), strict=True)),
)
WHISPER = Source(
    "whisper",
    "openai/whisper-tiny",
    "transcriber",
    (Input("input_features", ("batch", 80, 3000), "mel"), _TARGET),
    {"target": 12},
    ({"batch": 3, "target": 5}, {"batch": 1, "target": 9}, {"batch": 2, "target": 17}),
)
WAV2VEC2 = Source(
    "wav2vec2",
    "facebook/wav2vec2-base-960h",
    "ctc",
    (Input("input_values", ("batch", "samples"), "audio"),),
    {"samples": 16000},
    ({"batch": 3, "samples": 11111}, {"batch": 1, "samples": 6400}, {"batch": 2, "samples": 20000}),
)
PIPER = Source(
    "piper",
    "rhasspy/piper-voices",
    "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
    (
        Input("input", ("batch", "seq"), "tokens"),
        Input("input_lengths", ("batch",), "lengths"),
        Input("scales", (3,), "scales"),
    ),
    {"seq": 32},
    _SEQS,
    vocabulary=(14, 60),
    data_dependent=True,
)

STATICS = (
    Static(RESNET, "torchscript"),
    Static(RESNET, "export"),
    Static(VIT, "torchscript"),
    Static(DINOV2, "torchscript", batch=2),
    Static(DINOV2, "export"),
    Static(DETR, "export"),
    Static(MINILM, "torchscript"),
    Static(MINILM, "export", batch=2),
    Static(MINILM_ONNX, "onnxsim"),
    Static(MINILM_ONNX, "onnxslim", batch=2),
    Static(E5, "export"),
    Static(MARCO, "torchscript", batch=2),
    Static(BERT, "export"),
    Static(DISTILBERT, "torchscript"),
    Static(GPT2, "torchscript"),
    Static(SMOLLM, "export"),
    Static(FLAN, "torchscript"),
    Static(T5, "export"),
    Static(WHISPER, "export"),
    Static(WAV2VEC2, "torchscript"),
    Static(PIPER, "onnxsim"),
)


def _kinds(source: Source) -> list[Kind]:
    if not source.resized:
        return ["batch"]
    return ["batch", "image" if "height" in source.traced else "length"]


CASES = tuple(Case(static, kind) for static in STATICS for kind in _kinds(static.source))
