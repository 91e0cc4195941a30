"""The command line. Heavy imports wait until the arguments are known to be good."""

from __future__ import annotations

import argparse
import atexit
import contextlib
import gc
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from onnxfix import __version__, _console, _flags, _options
from onnxfix._errors import InputError, OnnxfixError, OptionError
from onnxfix._options import DECLARED
from onnxfix._progress import spinner
from onnxfix._render import lines
from onnxfix._verify import child

USAGE = """\
onnxfix IN OUT [options]
       onnxfix --check PATH... [options]
       onnxfix A --compare B [options]"""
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
  onnxfix in.onnx out.onnx --inputs failed.npy
  onnxfix --check models/
  onnxfix before.onnx --compare after.onnx

exit status: 0 written, no faults or the same; 1 refused, faults or different; 2 bad input"""
NUMBERS = {"N": int, "X": float, "S": float, "GIB": float}  # by their metavar


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see onnxfix --help)")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="onnxfix",
        usage=USAGE,
        description=DESCRIPTION,
        epilog=EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument(
        "paths",
        metavar="PATH",
        nargs="+",
        help="IN, which is never changed unless it is also OUT; OUT, for the repaired model; "
        "or the files and folders to check",
    )
    parser.add_argument("--version", action="version", version=f"onnxfix {__version__}")

    groups = {
        n: parser.add_argument_group(n)
        for n in dict.fromkeys(d.group for d in DECLARED.values())
        if n
    }
    add: Callable[..., Any] = groups[_options.WHAT].add_argument
    add("--check", action="store_true", help="report every fault and write no model")
    add("--compare", metavar="B", help="report whether two models agree, and write no model")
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
        options = _read_options(arguments)
        # ONNX Runtime's process starts while this one imports onnx.
        with _interruptible(), _rare_collections(), child.kept_warm():
            return _run(arguments, options)
    except OptionError as error:
        name, problem = error.args
        _console.complain(f"error: {_flags.flag_of(name)} {problem}")
        return 2
    except OnnxfixError as error:
        _console.complain(f"error: {error}")
        return 2
    except KeyboardInterrupt:
        _console.complain("interrupted")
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


def _read_options(arguments: argparse.Namespace) -> _options.Options:
    is_alone = arguments.compare is not None and not arguments.check and len(arguments.paths) == 1
    if arguments.compare is not None and not (is_alone and arguments.compare):
        raise InputError("write onnxfix A.onnx --compare B.onnx, with no OUT and no --check")
    if not (is_alone or arguments.check or len(arguments.paths) == 2):
        raise InputError("give IN and OUT, to repair a model, or --check (see onnxfix --help)")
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
    atexit.register(gc.freeze)  # nor need the interpreter scan them all as it ends
    previous = gc.get_threshold()
    gc.set_threshold(100_000, 10, 10)
    try:
        yield
    finally:
        gc.set_threshold(*previous)


def _run(arguments: argparse.Namespace, options: _options.Options) -> int:
    from onnxfix import _driver, _gate

    paths, is_piped = arguments.paths, arguments.report == "-"
    if arguments.check and (len(paths) > 1 or os.path.isdir(paths[0])):
        display = _gate.Display(arguments.quiet, arguments.verbose, arguments.report)
        return _gate.check_all(paths, options, display)
    destination = None if arguments.check or arguments.compare else paths[1]
    outputs = _driver.Outputs(destination, None if is_piped else arguments.report)
    with spinner(not arguments.quiet) as progress:
        if arguments.compare:
            report = _driver.compared([paths[0], arguments.compare], options, progress, outputs)
        else:
            with _driver.attempted(
                paths[0], options, check_only=arguments.check, progress=progress, outputs=outputs
            ) as result:
                report = result.report
    failed = report.outcome in ("refused", "faulty")
    if is_piped:
        _console.print_json(report.to_json())
    if failed or not arguments.quiet:
        stream = sys.stderr if is_piped or report.outcome == "refused" else sys.stdout
        _console.show(lines(report, arguments.verbose), stream)
    return int(failed)
