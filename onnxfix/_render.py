"""A report as lines of text, each piece with the name of a terminal style."""

from __future__ import annotations

import math
import os
import re
import shlex
from collections.abc import Iterator, Sequence

from onnxfix._results import Axis, Finding, Limits, PassRun, Results, listed

Line = list[tuple[str, str]]
STYLES = {
    "refused": "bold red",
    "found": "bold red",
    "fixed": "green",
    "suspect": "bold yellow",
    "assumed": "yellow",
    "note": "dim",
    "verified": "bold green",
    "inferred": "bold yellow",
    "unchecked": "bold red",
}
STATUSES = ("refused", "found", "suspect", "fixed", "assumed", "note")  # the gravest first
LONGEST = 300
STILL_STATIC, NOT_FINITE = "fixed-batch", "not-finite"
NOT_CHECKED = ("cannot-run", "out-of-time")


def plain(text: str) -> str:
    """Text from a file, with nothing in it that a terminal would act on."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def lines(report: Results, verbose: bool = False) -> Iterator[Line]:
    for line in _lines(report, verbose):
        yield [(plain(text), style) for text, style in line]


def _lines(report: Results, verbose: bool) -> Iterator[Line]:
    yield [(headline(report), "bold")]
    for status in STATUSES:
        groups: dict[object, list[Finding]] = {}
        for finding in (f for f in report.findings if f.status == status):
            # Questions that were answered otherwise get a line of their own, with its flag.
            kind = finding.code, finding.after if finding.choices else None
            groups.setdefault(finding if verbose else kind, []).append(finding)
        for group in groups.values():
            yield from _finding(group, verbose)
    if verbose:
        yield from ([(f"  {'attempt':9} ", "dim"), (text, "")] for text in report.attempts)
        yield from map(_pass, report.passes)
    if report.axes and report.outcome == "faulty":
        yield [("After a repair:", "bold")]
    for axis in report.axes:
        yield axis_line(axis)
    if report.outcome == "repaired" or (verbose and report.outputs):
        for title, values in (("inputs", report.inputs), ("outputs", report.outputs)):
            shown = [
                name + ("" if dims is None else listed("?" if d is None else d for d in dims))
                for name, dims in values.items()
            ]
            yield [(f"  {title:9} ", "dim"), (_short(", ".join(shown), verbose), "")]
    if report.trtexec:
        yield [(f"  {'trtexec':9} ", "dim"), (shell_words(report.trtexec), "")]
    if report.keywords:
        keywords = ", ".join(f"{name}={value!r}" for name, value in report.keywords.items())
        yield [("  In Python, this succeeds with ", "dim"), (keywords, "")]
    if report.suggestion:
        yield [("  This succeeds: ", "bold"), (shell_words(report.suggestion), "")]


def shell_words(words: Sequence[str]) -> str:
    """Return the words quoted for this system's shell, so that none of them runs as a command."""
    return " ".join(map(_for_cmd, words)) if os.name == "nt" else shlex.join(words)


def _for_cmd(word: str) -> str:
    """cmd.exe keeps single quotes, and acts on `&` or `|` wherever no double quotes surround it."""
    if re.fullmatch(r"[\w.:=+/,@-]+", word):
        return word
    before_quotes = re.sub(r'(\\+)(?="|\Z)', r"\1\1", word)
    return '"' + before_quotes.replace('"', '""') + '"'


def headline(report: Results) -> str:
    count = len(report.faults)
    if report.outcome == "faulty" and count and all(f.code in NOT_CHECKED for f in report.faults):
        return "The model could not be checked."
    if report.outcome == "refused":
        return "Refused: no model was written."
    faults = f"{count} fault{'s' * (count != 1)}"
    doubts = sum(finding.status == "suspect" for finding in report.findings)
    static = any(finding.code == STILL_STATIC for finding in report.findings)
    words = ["The model is still static."] if static else []
    if any(finding.code == NOT_FINITE for finding in report.findings):
        words.append("The model gives NaN or infinity.")
    if count:
        words.append(f"{'Repaired' if report.outcome == 'repaired' else 'Found'} {faults}.")
    elif report.outcome == "repaired":
        words.append(
            "Changed the shapes." if doubts else "Changed the shapes; no node was at fault."
        )
    elif not (words or doubts):
        words.append("No faults found.")
    if doubts:
        words.append(f"{doubts} {'node is' if doubts == 1 else 'nodes are'} suspect.")
    return " ".join(words)


def _short(text: str, verbose: bool) -> str:
    return text if verbose or len(text) <= LONGEST else text[:LONGEST] + "..."


def _finding(group: list[Finding], verbose: bool) -> Iterator[Line]:
    first = group[0]
    text = first.message
    if first.after is not None:
        before = "" if first.before is None else f"{first.before} -> "
        text += f"; taken as {first.after}" if first.choices else f": {before}{first.after}"
    where = "" if first.node is None else f" at {first.node}"
    more = f" (and {len(group) - 1} more; -v lists them)" if len(group) > 1 else ""
    yield [
        (f"  {first.status:9} ", STYLES[first.status]),
        (f"{first.code}{_short(where, verbose)}: {_short(text, verbose)}", ""),
        (more, "dim"),
    ]
    advice = first.advice
    if first.id and advice and len({(f.choices, f.after) for f in group}) == 1 < len(group):
        advice += f" (the ID {first.code} answers all of them)"
    if advice:
        yield [(f"  {'':9} {advice}", "cyan")]


def _pass(run: PassRun) -> Line:
    against = f"checked against {run.checked_against}" if run.checked_against else "not compared"
    return [
        (f"  {'pass':9} ", "dim"),
        (f"{run.name}: {against}{', and rolled back' * (not run.kept)}", ""),
    ]


def axis_line(axis: Axis) -> Line:
    name = axis.name + (" (the batch)" if axis.batch and axis.name != "batch" else "")
    sizes = str(axis.limits)
    if axis.verified_up_to is not None and axis.verified_up_to < (axis.limits.max or math.inf):
        sizes = f"up to {axis.verified_up_to}" + ("" if axis.limits == Limits() else f" ({sizes})")
    return [
        (f"  {axis.evidence:9} ", STYLES[axis.evidence]),
        ("; ".join([f"{name}: {sizes}", *_evidence(axis)]), ""),
    ]


def _evidence(axis: Axis) -> Iterator[str]:
    def sizes(some: tuple[int, ...]) -> str:
        return ", ".join(map(str, some))

    against = " and ".join(axis.checked_against)
    if axis.evidence == "unchecked":
        yield "nothing was run"
    elif axis.compared:
        yield f"compared at {sizes(axis.compared)} with {against}"
    elif axis.evidence == "verified":  # in a report of release 0.1
        yield f"compared with {against}"
    else:
        yield f"runs at {sizes(axis.tried)} with the predicted shapes"
    if axis.evidence == "inferred":
        yield axis.reason or "no independent output covers it"
    if axis.untried:
        yield f"not tried at {sizes(axis.untried)}, for the budget"
