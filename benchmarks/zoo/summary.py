"""Results by kind of case and tool, as a Markdown table and as a plot."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.zoo.catalog import KINDS
from benchmarks.zoo.results import VERDICTS, Result
from benchmarks.zoo.tools import TOOLS

DATA_DEPENDENT = "data-dependent"
COLOURS = ("#009e73", "#bbbbbb", "#e69f00", "#8b1a1a")


@dataclass(frozen=True)
class Row:
    group: str
    tool: str
    counts: list[int]
    seconds: float


def _group(result: Result) -> str:
    return DATA_DEPENDENT if result.data_dependent else result.kind


def _rows(results: Sequence[Result]) -> list[Row]:
    rows = []
    for group in (*KINDS, DATA_DEPENDENT):
        for tool in TOOLS:
            chosen = [r for r in results if r.tool == tool and _group(r) == group]
            if chosen:
                counts = Counter(result.verdict for result in chosen)
                seconds = sum(result.seconds for result in chosen)
                rows.append(Row(group, tool, [counts[verdict] for verdict in VERDICTS], seconds))
    return rows


def table(results: Sequence[Result]) -> str:
    lines = [
        ["Kind", "Tool", "Cases", *map(str.capitalize, VERDICTS), "Total seconds"],
        ["---"] * 2 + ["---:"] * (len(VERDICTS) + 2),
    ]
    for row in _rows(results):
        numbers = [sum(row.counts), *row.counts, round(row.seconds)]
        lines.append([row.group, row.tool, *map(str, numbers)])
    notes = [
        f"{name} frees only the {' and '.join(tool.kinds)}, and is not run on the other cases."
        for name, tool in TOOLS.items()
        if tool.kinds != KINDS and any(result.tool == name for result in results)
    ]
    if tried := [result for result in results if result.openvino]:
        wrong = [f"{r.case} is {r.openvino}" for r in tried if not r.openvino.startswith("right")]
        notes += [f"In OpenVINO {len(tried) - len(wrong)} of {len(tried)} are right too.", *wrong]
    if any(result.data_dependent for result in results):
        notes.append("In a data-dependent case the output's length depends on the input's values.")
    return "\n".join([*(f"| {' | '.join(line)} |" for line in lines), "", *notes]).strip()


def plot(results: Sequence[Result], path: Path) -> None:
    from matplotlib.figure import Figure  # Slow to import, and needed only here.

    rows = _rows(results)
    groups = list(dict.fromkeys(row.group for row in rows))
    places = [index + 0.6 * groups.index(row.group) for index, row in enumerate(rows)]
    figure = Figure(figsize=(8, 1.4 + 0.32 * places[-1]), layout="constrained")
    axes = figure.subplots()
    for index, (verdict, colour) in enumerate(zip(VERDICTS, COLOURS, strict=True)):
        widths = [row.counts[index] for row in rows]
        starts = [sum(row.counts[:index]) for row in rows]
        bars = axes.barh(places, widths, left=starts, color=colour, label=verdict)
        ink = "white" if verdict in ("right", "silently wrong") else "black"
        axes.bar_label(bars, [width or "" for width in widths], label_type="center", color=ink)
    axes.set_yticks(places, [f"{row.group}: {row.tool}" for row in rows])
    axes.invert_yaxis()
    axes.set_xlabel("cases")
    axes.locator_params(axis="x", integer=True)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(VERDICTS), frameon=False)
    figure.savefig(path, dpi=130)
