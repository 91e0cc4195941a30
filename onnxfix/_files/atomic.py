"""Replace files so that a failure leaves the earlier ones as they were."""

import contextlib
import os
import secrets
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from onnxfix._errors import InputError
from onnxfix._files.messages import quote, reason

_COMMITTING = threading.Lock()  # or two threads would pair one's model with the other's weights


def check_destination(path: str | os.PathLike[str]) -> None:
    """Raise InputError if no file can be written at `path`."""
    target = Path(path)
    try:
        with _COMMITTING:  # during which a weight file is briefly absent
            problem = _obstacle(os.fspath(path))
        if problem:
            raise InputError(f"cannot write {quote(path)}: {problem}")
        # Permission bits miss read-only mounts, quotas and access lists.
        # `tempfile` would try again without end on Windows.
        (probe := _beside(target)).touch(exist_ok=False)
        probe.unlink()
    except (OSError, ValueError) as error:
        raise InputError(f"cannot write {quote(path)}: {reason(error)}") from error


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


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Replace `path` by `text` in UTF-8, or leave it as it was."""
    check_destination(path)
    with replacing(Path(path)) as (file,):
        file.write(text.encode("utf-8", "backslashreplace"))


@contextlib.contextmanager
def replacing(*targets: Path) -> Iterator[list[BinaryIO]]:
    """Yield an open file per target. Either all of them take their places, or none does.

    The last target is the one that refers to the others; its renaming is the commit.
    """
    drafts = [_beside(target) for target in targets]
    try:
        with contextlib.ExitStack() as stack:
            files: list[BinaryIO] = [stack.enter_context(open(draft, "xb")) for draft in drafts]
            for draft, target in zip(drafts, targets, strict=True):
                with contextlib.suppress(OSError):  # new weights are as private as their model
                    shutil.copymode(target if target.exists() else targets[-1], draft)
            yield files
            for file in files:
                file.flush()
                os.fsync(file.fileno())
        with _COMMITTING:
            _commit(drafts, list(targets))
    except OSError as error:
        raise InputError(f"cannot write {quote(targets[-1])}: {reason(error)}") from error
    finally:
        for draft in drafts:
            with contextlib.suppress(OSError):
                draft.unlink()


def _commit(drafts: list[Path], targets: list[Path]) -> None:
    companions = [(d, t, _beside(t)) for d, t in zip(drafts[:-1], targets[:-1], strict=True)]
    try:
        for draft, target, backup in companions:
            if os.path.lexists(target):
                os.replace(target, backup)
            os.replace(draft, target)
        os.replace(drafts[-1], targets[-1])
    finally:
        # Ctrl-C may fall between any two lines, so the disk says how far it got.
        committed = not drafts[-1].exists()
        for draft, target, backup in companions:
            if committed:
                backup.unlink(missing_ok=True)
            elif os.path.lexists(backup):
                os.replace(backup, target)
            elif not draft.exists():
                target.unlink()


def _beside(target: Path) -> Path:
    return target.with_name(f".onnxfix-{secrets.token_hex(6)}.tmp")
