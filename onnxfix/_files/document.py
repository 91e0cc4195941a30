"""A model opened for repair: the graph in memory, the weights on disk."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import onnx
import onnx_ir as ir
from typing_extensions import Self

from onnxfix._budget import Budget
from onnxfix._errors import InputError
from onnxfix._files import saving, structure, text_syntax
from onnxfix._files.atomic import check_destination
from onnxfix._files.audience import Audience
from onnxfix._files.intake import Intake, ModelSource, Provenance
from onnxfix._files.messages import quote, reason
from onnxfix._files.reading import format_of
from onnxfix._files.standins import StandIns
from onnxfix._files.store import DeferredTensor, Store
from onnxfix._files.weight_files import Destination
from onnxfix._results import Finding


class Document:
    """A private, sorted and validated copy of `source`, which is never changed.

    The methods take `model` or any edited clone of it. Its large tensors can be read
    until the document closes.
    """

    model: ir.Model
    scratch: Path  # the folder for the weights that had to be copied
    weights_folder: Path  # from which the locations in a staged model count
    weight_files: list[str]  # their locations in that folder
    provenance: Provenance
    mended: list[Finding]  # what had to change before the file could be read as a graph

    def __init__(self, source: ModelSource, budget: Budget) -> None:
        with contextlib.ExitStack() as stack, _as_input_errors():
            scratch = tempfile.TemporaryDirectory(prefix="onnxfix-", ignore_cleanup_errors=True)
            self.scratch = Path(stack.enter_context(scratch)).resolve()
            self._store = Store(self.scratch)
            stack.callback(self._store.close)
            intake = Intake(self._store)
            proto = intake.read(source, budget)
            self.provenance, self.mended = intake.provenance, intake.mended
            self._store.seal()
            self.weights_folder, self.weight_files = self._store.root, list(self._store.files)
            self._stand_ins = StandIns(f"{self._store.path.name}-sparse")
            self._stand_ins.hide(proto)
            self.model = ir.serde.deserialize_model(proto)
            structure.sort(self.model)
            self._bind_tensors(self.model)
            ir.serde.serialize_model(self.model)  # what cannot be written back fails here
            self._cleanup = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._cleanup.close()

    def stage(self, model: ir.Model) -> bytes:
        """`model` as bytes whose large tensors refer to files in `weights_folder`."""
        return self._serialize(model).SerializeToString()

    def to_proto(self, model: ir.Model) -> onnx.ModelProto:
        """`model` with all of its weights inside."""
        proto = self._serialize(model)
        saving.embed_weights(proto, self._store)
        return proto

    def to_ir(self, model: ir.Model) -> ir.Model:
        """A copy of `model` that shares nothing with the document or its source."""
        proto = ir.serde.serialize_model(model)
        saving.embed_weights(proto, self._store)
        copy = ir.serde.deserialize_model(proto)
        self._bind_tensors(copy)  # the stand-ins for sparse tensors, which need no file
        return copy

    def save(self, model: ir.Model, destination: Destination) -> None:
        """Write `model` and its weights, or leave the destination as it was."""
        check_destination(destination.path)
        saving.save(self._serialize(model), destination, self._store, self.provenance)

    def lost_in(self, model: ir.Model, path: str | os.PathLike[str]) -> list[str]:
        """The kinds of metadata that the format of `path` cannot hold."""
        is_text = format_of(Path(path)) == text_syntax.FORMAT
        return text_syntax.lost_remarks(self._serialize(model)) if is_text else []

    def protect_weights(self, path: str | os.PathLike[str]) -> None:
        """Raise if writing to `path` would destroy weights of the source."""
        saving.protect_weights(Path(path), self.provenance)

    def _serialize(self, model: ir.Model) -> onnx.ModelProto:
        proto = ir.serde.serialize_model(model)
        self._stand_ins.restore(proto)
        return proto

    def _bind_tensors(self, model: ir.Model) -> None:
        for graph in structure.all_graphs(model):
            for value in graph.initializers.values():
                if isinstance(value.const_value, ir.ExternalTensor):
                    value.const_value = self._bind(value.const_value)
            for node in graph:
                for name, old in list(node.attributes.items()):
                    if isinstance(old.value, ir.ExternalTensor):
                        node.attributes[name] = ir.AttrTensor(
                            name, self._bind(old.value), doc_string=old.doc_string
                        )

    def _bind(self, tensor: ir.ExternalTensor) -> DeferredTensor:
        owner = self._store if tensor.location in self._store.files else self._stand_ins
        return DeferredTensor(tensor, self.weights_folder, functools.partial(owner.array, tensor))


def destination_for(
    path: str | os.PathLike[str], sources: Sequence[Document], others: Iterable[Path] = ()
) -> Destination:
    """Return where to save a model made from `sources`, in the form that the first one has.

    The files of the sources are left alone, and so are the `others`.
    """
    files = [file for source in sources for file in source.provenance.files]
    suffix = sources[0].provenance.weight_suffix
    return Destination(Path(path), audience_of(sources), [*files, *others], suffix)


def audience_of(sources: Iterable[Document]) -> Audience:
    return Audience.of(file for source in sources for file in source.provenance.files)


@contextlib.contextmanager
def _as_input_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot copy the weights to {quote(tempfile.tempdir or 'a scratch folder')}: "
            f"{reason(error)}; the variable TMPDIR names another folder"
        ) from error
    except ir.serde.SerdeError as error:
        raise InputError(f"the model is not valid ONNX: {reason(error)}") from error
    except RecursionError:
        raise InputError("the model is nested more deeply than Python can follow") from None
