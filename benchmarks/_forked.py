"""Fork the runtime's process from one that has imported it, for callers of many small repairs.

Starting Python and the runtime is nearly half of such a repair. The child runs the same code and
uses the same pipes. Nothing that is timed uses this.
"""

import multiprocessing
import os
import sys
from multiprocessing import forkserver
from multiprocessing.reduction import DupFd
from typing import IO, Any
from unittest import mock

from onnxfix._verify import child


class Forked:
    """As much of a `Popen` as the runtime uses."""

    def __init__(self, log: IO[bytes]) -> None:
        (requests, to_child), (from_child, replies) = os.pipe(), os.pipe()
        self.stdin, self.stdout = os.fdopen(to_child, "wb"), os.fdopen(from_child, "rb")
        streams = [_Descriptor(number) for number in (requests, replies, log.fileno())]
        context = multiprocessing.get_context("forkserver")
        self._process = context.Process(target=_work, args=streams, daemon=True)
        self._process.start()
        os.close(requests)
        os.close(replies)
        self.wait, self.kill = self._process.join, self._process.kill

    def poll(self) -> int | None:
        return self._process.exitcode

    returncode = property(poll)


class _Descriptor:
    """A file descriptor that arrives in the child as its number there."""

    def __init__(self, number: int) -> None:
        self._number = number

    def __reduce__(self) -> tuple[Any, ...]:
        return _detach, (DupFd(self._number),)


def _detach(duplicate: Any) -> int:
    return duplicate.detach()


def _work(*streams: int) -> None:
    from onnxfix._verify import worker

    for standard, number in enumerate(streams):
        os.dup2(number, standard)
    sys.argv = ["worker", child._GREETING]
    worker.main()


def fork_runtimes() -> None:
    """From now on in this process, where the system can fork."""
    if "forkserver" in multiprocessing.get_all_start_methods():
        forkserver.set_forkserver_preload([__name__, "benchmarks._warm_worker"])
        with mock.patch.dict(os.environ, child._SETTINGS):
            forkserver.ensure_running()
        child._launch = Forked
