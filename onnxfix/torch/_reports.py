"""Hand reports to the code that asked for them."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from contextvars import ContextVar

from onnxfix._report import Report

logger = logging.getLogger("onnxfix")
_open: ContextVar[tuple[list[Report], ...]] = ContextVar("onnxfix_reports", default=())


@contextlib.contextmanager
def reports() -> Iterator[list[Report]]:
    """Yield a list that gains the report of each export that this thread makes in the block."""
    found: list[Report] = []
    token = _open.set((*_open.get(), found))
    try:
        yield found
    finally:
        _open.reset(token)


def publish(report: Report) -> None:
    logger.info("%s", report)
    for found in _open.get():
        found.append(report)
