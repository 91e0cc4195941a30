"""How much a repair may spend. The defaults lie above real use; the user can raise each."""

import contextlib
import math
import time
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

_DEADLINE = ContextVar("deadline", default=math.inf)


class OutOfTimeError(Exception):
    """`max_seconds` have passed. It is no refusal, since no other attempt may follow."""


@dataclass(frozen=True)
class Budget:
    """Each field has a flag of the same name, such as `--max-nodes`."""

    max_nodes: int = 1_000_000  # with subgraphs, and with function calls expanded
    max_depth: int = 32  # subgraphs and function calls inside one another
    max_seconds: float = 1800.0  # all analyses and runs of one call
    check_seconds: float = 120.0  # one load or one run in the runtime
    check_memory: float = 16.0  # GiB that the runtime may allocate, mapped weights aside

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        """Within the block, `seconds_left` counts down from `max_seconds`."""
        token = _DEADLINE.set(time.monotonic() + self.max_seconds)
        try:
            yield
        finally:
            _DEADLINE.reset(token)


def seconds_left() -> float:
    """Raises `OutOfTimeError` if there are none."""
    if (left := _DEADLINE.get() - time.monotonic()) <= 0:
        raise OutOfTimeError
    return left
