"""Give each of ONNX's operator tests a leading axis of 1, and then a batch."""

import argparse
import multiprocessing
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from benchmarks._arguments import add_filter_option, matches
from benchmarks._forked import fork_runtimes
from benchmarks.operators.cases import collect
from benchmarks.operators.trial import LEFT_OUT, MODES, VERDICTS, trial

BAR = 0.99  # right without a Loop, where the first input is the data


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.operators", description=__doc__)
    add_filter_option(parser, "tests")
    parser.add_argument("--mode", action="append", choices=MODES, help="(default: both)")
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    cases = [case for case in collect() if matches(case.name, args.words)]
    if not cases:
        parser.error("no test matches")
    counts: dict[str, Counter[str]] = {}
    with ProcessPoolExecutor(
        args.jobs, multiprocessing.get_context("spawn"), fork_runtimes
    ) as pool:
        for mode in args.mode or MODES:
            # With one float input, the second mode would repeat the first.
            own = [case for case in cases if mode == "first" or len(case.data(True)) > 1]
            counts[mode] = Counter()
            for result in pool.map(trial, own, [mode] * len(own)):
                counts[mode][result.verdict] += 1
                if result.verdict not in ("right", *LEFT_OUT):
                    print(result.name, mode, result.verdict, result.reason, file=sys.stderr)
    columns = (*LEFT_OUT, *VERDICTS)
    print(f"| data | {' | '.join(columns)} |\n|---|{'---:|' * len(columns)}")
    for mode, count in counts.items():
        print(f"| {mode} | {' | '.join(str(count[column]) for column in columns)} |")
    first = counts.get("first", Counter())
    failed = any(count[v] for count in counts.values() for v in ("broken", "crash", "wrong"))
    return int(failed or first["right"] < BAR * sum(first[verdict] for verdict in VERDICTS))


if __name__ == "__main__":
    sys.exit(main())
