"""The sweep's results as a table."""

import itertools
from collections import Counter
from collections.abc import Sequence

from benchmarks.sweep.families import GROUP_OF, GROUPS, is_set_aside
from benchmarks.sweep.judge import MODES, NO_CASE, VERDICTS, Result

TITLES = {"batch": "the batch", "one": "every axis, one file", "also": "every axis, `--also`"}


def table(results: Sequence[Result]) -> str:
    heads = ["Freed", "Families", "Count", *(v.capitalize() for v in VERDICTS), "Wrong, verified"]
    lines = [heads, ["---", "---", *["---:"] * (len(heads) - 2)]]
    for group, mode in itertools.product(GROUPS, MODES):
        own = [r for r in results if (GROUP_OF[r.family], r.mode) == (group, mode)]
        for title, aside in (("developed on", False), ("set aside", True)):
            rows = [r for r in own if r.verdict != NO_CASE and is_set_aside(r.family) == aside]
            counts = Counter(row.verdict for row in rows)
            vouched = sum(row.verdict == "wrong" and row.verified for row in rows)
            numbers = [len(rows), *(counts[verdict] for verdict in VERDICTS), vouched]
            lines += [[TITLES[mode], f"{group}, {title}", *map(str, numbers)]] if rows else []
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def line(result: Result) -> str:
    notes = " ".join([result.reason, *result.assumed]).strip()
    return f"{result.family:46} {result.mode:6} {result.verdict:8} {notes}"
