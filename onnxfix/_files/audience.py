"""Who may read a new file: nobody who may not read the files that it was made from."""

import contextlib
import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Audience:
    """The permission bits that a file may have, and the group that its group bits are for."""

    bits: int = 0o777
    group: int | None = None  # None where any group will do

    @classmethod
    def of(cls, sources: Iterable[Path]) -> "Audience":
        """Those who can read every one of `sources`."""
        statuses = []
        for source in sources:
            with contextlib.suppress(FileNotFoundError):
                statuses.append(source.stat())
        private = [status for status in statuses if not status.st_mode & stat.S_IROTH]
        if not private:
            return cls()
        groups = {status.st_gid for status in private}
        if len(groups) == 1 and all(status.st_mode & stat.S_IRGRP for status in private):
            return cls(stat.S_IRWXU | stat.S_IRWXG, groups.pop())
        return cls(stat.S_IRWXU)

    def create(self, path: Path, like: Path) -> int:
        """Create `path`, no more open than `like` if that exists, and return its descriptor."""
        descriptor = os.open(
            path,
            os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0),
            0o666 & self.bits,
        )
        with contextlib.suppress(OSError):  # some file systems have no permissions
            mode = (like if like.exists() else path).stat().st_mode & self.bits
            os.chmod(path, mode if self._joins_group(path) else mode & stat.S_IRWXU)
        return descriptor

    def _joins_group(self, path: Path) -> bool:
        if self.group is not None:
            try:
                os.chown(path, -1, self.group)
            except OSError:
                return False
        return True
