"""Properties of the parsers for --shape and --range."""

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from onnxfix import InputError
from onnxfix._flags import parse_range, parse_shapes
from onnxfix._options import Multiple, Options, parse_dim

quick = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=120,
    suppress_health_check=list(HealthCheck),
)
sizes = st.integers(1, 10**18 - 1)
names = st.builds(str.__add__, st.sampled_from("bhW_é批"), st.text("abZ_09.é批", max_size=6))
dims = sizes | names | st.builds("{}*{}".format, st.integers(2, 4096), names)
spaces = st.text(" \t", max_size=2)
pieces = st.sampled_from([*"x:,*=-01 \n\0²٣", "..", "16", "9" * 19, "9" * 5000, "x:", "=1..", "=2"])
any_text = st.text() | st.lists(pieces).map("".join)


def shape_text(name, shape, space=""):
    return f"{name}:" + ",".join(f"{space}{dim}{space}" for dim in shape)


@quick
@given(st.text(min_size=1), st.lists(dims, max_size=6), spaces)
@example("x:0", ["batch", 3], "")
def test_a_shape_reads_back_under_any_input_name(name, shape, space):
    assert parse_shapes(shape_text(name, shape, space)) == [(name, shape)]


@quick
@given(sizes, names, spaces)
def test_a_multiple_reads_the_same_in_either_order(factor, name, space):
    for text in (f"{factor}{space}*{space}{name}", f"{name}{space}*{space}{factor}"):
        assert parse_dim(text) == Multiple(name, factor)


@quick
@given(any_text | any_text.map("x:".__add__))
def test_any_text_is_a_shape_that_reads_back_or_an_input_error(text):
    try:
        shapes = parse_shapes(text)
    except InputError as error:
        assert "such as" in str(error)
    else:
        for name, shape in shapes:
            assert all(dim >= 1 for dim in shape if isinstance(dim, int))
            assert parse_shapes(shape_text(name or "x", shape)) == [(name or "x", shape)]


@quick
@given(names | st.sampled_from(["batch size", "a=b", "9**9**9"]), sizes, sizes, spaces)
def test_a_range_reads_back_if_it_ascends(name, low, high, space):
    text = space.join([name, "=", str(low), "..", str(high), ""])
    if low <= high:
        assert parse_range(text) == (name, (low, high))
    else:
        with pytest.raises(InputError, match="LO <= HI"):
            parse_range(text)


@quick
@given(any_text | any_text.map("{}=2..3".format) | any_text.map("h=".__add__))
def test_any_text_is_a_usable_range_or_an_input_error(text):
    try:
        name, (low, high) = parse_range(text)
    except InputError as error:
        assert "NAME=LO..HI" in str(error)
    else:
        assert 1 <= low <= (high or low)
        assert Options(ranges={name: (low, high)}).ranges == {name: (low, high)}
