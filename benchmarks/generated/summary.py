"""The tables that end a long run."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from .program import ASKS
from .trial import MODES, VERDICTS, Outcome


@dataclass(frozen=True)
class Case:
    seed: int
    mode: str
    ask: str
    outcome: Outcome
    independent: bool
    # Step kinds, and facts about the trace such as its optimiser.
    features: frozenset[str]


def summarise(cases: Sequence[Case]) -> str:
    sections = [_verdicts(cases), _verified_axes(cases), _refusal_rate(cases), _refusals(cases)]
    sections += [_suspects([case for case in cases if case.mode == mode]) for mode in MODES]
    return "\n\n".join(section for section in sections if section)


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]]) if lines[1:] else ""


def _verdicts(cases: Sequence[Case]) -> str:
    counts = Counter((c.mode, c.ask, c.outcome.evidence, c.outcome.verdict) for c in cases)
    rows = []
    for kind in itertools.product(MODES, dict.fromkeys(ASKS), ("verified", "inferred", "-")):
        row = [counts[(*kind, verdict)] for verdict in VERDICTS]
        if any(row):
            rows.append([*kind, sum(row), *row])
    return _table(["mode", "given", "evidence", "programs", *VERDICTS], rows)


def _verified_axes(cases: Sequence[Case]) -> str:
    wrong = sum(case.outcome.verdict == "misverified" for case in cases)
    axes = sum(case.outcome.verified_axes for case in cases)
    missed = [case.outcome for case in cases if case.outcome.verdict == "wrong"]
    return (
        f"{axes} axes were verified; {wrong} results were wrong along verified axes alone. "
        f"Of {len(missed)} other wrong results, {sum(outcome.flagged for outcome in missed)} "
        "had a suspect or an assumption in their report."
    )


def _refusal_rate(cases: Sequence[Case]) -> str:
    verdicts = [c.outcome.verdict for c in cases if c.mode == "batch" and c.independent]
    if not verdicts:
        return ""
    refused = verdicts.count("refused")
    return (
        f"Batch refused in {refused} of {len(verdicts)} programs with independent rows "
        f"({refused / len(verdicts):.2%})."
    )


def _refusals(cases: Sequence[Case]) -> str:
    counts = Counter((code, case.mode) for case in cases for code in case.outcome.codes)
    codes = Counter(code for code, _ in counts.elements())
    rows = [[code, *(counts[code, mode] for mode in MODES)] for code, _ in codes.most_common()]
    return _table(["finding in a refusal", *MODES], rows)


def _suspects(cases: Sequence[Case], limit: int = 15) -> str:
    """The features most over-represented among wrong results, by their excess over chance."""
    wrong = [case for case in cases if case.outcome.verdict in ("wrong", "misverified")]
    if not wrong:
        return ""
    everywhere = Counter(feature for case in cases for feature in case.features)
    among_wrong = Counter(feature for case in wrong for feature in case.features)
    chance = {f: everywhere[f] * len(wrong) / len(cases) for f in sorted(among_wrong)}
    excess = {f: (among_wrong[f] - n) / n**0.5 for f, n in chance.items() if among_wrong[f] > n}
    rows = [
        [f, among_wrong[f], everywhere[f], f"{among_wrong[f] / chance[f]:.1f}x"]
        for f in sorted(excess, key=lambda f: -excess[f])[:limit]
    ]
    return _table([f"step or trait ({cases[0].mode})", "wrong", "programs", "over chance"], rows)
