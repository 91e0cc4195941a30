"""Start the process in which ONNX Runtime runs, and talk to it.

This imports nothing heavy, so that the command can start the process before it imports onnx.
"""

import contextlib
import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import IO, Any, cast

from onnxfix._budget import seconds_left
from onnxfix._errors import RuntimeLostError

Reply = tuple[Any, str | None]  # a result, or an error message

# The path is handed over whole, since an embedded Python ignores PYTHONPATH.
_LAUNCH = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "import runpy; runpy.run_path(sys.argv[2], None, '__main__')"
)
_WORKER = Path(__file__).absolute().with_name("worker.py")
_GREETING = "onnxfix worker\n"
_WATCH_SECONDS = 0.05  # by which a deadline may be overrun
_SETTINGS = {"OPENBLAS_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1"}


class ChildDiedError(Exception):
    """The child has gone without a reply. `cause` is a signal's name, or an exit status."""

    def __init__(self, cause: str, last_words: str) -> None:
        super().__init__(f"({cause}): {last_words}" if last_words else f"({cause})")
        self.cause = cause


def _launch(log: IO[bytes]) -> subprocess.Popen[bytes]:
    if not sys.executable or getattr(sys, "frozen", False):
        raise OSError("sys.executable names no interpreter")
    paths = [path for path in sys.path if isinstance(path, str)]
    return subprocess.Popen(
        # Run as a script, its folder would come first on the path and hide other modules.
        [sys.executable, "-c", _LAUNCH, _GREETING, _WORKER, *paths],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=log,
        env={**os.environ, **_SETTINGS},
    )


def not_started(why: object) -> RuntimeLostError:
    return RuntimeLostError(
        f"cannot start the Python interpreter {sys.executable!r}, in which ONNX Runtime is to run: "
        f"{why}; sys.executable must name one that can import onnxruntime"
    )


class Child:
    """One worker process and its pipes."""

    def __init__(self) -> None:
        self.ready = False
        self._expired = False
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._process = _launch(self._log)
        except (OSError, ValueError) as error:
            self._log.close()
            raise not_started(error) from error
        self._requests = cast(IO[bytes], self._process.stdin)
        self._replies = cast(IO[bytes], self._process.stdout)
        # One thread keeps all deadlines. To start a timer takes longer than most requests do.
        self._due, self._stopped = math.inf, threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: list[Any], seconds: float) -> Reply:
        """The result or the error message. Raises if the child dies, or runs out of time."""
        with self._deadline(seconds):
            # Start-up hooks such as sitecustomize may have printed first.
            if not self.ready and _GREETING.encode() not in self._replies:
                raise EOFError
            self.ready = True
            pickle.dump(request, self._requests, pickle.HIGHEST_PROTOCOL)
            self._requests.flush()
            result, message = pickle.load(self._replies)
        return result, message

    @contextlib.contextmanager
    def _deadline(self, seconds: float) -> Iterator[None]:
        self._due = time.monotonic() + min(seconds, seconds_left())
        try:
            yield
        except (EOFError, OSError, pickle.UnpicklingError):
            raise self._post_mortem(seconds) from None
        except BaseException:
            self.stop()  # a reply is still owed, and would answer the wrong request
            raise
        finally:
            self._due = math.inf
        if self._expired:
            self.stop()

    def _watch(self) -> None:
        while not self._stopped.wait(_WATCH_SECONDS):
            if time.monotonic() > self._due:
                self._expired = True
                self._process.kill()
                return

    def _post_mortem(self, seconds: float) -> TimeoutError | ChildDiedError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 4096))
        last_words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        self.stop()
        if self._expired:
            seconds_left()
            return TimeoutError(f"no answer within {seconds:g} s")
        code = self._process.returncode
        cause = {-number: number.name for number in signal.Signals}.get(code, f"status {code}")
        return ChildDiedError(cause, last_words[:1000])

    def stop(self) -> None:
        self._stopped.set()
        self._process.kill()
        self._process.wait()
        for stream in (self._requests, self._replies, self._log):
            with contextlib.suppress(OSError):
                stream.close()


_idle: ContextVar[list[Child] | None] = ContextVar("idle", default=None)


@contextlib.contextmanager
def kept_warm() -> Iterator[None]:
    """Start a child now, and within the block hand it from one model to the next."""
    idle = [Child()]
    token = _idle.set(idle)
    try:
        yield
    finally:
        _idle.reset(token)
        for child in idle:
            child.stop()


def take() -> Child:
    idle = _idle.get()
    return idle.pop() if idle else Child()


def release(child: Child) -> None:
    """Keep the child for the next model if one is wanted, and else end it."""
    if (idle := _idle.get()) == [] and idle is not None and child.alive():
        idle.append(child)
    else:
        child.stop()
