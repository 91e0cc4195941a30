"""Write a staged model and its weights to their final place."""

import contextlib
import os
import re
from pathlib import Path

import onnx
import onnx_ir as ir

from onnxfix._errors import InputError
from onnxfix._files import spans, splice, text_syntax, walk
from onnxfix._files.atomic import drafting
from onnxfix._files.intake import Provenance
from onnxfix._files.messages import quote
from onnxfix._files.reading import format_of
from onnxfix._files.store import Store
from onnxfix._files.weight_files import Destination, replace_model, replace_pair

LARGEST_INLINE = onnx.checker.MAXIMUM_PROTOBUF


def embed_weights(model: onnx.ModelProto, store: Store) -> None:
    for tensor, _ in walk.tensors(walk.bodies(model)):
        if span := store.find(tensor):
            spans.embed(tensor, span.read())
    store.require_unchanged()


def save(
    model: onnx.ModelProto, destination: Destination, store: Store, provenance: Provenance
) -> None:
    """Write `model`, whose large tensors lie in `store`. It is used up."""
    path = destination.path
    in_place = provenance.path is not None and _same_entry(path, provenance.path)
    protect_weights(path, provenance)
    # Weights behind a link were readable only because the model was linked to the same place.
    in_place = in_place and not (provenance.weight_files and path.is_symlink())
    if not in_place and provenance.weight_files and _is_linked_from(provenance.path, path):
        _require_same_weights(path, provenance)
        in_place = True
    if in_place:
        _reuse_weight_files(model, store, provenance)
    if in_place or destination.suffix is None:
        pieces = splice.with_weights(model.SerializeToString(), store.find)
        if splice.total_size(pieces) <= LARGEST_INLINE:
            if format_of(path) != "protobuf":
                embed_weights(model, store)
                pieces = [_encode(model, path)]
            _write(pieces, destination, store)
            return
    _write_with_weight_file(model, destination, store, provenance)


def protect_weights(path: Path, provenance: Provenance) -> None:
    if any(spans.same_file(path, file) for file in provenance.weight_files):
        raise InputError(f"cannot write {quote(path)}: it is a weight file of the input")


def _same_entry(first: Path, second: Path) -> bool:
    """Whether both name one entry of one folder; two links to a file do not."""
    same_name = os.path.normcase(first.name) == os.path.normcase(second.name)
    return same_name and spans.same_file(first.parent, second.parent)


def _is_linked_from(link: Path | None, path: Path) -> bool:
    """Whether `link` leads to `path`, so that it shows whatever is written there."""
    while link is not None and link.is_symlink():
        if _same_entry(link := link.parent / link.readlink(), path):
            return True
    return False


def _require_same_weights(path: Path, provenance: Provenance) -> None:
    """A model names its weights relative to its folder, and this one is reached through two."""
    for span, (location, _) in provenance.places.items():
        if path.is_symlink() or not spans.same_file(path.parent / location, span.path):
            raise InputError(
                f"cannot write {quote(path)}: the input is a link to it, and would lose its "
                "weights; write the result to a new file"
            )


def _reuse_weight_files(model: onnx.ModelProto, store: Store, provenance: Provenance) -> None:
    # Other models may share these files, so they are not rewritten with new offsets.
    for tensor, _ in walk.tensors(walk.bodies(model)):
        if (span := store.find(tensor)) and span in provenance.places:
            spans.point_at(tensor, *provenance.places[span], span.length)


def _write(pieces: list[splice.Piece], destination: Destination, store: Store) -> None:
    with drafting(destination.path, destination.audience) as draft:
        with draft.writing() as file:
            for piece in pieces:
                if isinstance(piece, bytes):
                    file.write(piece)
                else:
                    piece.tofile(file)
        store.require_unchanged()
        replace_model(destination, draft)


def _write_with_weight_file(
    model: onnx.ModelProto, destination: Destination, store: Store, provenance: Provenance
) -> None:
    large = [
        tensor
        for tensor, movable in walk.tensors(walk.bodies(model))
        if store.find(tensor)
        or (movable and not spans.is_external(tensor) and spans.is_large(tensor))
    ]
    if not large:
        _write([_encode(model, destination.path)], destination, store)
        return

    def encode(location: str) -> bytes:
        for tensor, ending, offset in placed:
            spans.point_at(tensor, location + ending, offset, spans.byte_size(tensor))
        return _encode(model, destination.path)

    parts: dict[str, list[onnx.TensorProto]] = {}
    for tensor in large:
        parts.setdefault(_ending(store.find(tensor), destination, provenance), []).append(tensor)
    with contextlib.ExitStack() as stack:
        drafts, placed = {}, []
        for ending, tensors in parts.items():
            drafts[ending] = stack.enter_context(drafting(destination.path, destination.audience))
            with drafts[ending].writing() as file:
                writer = spans.WeightWriter(file)
                sources = (store.find(t) or ir.serde.TensorProtoTensor(t) for t in tensors)
                placed += [
                    (t, ending, writer.add(s)) for t, s in zip(tensors, sources, strict=True)
                ]
        store.require_unchanged()
        replace_pair(destination, drafts, encode)


def _ending(span: spans.Span | None, destination: Destination, provenance: Provenance) -> str:
    """Return "_1" for a tensor from `model.onnx_data_1`. transformers.js fetches each such file."""
    place = provenance.places.get(span) if span and destination.suffix == "_data" else None
    found = re.search(r"_data(_\d+)$", place[0]) if place else None
    return found[1] if found else ""


def _encode(model: onnx.ModelProto, path: Path) -> bytes:
    form = format_of(path)
    data = onnx.serialization.registry.get(form).serialize_proto(model)
    if form == text_syntax.FORMAT and not text_syntax.keeps_tensors(data, model):
        raise InputError(
            f"cannot write {quote(path)}: ONNX's text syntax cannot hold this model; "
            "use .onnx or .textproto, or a newer onnx, whose printer keeps every digit"
        )
    return data
