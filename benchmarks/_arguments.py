"""The option that picks some of a benchmark's cases."""

import argparse
from collections.abc import Sequence


def add_filter_option(parser: argparse.ArgumentParser, cases: str) -> None:
    parser.add_argument(
        "-k",
        action="append",
        default=[],
        dest="words",
        metavar="WORD",
        help=f"only the {cases} whose name contains WORD; repeat it to add more",
    )


def matches(name: str, words: Sequence[str]) -> bool:
    return not words or any(word in name for word in words)
