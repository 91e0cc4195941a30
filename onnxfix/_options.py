"""The options of a repair, and the parsers for those that are written as text."""

from __future__ import annotations

import copy
import difflib
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Protocol

from onnxfix._budget import Budget
from onnxfix._errors import InputError, OptionError


class SupportsArray(Protocol):
    """A NumPy array, or a tensor of another library."""

    def __array__(self) -> Any: ...


DimSpec = int | str | None  # None, -1 and "?" leave the name of a free axis to onnxfix
ShapeSpec = Sequence[DimSpec] | Mapping[int, DimSpec]
Path = str | os.PathLike[str]
Arrays = Mapping[str, Any] | Path | SupportsArray
Range = tuple[int, int | None]  # None leaves the upper end open
Reference = Callable[[dict[str, Any]], Any]

LARGEST = 2**62
ONLY_INPUT = ""  # in place of its name
ANY = "?"
NUMBER = r"[0-9]{1,18}"
_NAME = r"[^\W\d][\w.]*"


@dataclass(frozen=True)
class Multiple:
    """`factor` times the axis `name`."""

    name: str
    factor: int = 1

    def __str__(self) -> str:
        return self.name if self.factor == 1 else f"{self.factor}*{self.name}"


@dataclass(frozen=True)
class Declaration:
    """How an option is described, and how the command line takes it."""

    group: str | None  # of `--help`; None for an option that only Python has
    help: str
    metavar: str | None = None  # None for a switch
    flag: str | None = None  # if it is not the option's own name
    example: str = ""  # in Python, where the help leaves the form open


def _option(default: Any, *declaration: Any, **more: Any) -> Any:
    """Return the field of an option. One whose default is a dict or a tuple may be repeated."""
    metadata = {"declaration": Declaration(*declaration, **more)}
    return field(default_factory=lambda: copy.copy(default), metadata=metadata)


WHAT = "what to repair"
DEPLOYMENT = "deployment"
CHECKS = "checks"
LIMITS = "limits"
OUTPUT = "output"


@dataclass(frozen=True)
class Options:
    """Every option, from which the command's flags and the functions' help are made.

    What can only be checked against a model is checked in `request`.
    """

    shapes: Mapping[str, ShapeSpec] = _option(
        {},
        WHAT,
        "the shape an input should accept; each dim a number, a name, -1, 16*h or past+1",
        "NAME:D0,D1,...",
        "--shape",
        example='{"x": ["batch", 3, "16*h", 224]}',
    )
    axis: Mapping[str, Mapping[int, DimSpec]] = _option(
        {},
        WHAT,
        "set one axis of every input that matches, such as 'past_key_values.*:2=past'",
        "PATTERN:INDEX=DIM",
        example='{"past.*": {2: "past"}}',
    )
    also: Sequence[Any] = _option(
        (),
        WHAT,
        "another export of the model, at other sizes",
        "FILE.onnx",
        example='["large.onnx"]',
    )
    ranges: Mapping[str, Range] = _option(
        {},
        WHAT,
        "the sizes that an axis takes; HI may be left out",
        "NAME=LO..HI",
        "--range",
        example='{"seq": (1, None)}',
    )
    traced: Mapping[str, int] = _option(
        {},
        WHAT,
        "the size at export, if the file does not show it",
        "NAME=N",
        example='{"seq": 128}',
    )
    batch: str | None = _option(None, WHAT, "the axis that is the batch, or none", "NAME")
    assume: Mapping[str, str] = _option(
        {},
        WHAT,
        "settle a question that the report lists",
        "ID=CHOICE",
        example='{"same-padding": "same"}',
    )
    constants: Mapping[str, Any] = _option(
        {},
        WHAT,
        "turn an input into a constant: a number or a .npy file",
        "NAME=VALUE",
        "--const",
        example='{"sr": 16000}',
    )
    keep_static: bool = _option(False, WHAT, "do not free the batch of a static model")
    loop_batch: bool = _option(False, WHAT, "run what cannot be batched, such as NMS, in a Loop")
    rules: Sequence[Any] = _option((), None, "your own rules for onnxscript's rewriter")
    batch_first: bool = _option(False, DEPLOYMENT, "put the batch alone on every axis 0")
    portable: bool = _option(False, DEPLOYMENT, "remove decidable Ifs, sequences and ZipMap")
    triton_config: Path | None = _option(
        None, DEPLOYMENT, "write Triton's model configuration", "FILE.pbtxt"
    )
    opset: int | None = _option(None, DEPLOYMENT, "the opset of the result", "N")
    ir_version: int | None = _option(
        None, DEPLOYMENT, "lower the IR version, for an older runtime", "N"
    )
    inputs: Arrays | Sequence[Arrays] = _option(
        (),
        CHECKS,
        "real inputs, in .npz or .npy; axes along which they differ are freed",
        "FILE",
        example='{"x": array}',
    )
    expect: Arrays | Sequence[Arrays] = _option(
        (), CHECKS, "the true outputs for each example", "FILE", example='{"y": array}'
    )
    reference: Reference | None = _option(
        None, None, "a function that gives the true outputs for a dict of inputs"
    )
    require: str | None = _option(
        None, CHECKS, "refuse what would be only inferred", "verified", example='"verified"'
    )
    custom_ops: Sequence[Path] = _option((), CHECKS, "load a library of custom operators", "LIB")
    verify: bool = _option(True, CHECKS, "whether to run the checks", flag="--no-verify")
    rtol: float | None = _option(
        None, CHECKS, "relative tolerance (0.001; up to 0.03 in float16)", "X"
    )
    atol: float | None = _option(
        None, CHECKS, "absolute tolerance (rtol times a column's spread)", "X"
    )
    max_nodes: int = _option(Budget.max_nodes, LIMITS, "the most nodes that a model may have", "N")
    max_depth: int = _option(
        Budget.max_depth, LIMITS, "the deepest nesting of bodies and functions", "N"
    )
    max_seconds: float = _option(Budget.max_seconds, LIMITS, "seconds for the whole repair", "S")
    check_seconds: float = _option(
        Budget.check_seconds, LIMITS, "seconds for one run of the model", "S"
    )
    check_memory: float = _option(Budget.check_memory, LIMITS, "GiB of memory for one run", "GIB")
    html: Path | None = _option(
        None, OUTPUT, "also write the report as a page, with pictures", "FILE.html"
    )
    # The rest are no keywords. Most of them serve `onnxfix.torch`.
    reference_name: str = "the reference"  # in the report
    expect_name: str = "the expected outputs"
    sets_noise: bool = False  # the reference and `expect` draw their noise as the checks do
    also_traced: Sequence[Mapping[str, int]] = ()  # `traced` for each of `also`
    follows: Mapping[str, str] = field(default_factory=dict)  # axes that are such sums as past+1
    guards: Sequence[Any] = ()  # each a `Guard` that the exporter's assumptions call for
    suggest: bool = True  # whether a refusal looks for flags that would succeed
    stated_constants: Mapping[str, Any] = field(default_factory=dict)  # before they were read
    must_take_inputs: bool = False  # the axes are freed for the sake of `inputs`
    also_name: str | None = None  # what messages call each of `also`, if not by its position
    default_batch: bool = False  # `shapes` is not the user's, so a batch is yet to be freed

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Options:
        """Return the options for a caller's keywords. A lone item stands for a list of one."""
        for name in keywords:
            if name not in DECLARED:
                raise TypeError(unknown("option", name, DECLARED))
        given = {name: value for name, value in keywords.items() if value is not None}
        shapes = given.get("shapes")
        if isinstance(shapes, list | tuple) and all(isinstance(d, DimSpec) for d in shapes):
            given["shapes"] = {ONLY_INPUT: shapes}
        if isinstance(given.get("custom_ops"), str | os.PathLike):
            given["custom_ops"] = [given["custom_ops"]]
        if not isinstance(given.get("also", ()), list | tuple):
            given["also"] = [given["also"]]
        rules = given.get("rules", ())
        is_lone = hasattr(rules, "apply_to_model") or not isinstance(rules, Iterable)
        given["rules"] = [rules] if is_lone else list(rules)
        return cls(**given)

    @property
    def budget(self) -> Budget:
        return Budget(**{limit.name: getattr(self, limit.name) for limit in fields(Budget)})

    def __post_init__(self) -> None:
        for name, limit in vars(self.budget).items():
            is_positive = isinstance(limit, numbers.Real) and float(limit) > 0
            _check_option(name, is_positive, "must be above 0")
        for name in ("shapes", "axis", "ranges", "traced", "assume", "constants"):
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
        paired = is_empty(self.expect) or not is_empty(self.inputs)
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
        known = self.opset is None or (is_size(self.opset) and self.opset >= 7)
        _check_option("opset", known, "starts at 7, the oldest that ONNX Runtime loads")


DECLARED: dict[str, Declaration] = {
    f.name: f.metadata["declaration"] for f in fields(Options) if f.metadata
}


def _check(condition: bool, message: str) -> None:
    if not condition:
        raise InputError(message)


def _check_option(name: str, condition: bool, problem: str) -> None:
    if not condition:
        raise OptionError(name, problem)


def is_empty(examples: object) -> bool:
    """Whether `inputs` or `expect` was left out. Either may be an array, which has no truth."""
    return isinstance(examples, list | tuple) and not examples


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
