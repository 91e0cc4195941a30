"""Run `--check` and a plain repair on published files. Neither may find fault with a healthy one.

A file that fails the check is listed with its faults, to be judged by the reader. Freeing the batch
of a static file changes nodes on purpose.
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

import onnx

import onnxfix
from benchmarks._arguments import add_filter_option, matches
from benchmarks._cache import add_cache_option
from benchmarks.published import files


def _nodes(path: Path) -> Counter[tuple[str, ...]]:
    graph = onnx.load(path, load_external_data=False).graph
    return Counter((node.op_type, *node.input, *node.output) for node in graph.node)


def _repaired(path: Path) -> tuple[str, onnxfix.Report]:
    with tempfile.TemporaryDirectory() as folder:
        try:
            report = onnxfix.repair_file(path, out := Path(folder, "out.onnx"))
        except onnxfix.RepairError as error:
            return "refused", error.report
        changed = (_nodes(out) - _nodes(path)).total()
    return f"{changed} nodes changed" if changed else "no node changed", report


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.published", description=__doc__)
    add_filter_option(parser, "files")
    add_cache_option(parser)
    args = parser.parse_args()
    print("| source | file | `--check` | repair |\n|---|---|---|---|")
    for source, name in files.listed():
        if not matches(f"{source}/{name}", args.words):
            continue
        path = files.fetch(source, name, args.cache)
        checked, (repair, report) = onnxfix.diagnose(path), _repaired(path)
        codes = {f.code for f in checked.findings if f.status not in ("note", "assumed")}
        is_static = any(finding.code == "fixed-batch" for finding in checked.findings)
        repair += ", batch freed" * (is_static and any(axis.batch for axis in report.axes))
        print(f"| {source} | {name} | {', '.join(sorted(codes)) or 'passes'} | {repair} |")
        print(checked, *[report] * (str(report) != str(checked)), sep="\n", file=sys.stderr)
        sys.stdout.flush()


if __name__ == "__main__":
    main()
