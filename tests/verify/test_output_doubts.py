"""The original cannot vouch for what it shares with the repair: a shape or an order."""

import numpy as np
import pytest

import onnxfix
from tests.helpers import assert_answers, graph, run, weights

BATCH = {"shapes": {"x": {0: "batch"}}}
SHORTER = {"shapes": {"x": ["batch", "seq"]}, "ranges": {"seq": (2, 12)}}


def beside_a_constant(dims, shape, said):
    outputs = f"float[?,?] y, float[{said}] z"
    return graph(dims, "y = Neg(x)  z = Identity(c)", outputs, c=np.ones(shape, np.float32))


@pytest.mark.parametrize(
    ("dims", "shape", "said", "options", "level"),
    [
        ([4, 12], (4, 12), "4,12", BATCH, "inferred"),
        ([4, 12], (8, 12), "8,12", BATCH, "inferred"),
        ([1, 12], (12,), "12", BATCH, "inferred"),
        ([1, 12], (1, 12), "1,12", BATCH, "verified"),
        ([1, 12], (2, 1, 8), "2,1,8", BATCH, "inferred"),
        (["batch", 12], (4, 12), "batch,12", {}, "inferred"),
        (["batch", 12], (4, 12), "4,12", {}, "verified"),
        ([1, 12], (1, 12), "1,12", SHORTER, "inferred"),
        ([1, 12], (1, 6), "1,6", SHORTER, "inferred"),
    ],
)
def test_an_output_without_data_may_have_followed_the_axis(dims, shape, said, options, level):
    _, report = onnxfix.repair_with_report(beside_a_constant(dims, shape, said), **options)
    assert report.axes[-1].evidence == level
    assert ("'z' rests on no data" in (report.axes[-1].reason or "")) == (level == "inferred")


def test_a_true_answer_shows_that_a_constant_output_is_meant():
    def reference(arrays):
        return [-arrays["x"], np.ones((4, 12), np.float32)]

    model = beside_a_constant([4, 12], (4, 12), "4,12")
    fixed, report = onnxfix.repair_with_report(model, reference=reference, **BATCH)
    assert report.axes[0].evidence == "verified"
    assert run(fixed, {"x": weights(7, 12)})[1].shape == (4, 12)


def test_a_constant_output_gets_the_batch_where_it_is_declared():
    fixed = onnxfix.repair(beside_a_constant([1, 12], (2, 1, 8), "2,batch,8"), **BATCH)
    np.testing.assert_array_equal(run(fixed, {"x": weights(5, 12)})[1], np.ones((2, 5, 8)))


@pytest.mark.parametrize(
    ("rows", "said", "shape"),
    [
        (1, "1,batch,8", (1, 5, 8)),
        (1, "1,seq,8", (5, 1, 8)),
        ("batch", "1,N,8", (1, 5, 8)),
        ("batch", "1,unk__3,8", (5, 1, 8)),
    ],
)
def test_a_name_on_an_axis_of_size_one_may_place_the_batch(rows, said, shape):
    model = graph([rows, 8], "n = Neg(x)  y = Reshape(n, to)", f"float[{said}] y", to=[1, 1, 8])
    x = weights(5, 8)
    fixed = onnxfix.repair(model, **BATCH)
    np.testing.assert_array_equal(run(fixed, {"x": x})[0], -x.reshape(shape))


@pytest.mark.parametrize(("axis", "level"), [(0, "verified"), (1, "inferred")])
def test_flattened_rows_may_take_turns_if_the_batch_was_not_first(axis, level):
    dims = [[1, 5, 6], [5, 1, 6]][axis]
    model = graph(dims, "f = Reshape(x, to)  y = Neg(f)", "float[5,6] y", to=[5, 6])
    fixed, report = onnxfix.repair_with_report(model, shapes={"x": {axis: "batch"}})
    assert report.axes[0].evidence == level
    rows = weights(3, 5, 6)
    x = np.ascontiguousarray(np.moveaxis(rows, 0, axis))
    np.testing.assert_array_equal(run(fixed, {"x": x})[0], -rows.reshape(15, 6))


@pytest.mark.parametrize(
    ("body", "level"),
    [
        ("f = Reshape(x, to)  n = Neg(f)  y = Concat<axis=0>(f, n)", "inferred"),
        ("f = Reshape(x, to)  n = Neg(f)  y = Concat<axis=1>(f, n)", "verified"),
        ("f = Reshape(x, to)  r = Reshape(f, back)  y = Tile(r, thrice)", "inferred"),
        ("a, b = Split<axis=2, num_outputs=2>(x)  y = Concat<axis=0>(a, b)", "inferred"),
        ("t = Transpose<perm=[1,0,2]>(x)  y = Squeeze(t, one)", "inferred"),
    ],
)
def test_pieces_that_are_joined_along_the_rows_may_each_have_all_of_them(body, level):
    numbers = {"to": [5, 6], "back": [1, 5, 6], "thrice": [3, 1, 1], "one": [1]}
    model, x = graph([1, 5, 6], body, **numbers), weights(4, 5, 6)
    fixed, report = onnxfix.repair_with_report(model, **BATCH)
    assert report.axes[0].evidence == level
    rows = [run(model, {"x": row[None]})[0] for row in x]
    np.testing.assert_array_equal(run(fixed, {"x": x})[0], np.concatenate(rows))


@pytest.mark.parametrize(
    ("body", "want", "level"),
    [
        ("t = Tile(u, thrice)  y = Squeeze(t, front)", [12, 6], "inferred"),
        ("t = Tile(v, thrice)  y = Reshape(t, rows)", [12, 6], "verified"),
        ("c = Concat<axis=0>(x, x)  y = Gemm(c, head)", [8, 1], "inferred"),
        (
            "c = Concat<axis=0>(x, x)  a, b = Split<axis=0>(c, halves)  y = Add(a, b)",
            [4, 6],
            "verified",
        ),
        ('t = Tile(u, thrice)  "", y = RNN<hidden_size=2>(t, w, r)', [4, 3, 2], "inferred"),
        ('"", y = RNN<hidden_size=2>(u, w, r)', [1, 4, 2], "verified"),
    ],
)
def test_a_source_that_lengthens_its_batch_may_hold_it_elsewhere(body, want, level):
    numbers = {"front": [0], "one": [1], "thrice": [1, 3, 1], "rows": [-1, 6], "halves": [1, 1]}
    stored = {"head": weights(6, 1), "w": weights(1, 2, 6), "r": weights(1, 2, 2)}
    added = "v = Unsqueeze(x, one)" if "(v" in body else "u = Unsqueeze(x, front)"
    one, x = graph([1, 6], f"{added}  {body}", **numbers, **stored), weights(4, 6)
    fixed, report = onnxfix.repair_with_report(one, **BATCH)
    rows = np.stack([run(one, {"x": row[None]})[0] for row in x])
    np.testing.assert_allclose(run(fixed, {"x": x})[0], rows.reshape(want), rtol=1e-5, atol=1e-6)
    assert report.axes[0].evidence == level


@pytest.mark.parametrize(
    ("body", "said", "level"),
    [
        ("y = Reshape(x, to)", {}, "inferred"),  # or [-1, seq, 6]
        ("y = Reshape(x, to)", {"y": ["seq", "batch", 6]}, "verified"),
        ("t = Transpose<perm=[1,0,2]>(x)  y = Reshape(t, to)", {}, "verified"),
    ],
)
def test_a_batch_that_was_moved_past_a_length_may_have_stayed(body, said, level):
    model, x = graph([1, "seq", 6], body, "float[?,?,?] y", to=[-1, 1, 6]), weights(4, 7, 6)
    fixed, report = onnxfix.repair_with_report(model, shapes=BATCH["shapes"] | said)
    np.testing.assert_array_equal(run(fixed, {"x": x})[0], x.transpose(1, 0, 2))
    assert report.axes[0].evidence == level
    moves = [finding for finding in report.findings if finding.code == "batch-moved"]
    assert bool(moves) == ("Transpose" not in body)


@pytest.mark.parametrize(("to", "level"), [([8, 1], "inferred"), ([-1, 1], "verified")])
def test_a_one_in_a_baked_file_may_be_the_batch_that_an_output_lacks(to, level):
    body = "f = Flatten(x)  m = ReduceMean(f, last)  y = Reshape(m, to)"
    model, x = graph(["seq", 4, "batch"], body, "float[?,?] y", last=[1], to=to), weights(5, 4, 3)
    fixed, report = onnxfix.repair_with_report(model)
    np.testing.assert_allclose(run(fixed, {"x": x})[0], x.mean((1, 2))[:, None], atol=1e-6)
    assert {axis.name: axis.evidence for axis in report.axes}["batch"] == level


@pytest.mark.parametrize(("keep", "level"), [(1, "inferred"), (0, "verified")])
def test_a_declared_batch_in_a_baked_file_may_belong_to_the_one_before_it(keep, level):
    body = f"f = Reshape(x, to)  y = ReduceMean<keepdims={keep}>(f, first)"
    output = "float[?,?] y" if keep else "float[?] y"
    model, x = graph(["seq", 4, "batch"], body, output, first=[0], to=[20, -1]), weights(7, 4, 3)
    fixed, report = onnxfix.repair_with_report(model, traced={"seq": 5})
    assert_answers(fixed, {"x": x}, [x.reshape(28, 3).mean(0, keepdims=bool(keep))])
    assert {axis.name: axis.evidence for axis in report.axes}["batch"] == level


@pytest.mark.parametrize(
    ("rest", "shape", "level"),
    [
        ("y = Reshape(t, rows)", (20, 6), "inferred"),
        ("y = Flatten(t)", (20, 6), "inferred"),
        ("m = MatMul(t, head)  y = Reshape(m, column)  z = Neg(x)", (5, 4), "inferred"),
        ("f = Reshape(t, rows)  y = Unsqueeze(f, front)", (4, 5, 6), "inferred"),
        ("f = Reshape(t, rows)  y = Reshape(f, steps)", (5, 4, 6), "verified"),
        ("b = Transpose<perm=[1,0,2]>(t)  y = Reshape(b, rows)", (20, 6), "verified"),
    ],
)
def test_a_view_before_the_transpose_does_not_hide_that_rows_may_take_turns(rest, shape, level):
    numbers = {"same": [1, 5, 6], "rows": [-1, 6], "column": [-1, 1], "steps": [5, 1, 6]}
    numbers["front"] = [0]
    body = f"v = Reshape(x, same)  t = Transpose<perm=[1,0,2]>(v)  {rest}"
    outputs = f"float[{','.join('?' * len(shape))}] y" + ", float[?,?,?] z" * ("z =" in rest)
    model, x = graph([1, 5, 6], body, outputs, head=weights(6, 1), **numbers), weights(4, 5, 6)
    fixed, report = onnxfix.repair_with_report(model, **BATCH)
    rows = [run(model, {"x": row[None]})[0] for row in x]
    want = np.concatenate(rows, axis=int(shape[0] == 5))
    np.testing.assert_allclose(run(fixed, {"x": x})[0], want, rtol=1e-5, atol=1e-6)
    assert (want.shape, report.axes[0].evidence) == (shape, level)


@pytest.mark.parametrize(("to", "shape"), [([1, 30], (1, 4, 30)), ([1, 1, 30], (4, 1, 1, 30))])
def test_an_unsqueeze_after_a_view_stands_before_a_batch_that_is_plain(to, shape):
    model = graph([1, 5, 6], "v = Reshape(x, to)  y = Unsqueeze(v, front)", to=to, front=[0])
    x = weights(4, 5, 6)
    assert_answers(onnxfix.repair(model, **BATCH), {"x": x}, [x.reshape(shape)])


@pytest.mark.parametrize(
    "rest",
    [
        "y = Unsqueeze(f, one)",
        "y = Unsqueeze(f, last)",
        "y = ReduceMax(f, last)",
        "y = Slice(f, front, one, last)",
        "u = Unsqueeze(f, last)  p = GlobalAveragePool(u)  y = Neg(p)",
    ],
)
def test_a_one_that_a_node_adds_to_flattened_rows_is_not_the_batch(rest):
    numbers = {"rows": [-1, 6], "front": [0], "one": [1], "last": [-1]}
    model, x = graph([1, 5, 6], f"f = Reshape(x, rows)  {rest}", **numbers), weights(4, 5, 6)
    want = np.concatenate([run(model, {"x": row[None]})[0] for row in x])
    assert_answers(onnxfix.repair(model, **BATCH), {"x": x}, [want])


def test_a_batch_on_a_later_axis_that_an_unsqueeze_made_is_a_guess():
    body = "t = Transpose<perm=[1,0,2]>(x)  s = Squeeze(t, one)  y = Unsqueeze(s, one)"
    x = weights(4, 5, 6)
    fixed, report = onnxfix.repair_with_report(graph([1, 5, 6], body, one=[1]), **BATCH)
    assert_answers(fixed, {"x": x}, [x.transpose(1, 0, 2)])
    assert report.axes[0].evidence == "inferred"
