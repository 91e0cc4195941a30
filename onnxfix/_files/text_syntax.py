"""What ONNX's text syntax loses. Its printer skips whatever the syntax lacks, and says nothing."""

import contextlib
from collections.abc import Iterator
from typing import Any

import onnx

from onnxfix._files import spans, walk

FORMAT = "onnxtxt"
REMARKS = ("doc_string", "metadata_props", "denotation", "quantization_annotation", "training_info")


def keeps_tensors(text: bytes, model: onnx.ModelProto) -> bool:
    def values(proto: onnx.ModelProto) -> list[object]:
        return [
            spans.reference(t) or list(t.string_data) or onnx.numpy_helper.to_array(t).tobytes()
            for t, _ in walk.tensors(walk.bodies(proto))
        ]

    try:
        return values(onnx.parser.parse_model(text.decode())) == values(model)
    except (onnx.parser.ParseError, ValueError):
        return False


def lost_remarks(model: onnx.ModelProto) -> list[str]:
    """The kinds of metadata that would not come back, such as `NodeProto.doc_string`."""
    with contextlib.suppress(onnx.parser.ParseError):  # the model is then not written
        kept = set(_remarks(onnx.parser.parse_model(onnx.printer.to_text(model))))
        return sorted(set(_remarks(model)) - kept)
    return []


def _remarks(message: Any) -> Iterator[str]:
    for field, value in message.ListFields():
        if field.name in REMARKS and value:
            yield f"{message.DESCRIPTOR.name}.{field.name}"
        elif field.message_type is not None:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from _remarks(inner)
