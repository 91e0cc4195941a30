"""The command line. Heavy imports wait until the arguments are known to be good."""

from __future__ import annotations

import argparse
import contextlib
import gc
import io
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TextIO

from onnxfix import __version__, _flags, _options
from onnxfix._errors import InputError, OnnxfixError, OptionError
from onnxfix._options import DECLARED
from onnxfix._progress import spinner
from onnxfix._render import lines, plain
from onnxfix._report import RepairError, Report

DESCRIPTION = """\
Repair an exported ONNX model that does not load, that gives NaN, or that has
the sizes of the exporter's example baked into its graph.

With no --shape, every axis that the inputs declare dynamic is made to work,
and a static model gets a free batch."""
EPILOG = """\
examples:
  onnxfix in.onnx out.onnx
  onnxfix in.onnx out.onnx --shape pixels:batch,3,height,width
  onnxfix small.onnx out.onnx --also medium.onnx --also large.onnx
  onnxfix in.onnx --check

exit status: 0 written (--check: no faults), 1 refused (--check: faults), 2 bad input"""
NUMBERS = {"N": int, "X": float, "S": float, "GIB": float}  # by their metavar


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see onnxfix --help)")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="onnxfix",
        usage="onnxfix IN OUT [options]\n       onnxfix IN --check [options]",
        description=DESCRIPTION,
        epilog=EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument(
        "source", metavar="IN", help="the model; it is never changed, unless it is also OUT"
    )
    parser.add_argument(
        "destination", metavar="OUT", nargs="?", help="where to write the repaired model"
    )
    parser.add_argument("--version", action="version", version=f"onnxfix {__version__}")

    groups = {
        n: parser.add_argument_group(n)
        for n in dict.fromkeys(d.group for d in DECLARED.values())
        if n
    }
    add: Callable[..., Any] = groups[_options.WHAT].add_argument
    add("--check", action="store_true", help="report every fault and write no model")
    for name, declared in DECLARED.items():
        if declared.group is not None:
            groups[declared.group].add_argument(_flags.flag_of(name), dest=name, **_settings(name))
    add = groups[_options.OUTPUT].add_argument
    add("--report", metavar="FILE.json", help="also write the report as JSON; - is standard output")
    add("-q", "--quiet", action="store_true", help="print only refusals and errors")
    add("-v", "--verbose", action="store_true", help="list every finding and pass")
    return parser


def _settings(name: str) -> dict[str, Any]:
    """Return what argparse needs to know of an option."""
    declared, default = DECLARED[name], getattr(_options.Options(), name)
    if default is True:
        return {"action": "store_false", "help": "run nothing"}
    if default is False:
        return {"action": "store_true", "help": declared.help}
    return {
        "action": "append" if isinstance(default, dict | tuple) else "store",
        "type": NUMBERS.get(declared.metavar or "", str),
        "metavar": declared.metavar,
        "help": declared.help + (f" ({default})" if isinstance(default, int | float) else ""),
    }


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = _parser().parse_intermixed_args(_joined(sys.argv[1:] if argv is None else argv))
        with _interruptible(), _rare_collections():
            return _run(arguments, _read_options(arguments))
    except OptionError as error:
        name, problem = error.args
        _complain(f"error: --{name.replace('_', '-')} {problem}")
        return 2
    except OnnxfixError as error:
        _complain(f"error: {error}")
        return 2
    except KeyboardInterrupt:
        _complain("interrupted")
        return 130


def _joined(words: Sequence[str]) -> list[str]:
    """argparse would take the value in `--shape -1,3` for a flag."""
    joined: list[str] = []
    for word in words:
        if joined[-1:] == ["--shape"] and word.startswith("-1"):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def _complain(message: str) -> None:
    with _optional(sys.stderr):
        print(f"onnxfix: {plain(message)}", file=sys.stderr or io.StringIO(), flush=True)


@contextlib.contextmanager
def _optional(stream: TextIO, missed: str = "") -> Iterator[None]:
    """Text that cannot be written changes no exit status, which says what became of the model."""
    try:
        yield
    except OSError as error:  # Python would flush again on exit, and complain
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if missed and not isinstance(error, BrokenPipeError):
            _complain(f"{missed} could not be written: {error.strerror}")


def _read_options(arguments: argparse.Namespace) -> _options.Options:
    if arguments.check == (arguments.destination is not None):
        raise InputError("give either OUT, to repair the model, or --check (see onnxfix --help)")
    keywords = {name: value for name, value in vars(arguments).items() if name in DECLARED}
    for name, parse in _flags.PARSERS.items():
        keywords[name] = parse(keywords[name] or ())
    return _options.Options.of(keywords)


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """Treat SIGTERM and SIGHUP like Ctrl-C, so that scratch files and the child are cleared away.

    A signal that is ignored, as under nohup, stays so.
    """
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [s for s in signal.Signals if s.name in ("SIGTERM", "SIGHUP") and is_main]
    with contextlib.ExitStack() as stack:
        for number in (n for n in numbers if signal.getsignal(n) is not signal.SIG_IGN):
            stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        yield


@contextlib.contextmanager
def _rare_collections() -> Iterator[None]:
    """A graph is many long-lived objects, which the collector would scan again and again."""
    previous = gc.get_threshold()
    gc.set_threshold(100_000, 10, 10)
    try:
        yield
    finally:
        gc.set_threshold(*previous)


def _run(arguments: argparse.Namespace, options: _options.Options) -> int:
    path = None if arguments.report == "-" else arguments.report
    with spinner(not arguments.quiet) as progress:
        from onnxfix import _api

        try:
            if arguments.check:
                report = _api.check(arguments.source, options, progress, path)
            else:
                source, destination = arguments.source, arguments.destination
                report = _api.write_repair(source, destination, options, progress, path)
        except RepairError as refusal:
            report = refusal.report
    failed = report.outcome in ("refused", "faulty")
    if arguments.report == "-":
        with _optional(sys.stdout, "the report"):
            print(report.to_json(), flush=True)
    stream = sys.stderr if arguments.report == "-" or report.outcome == "refused" else sys.stdout
    if stream and (failed or not arguments.quiet):
        with _optional(stream):
            _show(report, arguments.verbose, stream)
    return int(failed)


def _raise_broken_pipe() -> None:
    """rich would exit with status 1, which says that nothing was written."""
    raise BrokenPipeError


def _show(report: Report, verbose: bool, stream: TextIO) -> None:
    from rich.console import Console
    from rich.text import Text

    console = Console(file=stream, soft_wrap=True)
    console.on_broken_pipe = _raise_broken_pipe  # type: ignore[method-assign]
    for line in lines(report, verbose):
        safe = (
            (text.encode(console.encoding, "backslashreplace").decode(console.encoding), s)
            for text, s in line
        )
        console.print(Text.assemble(*safe))
