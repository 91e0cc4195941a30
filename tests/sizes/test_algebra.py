"""Sizes behave as the plain integers that they stand for."""

import operator

import numpy as np
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from onnxfix._sizes.algebra import Kind, Size, Symbol, ceil_div, maximum, minimum

SYMBOLS = [Symbol(name, Kind.FREE, traced) for name, traced in (("a", 2), ("b", 12), ("c", 7))]
A, B, C = map(Size.of, SYMBOLS)
many = settings(max_examples=300, derandomize=True, database=None, deadline=None)

# An operation on sizes, and the same on integers.
ANY_OPERAND = [(f, f) for f in (operator.add, operator.sub, operator.mul)]
ANY_OPERAND += [(minimum, min), (maximum, max)]
BY_A_POSITIVE = [(operator.floordiv,) * 2, (operator.mod,) * 2, (ceil_div, lambda n, d: -(-n // d))]


def symbol(k):
    return Size.of(SYMBOLS[k]), lambda point: point[k]


def number(n):
    return Size.of(n), lambda point: n


def combine(operation, left, right):
    return operation[0](left[0], right[0]), lambda p: operation[1](left[1](p), right[1](p))


symbols = st.integers(0, 2).map(symbol)
positives = symbols | st.integers(1, 9).map(number)
# Each is a size, and a function that computes it from the symbols' values in plain integers.
terms = st.recursive(
    symbols | st.integers(-9, 9).map(number),
    lambda inner: (
        st.builds(combine, st.sampled_from(ANY_OPERAND), inner, inner)
        | st.builds(combine, st.sampled_from(BY_A_POSITIVE), inner, positives)
    ),
    max_leaves=6,
)
points = st.tuples(*[st.integers(1, 40)] * 3)


def at(size, point):
    return size.evaluate(dict(zip(SYMBOLS, point, strict=True)))


@many
@given(terms, points)
def test_a_size_has_the_value_of_its_formula(term, point):
    size, plain = term
    assert at(size, point) == plain(point)
    assert size.traced == plain((2, 12, 7))


@many
@given(terms, st.lists(points, min_size=1, max_size=4))
def test_arrays_give_the_value_at_each_point(term, some):
    values = np.broadcast_to(at(term[0], np.array(some).T), len(some))
    assert values.tolist() == [term[1](point) for point in some]


@many
@given(terms, points)
def test_its_text_is_the_same_formula_in_python(term, point):
    assert eval(str(term[0]), dict(zip("abc", point, strict=True))) == term[1](point)


@many
@given(terms, positives, points)
def test_substitution_composes(term, inner, point):
    replaced = term[0].substitute({SYMBOLS[0]: inner[0]}.get)
    assert at(replaced, point) == term[1]((inner[1](point), *point[1:]))


@many
@given(terms, terms, points)
def test_an_exact_quotient_is_exact(left, right, point):
    assume(right[0] != 0)
    assert (left[0] * right[0]).divide(right[0]) == left[0]
    if (quotient := left[0].divide(right[0])) is not None:
        assert at(quotient, point) * right[1](point) == left[1](point)


@many
@given(terms, st.integers(-3, 3), points)
def test_a_proven_bound_holds(term, bound, point):
    assert not term[0].never_below(bound) or term[1](point) >= bound


@many
@given(terms, points)
def test_a_line_gives_the_size_back(term, point):
    size = term[0].substitute({SYMBOLS[0]: B}.get) + A * C
    slope, rest = size.linear_in(SYMBOLS[0])
    assert at(slope, point) * point[0] + at(rest, point) == at(size, point)


def test_equal_formulas_have_one_normal_form():
    assert (A + 1) * B == A * B + B
    assert (6 * A) // A == 6
    assert B // 2 // 4 == B // 8
    assert (4 * A + 2) // 2 == 2 * A + 1
    assert minimum(A, A + 1) == A
    assert 2 * (B // 2) != B


def test_arrays_of_sizes_do_not_overflow():
    size = minimum(A * A * A * A * A * B, C * C * C * C * C * C) * (B // 2)
    a, grid = 40_000, np.array([1, 9, 4000])
    for c in (7, 50_000):
        got = size.evaluate(dict(zip(SYMBOLS, (a, grid, c), strict=True)))
        assert got.tolist() == [min(a**5 * b, c**6) * (b // 2) for b in grid.tolist()]
    assert (B * B * B * B * B * B).evaluate({SYMBOLS[1]: grid}).tolist() == [1, 9**6, 4000**6]


def test_a_size_may_use_the_one_before_it_twice_in_each_of_many_stages():
    symbol = Symbol("n", Kind.FREE, 1000)
    size, expected = Size.of(symbol), np.arange(1, 2000)
    for _ in range(40):
        size, expected = (n // 2 + (n + 5) // 3 + 7 for n in (size, expected))
    assert size.evaluate({symbol: np.arange(1, 2000)}).tolist() == expected.tolist()
