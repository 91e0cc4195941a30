"""Replace a model and its weight file together, with one rename as the commit.

A weight file is never overwritten while a model refers to it. The new weights get a name that is
free, and renaming the model switches to them. If the usual name belonged to the old model, the
weights are then copied there, and the model switches once more.
"""

import contextlib
import itertools
import os
import re
import shutil
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from onnxfix._errors import InputError
from onnxfix._files import spans, walk
from onnxfix._files.atomic import DRAFT_PREFIX, TEXT_MODEL, DraftFile, drafting
from onnxfix._files.audience import Audience
from onnxfix._files.reading import read_model

_WEIGHTS = r"(\.\d+)?[._]data(_\d+)?"  # what follows the model's name
_IR_VERSION_TAG = b"\x08"
_THREADS = threading.Lock()


@dataclass(frozen=True)
class Destination:
    """Where a model goes, and what its saving must respect."""

    path: Path
    audience: Audience
    protected: Collection[Path] = ()  # the inputs, their weights, and other files to be written
    suffix: str | None = None  # ".data" or "_data" for a weight file; None keeps the weights inside

    def weight_names(self) -> Iterator[Path]:
        """`model.onnx.data`, then `model.onnx.1.data`, `model.onnx.2.data` and so on."""
        numbers = itertools.chain([""], (f".{n}" for n in itertools.count(1)))
        return (self.path.with_name(f"{self._stem}{n}{self.suffix or '.data'}") for n in numbers)

    def names_weights(self, file: Path) -> bool:
        """Whether `file` has a name that onnxfix gives to the weights of this model."""
        is_beside = spans.same_file(file.parent, self.path.parent)
        return is_beside and bool(re.fullmatch(re.escape(self._stem) + _WEIGHTS, file.name))

    @property
    def _stem(self) -> str:
        """A model can name its weight file only in UTF-8."""
        return self.path.name.encode(errors="replace").decode().replace("?", "_")


def replace_model(destination: Destination, model: DraftFile) -> None:
    """Commit a model that needs no new weight file."""
    with _locked(destination.path.parent):
        old = _weights_of(destination.path)
        needed = _needed_by_others(destination) if old else []
        model.commit()
        _remove(destination, old, needed)


def replace_pair(
    destination: Destination, weights: Mapping[str, DraftFile], encode: Callable[[str], bytes]
) -> None:
    """Commit the weights and their model. `encode` gives the model, for a weight file's name.

    Each draft is listed under what follows that name: "", or "_1" for `model.onnx_data_1`.
    """
    with _locked(destination.path.parent):
        old, needed = _weights_of(destination.path), _needed_by_others(destination)

        def is_usable(name: Path) -> bool:
            files = _parts(name, weights)
            is_own = all(file in old or not os.path.lexists(file) for file in files)
            return is_own and not any(_is_among(file, needed) for file in files)

        usable = filter(is_usable, destination.weight_names())
        wanted = next(usable)
        free = next(
            n for n in itertools.chain([wanted], usable) if old.isdisjoint(_parts(n, weights))
        )
        _switch(destination, weights, free, encode)
        _remove(destination, old, needed)
        if free != wanted and not any(map(os.path.lexists, _parts(wanted, weights))):
            with contextlib.suppress(InputError):  # the result is whole under either name
                _move(destination, list(weights), free, wanted, encode)


def _parts(name: Path, endings: Collection[str]) -> list[Path]:
    return [name.with_name(name.name + ending) for ending in endings]


def _switch(
    destination: Destination,
    weights: Mapping[str, DraftFile],
    name: Path,
    encode: Callable[[str], bytes],
) -> None:
    files = dict(zip(_parts(name, weights), weights.values(), strict=True))
    with drafting(destination.path, destination.audience) as model:
        with model.writing() as file:
            file.write(encode(name.name))
        try:
            for path, draft in files.items():
                draft.commit(path)
            model.commit()
        finally:
            for path, draft in () if model.is_committed else files.items():
                if draft.is_committed:
                    path.unlink()


def _move(
    destination: Destination,
    endings: list[str],
    old: Path,
    new: Path,
    encode: Callable[[str], bytes],
) -> None:
    """A hard link would spare the copy, but onnx refuses to load weights that have two names."""
    with contextlib.ExitStack() as stack:
        copies = {}
        for ending, path in zip(endings, _parts(old, endings), strict=True):
            copies[ending] = stack.enter_context(drafting(destination.path, destination.audience))
            with open(path, "rb") as source, copies[ending].writing() as file:
                shutil.copyfileobj(source, file)
        _switch(destination, copies, new, encode)
        for path in _parts(old, endings):
            path.unlink()


def _remove(destination: Destination, old: Collection[Path], needed: Collection[Path]) -> None:
    for file in old:
        if destination.names_weights(file) and not _is_among(file, needed):
            with contextlib.suppress(OSError):  # Windows keeps a file that a session has mapped
                file.unlink()


def _is_among(file: Path, others: Collection[Path]) -> bool:
    real = os.path.realpath(file)  # it need not exist
    return any(real == os.path.realpath(other) or spans.same_file(file, other) for other in others)


def _needed_by_others(destination: Destination) -> list[Path]:
    """The protected files, and the weight files of the other models in the folder.

    A copy of the old output, or one that was renamed, still refers to the old name.
    """
    path, needed = destination.path, list(destination.protected)
    with contextlib.suppress(PermissionError):  # a folder may allow writing and no listing
        for file in path.parent.iterdir():
            is_ours = file.name == path.name or file.name.startswith(DRAFT_PREFIX)
            if not is_ours and not re.search(_WEIGHTS + "$", file.name) and _may_be_model(file):
                needed += _weights_of(file)
    return needed


def _may_be_model(file: Path) -> bool:
    """A model may have any name, such as `v1.bak`. Its first field is the IR version."""
    if ".onnx" in file.name.lower():
        return True
    with contextlib.suppress(OSError):
        if file.is_file():
            with open(file, "rb") as stream:
                head = stream.read(64)
            return head.startswith(_IR_VERSION_TAG) or bool(TEXT_MODEL.match(head))
    return False


def _weights_of(path: Path) -> set[Path]:
    """The files that the model at `path` names, if a model is there. They need not exist."""
    try:
        model = read_model(path, "")
    except InputError:
        return set()
    tensors = walk.tensors(walk.bodies(model))
    locations = {spans.reference(tensor).get("location") for tensor, _ in tensors}
    return {path.parent / os.fsdecode(name) for name in locations if name and "\0" not in str(name)}


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Two runs that write one model take turns, or each could remove the other's weights."""
    with _THREADS, contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):  # not every file system has locks
                descriptor = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
