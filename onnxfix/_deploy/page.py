"""The report as one page. It has no script and loads nothing, and every name in it is text."""

from __future__ import annotations

import html
from collections.abc import Iterator, Sequence
from importlib import resources

from onnxfix._deploy.picture import Pictures, Step
from onnxfix._render import STATUSES, axis_line, headline, plain, shell_words
from onnxfix._results import Dims, Finding, Results

# A model with thousands of faults has few kinds of them.
DRAWN, LISTED, LONGEST = 3, 100, 400
POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def render(report: Results, pictures: Pictures, title: str) -> str:
    style = resources.files(__package__).joinpath("page.css").read_text("utf-8")
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        _tag("title", f"onnxfix {title}"),
        f"<style>{style}</style><main>",
        _tag("p", f"onnxfix {title}", "dim"),
        _tag("h1", headline(report), report.outcome),
        *_summary(report),
    ]
    for status in STATUSES:
        groups: dict[str, list[Finding]] = {}
        for finding in (finding for finding in report.findings if finding.status == status):
            groups.setdefault(finding.code, []).append(finding)
        for group in groups.values():
            parts += _section(group, pictures)
    return "\n".join([*parts, "</main></html>\n"])


def _tag(name: str, text: object, kind: str = "", whole: bool = False) -> str:
    shown = plain(str(text))
    shown = shown if whole or len(shown) <= LONGEST else f"{shown[:LONGEST]}..."
    return f"<{name}{f' class={kind!r}' * bool(kind)}>{html.escape(shown)}</{name}>"


def _summary(report: Results) -> Iterator[str]:
    rows = [(str(axis.evidence), _tag("span", axis_line(axis)[1][0])) for axis in report.axes]
    for title, values in (("input", report.inputs), ("output", report.outputs)):
        shown = list(values.items())[:LISTED]
        rows += [(title, f"{_tag('code', name)} {_shape(dims)}") for name, dims in shown]
    rows += [("together", _tag("span", limit)) for limit in report.joint_limits]
    for title, words in (("this succeeds", report.suggestion), ("trtexec", report.trtexec)):
        rows += [(title, _tag("code", shell_words(words), whole=True))] if words else []
    yield "<table>"
    for title, cell in rows:
        yield f"<tr><th>{_tag('span', title, f'badge {title}')}</th><td>{cell}</td></tr>"
    yield "</table>"


def _section(group: Sequence[Finding], pictures: Pictures) -> Iterator[str]:
    first, rest = group[0], group[DRAWN:]
    badge, count = _tag("span", first.status, f"badge {first.status}"), f"at {len(group)} nodes"
    yield f"<section><h2>{badge} {_tag('span', first.code)}"
    yield f"{_tag('span', count, 'dim') if group[1:] else ''}</h2>"
    for finding in group[:DRAWN]:
        steps = [] if finding.status == "note" else pictures.of(finding.node)
        yield f"<article><div>{_words(finding)}</div>"
        yield from ["<figure>", *map(_step, steps), "</figure>"] if steps else ()
        yield "</article>"
    if rest:
        yield f"<details><summary>{len(rest)} more</summary>"
        yield from (f"<article><div>{_words(finding)}</div></article>" for finding in rest[:LISTED])
        if rest[LISTED:]:
            yield _tag("p", f"--report lists the other {len(rest) - LISTED}.", "dim")
        yield "</details>"
    yield "</section>"


def _words(finding: Finding) -> str:
    parts = [_tag("h3", finding.node) if finding.node else "", _tag("p", finding.message)]
    if finding.after is not None:
        before = f"{_tag('code', finding.before)} &rarr;" if finding.before else ""
        parts.append(
            f"<p>{'taken as' if finding.choices else before} {_tag('code', finding.after)}</p>"
        )
    return "".join([*parts, _tag("p", finding.advice, "advice") if finding.advice else ""])


def _step(step: Step) -> str:
    gap = _tag("div", f"{step.skipped} more node{'s' * (step.skipped > 1)}", "gap")
    operands = "".join(_tag("code", operand, "operand") for operand in step.operands)
    names = " and ".join(step.lost)
    stop = _tag("em", f"{names} stop{'s' * (len(step.lost) == 1)} here") if names else ""
    box = f"{_tag('b', step.title)} {_tag('span', step.name, 'dim')}{operands}{stop}"
    shapes = _shape(step.before)
    if step.after is not None and step.after != step.before:
        shapes = f"<del>{shapes}</del> &rarr; {_shape(step.after)}"
    kind = "node subject" if step.is_subject else "node"
    return (
        f"{gap * bool(step.skipped)}<div class={kind!r}>{box}</div><div class='edge'>{shapes}</div>"
    )


def _shape(dims: Dims | None) -> str:
    if dims is None:
        return _tag("span", "shape not known", "dim")
    shown = (_tag("span", d) if isinstance(d, int) else _tag("mark", d or "?") for d in dims)
    return f"<code>[{', '.join(shown)}]</code>"
