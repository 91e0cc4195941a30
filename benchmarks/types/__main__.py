"""Give each of ONNX's operator tests every legal type that the runtime lacks, and repair it."""

import argparse
import multiprocessing
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from benchmarks._arguments import add_filter_option, matches
from benchmarks._forked import fork_runtimes
from benchmarks.operators.cases import collect
from benchmarks.types.trial import NO_REFERENCE, VERDICTS, trials

BAR = 0.95


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.types", description=__doc__)
    add_filter_option(parser, "tests")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth test")
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    cases = [case for case in collect() if matches(case.name, args.words)][:: args.every]
    if not cases:
        parser.error("no test matches")
    counts: Counter[str] = Counter()
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(args.jobs, context, fork_runtimes) as pool:
        for case, results in zip(cases, pool.map(trials, cases), strict=True):
            for dtype, verdict, reason in results:
                counts[verdict] += 1
                if verdict not in ("right", NO_REFERENCE):
                    print(case.name, dtype, verdict, reason, file=sys.stderr)
    columns = (NO_REFERENCE, *VERDICTS)
    print(f"| {' | '.join(columns)} |\n|{'---:|' * len(columns)}")
    print(f"| {' | '.join(str(counts[column]) for column in columns)} |")
    failed = any(counts[verdict] for verdict in ("broken", "crash", "wrong"))
    return int(failed or counts["right"] < BAR * sum(counts[verdict] for verdict in VERDICTS))


if __name__ == "__main__":
    sys.exit(main())
