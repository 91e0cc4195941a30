"""Show the step that is being worked on, where standard error is a terminal."""

from __future__ import annotations

import contextlib
import itertools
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


@contextlib.contextmanager
def bar(wanted: bool, total: int) -> Iterator[Callable[[str], None]]:
    """Yield a function to call with the name of each file as its turn comes."""
    if not (wanted and sys.stderr and sys.stderr.isatty()):
        yield lambda name: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    # What is printed meanwhile goes above the bar, unless standard output leads somewhere else.
    is_shared = bool(sys.stdout and sys.stdout.isatty())
    console = Console(file=sys.stderr, soft_wrap=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=is_shared) as shown:
        task, turns = shown.add_task("", total=total), itertools.count()
        yield lambda name: shown.update(task, description=name, completed=next(turns))
