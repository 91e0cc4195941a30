"""`--check` over several files and folders. A bad file is reported, and the rest go on."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from onnxfix import _console, _driver
from onnxfix._errors import OnnxfixError, OptionError
from onnxfix._files import text_written_after
from onnxfix._files.audience import Audience
from onnxfix._options import Options
from onnxfix._progress import bar
from onnxfix._render import STILL_STATIC, Line, headline, lines, plain
from onnxfix._report import Report
from onnxfix._results import Finding

BAD_INPUT = "bad-input"


@dataclass(frozen=True)
class Display:
    """What the command was told to print."""

    quiet: bool
    verbose: bool
    report: str | None  # a path, or "-" for standard output


def check_all(paths: Sequence[str], options: Options, display: Display) -> int:
    """Check each model, and return the worst exit status."""
    for name in ("html", "also", "triton_config"):
        if getattr(options, name):
            raise OptionError(name, "is for one model, and several are to be checked")
    models = _models(paths)
    outputs = _driver.Outputs(report=None if display.report == "-" else display.report)
    written = outputs.paths([*models, *paths], options, check_only=True)
    reports, stream = [], "stderr" if display.report == "-" else "stdout"
    with bar(not display.quiet, len(models)) as begin:
        for path, problem in models.items():
            begin(plain(path))
            reports.append(
                report := _bad(path, problem) if problem else _check(path, options, written)
            )
            if display.report == "-":
                _console.print_json(report.to_json(indent=None))
            if report.outcome == "faulty" or not display.quiet:
                _console.show(_lines(report, display.verbose), getattr(sys, stream))
    for file in written:
        text = "".join(report.to_json(indent=None) + "\n" for report in reports)
        with text_written_after(file, text, Audience.of(Path(m) for m in models if not models[m])):
            pass
    failed = sum(report.outcome == "faulty" for report in reports)
    if not display.quiet:
        summary = f"{len(reports) - failed} of {len(reports)} passed."
        _console.show([[(summary, "bold")]], getattr(sys, stream))
    return 2 if any(map(_is_bad, reports)) else int(bool(failed))


def _models(paths: Sequence[str]) -> dict[str, str | None]:
    """Return each file once, and each folder that gave none or could not be read, with the reason.

    Hidden folders are left out, since a `.venv` holds thousands of test models.
    """
    found: dict[str, str | None] = {}

    def unreadable(error: OSError) -> None:
        found[error.filename] = f"cannot list the folder: {error.strerror}"

    for path in paths:
        files = [] if os.path.isdir(path) else [path]
        visited = {os.path.realpath(path)}  # a link may lead back up
        walk = () if files else os.walk(path, onerror=unreadable, followlinks=True)
        for folder, folders, names in walk:
            shown = (name for name in sorted(folders) if not name.startswith("."))
            places = {os.path.realpath(os.path.join(folder, name)): name for name in shown}
            folders[:] = [name for place, name in places.items() if place not in visited]
            visited.update(places)
            files += (os.path.join(folder, n) for n in sorted(names) if n.lower().endswith(".onnx"))
        found |= dict.fromkeys(str(Path(file)) for file in files)
        if not files:
            found.setdefault(path, "the folder holds no .onnx file")
    return found


def _check(path: str, options: Options, written: Sequence[str | os.PathLike[str]]) -> Report:
    try:
        outputs = _driver.Outputs(later=written)
        with _driver.attempted(path, options, check_only=True, outputs=outputs) as result:
            return result.report
    except OnnxfixError as error:
        return _bad(path, str(error))


def _bad(path: str, why: str) -> Report:
    return Report("faulty", (Finding(BAD_INPUT, None, "refused", why),), model=path)


def _is_bad(report: Report) -> bool:
    return any(finding.code == BAD_INPUT for finding in report.findings)


def _lines(report: Report, verbose: bool) -> Iterator[Line]:
    name = [(f"{plain(report.model or '')}: ", "")]
    if _is_bad(report):
        yield [*name, (f"error: {plain(report.findings[0].message)}", "bold red")]
    elif report.outcome == "faulty" or verbose:
        first, *rest = lines(report, verbose)
        yield from ([*name, *first], *rest)
    else:
        notes = tuple(f for f in report.findings if f.code != STILL_STATIC)
        yield [*name, (headline(replace(report, findings=notes)), "green")]
