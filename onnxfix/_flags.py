"""Options as they are written on a command line: reading them, and writing them back."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from onnxfix._errors import InputError
from onnxfix._options import (
    ANY,
    DECLARED,
    NUMBER,
    ONLY_INPUT,
    DimSpec,
    Range,
    is_anonymous,
    is_range,
    parse_dim,
)
from onnxfix._render import shell_words

K = TypeVar("K")
T = TypeVar("T")

_SIZE = rf"(?:{NUMBER}|-1|\?)"
_CROSSED = rf"{_SIZE}(?:[xX]{_SIZE})*"  # as trtexec writes dims
_BRACKETED = r"\[[^\[\]]*\]"  # as Polygraphy does
_ITEM = re.compile(rf"\s*(?:'([^']+)'|([^,\[\]]+?)):({_CROSSED}|{_BRACKETED})\s*(?:,|\s(?=\S)|$)")


def parse_shapes(text: str) -> list[tuple[str, list[DimSpec]]]:
    """`NAME:D0,D1,...`, or a list such as `a:1x3,b:[1,3]`. A name may hold colons, or be absent."""
    items = list(_leading_items(text))
    is_foreign = len(items) > 1 or any(re.search(r"[xX\[]", item[3]) for item in items)
    if is_foreign and "".join(item[0] for item in items) == text and not text.endswith(","):
        return [(item[1] or item[2], _dims(item[3])) for item in items]
    name, colon, dims = text.rpartition(":")
    is_list = re.fullmatch(rf"{_CROSSED}|{_BRACKETED}|.*,.*", dims.strip())
    if not (name if colon else is_list):
        raise InputError(f"--shape {text!r}: write NAME:D0,D1,... such as x:batch,3,224,224")
    return [(name or ONLY_INPUT, _dims(dims))]


def _leading_items(text: str) -> Iterator[re.Match[str]]:
    """A search from every position would take time with the square of the text's length."""
    position = 0
    while item := _ITEM.match(text, position):
        yield item
        position = item.end()


def _dims(text: str) -> list[DimSpec]:
    text = text.strip()
    if re.fullmatch(_CROSSED, text):
        return list(map(_dim, re.split("[xX]", text)))
    text = text[1:-1] if re.fullmatch(_BRACKETED, text) else text
    return list(map(_dim, text.split(","))) if text.strip() else []


def _dim(text: str) -> DimSpec:
    dim = ANY if is_anonymous(text) else parse_dim(text)
    return dim if isinstance(dim, int) else str(dim)


def parse_axes(texts: Iterable[str]) -> dict[str, dict[int, DimSpec]]:
    """Each `PATTERN:INDEX=DIM`. The pattern may hold colons."""
    found: dict[str, list[tuple[int, DimSpec]]] = {}
    for text in texts:
        if not (match := re.fullmatch(rf"(.+):\s*(-?{NUMBER})\s*=(.+)", text, re.DOTALL)):
            raise InputError(f"--axis {text!r}: write PATTERN:INDEX=DIM, such as 'past.*:2=past'")
        found.setdefault(match[1], []).append((int(match[2]), _dim(match[3])))
    return {pattern: collect(f"--axis {pattern}", dims) for pattern, dims in found.items()}


def parse_range(text: str) -> tuple[str, Range]:
    match = re.fullmatch(rf"(.+)=\s*({NUMBER})\s*\.\.\s*({NUMBER})?\s*", text, re.DOTALL)
    bounds = match and (int(match[2]), int(match[3]) if match[3] else None)
    if not match or not bounds or not is_range(bounds):
        advice = "write NAME=LO..HI with LO <= HI < 10^18, such as h=1..8, or h=1.. for no end"
        raise InputError(f"--range {text!r}: {advice}")
    return match[1].strip(), bounds


def parse_traced(text: str) -> tuple[str, int]:
    match = re.fullmatch(rf"(.+)=\s*({NUMBER})\s*", text, re.DOTALL)
    if not match or not int(match[2]):
        raise InputError(f"--traced {text!r}: write NAME=N with N of 1 or more, such as seq=128")
    return match[1].strip(), int(match[2])


def parse_assume(text: str) -> tuple[str, str]:
    name, _, choice = text.rpartition("=")
    if not (name and choice):
        raise InputError(f"--assume {text!r}: write ID=CHOICE, as the refusal lists them")
    return name, choice


def parse_constant(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not (name and value):
        raise InputError(f"--const {text!r}: write NAME=VALUE, such as sr=16000 or state=zeros.npy")
    return name, value


def collect(flag: str, pairs: Iterable[tuple[K, T]]) -> dict[K, T]:
    found: dict[K, T] = {}
    for name, value in pairs:
        if found.setdefault(name, value) != value:
            raise InputError(f"{flag} is given twice for {name!r}, with different values")
    return found


def flag_of(name: str) -> str:
    return (name in DECLARED and DECLARED[name].flag) or "--" + name.replace("_", "-")


# The options that are dicts, each with the function that makes one from the flag's arguments.
PARSERS: dict[str, Callable[[Iterable[str]], Mapping[str, Any]]] = {
    "shapes": lambda texts: collect("--shape", itertools.chain(*map(parse_shapes, texts))),
    "axis": parse_axes,
    "ranges": lambda texts: collect("--range", map(parse_range, texts)),
    "traced": lambda texts: collect("--traced", map(parse_traced, texts)),
    "assume": lambda texts: collect("--assume", map(parse_assume, texts)),
    "constants": lambda texts: collect("--const", map(parse_constant, texts)),
}


def spell_dim(dim: object) -> DimSpec:
    """The dim as `--shape` takes it. A name such as `batch size` is left to the file."""
    try:
        parsed = parse_dim(str(dim))
    except InputError:
        return ANY
    return parsed if isinstance(parsed, int) else str(dim) if str(parsed) == str(dim) else ANY


def spell(keywords: Mapping[str, Any]) -> tuple[str, ...]:
    """The words of a command line for the keywords that a suggestion has."""
    return tuple(word for name, value in keywords.items() for word in _words(name, value))


def pasteable(**keywords: Any) -> str:
    """Return flags to paste into a shell: `--assume 'my pool=global'` for `assume={...}`."""
    return shell_words(spell(keywords))


def _words(name: str, value: Any) -> Iterator[str]:
    flag = flag_of(name)
    if isinstance(value, bool):
        yield flag
        return
    if name == "shapes":
        texts = [f"{key}:{','.join(map(str, dims))}" for key, dims in value.items()]
    elif name == "ranges":
        texts = [f"{key}={low}..{high or ''}" for key, (low, high) in value.items()]
    elif isinstance(value, Mapping):
        texts = [f"{key}={entry}" for key, entry in value.items()]
    else:
        texts = list(map(os.fspath, value)) if isinstance(value, tuple | list) else [str(value)]
    for text in texts:
        yield from [f"{flag}={text}"] if text.startswith("-") else [flag, text]
