"""A report as lines of text, each piece with the name of a terminal style."""

from __future__ import annotations

import itertools
import math
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from onnxfix._results import Axis, Dims, Finding, Limits, PassRun, Results, listed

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
AGREE, NOT_COMPARED = "models-agree", "not-comparable"
NOT_CHECKED = ("cannot-run", "out-of-time")
COMPARED = {
    "models-differ": "The models differ",
    NOT_COMPARED: "The models could not be compared",
    AGREE: "The models agree",
}
FEW = 4  # inputs or outputs, beyond which those that differ only in a number are summed up


def plain(text: str) -> str:
    """Text from a file, with nothing in it that a terminal would act on."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def lines(report: Results, verbose: bool = False, for_python: bool = False) -> Iterator[Line]:
    for line in itertools.chain(_lines(report, verbose), _next_step(report, for_python)):
        yield [(plain(text), style) for text, style in line]


def _lines(report: Results, verbose: bool) -> Iterator[Line]:
    yield [(headline(report), "bold")]
    for status in STATUSES:
        groups: dict[object, list[Finding]] = {}
        for finding in (f for f in report.findings if f.status == status):
            if not verbose and finding.code == "limit" and finding.after in report.joint_limits:
                continue  # it has a line below the axes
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
    for limit in report.joint_limits:
        yield [(f"  {'together':9} ", "dim"), (limit, "")]
    if report.outcome == "repaired" and (advice := _how_to_verify(report.axes)):
        yield [(f"  {'':9} {advice}", "cyan")]
    if report.outcome == "repaired" or (verbose and report.outputs):
        for title, values in (("inputs", report.inputs), ("outputs", report.outputs)):
            shown = ", ".join(_interface(values, verbose or len(values) <= FEW))
            yield [(f"  {title:9} ", "dim"), (shown if verbose else _short(shown, 2 * LONGEST), "")]
    if report.trtexec:
        yield [(f"  {'trtexec':9} ", "dim"), (shell_words(report.trtexec), "")]


def _interface(values: Mapping[str, Dims | None], is_whole: bool) -> Iterator[str]:
    """Yield `24 of past.*.key[batch, 8]` for the inputs `past.0.key` to `past.23.key`."""
    groups: dict[tuple[str, Dims | None], list[str]] = {}
    for name, dims in values.items():
        groups.setdefault((name if is_whole else re.sub(r"\d+", "*", name), dims), []).append(name)
    for (pattern, dims), names in groups.items():
        shape = "" if dims is None else listed("?" if dim is None else dim for dim in dims)
        yield (f"{len(names)} of {pattern}" if names[1:] else names[0]) + shape


def _how_to_verify(axes: Sequence[Axis]) -> str | None:
    if not (inferred := [axis for axis in axes if axis.evidence == "inferred"]):
        return None
    names = " and ".join(axis.name for axis in inferred) if len(inferred) <= FEW else "these axes"
    export = ", or an export there with --also" * any(a.traced and not a.batch for a in inferred)
    return (
        f"to verify {names}, give true outputs at a larger size with --inputs and --expect{export}"
    )


def _next_step(report: Results, for_python: bool) -> Iterator[Line]:
    """Yield the last line of a refusal: flags that have been tried, or else the first advice."""
    if report.keywords and for_python:
        keywords = ", ".join(f"{name}={value!r}" for name, value in report.keywords.items())
        yield [("  In Python, this succeeds with ", "dim"), (keywords, "")]
    if report.suggestion:
        yield [("  This succeeds: ", "bold"), (shell_words(report.suggestion), "")]
    elif report.outcome == "refused":
        open_ = (f for s in ("refused", "suspect") for f in report.findings if f.status == s)
        if first := next((finding for finding in open_ if finding.advice), None):
            yield [("  Next step: ", "bold"), (first.advice or "", "")]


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
    count, codes = len(report.faults), {finding.code for finding in report.findings}
    for code, text in COMPARED.items():
        if code in codes:
            return text + " where both run" * (code == AGREE and "one-fails" in codes) + "."
    if report.outcome == "faulty" and count and all(f.code in NOT_CHECKED for f in report.faults):
        return "The model could not be checked."
    if report.outcome == "refused":
        return "Refused: no model was written."
    faults = f"{count} fault{'s' * (count != 1)}"
    doubts = sum(finding.status == "suspect" for finding in report.findings)
    words = ["The model is still static."] if STILL_STATIC in codes else []
    if NOT_FINITE in codes:
        words.append("The model gives NaN or infinity.")
    if count:
        words.append(f"{'Repaired' if report.outcome == 'repaired' else 'Found'} {faults}.")
    elif report.outcome == "repaired":
        words.append("Changed the model as asked; no node was at fault.")
    elif not (words or doubts):
        words.append("No faults found.")
    if doubts:
        words.append(f"{doubts} {'node is' if doubts == 1 else 'nodes are'} suspect.")
    return " ".join(words)


def _short(text: str, longest: float) -> str:
    return text if len(text) <= longest else text[: int(longest)] + "..."


def _finding(group: list[Finding], verbose: bool) -> Iterator[Line]:
    first, longest = group[0], math.inf if verbose else LONGEST
    text = first.message
    if first.after is not None:
        before = "" if first.before in (None, first.after) else f"{first.before} -> "
        text += f"; taken as {first.after}" if first.choices else f": {before}{first.after}"
    where = "" if first.node is None else f" at {first.node}"
    more = f" (and {len(group) - 1} more; -v lists them)" if len(group) > 1 else ""
    yield [
        (f"  {first.status:9} ", STYLES[first.status]),
        (f"{first.code}{_short(where, longest)}: {_short(text, longest)}", ""),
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
    if axis.limits.min == axis.limits.max:  # the other sizes are those from before it was fixed
        size = axis.limits.min
        compared = (size,) if size in axis.compared else ()
        sizes, axis = f"fixed at {size}", replace(axis, compared=compared, tried=(size,))
    elif axis.verified_up_to is not None and axis.verified_up_to < (axis.limits.max or math.inf):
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
        yield f"runs at {sizes(axis.tried)}"
    if axis.evidence == "inferred":
        yield axis.reason or "its values were not compared with anything"
    if axis.untried:
        yield f"not tried at {sizes(axis.untried)}, which would take too much time or memory"
