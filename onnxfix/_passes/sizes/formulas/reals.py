"""Find how a number that need not be whole follows from sizes, given both in several exports."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from onnxfix._rewrite.expr import Expr, call, cast, const, scalar
from onnxfix._sizes.algebra import Size, maximum, minimum, product
from onnxfix._sizes.fitting import At

MOST_SIZES, MOST_FACTORS, LARGEST_DENOMINATOR = 32, 3, 64
ROUNDING = 4  # a stored float may be off by this many of its last places


@dataclass(frozen=True)
class Term:
    """A number in each export, and the scalar that a running model computes for it."""

    values: np.ndarray
    expr: Expr
    text: str
    points_needed: int = 3  # to confirm a line through it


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


def fit(values: np.ndarray, points: Sequence[At], sizes: Sequence[Size]) -> Term | None:
    """The simplest formula that gives `values`, with fewer numbers of its own than they have."""
    rounding = max(ROUNDING * float(np.finfo(values.dtype).eps), 1e-9)
    work, wanted = np.promote_types(values.dtype, np.float32), values.astype(np.float64)
    # Plain coefficients come first, since free ones fit much within the rounding of a float16.
    readings: list[tuple[bool, Callable[[float], float]]] = [(True, round), (False, round)]
    readings += [(True, float), (False, _simple), (False, float)]
    with np.errstate(all="ignore"):
        terms = [term for term in _terms(points, sizes, work) if np.ptp(term.values) > 0]
        for (through_zero, read), term, form in itertools.product(readings, terms, _FORMS):
            x, y = term.values, form.undo(wanted)
            if not np.isfinite(coefficients := _line(x, y, through_zero)).all():
                continue
            a, b = map(read, coefficients)
            confirmed = through_zero or len(set(x)) >= term.points_needed
            confirmed |= read is round and abs(a) == 1
            if a and confirmed and np.allclose(a * x + b, y, rtol=2 * rounding, atol=0):
                line = _linear(term, a, b, work)
                expr = cast(form.build(line.expr), work, values.dtype)
                return Term(wanted, expr, form.text.format(line.text))
    return None


def _terms(points: Sequence[At], sizes: Sequence[Size], dtype: np.dtype) -> Iterator[Term]:
    """The sizes, the products and extremes of the inputs' ones, quotients, and logarithms."""

    def term(size: Size) -> Term:
        values = np.array([size.evaluate(at) for at in points], np.float64)
        return Term(values, scalar(size, dtype), str(size) if size.symbol else f"({size})")

    inputs, counts = [size for size in sizes if size.symbol], range(2, MOST_FACTORS + 1)
    choose = functools.partial(itertools.combinations_with_replacement, inputs)
    products = (product(factors) for count in counts for factors in choose(count))
    yield from map(term, dict.fromkeys([*sizes[:MOST_SIZES], *products]))
    extremes = (f(*pair) for pair in itertools.combinations(inputs, 2) for f in (minimum, maximum))
    yield from map(term, extremes)
    pairs = itertools.permutations(sizes[: MOST_SIZES // 4], 2)
    for top, bottom in [*pairs, *((s, s + k) for s in sizes[:MOST_SIZES] for k in (-1, 1))]:
        a, b = term(top), term(bottom)
        # There are so many quotients that one lies on a line through three numbers by chance.
        yield Term(a.values / b.values, call("Div", a.expr, b.expr), f"{a.text}/{b.text}", 4)
    # The logarithms of two round sizes are in a simple ratio, which other numbers fit by chance.
    for one in map(term, sizes[:MOST_SIZES] if len(points) > 2 else ()):
        yield Term(np.log(one.values), call("Log", one.expr), f"log({one.text})")


def _line(x: np.ndarray, y: np.ndarray, through_zero: bool) -> tuple[float, float]:
    if through_zero:
        return float(y[0] / x[0]), 0.0
    far = int(np.argmax(np.abs(x - x[0])))
    slope = (y[far] - y[0]) / (x[far] - x[0])
    return float(slope), float(y[0] - slope * x[0])


def _linear(term: Term, a: float, b: float, dtype: np.dtype) -> Term:
    expr, text = term.expr, term.text
    if a != 1:
        expr, text = call("Mul", expr, const(a, dtype)), f"{a:g}*{text}"
    if b:
        expr, text = call("Add", expr, const(b, dtype)), f"{text} {'-+'[b > 0]} {abs(b):g}"
    return Term(a * term.values + b, expr, text)


def _simple(number: float) -> float:
    return float(Fraction(number).limit_denominator(LARGEST_DENOMINATOR))
