"""Run a command for its wall time, or for the peak memory of all its processes together."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

Command = Sequence[str | Path]

ONNXFIX = (sys.executable, "-m", "onnxfix")
SAMPLE_SECONDS = 0.02


@dataclass(frozen=True)
class Run:
    """A finished command. `code` is None if it ran out of time; memory is in bytes."""

    code: int | None
    stdout: str
    stderr: str
    seconds: float
    peak_pss: int = 0
    peak_rss: int = 0

    @property
    def printed(self) -> str:
        return (self.stdout + self.stderr).strip()

    @property
    def last_line(self) -> str:
        if self.code is None:
            return f"no answer after {self.seconds:.0f} s"
        lines = (self.stderr.strip() or self.stdout.strip()).splitlines()
        return lines[-1].strip() if lines else f"exit status {self.code}"


def shape_options(shapes: Mapping[str, Sequence[int | str]]) -> list[str]:
    """Spell shapes as onnxfix takes them."""
    return [
        word
        for name, dims in shapes.items()
        for word in ("--shape", f"{name}:{','.join(map(str, dims))}")
    ]


def run(command: Command, *, timeout: float = 900, watch_memory: bool = False) -> Run:
    """Watching memory takes CPU from the command, so do not trust the time of such a run."""
    peak_pss = peak_rss = 0
    code = None
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        start = time.perf_counter()
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr)
        try:
            while code is None and time.perf_counter() - start < timeout:
                if watch_memory:
                    pss, rss = _memory(child.pid)
                    peak_pss, peak_rss = max(peak_pss, pss), max(peak_rss, rss)
                # Popen.wait with a timeout backs off to 50 ms, too coarse for start-up times.
                time.sleep(SAMPLE_SECONDS if watch_memory else 0.002)
                code = child.poll()
            seconds = time.perf_counter() - start
        finally:
            if code is None:
                for process in _family(child.pid):
                    with suppress(psutil.Error):
                        process.kill()
                child.wait()
        stdout.seek(0)
        stderr.seek(0)
        out, err = (stream.read().decode(errors="replace") for stream in (stdout, stderr))
    return Run(code, out, err, seconds, peak_pss, peak_rss)


def _family(pid: int) -> list[psutil.Process]:
    try:
        parent = psutil.Process(pid)
        return [parent, *parent.children(recursive=True)]
    except psutil.Error:
        return []


def _memory(pid: int) -> tuple[int, int]:
    """Sum PSS, which counts a shared page once, and RSS, which counts it in every process.

    Only Linux has PSS. Elsewhere RSS stands in for it.
    """
    pss = rss = 0
    for process in _family(pid):
        with suppress(psutil.Error):
            info = process.memory_full_info() if psutil.LINUX else process.memory_info()
            pss += getattr(info, "pss", info.rss)
            rss += info.rss
    return pss, rss
