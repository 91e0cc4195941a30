"""The folder that keeps models and results between runs."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def add_cache_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cache",
        type=lambda text: Path(text).expanduser().resolve(),
        default="~/.cache/onnxfix-benchmarks",
        metavar="FOLDER",
        help="where models and results are kept (default: %(default)s)",
    )


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a name to write to, which becomes `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"partial-{path.name}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
