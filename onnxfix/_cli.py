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
from onnxfix._budget import Budget
from onnxfix._errors import InputError, OnnxfixError, OptionError
from onnxfix._progress import spinner
from onnxfix._render import lines, plain
from onnxfix._report import RepairError, Report

DESCRIPTION = """\
Repair an ONNX model whose exporter baked the example's sizes into the graph.

With no --shape, every axis that the inputs declare dynamic is made to work,
and a static model gets a free batch."""
EPILOG = """\
examples:
  onnxfix in.onnx out.onnx
  onnxfix in.onnx out.onnx --shape pixels:batch,3,height,width
  onnxfix small.onnx out.onnx --also medium.onnx --also large.onnx
  onnxfix in.onnx --check

exit status: 0 written (--check: no faults), 1 refused (--check: faults), 2 bad input"""
LISTS = {
    "ranges": ("--range", _flags.parse_range),
    "traced": ("--traced", _flags.parse_traced),
    "assume": ("--assume", _flags.parse_assume),
}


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

    add: Callable[..., Any] = parser.add_argument_group("what to repair").add_argument
    add("--check", action="store_true", help="report every fault and write no model")
    add(
        "--shape",
        dest="shapes",
        action="append",
        metavar="NAME:D0,D1,...",
        help="the shape an input should accept; each dim a number, a name, -1, 16*h or past+1",
    )
    add(
        "--axis",
        action="append",
        metavar="PATTERN:INDEX=DIM",
        help="set one axis of every input that matches, such as 'past_key_values.*:2=past'",
    )
    add(
        "--also",
        action="append",
        metavar="FILE.onnx",
        help="another export of the model, at other sizes; it answers questions, and checks",
    )
    add(
        "--range",
        dest="ranges",
        action="append",
        metavar="NAME=LO..HI",
        help="the sizes that an axis takes; both ends are tried, and HI may be left out",
    )
    add(
        "--traced",
        action="append",
        metavar="NAME=N",
        help="the size at export, if the file does not show it",
    )
    add("--batch", metavar="NAME", help="the axis that is the batch, or none")
    add(
        "--assume",
        action="append",
        metavar="ID=CHOICE",
        help="settle a question that the report lists",
    )
    add("--keep-static", action="store_true", help="do not free the batch of a static model")
    add(
        "--loop-batch",
        action="store_true",
        help="run what cannot be batched, such as NMS, once for each row",
    )

    add = parser.add_argument_group("deployment").add_argument
    add("--batch-first", action="store_true", help="put the batch alone on every axis 0")
    add("--portable", action="store_true", help="remove decidable Ifs, sequences and ZipMap")
    add("--triton-config", metavar="FILE.pbtxt", help="write Triton's model configuration")
    add("--ir-version", type=int, metavar="N", help="lower the IR version, for an older runtime")

    add = parser.add_argument_group("checks").add_argument
    add("--inputs", action="append", metavar="FILE.npz", help="an example of real inputs")
    add("--expect", action="append", metavar="FILE.npz", help="the true outputs for each --inputs")
    add("--require", choices=["verified"], help="refuse if an axis would be only inferred")
    add("--custom-ops", action="append", metavar="LIB", help="load a library of custom operators")
    add("--no-verify", dest="verify", action="store_false", help="run nothing")
    add("--rtol", type=float, metavar="X", help="relative tolerance (0.001; up to 0.03 in float16)")
    add("--atol", type=float, metavar="X", help="absolute tolerance (rtol times a column's spread)")

    add = parser.add_argument_group("limits").add_argument
    add("--max-nodes", type=int, metavar="N", help=f"nodes in the model ({Budget.max_nodes})")
    add(
        "--max-depth",
        type=int,
        metavar="N",
        help=f"nested bodies and functions ({Budget.max_depth})",
    )
    add("--max-seconds", type=float, metavar="S", help=f"time in all ({Budget.max_seconds:g})")
    add(
        "--check-seconds",
        type=float,
        metavar="S",
        help=f"time for one run ({Budget.check_seconds:g})",
    )
    add(
        "--check-memory",
        type=float,
        metavar="GIB",
        help=f"memory for one run ({Budget.check_memory:g})",
    )

    add = parser.add_argument_group("output").add_argument
    add("--report", metavar="FILE.json", help="also write the report as JSON; - is standard output")
    add("--html", metavar="FILE.html", help="also write the report as a page, with pictures")
    add("-q", "--quiet", action="store_true", help="print only refusals and errors")
    add("-v", "--verbose", action="store_true", help="list every finding and pass")
    return parser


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
    keywords = {n: v for n, v in vars(arguments).items() if n in _options.Keywords.__annotations__}
    for name, (flag, parse) in LISTS.items():
        keywords[name] = _flags.collect(flag, map(parse, keywords[name] or ()))
    shapes = (pair for text in arguments.shapes or () for pair in _flags.parse_shapes(text))
    keywords["shapes"] = _flags.collect("--shape", shapes)
    keywords["axis"] = _flags.parse_axes(arguments.axis or ())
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
