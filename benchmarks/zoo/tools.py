"""How each tool is asked to free the axes of a case."""

import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks._process import ONNXFIX, Command, Run, shape_options
from benchmarks.zoo.catalog import KINDS, Case, Kind

REPORT = "report.json"


@dataclass(frozen=True)
class Tool:
    """A command line.

    Attributes:
        command: Takes the case, the cache and the file to write.
        refused: Tells a deliberate refusal from a crash, given a failed run and that file.
        kinds: The cases that the tool claims to handle. It is not run on the others.
    """

    command: Callable[[Case, Path, Path], Command]
    refused: Callable[[Run, Path], bool]
    kinds: tuple[Kind, ...] = KINDS


def _onnxfix(case: Case, cache: Path, out: Path) -> Command:
    command = [*ONNXFIX, case.static.path(cache), out, *shape_options(case.shapes)]
    if case.static.source.data_dependent:
        # Random lengths and noise scales mean nothing to a voice. No answers are passed.
        command += ["--inputs", case.traced_probe.paths(cache)[0]]
    return [*command, "--report", out.with_name(REPORT)]


def _sbi4onnx(case: Case, cache: Path, out: Path) -> Command:
    model = case.static.path(cache)
    return [sys.executable, "-m", "sbi4onnx", "-if", model, "-of", out, "-ics", "batch"]


def _polygraphy(case: Case, cache: Path, out: Path) -> Command:
    script = Path(sysconfig.get_path("scripts"), "polygraphy")
    shapes = [f"{name}:[{','.join(map(repr, dims))}]" for name, dims in case.shapes.items()]
    sanitize = [script, "surgeon", "sanitize", case.static.path(cache), "-o", out]
    # The override clears the inferred shapes, and inferring them takes most of the time.
    return [*sanitize, "--no-shape-inference", "--override-input-shapes", *shapes]


def _left_a_report(run: Run, out: Path) -> bool:
    return run.code == 1 and out.with_name(REPORT).exists()


def _no_traceback(run: Run, out: Path) -> bool:
    return run.code == 1 and "Traceback" not in run.printed


TOOLS = {
    "onnxfix": Tool(_onnxfix, _left_a_report),
    "sbi4onnx": Tool(_sbi4onnx, _no_traceback, kinds=("batch",)),
    "polygraphy": Tool(_polygraphy, _no_traceback),
}
