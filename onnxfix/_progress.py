"""Show the step that is being worked on, where standard error is a terminal."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def spinner(wanted: bool) -> Iterator[Callable[[str], None]]:
    if not (wanted and sys.stderr and sys.stderr.isatty()):
        yield lambda step: None
        return
    from rich.console import Console

    with Console(file=sys.stderr).status("opening the model") as status:
        yield status.update
