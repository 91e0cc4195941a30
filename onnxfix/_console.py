"""Print for the command. Text that cannot be written changes no exit status."""

from __future__ import annotations

import contextlib
import io
import os
import sys
from collections.abc import Iterable, Iterator
from typing import TextIO

from onnxfix._render import Line, plain


def complain(message: str) -> None:
    with _optional(sys.stderr):
        print(f"onnxfix: {plain(message)}", file=sys.stderr or io.StringIO(), flush=True)


def print_json(text: str) -> None:
    with _optional(sys.stdout, "the report"):
        print(text, flush=True)


def show(lines: Iterable[Line], stream: TextIO | None) -> None:
    if stream is None:
        return
    from rich.console import Console
    from rich.text import Text

    console = Console(file=stream, soft_wrap=True)
    console.on_broken_pipe = _raise_broken_pipe  # type: ignore[method-assign]
    with _optional(stream):
        for line in lines:
            safe = (
                (text.encode(console.encoding, "backslashreplace").decode(console.encoding), style)
                for text, style in line
            )
            console.print(Text.assemble(*safe))


def _raise_broken_pipe() -> None:
    """rich would exit with status 1, which says that nothing was written."""
    raise BrokenPipeError


@contextlib.contextmanager
def _optional(stream: TextIO, missed: str = "") -> Iterator[None]:
    try:
        yield
    except OSError as error:  # Python would flush again on exit, and complain
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if missed and not isinstance(error, BrokenPipeError):
            complain(f"{missed} could not be written: {error.strerror}")
