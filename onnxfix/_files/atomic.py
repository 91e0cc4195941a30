"""Replace a file in one rename, so that a failure leaves the earlier one as it was."""

import contextlib
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from onnxfix._errors import InputError
from onnxfix._files.audience import Audience
from onnxfix._files.messages import quote, reason

DRAFT_PREFIX = ".onnxfix-"
_BINARY = re.compile(rb"[\x00-\x08\xc0\xc1\xf5-\xff]")  # bytes that no text in UTF-8 has
TEXT_MODEL = re.compile(rb"\W*ir_?version", re.IGNORECASE)  # in any of ONNX's text formats


def check_destination(path: str | os.PathLike[str]) -> None:
    """Raise InputError if no file can be written at `path`."""
    try:
        if problem := _obstacle(os.fspath(path)):
            raise InputError(f"cannot write {quote(path)}: {problem}")
        # Permission bits miss read-only mounts, quotas and access lists.
        # `tempfile` would try again without end on Windows.
        (probe := _beside(Path(path))).touch(exist_ok=False)
        probe.unlink()
    except (OSError, ValueError) as error:
        raise InputError(f"cannot write {quote(path)}: {reason(error)}") from error


def check_side_file(path: str | os.PathLike[str]) -> None:
    """Raise InputError if a report at `path` would replace a model, weights or other binary data.

    `--report *.onnx`, with the report's own name forgotten, would otherwise cost the first model.
    """
    with contextlib.suppress(OSError), open(path, "rb") as file:
        head = file.read(4096)
        if _BINARY.search(head) or TEXT_MODEL.match(head):
            raise InputError(f"cannot write {quote(path)}: it holds a model or other data")


def _obstacle(path: str) -> str | None:
    target = Path(path)
    if target.is_dir() or not os.path.basename(path):
        return "it is a folder; give a file name"
    if not target.parent.is_dir():
        return f"the folder {quote(target.parent)} does not exist"
    with contextlib.suppress(FileNotFoundError):
        target.lstat()  # raises for a name that the file system cannot hold
    if not target.exists():
        return None
    # /dev/stdout is a link to a regular file when the output is redirected.
    if not target.is_file() or target.parent.resolve() == Path("/dev"):
        return "it is not a regular file"
    return None if os.access(target, os.W_OK) else "it is read-only"


class DraftFile:
    """A file under a temporary name, in the folder of the one that it is to become."""

    def __init__(self, target: Path, audience: Audience) -> None:
        self.path, self._target, self._audience = _beside(target), target, audience

    @contextlib.contextmanager
    def writing(self) -> Iterator[BinaryIO]:
        """Yield the open file. Its bytes are on the disk when the block ends."""
        with open(self._audience.create(self.path, self._target), "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())

    def commit(self, name: Path | None = None) -> None:
        """Give the draft its target's name, or another in the same folder."""
        os.replace(self.path, name or self._target)

    @property
    def is_committed(self) -> bool:
        """Ctrl-C may fall between any two lines, so the disk is asked."""
        return not self.path.exists()


@contextlib.contextmanager
def drafting(target: Path, audience: Audience) -> Iterator[DraftFile]:
    """Yield a draft, which is removed unless the block commits it."""
    draft = DraftFile(target, audience)
    try:
        yield draft
    except OSError as error:
        raise InputError(f"cannot write {quote(target)}: {reason(error)}") from error
    finally:
        with contextlib.suppress(OSError):
            draft.path.unlink()


@contextlib.contextmanager
def text_written_after(
    path: str | os.PathLike[str], text: str, audience: Audience
) -> Iterator[None]:
    """Replace `path` by `text` in UTF-8 once the block has succeeded.

    The text is on the disk before the block starts, so a full disk stops both.
    """
    check_destination(path)
    with drafting(Path(path), audience) as draft:
        with draft.writing() as file:
            file.write(text.encode("utf-8", "backslashreplace"))
        yield
        draft.commit()


def _beside(target: Path) -> Path:
    return target.with_name(f"{DRAFT_PREFIX}{secrets.token_hex(6)}.tmp")
