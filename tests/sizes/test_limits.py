"""Conditions become limits, baked sizes or ties."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnxfix
from onnxfix._results import Limits
from onnxfix._sizes.algebra import Kind, Size, Symbol, ceil_div
from onnxfix._sizes.limits import limits_of, pinned, tie
from onnxfix._sizes.solver import Condition
from tests.helpers import graph

SEQ, PAST, MASK = (Symbol(n, Kind.FREE, t) for n, t in (("seq", 64), ("past", 8), ("mask", 72)))
N = Size.of(SEQ)


def equal(left, right):
    return Condition(Size.of(left), Size.of(right), True, None)


def at_least(left, right):
    return Condition(Size.of(left), Size.of(right), False, None)


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(st.integers(1, 64), st.none() | st.integers(200, 100_000), st.integers(1, 40))
def test_the_limits_accept_just_the_sizes_that_meet_the_conditions(low, high, step):
    conditions = [at_least(N, low), equal(N % step, 64 % step)]
    conditions += [] if high is None else [at_least(high, N)]
    limits = limits_of(SEQ, conditions)
    top = high or 1_000_000
    for size in (*range(1, 200), *range(top - 50, top + 50)):
        meets = low <= size <= (high or size) and size % step == 64 % step
        assert limits.accepts(size) == meets


def test_runs_of_sizes_are_stated_by_their_remainders():
    assert limits_of(SEQ, [equal(ceil_div(N, 32) * 8, ceil_div(N, 4))]) == Limits(
        32, None, 32, 0, other_remainders=(29, 30, 31)
    )


def test_conditions_on_other_axes_do_not_count():
    assert limits_of(PAST, [equal(N, 64)]) == Limits()


@pytest.mark.parametrize("condition", [equal(N, 64), equal(N * 8, 512), equal((N + 1) // 2, 32)])
def test_a_baked_size_pins_its_axis(condition):
    assert pinned(condition) == [SEQ]


@pytest.mark.parametrize("condition", [equal(N // 32 * 32, N), at_least(N, 9), at_least(512, N)])
def test_a_limit_pins_nothing(condition):
    assert pinned(condition) == []


def test_an_axis_that_follows_from_others_is_tied():
    assert tie(equal(MASK, N + Size.of(PAST))) == (MASK, N + Size.of(PAST))
    assert tie(equal(N * Size.of(PAST), 512)) is None


def test_a_limit_admits_every_size_in_a_run_that_works():
    model = graph(
        [1, 1, "seq"],
        """a = MaxPool<kernel_shape=[1], strides=[4]>(x)
        b = MaxPool<kernel_shape=[1], strides=[2]>(a)
        u = Resize(b, "", twice)  y = Concat<axis=1>(a, u)""",
        "float[1,2,?] y",
        twice=[1.0, 1.0, 2.0],
    )
    (axis,) = onnxfix.diagnose(model).axes
    assert [size for size in range(16, 33) if axis.accepts(size)] == [
        16,
        *range(21, 25),
        *range(29, 33),
    ]
    assert "plus 0 or 5 to 7" in str(axis.limits)
