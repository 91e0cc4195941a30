"""Find how a number follows from sizes, given both in several exports."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from onnxfix._rewrite.expr import Expr, call, cast, const

MOST_FACTORS, MOST_COMBINED = 3, 12
LARGEST_DENOMINATOR, LARGEST_DIVISOR = 64, 1024
INT64 = np.dtype(np.int64)
ROUNDING = 4  # a stored float may be off by this many of its last places


@dataclass(frozen=True)
class Term:
    """A number in each export, and how a running model computes it, as a vector of one."""

    values: tuple[float, ...]
    expr: Expr
    text: str


@dataclass(frozen=True)
class _Form:
    """A function around `a*size + b`, and its inverse."""

    text: str
    undo: Callable[[np.ndarray], np.ndarray]
    build: Callable[[Expr], Expr]


_FORMS = (
    _Form("{}", lambda y: y, lambda x: x),
    _Form("1/({})", lambda y: 1 / y, lambda x: call("Reciprocal", x)),
    _Form("sqrt({})", lambda y: np.sqrt(y) ** 4, lambda x: call("Sqrt", x)),
    _Form("1/sqrt({})", lambda y: np.sqrt(y) ** -4, lambda x: call("Reciprocal", call("Sqrt", x))),
)


def fit(values: np.ndarray, sizes: Sequence[Term]) -> Term | None:
    """The simplest formula that gives `values`. The last export only confirms it."""
    wanted = values.astype(np.float64)
    computed: np.dtype
    with np.errstate(all="ignore"):
        if values.dtype.kind in "iu":
            found, computed = _whole(wanted, _combined(sizes)), INT64
        else:
            rounding = max(ROUNDING * float(np.finfo(values.dtype).eps), 1e-9)
            computed = np.dtype(np.float64 if values.dtype == np.float64 else np.float32)
            terms = _real_terms(sizes, computed)
            found = _real(wanted, terms, rounding, computed)
        term = next(found, None)
    return None if term is None else replace(term, expr=cast(term.expr, computed, values.dtype))


def _join(op_type: str, sign: str, function: Callable[..., np.ndarray], a: Term, b: Term) -> Term:
    values = tuple(function(np.array(a.values), np.array(b.values)))
    text = f"({a.text} + {b.text})" if sign == "+" else f"{a.text}{sign}{b.text}"
    return Term(values, call(op_type, a.expr, b.expr), text)


def _combined(sizes: Sequence[Term]) -> list[Term]:
    """The sizes, their products, and their sums in pairs."""
    terms, first = list(sizes), sizes[:MOST_COMBINED]
    for count in range(2, MOST_FACTORS + 1):
        for factors in itertools.combinations_with_replacement(first, count):
            terms.append(
                functools.reduce(functools.partial(_join, "Mul", "*", np.multiply), factors)
            )
    return terms + [_join("Add", "+", np.add, a, b) for a, b in itertools.combinations(first, 2)]


def _real_terms(sizes: Sequence[Term], dtype: np.dtype) -> list[Term]:
    terms = [Term(t.values, cast(t.expr, np.int64, dtype), t.text) for t in _combined(sizes)]
    plain = terms[: min(len(sizes), MOST_COMBINED)]
    terms += [_join("Div", "/", np.divide, a, b) for a, b in itertools.permutations(plain, 2)]
    logs = (Term(tuple(np.log(t.values)), call("Log", t.expr), f"log({t.text})") for t in plain)
    return [*terms, *logs]


def _line(x: np.ndarray, y: np.ndarray, through_zero: bool) -> tuple[float, float]:
    if through_zero:
        return float(y[0] / x[0]), 0.0
    far = int(np.argmax(np.abs(x[:-1] - x[0])))
    slope = (y[far] - y[0]) / (x[far] - x[0])
    return float(slope), float(y[0] - slope * x[0])


def _linear(term: Term, a: float, b: float, dtype: np.dtype) -> Term:
    expr, text = term.expr, term.text
    if a != 1:
        expr, text = call("Mul", expr, const([a], dtype)), f"{a:g}*{text}"
    if b:
        expr, text = call("Add", expr, const([b], dtype)), f"{text} {'-+'[b > 0]} {abs(b):g}"
    return Term(tuple(a * x + b for x in term.values), expr, text)


def _simple(number: float) -> float:
    return float(Fraction(number).limit_denominator(LARGEST_DENOMINATOR))


def _real(
    wanted: np.ndarray, terms: Sequence[Term], rounding: float, dtype: np.dtype
) -> Iterator[Term]:
    """Plain coefficients come first, since free ones fit much within the rounding of a float16."""
    readings: list[tuple[bool, Callable[[float], float]]] = [(True, round), (False, round)]
    readings += [(True, float), (False, _simple), (False, float)]
    for (through_zero, read), term, form in itertools.product(readings, terms, _FORMS):
        x, y = np.array(term.values), form.undo(wanted)
        coefficients = _line(x, y, through_zero)
        if np.isfinite(coefficients).all():
            a, b = map(read, coefficients)
            if a and np.allclose(a * x + b, y, rtol=2 * rounding, atol=0):
                line = _linear(term, a, b, dtype)
                yield Term(tuple(wanted), form.build(line.expr), form.text.format(line.text))


def _whole(wanted: np.ndarray, terms: Sequence[Term]) -> Iterator[Term]:
    """`a*size + b`, or else what comes of dividing a size by a number."""
    for through_zero, term in itertools.product((True, False), terms):
        a, b = _line(np.array(term.values), wanted, through_zero)
        if np.isfinite([a, b]).all():
            line = _linear(term, round(a), round(b), INT64)
            if line.values == tuple(wanted):
                yield line
    for term in terms:
        x = np.array(term.values)
        for k in _divisors(int(x.max())):
            down, up = x // k, -(-x // k)
            results = (down, up, down * k, up * k, x - down * k, up * k - x)
            for position, result in enumerate(results):
                if np.array_equal(result, wanted):
                    yield Term(tuple(wanted), *_divisions(term, k)[position])


def _divisors(size: int) -> list[int]:
    """Powers of two come first. A size may also be padded to more than itself."""
    return sorted(range(2, min(2 * size, LARGEST_DIVISOR) + 1), key=lambda k: k.bit_count() > 1)


def _divisions(term: Term, k: int) -> list[tuple[Expr, str]]:
    """The quotient rounded down and up, the multiple below and above, and the gaps to those."""
    size, text, divisor = term.expr, term.text, const([k], INT64)
    down = call("Div", size, divisor)
    up = call("Div", call("Add", size, const([k - 1], INT64)), divisor)
    below, above = call("Mul", down, divisor), call("Mul", up, divisor)
    return [
        (down, f"{text}//{k}"),
        (up, f"({text} + {k - 1})//{k}"),
        (below, f"{text}//{k}*{k}"),
        (above, f"({text} + {k - 1})//{k}*{k}"),
        (call("Sub", size, below), f"{text}%{k}"),
        (call("Sub", above, size), f"-{text}%{k}"),
    ]
