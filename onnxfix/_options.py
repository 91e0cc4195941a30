"""The options of a repair, and the parsers for those that are written as text."""

from __future__ import annotations

import difflib
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypedDict

from onnxfix._budget import Budget
from onnxfix._errors import InputError, OptionError

DimSpec = int | str | None  # None, -1 and "?" leave the name of a free axis to onnxfix
ShapeSpec = Sequence[DimSpec] | Mapping[int, DimSpec]
Arrays = Mapping[str, Any] | str | os.PathLike[str]
Range = tuple[int, int | None]  # None leaves the upper end open
Reference = Callable[[dict[str, Any]], Any]

LARGEST = 2**62
ONLY_INPUT = ""  # in place of its name
ANY = "?"
NUMBER = r"[0-9]{1,18}"
_NAME = r"[^\W\d][\w.]*"


class Keywords(TypedDict, total=False):
    """The keyword arguments of `repair`; docs/reference.md explains each."""

    shapes: Mapping[str, ShapeSpec] | Sequence[DimSpec] | None
    axis: Mapping[str, Mapping[int, DimSpec]] | None
    also: Sequence[Any] | None
    ranges: Mapping[str, Range] | None
    traced: Mapping[str, int] | None
    batch: str | None
    assume: Mapping[str, str] | None
    require: Literal["verified"] | None
    keep_static: bool
    loop_batch: bool
    batch_first: bool
    portable: bool
    triton_config: str | os.PathLike[str] | None
    html: str | os.PathLike[str] | None
    inputs: Arrays | Sequence[Arrays] | None
    expect: Arrays | Sequence[Arrays] | None
    reference: Reference | None
    verify: bool
    rtol: float | None
    atol: float | None
    custom_ops: Sequence[str | os.PathLike[str]] | None
    ir_version: int | None
    rules: Iterable[Any] | None
    max_nodes: int
    max_depth: int
    max_seconds: float
    check_seconds: float
    check_memory: float


@dataclass(frozen=True)
class Multiple:
    """`factor` times the axis `name`."""

    name: str
    factor: int = 1

    def __str__(self) -> str:
        return self.name if self.factor == 1 else f"{self.factor}*{self.name}"


@dataclass(frozen=True)
class Options:
    """Checked options. What can only be checked against a model is checked in `request`."""

    shapes: Mapping[str, ShapeSpec] = field(default_factory=dict)
    axis: Mapping[str, Mapping[int, DimSpec]] = field(default_factory=dict)  # by pattern
    also: Sequence[Any] = ()  # other exports of the model
    ranges: Mapping[str, Range] = field(default_factory=dict)
    traced: Mapping[str, int] = field(default_factory=dict)
    batch: str | None = None
    assume: Mapping[str, str] = field(default_factory=dict)
    require: str | None = None
    keep_static: bool = False
    loop_batch: bool = False
    batch_first: bool = False
    portable: bool = False
    triton_config: str | os.PathLike[str] | None = None
    html: str | os.PathLike[str] | None = None
    inputs: Arrays | Sequence[Arrays] | None = None
    expect: Arrays | Sequence[Arrays] | None = None
    reference: Reference | None = None
    verify: bool = True
    rtol: float | None = None
    atol: float | None = None
    custom_ops: Sequence[str | os.PathLike[str]] = ()
    ir_version: int | None = None
    rules: Iterable[Any] = ()  # of onnxscript's rewriter
    budget: Budget = field(default_factory=Budget)
    # The rest are no keywords.
    reference_name: str = "the reference"  # in the report
    expect_name: str = "the expected outputs"
    sets_noise: bool = False  # the reference and `expect` draw their noise as the checks do
    also_traced: Sequence[Mapping[str, int]] = ()  # `traced` for each of `also`
    follows: Mapping[str, str] = field(default_factory=dict)  # axes that are such sums as past+1
    guards: Sequence[Any] = ()  # each a `Guard` that the exporter's assumptions call for
    suggest: bool = True  # whether a refusal looks for flags that would succeed
    default_batch: bool = False  # `shapes` is not the user's, so a batch is yet to be freed

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Options:
        for name in keywords:
            if name not in Keywords.__annotations__:
                raise TypeError(unknown("option", name, Keywords.__annotations__))
        given = {name: value for name, value in keywords.items() if value is not None}
        limits = {f.name: given.pop(f.name) for f in fields(Budget) if f.name in given}
        for name, value in limits.items():
            _check_option(
                name, isinstance(value, numbers.Real) and float(value) > 0, "must be above 0"
            )
        shapes = given.get("shapes")
        if isinstance(shapes, list | tuple) and all(isinstance(d, DimSpec) for d in shapes):
            given["shapes"] = {ONLY_INPUT: shapes}
        if isinstance(given.get("custom_ops"), str | os.PathLike):
            given["custom_ops"] = [given["custom_ops"]]
        if not isinstance(given.get("also", ()), list | tuple):
            given["also"] = [given["also"]]
        return cls(**given, budget=Budget(**limits))

    def __post_init__(self) -> None:
        for name in ("shapes", "axis", "ranges", "traced", "assume"):
            _check_option(name, isinstance(getattr(self, name), Mapping), "must be a dict, by name")
        by_index = all(
            isinstance(dims, Mapping) and all(isinstance(index, int) for index in dims)
            for dims in self.axis.values()
        )
        _check_option("axis", by_index, "must give a dict of dims, by index, for each pattern")
        for name, bounds in self.ranges.items():
            message = f"the range of {name!r} must be two sizes, the smaller first"
            _check(is_range(bounds), message)
        for name, size in self.traced.items():
            _check(is_size(size), f"the traced size of {name!r} must be 1 or more")
        for name in ("rtol", "atol"):
            value = getattr(self, name)
            fine = value is None or (
                isinstance(value, numbers.Real) and 0 <= float(value) < math.inf
            )
            _check_option(name, fine, "must be a number of 0 or more")
        _check_option("require", self.require in (None, "verified"), "takes only 'verified'")
        _check(self.verify or not self.require, "'verified' cannot be required without the checks")
        _check_option(
            "also", self.verify or not self.also, "runs the exports, so it needs the checks"
        )
        paired = self.expect is None or self.inputs is not None
        _check_option("expect", paired, "needs the inputs it is for")
        _check(self.reference is None or callable(self.reference), "reference must be a function")
        paths = isinstance(self.custom_ops, Sequence) and all(
            isinstance(path, str | os.PathLike) for path in self.custom_ops
        )
        _check_option("custom_ops", paths, "must be a list of paths")
        for name in ("triton_config", "html"):
            is_path = isinstance(getattr(self, name), str | os.PathLike | None)
            _check_option(name, is_path, "must be a path")
        version = self.ir_version
        known = version is None or (is_size(version) and version >= 3)
        _check_option("ir_version", known, "starts at 3")


def _check(condition: bool, message: str) -> None:
    if not condition:
        raise InputError(message)


def _check_option(name: str, condition: bool, problem: str) -> None:
    if not condition:
        raise OptionError(name, problem)


def is_size(value: object) -> bool:
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return whole and 1 <= int(value) < LARGEST  # type: ignore[call-overload]


def is_range(bounds: object) -> bool:
    if not isinstance(bounds, Sequence) or len(bounds) != 2:
        return False
    low, high = bounds
    starts = is_size(low) or (type(low) is int and low == 0)
    return starts and (high is None or (is_size(high) and low <= high))


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    names = list(known)
    close = difflib.get_close_matches(str(name), names, n=1)
    guess = f" (did you mean {close[0]!r}?)" if close else ""
    return f"there is no {kind} {name!r}{guess}; there are: {', '.join(map(repr, names)) or 'none'}"


def parse_dim(spec: object) -> int | Multiple:
    """A number, a name, or a multiple such as `16*h`. A sum is the name of an axis of its own."""
    text = spec.strip() if isinstance(spec, str) else ""
    number = int(text) if re.fullmatch(NUMBER, text) else spec
    if is_size(number):
        return int(number)  # type: ignore[call-overload]
    forms = (
        rf"(?:(?P<k>{NUMBER})\s*\*\s*)?(?P<n>{_NAME})",
        rf"(?P<n>{_NAME})\s*\*\s*(?P<k>{NUMBER})",
    )
    for form in forms:
        if (match := re.fullmatch(form, text)) and int(match["k"] or 1):
            return Multiple(match["n"], int(match["k"] or 1))
    parts = text.split("+")
    terms = [parse_dim(term) for term in parts] if len(parts) > 1 and all(parts) else []
    if any(isinstance(term, Multiple) for term in terms):
        return Multiple("+".join(map(str, terms)))
    raise InputError(
        f"{spec!r} is not a dim: write a size of 1 or more, a name such as batch, "
        "a multiple such as 16*h, or a sum such as past+1"
    )


def is_anonymous(spec: object) -> bool:
    """Whether a dim frees an axis, and leaves its name to onnxfix."""
    return spec is None or (isinstance(spec, int | str) and str(spec).strip() in ("-1", ANY))
