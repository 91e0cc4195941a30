"""Compare onnxfix with its peers on published models."""

import argparse
import json
import shlex
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from benchmarks._arguments import add_filter_option, matches
from benchmarks._cache import add_cache_option
from benchmarks._process import shape_options
from benchmarks.zoo import results, summary
from benchmarks.zoo.build import build
from benchmarks.zoo.catalog import CASES, Case
from benchmarks.zoo.scoring import score
from benchmarks.zoo.tools import TOOLS


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.zoo", description=__doc__)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    add_filter_option(parser, "cases")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every result")
    parser.add_argument("--plot", type=Path, metavar="FILE.png", help="draw the table")
    parser.add_argument("-v", "--verbose", action="store_true", help="show what a tool printed")
    add_cache_option(parser)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--summary", action="store_true", help="use the results of earlier runs")
    mode.add_argument("--build", action="store_true", help="only fetch and export the models")
    mode.add_argument("--list", action="store_true", help="print each case's file and shapes")
    return parser


def _score_all(cases: Sequence[Case], tools: Sequence[str], cache: Path, verbose: bool) -> None:
    for case in cases:
        for tool in tools:
            if case.kind not in TOOLS[tool].kinds:
                continue
            result, printed = score(tool, case, cache)
            result.save(cache)
            evidence = [f"{axis}={level}" for axis, level in result.evidence.items()]
            note = " ".join([*evidence, *result.detail.split()])
            line = f"{case.name:38} {tool:10} {result.verdict:14} {result.seconds:5.1f} s  "
            print(f"{printed}\n{line}{note}\n" if verbose else line + note[:100], file=sys.stderr)


def main() -> None:
    parser = _parser()
    args = parser.parse_args()
    cases = [case for case in CASES if matches(case.name, args.words)]
    if not cases:
        parser.error("no case matches; --list names them")
    if args.list:
        for case in cases:
            words = [str(case.static.path(args.cache)), *shape_options(case.shapes)]
            print(case.name, shlex.join(words))
        return
    if not args.summary:
        build(cases, args.cache)
        if args.build:
            return
        _score_all(cases, args.tools, args.cache, args.verbose)
    found = results.load(args.cache, args.tools, cases)
    if not found:
        parser.error("there are no results for these tools and cases")
    print(summary.table(found))
    if args.json:
        args.json.write_text(json.dumps(list(map(asdict, found)), indent=1) + "\n", "utf-8")
    if args.plot:
        summary.plot(found, args.plot)


if __name__ == "__main__":
    main()
