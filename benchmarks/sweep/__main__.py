"""Repair a static export of each family, and compare it with the module at other sizes."""

import argparse
import json
import multiprocessing
import shutil
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from pathlib import Path

from benchmarks._arguments import add_filter_option, matches
from benchmarks._cache import add_cache_option, staged
from benchmarks.sweep import judge, summary
from benchmarks.sweep.build import build
from benchmarks.sweep.families import FAMILIES, is_set_aside
from benchmarks.sweep.judge import INDEX, MODES, Result


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    add_filter_option(parser, "families")
    parser.add_argument("--mode", action="append", choices=MODES, help="(default: all of them)")
    parser.add_argument("--part", choices=("developed", "aside"), help="(default: both)")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--build", action="store_true", help="only export the models")
    parser.add_argument("--again", action="store_true", help="ignore the results of earlier runs")
    parser.add_argument("--rebuild", action="store_true", help="ignore the earlier exports too")
    add_cache_option(parser)
    return parser


def _run(name: str, args: argparse.Namespace) -> list[Result]:
    folder: Path = args.cache / "sweep" / name
    if args.rebuild:
        shutil.rmtree(folder, ignore_errors=True)
    if not (folder / INDEX).exists():
        try:
            build(name, folder)
        except Exception as error:  # any library or exporter may fail, each in its own way
            print(f"{name}: no export: {' '.join(repr(error).split())[:300]}", file=sys.stderr)
            return []
    results = []
    for mode in () if args.build else args.mode or MODES:
        path = folder / f"result-{mode}.json"
        if args.again or not path.exists():
            try:
                result = judge.trial(name, mode, folder)
            except Exception:
                result = Result(name, mode, "crash", traceback.format_exc(limit=-2))
            with staged(path) as partial:
                partial.write_text(json.dumps(asdict(result)), "utf-8")
        results.append(Result(**json.loads(path.read_bytes())))
        print(summary.line(results[-1]), file=sys.stderr)
    return results


def main() -> None:
    parser = _parser()
    args = parser.parse_args()
    names = [name for name in FAMILIES if matches(name, args.words)]
    names = [n for n in names if not args.part or is_set_aside(n) == (args.part == "aside")]
    if not names:
        parser.error("no family matches")
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("fork")) as pool:
        results = [r for found in pool.map(_run, names, [args] * len(names)) for r in found]
    print(summary.table(results))


if __name__ == "__main__":
    main()
